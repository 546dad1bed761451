"""Emits a block's operations in turn, and keeps track of where each live array is."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jdispatch.compiler.analysis import scheduling
from jdispatch.compiler.analysis.costs import FEW
from jdispatch.compiler.codegen import arithmetic, indexing, loops
from jdispatch.compiler.codegen.arrays import (
    Array,
    Buffer,
    Computed,
    Index,
    Memory,
    assembled,
)
from jdispatch.compiler.codegen.code import Code, Variable, constant, is_vector
from jdispatch.compiler.codegen.function import Function, Place
from jdispatch.compiler.graph import Block, Op, Value
from jdispatch.foreign.llvm.builder import WORD

_INT64 = np.dtype(np.int64)
_DEEPEST = 48
_MOST_BOXES = 9


def run(
    function: Function, block: Block, given: Mapping[Value, Array],
    writable: Iterable[Buffer | None] = (), homes: Mapping[Value, Memory] | None = None,
) -> list[Array]:  # fmt: skip
    """Emits `block`. It may overwrite `writable`, and may put each result in its home."""
    ops = scheduling.ordered(block)
    last = {value: op for op in ops for value in op.uses} | dict.fromkeys(block.results)
    arrays = {value: given[value] for value in last if value in given}
    homes = _passed_back(ops, homes or {})
    emitter = _Emitter(function, arrays, last, scheduling.fused(block, ops), set(writable), homes)
    for op in ops:
        found = (
            emitter.elementwise(op) if op.is_elementwise else getattr(emitter, f"{op.name}_")(op)
        )
        arrays.update(zip(op.results, [found] if isinstance(found, Array) else found))
        for value in (*op.uses, *op.results):
            if last.get(value, op) is op:
                arrays.pop(value, None)
    return [arrays[value] for value in block.results]


def _passed_back(ops: Sequence[Op], homes: Mapping[Value, Memory]) -> dict[Value, Memory]:
    """An array that only changes its shape on the way to a home can be made there."""
    found = dict(homes)
    for op in reversed(ops):
        if op.name in ("view", "reshape") and op.result in found:
            [source], order = op.operands, op.attributes.get("axes", ())
            moved = [along for along, size in zip(order, source.shape) if size > 1]
            is_whole = all(axis is not None and step == 1 for axis, _, step in moved)
            is_same = source.size == op.result.size and is_whole and moved == sorted(moved)
            if is_same and (home := found[op.result].reshaped(source.shape)):
                found.setdefault(source, home)
    return found


@dataclasses.dataclass
class _Emitter:
    """A method `x_(op)` gives the results of the operation `x`."""

    function: Function
    arrays: dict[Value, Array]
    """Those that are still to be read."""
    last: Mapping[Value, Op | None]
    fused: set[Value]
    writable: Any
    homes: Mapping[Value, Memory]

    def __post_init__(self) -> None:
        self.code = self.function.code
        # Holding a buffer would keep its memory from being used again.
        self.writable = weakref.WeakSet(self.writable)

    def operands(self, op: Op) -> list[Array]:
        return [self.arrays[value] for value in op.operands]

    def seamless(self, op: Op) -> list[Array]:
        pairs = zip(self.operands(op), op.operands)
        return [self.function.stored(array, x) if array.seams else array for array, x in pairs]

    def new(self, like: Value) -> Memory:
        memory = self.homes.get(like) or self.function.allocate(like)
        self.writable.add(memory.buffer)
        return memory

    def copied(self, array: Array, like: Value) -> Memory:
        memory = self.new(like)
        loops.fill(memory, array)
        return memory

    def settled(self, op: Op, array: Array) -> Array:
        """The result of `op` in the form that suits its size and its readers."""
        if op.attributes.get("is_deferred"):
            return array
        if array.size <= self.code.small:
            return self.function.registers(array, array.elements())
        if array.depth < _DEEPEST and (array.is_cheap or op.result in self.fused):
            return array
        return self.copied(array, op.result)

    def claim(self, op: Op, value: Value, like: Value) -> Memory | None:
        """The memory of `value` to overwrite, if nothing after `op` needs it."""
        array = self.arrays[value]
        if not (isinstance(array, Memory) and array.is_whole and array.buffer in self.writable):
            return None
        is_free = self.last[value] is op and op.uses.count(value) == 1
        if not is_free or bool(array.lane_stride) != like.varies:
            return None
        readers = [
            x for x, other in self.arrays.items() if array.buffer in other.reads and x is not value
        ]
        if sum(reader.size for reader in readers) >= array.size:
            return None
        for reader in readers:
            self.arrays[reader] = self.function.stored(self.arrays[reader], reader)
        return array

    def taken(self, op: Op, value: Value, like: Value) -> Memory:
        """Memory to overwrite that starts as `value`."""
        if isinstance(self.arrays[value], _Empty):
            return self.new(like)
        return self.claim(op, value, like) or self.copied(self.arrays[value], like)

    def elementwise(self, op: Op) -> Array:
        operands, code = self.operands(op), self.code
        if op.result.size <= code.small and not op.attributes:
            columns = [operand.elements() for operand in operands]
            return self.function.registers(op.result, arithmetic.apply(code, op, columns))
        if loops.boxes(operands) > _MOST_BOXES:
            operands = self.seamless(op)

        def at(index: Index) -> Sequence[Any]:
            return arithmetic.apply(code, op, [operand.at(index) for operand in operands])

        return self.settled(op, Computed(op.result.shape, op.result.dtype, at, operands))

    def constant_(self, op: Op) -> Array:
        return self.function.registers(
            op.result, [constant(op.result.dtype, op.attributes["number"])]
        )

    def empty_(self, op: Op) -> Array:
        return _Empty(self.code, op.result.shape, op.result.dtype)

    def iota_(self, op: Op) -> Array:
        code, axis, result = self.code, op.attributes["axis"], op.result
        places = self.function.positions.items()
        start = next((at for batch, at in places if batch.positions.get(result) == axis), None)
        # Counting in the result's own width fills whole vectors.
        narrow = result.dtype if result.dtype.kind in "iu" else _INT64
        count, convert = (
            arithmetic.converter(code, *x) for x in ((_INT64, narrow), (narrow, result.dtype))
        )

        def at(index: Index) -> Sequence[Any]:
            base = count(code.plus(index.base[axis], start) or WORD(0))
            numbers = {point[axis]: None for point in index.points}
            steps = [constant(narrow, np.array(n).astype(narrow)) for n in numbers]
            found = dict(
                zip(
                    numbers,
                    code.map(lambda *xs: convert(code.add(*xs)), [base] * len(steps), steps),
                )
            )
            return [found[point[axis]] for point in index.points]

        nothing = _Empty(code, (), result.dtype)
        return self.settled(op, Computed(result.shape, result.dtype, at, [nothing], is_cheap=True))

    def view_(self, op: Op) -> Array:
        [operand] = self.seamless(op) if op.attributes.get("is_deferred") else self.operands(op)
        if isinstance(operand, _Empty):
            return self.empty_(op)
        return self.settled(op, operand.view(op.result.shape, op.attributes["axes"]))

    def reshape_(self, op: Op) -> Array:
        [operand], result = self.operands(op), op.result
        if result.size <= self.code.small:
            return self.function.registers(result, operand.elements())
        if isinstance(operand, Memory) and (same := operand.reshaped(result.shape)):
            return same
        memory = self.new(result)
        if (target := memory.reshaped(operand.shape)) is None:
            memory = self.function.allocate(result)
            target = memory.reshaped(operand.shape)
        assert target is not None
        loops.fill(target, operand)
        return memory

    def assemble_(self, op: Op) -> Array:
        result, pieces = op.result, list(zip(self.operands(op), op.attributes["places"]))
        pieces = [(piece, place) for piece, place in pieces if piece.size]
        is_dense = all(along.step == 1 for _, place in pieces for along in place)
        if is_dense:
            starts = [tuple(along.start for along in place) for _, place in pieces]
            whole = assembled(result.shape, [piece for piece, _ in pieces], starts)
            is_simple = result in self.fused and loops.boxes([whole]) <= _MOST_BOXES
            if is_simple or result.size <= self.code.small:
                return self.settled(op, whole)
        memory = self.new(result)
        for piece, place in pieces:
            loops.fill(memory.view(piece.shape, place), piece)
        return self.settled(op, memory)

    def once_(self, op: Op) -> Array:
        [operand], code, result = self.operands(op), self.code, op.result
        position = functools.reduce(
            code.plus, (self.function.positions[a] for a in op.attributes["axes"])
        )
        is_first, zero = (
            code.icmp_signed("==", position, position.type(None)),
            constant(result.dtype, 0),
        )

        def at(index: Index) -> Sequence[Any]:
            count = len(index.points)
            return code.map(code.select, [is_first] * count, operand.at(index), [zero] * count)

        return self.settled(op, Computed(result.shape, result.dtype, at, [operand]))

    def _combination(self, op: Op) -> Callable[..., Any]:
        outside = {value: self.arrays[value].elements()[0] for value in op.captured}
        return lambda a, b: arithmetic.run(self.code, op.blocks[0], [*a, *b], outside)

    def reduce_(self, op: Op) -> Sequence[Array]:
        count, operands, attributes = len(op.results), self.seamless(op), op.attributes
        starts = [operand.elements()[0] for operand in operands[count:]]
        reduction = loops.Reduction(
            operands[:count], starts, attributes["axes"], self._combination(op),
            attributes["is_sum"], op.result.varies,
        )  # fmt: skip
        if reduction.extents == op.result.shape and op.result.size <= self.code.small:
            index = Index((None,) * len(reduction.shape), loops.grid(reduction.shape))
            return list(map(self.function.registers, op.results, reduction.at(index)))
        targets = list(map(self.new, op.results))
        reduction.store(targets)
        return [self.settled(op, target) for target in targets]

    def any_(self, op: Op) -> Array:
        [flags], code = self.operands(op), self.code
        reduction = loops.Reduction.of(
            flags, range(len(flags.shape)), code.or_, op.operands[0].varies
        )
        [[found]] = reduction.at(Index((), ((),)))
        if is_vector(found):
            bits = code.bitcast(found, ir.IntType(code.lanes))
            found = code.icmp_unsigned("!=", bits, bits.type(0))
        return self.function.registers(op.result, [found])

    def dynamic_slice_(self, op: Op) -> Array:
        operand, *starts = self.operands(op)
        return self.settled(op, indexing.window(operand, op.result.shape, starts))

    def dynamic_update_slice_(self, op: Op) -> Array:
        memory = self.taken(op, op.operands[0], op.result)
        _, update, *starts = self.operands(op)
        loops.fill(indexing.window(memory, update.shape, starts), update)
        return memory

    def gather_(self, op: Op) -> Array:
        return self.settled(op, indexing.gather(op, *self.operands(op)))

    def scatter_(self, op: Op) -> Array:
        memory = self.taken(op, op.operands[0], op.result)
        _, indices, updates = self.operands(op)
        indexing.scatter(op, memory, indices, updates, self._combination(op))
        return memory

    def _variable(self, like: Value) -> Variable:
        return Variable(self.code, like.dtype, like.size, like.varies)

    def _read(self, places: Sequence[Place], likes: Sequence[Value]) -> list[Array]:
        pairs = zip(places, likes)
        return [
            p if isinstance(p, Memory) else self.function.registers(x, p.load()) for p, x in pairs
        ]

    def while_(self, op: Op) -> Sequence[Array]:
        code, function, (test, body) = self.code, self.function, op.blocks
        origins = scheduling.origins(body)
        places: list[Place] = []
        for start, result, parameter, origin in zip(
            op.operands, op.results, body.parameters, origins
        ):
            if result.size > (FEW if origin is parameter else code.small):
                places.append(self.taken(op, start, result))
            else:
                places.append(variable := self._variable(result))
                variable.store(self.arrays[start].elements())
        outside = {value: self.arrays[value] for value in op.captured}
        head, inside, after = (code.append_basic_block() for _ in range(3))
        code.branch(head)
        code.position_at_end(head)
        given = outside | dict(zip(body.parameters, self._read(places, op.results)))
        [goes_on] = run(function, test, given)
        code.cbranch(code.unpacked(goes_on.elements()[0]), inside, after)
        code.position_at_end(inside)
        buffers = [place.buffer for place in places if isinstance(place, Memory)]
        function.assign(places, run(function, body, given, buffers), op.results)
        code.branch(head)
        code.position_at_end(after)
        return self._read(places, op.results)

    def case_(self, op: Op) -> Sequence[Array]:
        code, function = self.code, self.function
        places: list[Place] = []
        claimed: dict[Value, Memory] = {}
        for result, *origins in zip(op.results, *map(scheduling.origins, op.blocks)):
            found = next((x for x in origins if x in op.captured and x not in claimed), None)
            if found and (memory := self.claim(op, found, result)):
                places.append(claimed.setdefault(found, memory))
            else:
                places.append(
                    self.new(result) if result.size > code.small else self._variable(result)
                )
        *branches, after = (code.append_basic_block() for _ in range(len(op.blocks) + 1))
        [number] = self.arrays[op.operands[0]].elements()
        number = code.unpacked(number)
        # A number out of range means the last branch.
        switch = code.switch(number, branches[-1])
        for index, (block, branch) in enumerate(zip(op.blocks, branches)):
            if branch is not branches[-1]:
                switch.add_case(number.type(index), branch)
            code.position_at_end(branch)
            arrays = run(
                function, block, self.arrays, [memory.buffer for memory in claimed.values()]
            )
            function.assign(places, arrays, op.results)
            code.branch(after)
        code.position_at_end(after)
        return self._read(places, op.results)


@dataclasses.dataclass(eq=False)
class _Empty(Array):
    """Not yet written. It reads as zeros."""

    code: Code
    shape: tuple[int, ...]
    dtype: np.dtype

    def at(self, index: Index) -> Sequence[Any]:
        return [constant(self.dtype, 0)] * len(index.points)
