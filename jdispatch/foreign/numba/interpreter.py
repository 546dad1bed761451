"""An FFI handler that runs a Numba kernel as Python, with the calls that the compiled one makes."""

import contextlib
import ctypes
import itertools
import math
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jdispatch.foreign import failures, host, xla_abi
from jdispatch.foreign.numba.layout import (
    CHUNKS,
    NUMBERS_ATTRIBUTE,
    Constant,
    Layout,
    Node,
    Number,
    Part,
    Run,
    View,
    record_class,
)
from jdispatch.foreign.numba.rebuilding import Rebuilder
from jdispatch.foreign.numba.record import Kind, record
from jdispatch.registry import contexts

_numbers = itertools.count()


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Runs Numba kernels as Python in this thread, so that `breakpoint()` and tracebacks work.

    It holds inside `jit` too. The kernels that come with jdispatch stay compiled.
    """
    with contexts.interpreting(True):
        yield


def target(function: Any, layout: Layout, label: str) -> str:
    """The name of a new handler that calls `function` as `layout` says."""
    function = _as_python(function)

    @xla_abi.Handler
    def handler(address: int) -> int | None:
        if xla_abi.is_metadata_query(address):
            xla_abi.answer_metadata_query(address)
            return None
        try:
            with np.errstate(all="ignore"):
                _Call(xla_abi.CallFrame.from_address(address), layout).run(function)
        except BaseException as error:  # Whatever escaped from here would be read as success.
            text = host.failure(label, _describe(error))
            failures.remember(text, error)
            return xla_abi.create_error(address, text)
        return None

    name = f"jdispatch_interpreted_{next(_numbers)}"
    xla_abi.register_target(name, "cpu", execute=handler)
    return name


def _as_python(function: Any) -> Any:
    """The function itself, or if it reaches `njit` functions a copy that calls their Python."""
    kernel = record(function, {})
    helpers = [node for node in kernel.walk()[1:] if node.kind is Kind.FUNCTION]
    is_plain = all(hasattr(node.value, "__jdispatch_helper__") for node in helpers)
    return kernel.value if is_plain else Rebuilder().kernel(kernel)


def _describe(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(frames))}".rstrip()


class _Call:
    """Works on copies: a debugger or a traceback may hold an array after XLA has freed its own."""

    def __init__(self, frame: xla_abi.CallFrame, layout: Layout) -> None:
        self._layout = layout
        numbers = xla_abi.Array.from_address(frame.attrs.attrs[NUMBERS_ATTRIBUTE])
        self._numbers = _memory(numbers.data, [numbers.size], np.int64).copy()
        self._buffers = {
            False: _memory(frame.args.args, [frame.args.size], np.uintp),
            True: _memory(frame.rets.rets, [frame.rets.size], np.uintp),
        }
        self._views = layout.views + [
            view for run in layout.runs for view in run.items if isinstance(view, View)
        ]
        self._arrays = {(v.is_result, v.index): self._buffer(v).copy() for v in self._views}
        self._row = self._chunk = 0

    def run(self, function: Any) -> None:
        layout = self._layout
        count = 1 if layout.count is None else int(self._value(layout.count))
        chunks = int(self._value(CHUNKS))
        self._zero(Part.WHOLE)
        for chunk in range(chunks):
            self._chunk = chunk
            self._zero(Part.CHUNK)
            for row in range(count * chunk // chunks, count * (chunk + 1) // chunks):
                self._row = row
                self._zero(Part.OWN)
                numbering = (row, count) if layout.numbered else ()
                if function(*numbering, *map(self._value, layout.arguments)) is not None:
                    raise TypeError("a Numba kernel returns nothing: it fills its outputs")
        for view in self._views:
            if view.writable:
                self._buffer(view)[...] = self._arrays[True, view.index]

    def _zero(self, part: Part) -> None:
        for view in self._views:
            if view.zeroed and view.part is part:
                self._part(view).fill(0)

    def _value(self, node: Node) -> Any:
        match node:
            case View():
                return self._part(node)[()] if node.as_number else self._part(node)
            case Number(kind="float"):
                return self._numbers.view(np.float64)[node.index]
            case Number(kind="bool"):
                return bool(self._numbers[node.index])
            case Number():
                return self._numbers[node.index]
            case Constant():
                return node.value
            case Run():
                return list(map(self._value, node.items))
        items = tuple(map(self._value, node.items))
        if node.kind == "dict":
            return dict(zip(node.names, items))
        return record_class(node.names)(*items) if node.kind == "record" else items

    def _part(self, view: View) -> np.ndarray:
        array = self._arrays[view.is_result, view.index]
        position = {Part.WHOLE: 0, Part.CHUNK: self._chunk}.get(view.part, self._row)
        if view.table is not None:
            table = self._buffer(View(False, view.table, np.dtype(np.int32), 1))
            position = int(table.flat[position])
        shape = array.shape[array.ndim - view.rank :]
        size = math.prod(shape)
        part = array.reshape(-1)[position * size : (position + 1) * size].reshape(shape)
        part.flags.writeable = view.writable
        return part

    def _buffer(self, view: View) -> np.ndarray:
        buffer = xla_abi.Buffer.from_address(int(self._buffers[view.is_result][view.index]))
        return _memory(buffer.data, _memory(buffer.dims, [buffer.rank], np.int64), view.dtype)


def _memory(address: int | None, shape: Sequence[Any] | np.ndarray, dtype: Any) -> np.ndarray:
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    memory = (ctypes.c_char * size).from_address(address) if address and size else bytearray()
    return np.frombuffer(memory, dtype).reshape(shape)
