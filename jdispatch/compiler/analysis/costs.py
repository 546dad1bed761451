"""Estimates what a program costs under one way to cut it, in vector instructions."""

import dataclasses
import math
from typing import TYPE_CHECKING

from jdispatch.compiler.analysis import scheduling
from jdispatch.compiler.graph import UPDATES, Block, Op, Program, Value

if TYPE_CHECKING:
    from jdispatch.compiler.analysis.tiling import Cut

FEW = 4
"""Arrays of at most so many elements are handled as scalars, which spares them shuffles."""
COSTLY = frozenset({
    "atan2", "cbrt", "cosine", "divide", "exp2", "exponential", "exponential_minus_one", "log",
    "log2", "log_plus_one", "power", "rsqrt", "sine", "sqrt", "tan", "tanh",
})  # fmt: skip
UNKNOWN_TRIPS = 32
STEPS_A_CHUNK = 10_000
"""Fewer are over before another thread has woken up."""
_FREE = frozenset({"constant", "empty", "reshape", "view", "once"})
_THREADS = 2
# A few arrays of this size fill the first cache.
_CACHED_ELEMENTS = 2048
# A loop's step takes about this long however little it does, since it waits for the last.
_LATENCY = 50


@dataclasses.dataclass
class Estimate:
    steps: float = 0
    """The work of all threads."""
    time: float = 0
    operations: float = 0
    """How many operations XLA would run, one after another."""
    largest: int = 0
    """The most elements that one operation computes or reads for one item."""
    largest_product: int = 0
    """The most multiplications in a matrix product for one item."""
    copied: int = 0
    """How many elements are copied from operands to results that are then updated in part."""


def estimate(program: Program, cut: "Cut", width: int) -> Estimate:
    counter = _Counter(cut, width)
    shared = counter.block(Block(ops=cut.division.shared), 1)
    tile = counter.block(Block(ops=cut.division.tiled), 1)
    ends = (*program.main.parameters, *program.main.results)
    tile += sum(counter.transfer(value) for value in ends if cut.division.has[value])
    shared += sum(value.size / width for value in ends if not cut.division.has[value])
    tile += sum(2 * counter.vectors(value) for value in cut.division.sums)
    found = counter.found
    found.copied = sum(x.size for x in scheduling.origins(program.main) if x in program.parts)
    found.steps = shared + tile * cut.tiles * bool(cut.axes)
    threads = _THREADS if found.steps >= _THREADS * STEPS_A_CHUNK else 1
    found.time = shared + (tile + 4) * math.ceil(cut.tiles / threads) * bool(cut.axes)
    return found


def _last(shape: tuple[int, ...]) -> int:
    """The axis along which neighbours in memory lie."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=0)


class _Counter:
    def __init__(self, cut: "Cut", width: int) -> None:
        self.cut, self.width, self.found = cut, width, Estimate()

    def size(self, value: Value) -> int:
        return math.prod(self.cut.shape(value)) if self.cut.axes else value.size

    def vectors(self, value: Value) -> float:
        size = self.size(value)
        if self.cut.lanes == 1:
            return size if size <= FEW else math.ceil(size / self.width)
        if not self.cut.varies(value):
            return size
        vectors = math.ceil(self.cut.lanes / self.width)
        # Twice the lanes leave half the registers.
        return size * vectors * (1 if vectors == 1 or size <= FEW else 1.2)

    def transfer(self, value: Value) -> float:
        """The cost of reading or writing a tile's part of a parameter or a result."""
        cut, shape = self.cut, self.cut.shape(value)
        last = _last(value.shape)
        if cut.lanes > 1:
            is_dense = cut.axes[-1].positions.get(value, last) == last
        else:
            is_dense = shape[last] > 1
        if not is_dense:
            is_transposed = (
                cut.lanes >= FEW and cut.lanes.bit_count() == 1 and math.prod(shape) >= FEW
            )
            return math.prod(shape) * cut.lanes * (0.5 if is_transposed else 2)
        # Each vector of a large item lies far from the next, where no prefetcher looks.
        return self.vectors(value) * (8 if cut.lanes > 1 and math.prod(shape) > FEW else 1)

    def is_strided(self, op: Op) -> bool:
        """Whether it moves the elements of an array in memory one by one."""
        source, target = map(self.cut.shape, (op.operands[-1], op.result))
        if min(math.prod(source), math.prod(target)) <= 2 * self.width:
            return False
        if op.name == "assemble":
            return source[_last(target)] < min(self.width, target[_last(target)])
        along = op.attributes["axes"][_last(source)]
        is_read = any(other.axis == _last(target) for other in op.attributes["axes"])
        is_dense = along.axis == _last(target) and along.step == 1
        return is_read and not is_dense and not op.attributes.get("is_deferred")

    def is_scattered(self, op: Op, slices: Value) -> bool:
        """Whether each lane of a gather or a scatter has an index of its own."""
        if self.cut.lanes > 1:
            return self.cut.varies(op.operands[1])
        shape = self.cut.shape(slices)
        return math.prod(shape) > FEW and _last(shape) not in op.attributes["window"].values()

    def block(self, block: Block, trips: float) -> float:
        return sum(self.op(op, trips) for op in block.ops)

    def op(self, op: Op, trips: float) -> float:
        if op.name == "while":
            count = UNKNOWN_TRIPS if op.attributes["trips"] is None else op.attributes["trips"]
            # A mapped loop runs for as long as the slowest of the items that run together.
            flags = (x.operands[0] for x in op.blocks[0].ops if x.name == "any")
            count *= 1 + sum(math.log2(self.size(x) * self.cut.lanes or 1) / 4 for x in flags)
            step = sum(self.block(block, trips * count) for block in op.blocks)
            return count * (step + _LATENCY)
        if op.name == "case":
            return max(self.block(block, trips) for block in op.blocks)
        if op.name in ("view", "assemble") and self.cut.lanes == 1 and self.is_strided(op):
            return self.size(op.result)
        if op.name in _FREE:
            return 0
        worked = op.operands[-1 if op.name == "scatter" else 1] if op.name in UPDATES else op.result
        worked = op.operands[0] if op.name == "reduce" else worked
        found, size, steps = self.found, self.size(worked), self.vectors(worked)
        found.operations += trips
        if op.attributes.get("is_deferred"):
            found.largest_product = max(found.largest_product, size)
            return 0
        found.largest = max(found.largest, self.size(op.result) if op.name == "reduce" else size)
        if size * (self.cut.lanes if self.cut.varies(op.result) else 1) > _CACHED_ELEMENTS:
            steps *= 2
        if op.name in ("gather", "scatter") and self.is_scattered(op, worked):
            return 3 * size * self.cut.lanes
        if op.name in ("reduce", "assemble") and self.cut.lanes == 1 and size > FEW:
            return steps + 4 * self.vectors(op.result) + 4
        return steps * (10 if op.name in COSTLY else 1)
