"""LLVM IR for the XLA FFI handler around a function that Numba has lowered."""

import contextlib
import functools
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numba
from llvmlite import ir
from numba import types

from jdispatch.foreign import xla_abi
from jdispatch.foreign.llvm import pages, pool
from jdispatch.foreign.llvm.builder import WORD, Builder, begin_handler, word
from jdispatch.foreign.numba import memory
from jdispatch.foreign.numba.internals import ListInstance, cgutils
from jdispatch.foreign.numba.layout import (
    CHUNKS,
    NUMBERS_ATTRIBUTE,
    Constant,
    Group,
    Layout,
    Node,
    Number,
    Part,
    Run,
    View,
    record_class,
)

_INT32 = ir.IntType(32)
_NUMBER_TYPES = {"bool": types.boolean, "int": types.int64, "float": types.float64}


def signature(layout: Layout) -> tuple[Any, ...]:
    """The Numba types of the kernel's arguments."""
    numbering = (types.int64, types.int64) if layout.numbered else ()
    return (*numbering, *map(_type, layout.arguments))


def _type(node: Node) -> Any:
    match node:
        case View(as_number=True):
            return numba.from_dtype(node.dtype)
        case View():
            dtype = numba.from_dtype(node.dtype)
            return types.Array(dtype, node.rank, "C", readonly=not node.writable)
        case Number():
            return _NUMBER_TYPES[node.kind]
        case Constant(value=None):
            return types.none
        case Constant(value=str()):
            return types.literal(node.value)
        case Constant():
            return types.DType(numba.from_dtype(node.value))
        case Run():
            return types.List(_type(node.first))
        case Group(kind="dict"):
            keys = map(types.literal, node.names)
            return types.LiteralStrKeyDict(dict(zip(keys, map(_type, node.items))))
        case _:
            record = record_class(node.names) if node.kind == "record" else None
            return types.BaseTuple.from_types(tuple(map(_type, node.items)), record)


def modules(context: Any, kernel: Any, layout: Layout, called: Set[str]) -> list[ir.Module]:
    """The function `handler`, and the runtime that it needs.

    `kernel` is Numba's function descriptor, and `called` names every function that it reaches.
    """
    module, runtime = map(context.create_module, ("handler", "runtime"))
    run_chunk = _define_run_chunk(module, runtime, context, kernel, layout, called)
    b = begin_handler(module)
    [address] = b.function.args
    frame = _Frame(b, context, address, layout.views)
    frame.ask_for_huge_pages()
    frame.zero(Part.WHOLE, layout.runs)
    if layout.count is not None:
        chunks = frame.value(CHUNKS)
        with b.if_then(b.test(chunks, ">", 1)):
            b.ret(pool.run_chunks(b, run_chunk, address, chunks, frame.numbers))
    b.ret(b.call(run_chunk, [address, word(0)]))
    return [module, runtime]


def _define_run_chunk(
    module: ir.Module,
    runtime: ir.Module,
    context: Any,
    kernel: Any,
    layout: Layout,
    called: Set[str],
) -> ir.Function:
    """`run_chunk(frame, chunk)` makes a run of the kernel's calls and returns an error or null."""
    buffers = list(dict.fromkeys((view.is_result, view.index) for view in layout.views))
    # Passing the data as `noalias` arguments spares each loop its checks for overlap.
    b = Builder(module, "run_calls", [WORD, WORD, *[cgutils.voidptr_t] * len(buffers)])
    address, chunk, *pointers = b.function.args
    # The arrays of a `Run` are reached in another way, and may be among these.
    for pointer in () if layout.runs else pointers:
        pointer.add_attribute("noalias")
    frame = _Frame(b, context, address, layout.views, dict(zip(buffers, pointers)))
    frame.chunk = chunk
    frame.zero(Part.CHUNK, layout.runs)
    chunks, count = frame.value(CHUNKS), word(1)
    if layout.count is not None:
        count = context.cast(b, frame.value(layout.count), _type(layout.count), types.int64)
    start, stop = (b.udiv(b.mul(count, c), chunks) for c in (chunk, b.add(chunk, word(1))))
    with cgutils.for_range(b, stop, start=start) as loop:
        frame.row = loop.index
        frame.zero(Part.OWN, layout.runs)
        numbering = (loop.index, count) if layout.numbered else ()
        status, _ = context.call_conv.call_function(
            b, context.declare_function(module, kernel), kernel.restype, kernel.argtypes,
            [*numbering, *map(frame.value, layout.arguments)],
        )  # fmt: skip
        frame.free_lists()
        with b.if_then(status.is_error, likely=False):
            raised = b.select(status.is_user_exc, b.ptrtoint(status.excinfoptr, WORD), word(0))
            b.ret(b.call_symbol("jdispatch_report_exception", address, raised))
    b.ret(word(0))

    outer = Builder(module, "run_chunk", [WORD, WORD])
    outer.function.attributes.add("noinline")
    frame = _Frame(outer, context, outer.function.args[0], layout.views)
    with memory.managed(outer, runtime, called | {function.name for function in module.functions}):
        error = outer.call(b.function, [*outer.function.args, *map(frame.data.get, buffers)])
    outer.ret(error)
    return outer.function


