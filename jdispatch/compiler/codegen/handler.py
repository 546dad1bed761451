"""The FFI handler for a plan: it runs the tiles on XLA's threads, and then adds up their sums."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from jdispatch.compiler.analysis.tiling import Plan
from jdispatch.compiler.codegen import arithmetic, blocks, loops
from jdispatch.compiler.codegen.arrays import (
    BYTE,
    Array,
    Buffer,
    Computed,
    Index,
    Memory,
    Registers,
    dense_strides,
    stored_type,
)
from jdispatch.compiler.codegen.code import INT32, Code, constant, is_vector
from jdispatch.compiler.codegen.function import Function
from jdispatch.compiler.codegen.scratch import ALIGNMENT, Scratch
from jdispatch.compiler.graph import Along, Value, whole
from jdispatch.foreign.llvm import loader, pages, pool
from jdispatch.foreign.llvm.builder import WORD, Builder, begin_handler, word

_RESOURCE_EXHAUSTED = 8
# The rows of a smaller array are likely to be in a cache.
_WORTH_PREFETCHING = 8 << 20
_ON_THE_STACK = 64 * 1024
# The shares of so many tiles are added in their own precision before they join the totals.
_TILES_A_BLOCK = 32
# The items of an input of up to so many elements are put side by side before they are read.
_MOST_INTERLEAVED = 4096
# A function that is called from more places than this is not copied into each.
_MOST_INLINED = 48


def build(plan: Plan, width: int) -> loader.MachineCode:
    module = ir.Module()
    run_chunk = _define(module, "chunk", plan, plan.cut.lanes, width, _Emitter.chunk)
    finish = _define(module, "finish", plan, 1, width, _Emitter.finish)
    b = begin_handler(module)
    [frame] = b.function.args
    for (index, half), value in zip(plan.program.result_parts, plan.program.main.results):
        size = math.prod(plan.shapes[value]) * value.dtype.itemsize * (1 if half is None else 2)
        pages.advise(b, b.data(frame, True, index), word(size))
    if plan.tile.results:
        if plan.chunks > 1:
            error = pool.run_chunks(b, run_chunk, frame, word(plan.chunks), word(0))
        else:
            error = b.call(run_chunk, [frame, word(0)])
        with b.if_then(b.test(error, "!="), likely=False):
            b.ret(error)
    b.ret(b.call(finish, [frame, word(0)]))
    with _in_written_order() if plan.interleaves(width) else contextlib.nullcontext():
        return loader.MachineCode.of(_optimized(module))


@contextlib.contextmanager
def _in_written_order() -> Iterator[None]:
    """To save registers, LLVM would finish one vector before it starts the next.

    It has this option only for the whole process. No result of any other code depends on it.
    """
    llvm.set_option("jdispatch", "--enable-misched=false")
    try:
        yield
    finally:
        llvm.set_option("jdispatch", "--enable-misched=true")


def _define(
    module: Any, name: str, plan: Plan, lanes: int, width: int, emit: Callable[..., None]
) -> Any:
    """`name(frame, chunk)`, which provides scratch memory for the code that `emit` makes."""
    code = Code(module, f"{name}.body", [WORD, WORD, BYTE.as_pointer()], lanes, width)
    frame, chunk, memory = code.function.args
    memory.add_attribute("noalias")
    scratch = Scratch(code, memory)
    emit(_Emitter(plan, Function(code, scratch), frame, chunk))
    code.ret(word(0))

    b = Builder(module, name, [WORD, WORD])
    b.function.attributes.add("noinline")
    code.function.attributes.add("noinline")
    size = scratch.size + ALIGNMENT
    start = b.local(size) if size <= _ON_THE_STACK else b.call_symbol("malloc", size)
    with b.if_then(b.test(start, "=="), likely=False):
        b.ret(_error(b, f"a compiled kernel could not allocate {size} bytes"))
    pages.advise(b, start, word(size))
    aligned = b.and_(b.add(start, word(ALIGNMENT - 1)), word(-ALIGNMENT))
    b.call(code.function, [*b.function.args, b.inttoptr(aligned, BYTE.as_pointer())])
    if size > _ON_THE_STACK:
        b.call_symbol("free", start)
    b.ret(word(0))
    return b.function


def _error(b: Builder, text: str) -> Any:
    message = b.ptrtoint(_table(b.module, text.encode() + b"\0"), WORD)
    return b.call_xla(b.function.args[0], "Error_Create", message=message, errc=_RESOURCE_EXHAUSTED)


def _table(module: Any, data: bytes) -> Any:
    table = ir.GlobalVariable(
        module, ir.ArrayType(BYTE, len(data)), module.get_unique_name("table")
    )
    table.initializer, table.global_constant = table.value_type(bytearray(data)), True
    table.linkage, table.align = "internal", ALIGNMENT
    return table


@dataclasses.dataclass
class _Emitter:
    plan: Plan
    function: Function
    frame: Any
    number: Any

    def __post_init__(self) -> None:
        self.code = self.function.code
        self.starts: list[Any] = []
        """Where the tile starts along each batch axis."""

    def chunk(self) -> None:
        plan, code, function = self.plan, self.code, self.function
        if not plan.tile.results:
            return
        inputs = {
            x: self._input(x)
            for x in (*plan.prologue.captured(), *plan.tile.captured())
            if x in plan.shapes and x not in plan.prologue.results
        }
        shared = {x: self._loaded(m) for x, m in inputs.items() if not plan.cut.division.has[x]}
        for value, array in zip(plan.prologue.results, blocks.run(function, plan.prologue, shared)):
            shared[value] = array if array.is_cheap else function.stored(array, value)
        results = [self._result(index) for index in plan.tiled_results]
        shares = plan.tile.results[len(results) :]
        totals = [
            self._totals(index).view(x.shape, [Along(None), *whole(len(x.shape))], [self.number])
            for index, x in enumerate(shares)
        ]
        sums = [function.allocate(share) for share in shares]
        for total in totals:
            _clear(total)

        # The last tile of a row of tiles may overlap the one before, so one chunk runs both.
        tiles, pairs = plan.cut.tiles, plan.cut.axes[-1].size % plan.cut.lanes != 0
        first, stop = (
            code.udiv(code.mul(n, word(tiles)), word(plan.chunks))
            for n in (self.number, code.add(self.number, word(1)))
        )
        if pairs:
            row = word(plan.cut.counts[-1])
            first, stop = (
                code.add(n, code.zext(code.test(code.urem(code.add(n, word(1)), row), "=="), WORD))
                for n in (first, stop)
            )
        with (
            code.if_then(code.test(first, "<", stop)),
            code.loop(first, stop, _TILES_A_BLOCK) as block,
        ):
            for memory in sums:
                _clear(memory)
            with code.loop(block, code.lesser(code.add(block, word(_TILES_A_BLOCK)), stop)) as tile:
                is_new = self._locate(tile)
                given = shared | {
                    x: self._loaded(self._part(x, m)) for x, m in inputs.items() if x not in shared
                }
                places = [self._part(x, m) for x, m in zip(plan.tile.results, results)]
                homes = dict(zip(plan.tile.results, places)) if code.lanes == 1 else {}
                arrays = blocks.run(function, plan.tile, given, homes=homes)
                added = [
                    _plus(total, share, is_new) for total, share in zip(sums, arrays[len(places) :])
                ]
                function.assign(places + sums, arrays[: len(places)] + added, plan.tile.results)
            for total, memory in zip(totals, sums):
                loops.fill(total, _plus(total, _over_lanes(memory, total.dtype)))

    def finish(self) -> None:
        plan, function = self.plan, self.function
        given = {
            x: self._loaded(self._input(x)) for x in plan.epilogue.captured() if x not in plan.sums
        }
        for index, value in enumerate(plan.sums):
            totals = self._totals(index)
            wide = function.scratch.allocate(value.shape, totals.dtype, False)
            loops.Reduction.of(totals, [0], _adder(totals), varies=False).store([wide])
            given[value] = _over_lanes(wide, value.dtype)
        numbers = [i for i in range(len(plan.program.result_parts)) if i not in plan.tiled_results]
        places = [self._result(index) for index in numbers]
        homes = dict(zip(plan.epilogue.results, places))
        arrays = blocks.run(function, plan.epilogue, given, homes=homes)
        function.assign(places, arrays, plan.epilogue.results)

    def _locate(self, tile: Any) -> Any:
        """Finds a tile's items. If tiles overlap, gives a mask of those that are new."""
        code, cut = self.code, self.plan.cut
        self.starts = []
        for count in reversed(cut.counts):
            self.starts.insert(0, code.urem(tile, word(count)))
            tile = code.udiv(tile, word(count))
        self.function.positions = dict(zip(cut.axes, self.starts))
        if cut.lanes == 1:
            return None
        axis, fresh = cut.axes[-1], code.mul(self.starts[-1], word(cut.lanes))
        self.starts[-1] = code.lesser(fresh, axis.size - cut.lanes)
        lanes = ir.VectorType(WORD, cut.lanes)([WORD(lane) for lane in range(cut.lanes)])
        positions = self.function.positions[axis] = code.plus(self.starts[-1], lanes)
        return (
            code.icmp_signed(">=", positions, code.spread(fresh)) if axis.size % cut.lanes else None
        )

    def _part(self, value: Value, memory: Memory) -> Memory:
        """The tile's part of a parameter, a table or a result."""
        cut, shift = self.plan.cut, None
        strides = [
            memory.strides[a.positions[value]] if value in a.positions else 0 for a in cut.axes
        ]
        for start, stride in zip(self.starts, strides):
            shift = self.code.plus(shift, self.code.times(start, stride))
        pointer = self.code.gep(memory.pointer, [shift or word(0)])
        part = dataclasses.replace(memory, shape=value.shape, pointer=pointer)
        if cut.lanes > 1:
            return dataclasses.replace(part, lane_stride=strides[-1])
        is_far = memory.size * memory.dtype.itemsize > _WORTH_PREFETCHING
        return dataclasses.replace(part, ahead=strides[-1] * is_far)

    def _loaded(self, memory: Memory) -> Array:
        if memory.size <= self.code.small:
            return Registers(self.code, memory.shape, memory.dtype, memory.elements(), memory)
        if memory.lane_stride > 1 and memory.size <= _MOST_INTERLEAVED:
            return self.function.stored(memory, Value(memory.shape, memory.dtype, varies=True))
        return memory

    def _input(self, value: Value) -> Memory:
        program, module = self.plan.program, self.code.module
        if value in program.parts:
            return self._buffer(False, *program.parts[value], self.plan.shapes[value], value.dtype)
        table = _table(module, program.tables[value].tobytes())
        shape, pointer = (
            self.plan.shapes[value],
            self.code.bitcast(table, stored_type(value.dtype).as_pointer()),
        )
        return Memory(self.code, shape, value.dtype, pointer, dense_strides(shape))

    def _result(self, index: int) -> Memory:
        value = self.plan.program.main.results[index]
        return self._buffer(
            True, *self.plan.program.result_parts[index], self.plan.shapes[value], value.dtype
        )

    def _totals(self, index: int) -> Memory:
        """The buffers after the program's results have a row for each chunk's total of each sum."""
        parts = self.plan.program.result_parts
        shape, dtype = self.plan.totals[index]
        return self._buffer(True, parts[-1][0] + 1 + index, None, shape, dtype)

    def _buffer(
        self, is_result: bool, index: int, half: int | None, shape: tuple[int, ...], dtype: np.dtype
    ) -> Memory:
        code = self.code
        pointer = code.at(code.data(self.frame, is_result, index), stored_type(dtype), half or 0)
        strides = dense_strides(shape, 1 if half is None else 2)
        return Memory(code, shape, dtype, pointer, strides, buffer=Buffer() if is_result else None)


