"""`save` and `load`: compiled programs and their weights, in one file.

The file is a header, a pickle, and then the bytes of each array on a boundary of 64.
"""

import io
import itertools
import os
import pickle
import struct
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jdispatch.api import executables
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import ArgumentError

_MAGIC = b"jdispatch saved 1\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sQI")
"""The magic, then the pickle's length and checksum."""
_ALIGNMENT = 64  # JAX takes over such memory without a copy.
_PIECE, _MOST_READERS = 1 << 24, 8
_JITTED: type = type(jax.jit(abs))


@boundary
def save(path: str | os.PathLike[str], value: Any) -> None:
    """Writes `value` as `pickle` would, but it may hold programs as well as arrays.

    A program is what `jax.jit(fn).lower(*args)` or its `.compile()` returns. It is saved as machine
    code for this CPU, with the kernels that it calls.
    """
    (pickler := _Pickler(pickled := io.BytesIO())).dump(value)
    buffers = [buffer.raw() for buffer in pickler.buffers]
    index = pickle.dumps((pickled.getvalue(), pickler.programs, list(map(len, buffers))))
    path = Path(path).expanduser()
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        with open(draft := Path(staging, "draft"), "wb") as file:
            file.write(_HEADER.pack(_MAGIC, len(index), zlib.crc32(index)) + index)
            for buffer in buffers:
                file.write(bytes(-file.write(buffer) % _ALIGNMENT))
        draft.replace(path)


@boundary
def load(path: str | os.PathLike[str], *, programs: bool = True) -> Any:
    """The value that `save` wrote, with each program compiled and ready to call.

    The file holds code that this runs, so load only files that you trust.

    Args:
        programs: If false, each program is `None`. The rest then loads on any machine.

    Raises:
        UnsupportedError: A program was saved on another kind of CPU, or with other versions.
    """
    with open(Path(path).expanduser(), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        magic, length, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic != _MAGIC:
            raise ArgumentError(f"{path} was not written by `jd.save`")
        if zlib.crc32(index := file.read(min(length, size))) != checksum:
            raise ArgumentError(f"{path} is truncated or damaged")
        pickled, saved, sizes = pickle.loads(index)
        starts = [0, *itertools.accumulate(n + -n % _ALIGNMENT for n in sizes)]
        # One block gets huge pages, which a mapped file or an array for each weight would not.
        block = np.empty(starts[-1] + _ALIGNMENT, np.uint8)
        block = block[-block.ctypes.data % _ALIGNMENT :][: starts[-1]]

        def read(start: int) -> int:
            piece = block[start : start + _PIECE].data
            return os.preadv(file.fileno(), [piece], _HEADER.size + length + start)

        # The arrays arrive while XLA loads the programs.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS)) as readers:
            counts = readers.map(read, range(0, block.size, _PIECE))
            loaded = [executables.restore(data, str(path)) if programs else None for data in saved]
            if sum(counts) != block.size:
                raise ArgumentError(f"{path} is truncated")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return loaded[number]

    buffers = [block[start : start + n] for start, n in zip(starts, sizes)]
    return Unpickler(io.BytesIO(pickled), buffers=buffers).load()


class _Pickler(pickle.Pickler):
    """Sets programs and the bytes of arrays aside."""

    def __init__(self, file: io.BytesIO) -> None:
        self.programs: list[bytes] = []
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(file, 5, buffer_callback=self.buffers.append)

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, jax.stages.Lowered):
            value = value.compile()
        if isinstance(value, jax.stages.Compiled):
            self.programs.append(executables.capture(value))
            return len(self.programs) - 1
        if isinstance(value, _JITTED):
            raise ArgumentError(
                "a jitted function has no code until it has arguments: save `fn.lower(*args)`"
            )
        return None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
            return NotImplemented
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended) or jax.typeof(value).weak_type:
            return NotImplemented
        data = np.asarray(value).ravel().view(np.uint8)
        return _array, (pickle.PickleBuffer(data.data), value.dtype, value.shape)


def _array(data: Any, dtype: np.dtype, shape: tuple[int, ...]) -> jax.Array:
    with jax.enable_x64(True):
        return jax.device_put(np.frombuffer(data, dtype).reshape(shape), may_alias=True)
