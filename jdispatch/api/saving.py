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


@boundary
def save(path: str | os.PathLike[str], value: Any) -> None:
    """Writes `value` as `pickle` would, but it may hold programs as well as arrays.

    A program is what `jax.jit(fn).lower(*args)` or its `.compile()` returns. It is saved as machine
    code for this CPU, with the kernels that it calls.
    """
    buffers: list[pickle.PickleBuffer] = []
    pickled = io.BytesIO()
    _Pickler(pickled, 5, buffer_callback=buffers.append).dump(value)
    index = pickle.dumps((pickled.getvalue(), [buffer.raw().nbytes for buffer in buffers]), 5)
    path = Path(path).expanduser()
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        with open(draft := Path(staging, "draft"), "wb") as file:
            file.write(_HEADER.pack(_MAGIC, len(index), zlib.crc32(index)) + index)
            for buffer in buffers:
                file.write(bytes(-file.write(buffer.raw()) % _ALIGNMENT))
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
        pickled, sizes = pickle.loads(index)
        starts = [0, *itertools.accumulate(n + -n % _ALIGNMENT for n in sizes)]
        # One block gets huge pages, which a mapped file or an array of each weight would not.
        block = np.empty(starts[-1] + _ALIGNMENT, np.uint8)
        block = block[-block.ctypes.data % _ALIGNMENT :][: starts[-1]]
        if file.readinto(block.data) != block.size:
            raise ArgumentError(f"{path} is truncated")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, program: bytes) -> Any:
            return executables.restore(program, str(path)) if programs else None

    buffers = [block[start : start + n] for start, n in zip(starts, sizes)]
    return Unpickler(io.BytesIO(pickled), buffers=buffers).load()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> bytes | None:
        if isinstance(value, jax.stages.Lowered):
            value = value.compile()
        if isinstance(value, jax.stages.Compiled):
            return executables.capture(value)
        if isinstance(value, jax.stages.Wrapped):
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