def _clear(memory: Memory) -> None:
    zero = Registers(memory.code, (), memory.dtype, [constant(memory.dtype, 0)])
    loops.fill(memory, zero.view(memory.shape, ()))


def _adder(like: Array) -> Callable[[Any, Any], Any]:
    code = like.code
    return functools.partial(code.fadd, flags=("contract",)) if like.dtype.kind == "f" else code.add


def _plus(total: Memory, share: Array, mask: Any = None) -> Array:
    code, zero, add = total.code, constant(total.dtype, 0), _adder(total)

    def at(index: Index) -> Sequence[Any]:
        terms, count = share.at(index), len(index.points)
        if mask is not None:
            terms = code.map(code.select, [mask] * count, terms, [zero] * count)
        return code.map(add, total.at(index), terms)

    return Computed(total.shape, total.dtype, at, [total, share])


def _over_lanes(memory: Memory, dtype: np.dtype) -> Array:
    """`memory` in another dtype, with the shares of its lanes added up."""
    code = memory.code
    convert, add = arithmetic.converter(code, memory.dtype, dtype), _adder(memory)

    def total(element: Any) -> Any:
        if code.lanes == 1 or not is_vector(element):
            return element
        terms = [code.extract_element(element, INT32(lane)) for lane in range(code.lanes)]
        while len(terms) > 1:
            terms = [*terms[2:], add(terms[0], terms[1])]
        return terms[0]

    def at(index: Index) -> Sequence[Any]:
        return list(map(total, code.map(convert, memory.at(index))))

    return Computed(memory.shape, dtype, at, [memory])


def _optimized(module: Any) -> Any:
    calls = collections.Counter(
        step.callee for function in module.functions for block in function.blocks
        for step in block.instructions if isinstance(step, ir.CallInstr)
    )  # fmt: skip
    for function in module.functions:
        if not function.is_declaration and function.name != "handler":
            function.linkage = "internal"
        if "alwaysinline" in function.attributes and (
            calls[function] > _MOST_INLINED or "huge" in function.name
        ):
            function.attributes.discard("alwaysinline")
            function.attributes.add("noinline")
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    machine = loader.target_machine()
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    # The code is in vectors and unrolled already.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(parsed, builder)
    return parsed