class _Frame:
    """Turns the nodes of a layout into values. All that a loop needs is loaded ahead of it."""

    row: Any = None
    chunk: Any = None

    def __init__(
        self,
        b: Builder,
        context: Any,
        address: Any,
        views: list[View],
        data: Any = None,
        shift: Any = 0,
    ) -> None:
        """`shift` is added to the index of each buffer and number."""
        self.b, self.context, self.address, self.shift = b, context, address, shift
        self._lists: list[tuple[Any, Any]] = []
        attributes = b.get(xla_abi.CallFrame, address, "attrs.attrs")
        self.numbers = b.get(xla_abi.Array, b.item(attributes, NUMBERS_ATTRIBUTE), "data")
        self.shapes = {view: self._shape(view) for view in views}
        self.tables = {v.table: self._data(False, v.table) for v in views if v.table is not None}
        self.data = data or {
            (v.is_result, v.index): b.inttoptr(self._data(v.is_result, v.index), cgutils.voidptr_t)
            for v in views
        }

    def value(self, node: Node) -> Any:
        b, context, kind = self.b, self.context, _type(node)
        match node:
            case View():
                return self._view(node, kind)
            case Number(kind="bool"):
                return b.test(b.item(self.numbers, self._shifted(node.index)), "!=")
            case Number():
                return b.load(
                    b.at(self.numbers, context.get_value_type(kind), self._shifted(node.index))
                )
            case Constant():
                return context.get_dummy_value()
            case Run():
                return self._list(node, kind)
            case _:
                return context.make_tuple(b, kind, [self.value(item) for item in node.items])

    def free_lists(self) -> None:
        while self._lists:
            self.context.nrt.decref(self.b, *self._lists.pop())

    def ask_for_huge_pages(self) -> None:
        b = self.b
        for index, dtype in {v.index: v.dtype for v in self.shapes if v.is_result}.items():
            buffer, size = b.buffer(self.address, True, index), b.at(b.local())
            b.store(word(dtype.itemsize), size)
            with cgutils.for_range(b, b.get(xla_abi.Buffer, buffer, "rank")) as axis:
                length = b.item(b.get(xla_abi.Buffer, buffer, "dims"), axis.index)
                b.store(b.mul(b.load(size), length), size)
            pages.advise(b, self._data(True, index), b.load(size))

    def zero(self, part: Part, runs: Sequence[Run] = ()) -> None:
        for run in runs:
            if isinstance(run.first, View) and run.first.zeroed and run.first.part is part:
                with self._each(run) as item:
                    item.zero(part)
        for view in self.shapes:
            if view.zeroed and view.part is part:
                size = self.b.mul(self._size(view), word(view.dtype.itemsize))
                cgutils.memset(self.b, self._start(view), size, 0)

    def _list(self, run: Run, kind: Any) -> Any:
        b = self.b
        is_allocated, items = ListInstance.allocate_ex(self.context, b, kind, run.length)
        with b.if_then(b.not_(is_allocated), likely=False):
            b.ret(b.call_symbol("jdispatch_report_exception", self.address, 0))
        items.size = word(run.length)
        with self._each(run) as item:
            items.inititem(item.shift, item.value(run.first), incref=False)
        self._lists.append((kind, items.value))
        return items.value

    @contextlib.contextmanager
    def _each(self, run: Run) -> Iterator["_Frame"]:
        """A loop over the run, with a frame in which `run.first` is the current item."""
        views = [run.first] if isinstance(run.first, View) else []
        with cgutils.for_range(self.b, word(run.length)) as loop:
            item = _Frame(self.b, self.context, self.address, views, shift=loop.index)
            item.row, item.chunk = self.row, self.chunk
            yield item

    def _shifted(self, index: int) -> Any:
        return self.b.add(word(index), word(self.shift))

    def _data(self, is_result: bool, index: int) -> Any:
        return self.b.data(self.address, is_result, self._shifted(index))

    def _shape(self, view: View) -> list[Any]:
        b, buffer = self.b, self.b.buffer(self.address, view.is_result, self._shifted(view.index))
        rank, dims = b.get(xla_abi.Buffer, buffer, "rank"), b.get(xla_abi.Buffer, buffer, "dims")
        shape = [b.item(dims, b.sub(rank, word(back))) for back in range(view.rank, 0, -1)]
        for size in shape:
            b.assume(b.test(size, ">="))
        return shape

    def _size(self, view: View, first_axis: int = 0) -> Any:
        return functools.reduce(self.b.mul, self.shapes[view][first_axis:], word(1))

    def _start(self, view: View) -> Any:
        b = self.b
        element = self.context.get_data_type(numba.from_dtype(view.dtype))
        data = b.bitcast(self.data[view.is_result, view.index], element.as_pointer())
        if view.part is Part.WHOLE:
            return data
        position = self.chunk if view.part is Part.CHUNK else self.row
        if view.table is not None:
            position = b.zext(b.load(b.at(self.tables[view.table], _INT32, position)), WORD)
        return b.gep(data, [b.mul(position, self._size(view))], inbounds=True)

    def _view(self, view: View, kind: Any) -> Any:
        b, context = self.b, self.context
        if view.as_number:
            return context.unpack_value(b, kind, self._start(view))
        itemsize = word(view.dtype.itemsize)
        strides = [b.mul(self._size(view, axis + 1), itemsize) for axis in range(view.rank)]
        array = context.make_array(kind)(context, b)
        context.populate_array(
            array, data=self._start(view), shape=self.shapes[view], strides=strides,
            itemsize=itemsize, meminfo=None,
        )  # fmt: skip
        return array._getvalue()
