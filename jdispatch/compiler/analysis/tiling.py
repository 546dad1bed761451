"""Chooses how a program's batch is cut into tiles, and cuts it.

A tile is either one item, whose own elements fill the vectors, or as many items as there are
lanes, each of which then runs the scalar program.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jdispatch.compiler.analysis import axes as batch_axes
from jdispatch.compiler.analysis import costs, sums
from jdispatch.compiler.analysis.axes import BatchAxis
from jdispatch.compiler.graph import Block, Program, Value, needed

_MOST_AXES = 4
_MOST_CHUNKS = 64
# Each of the rounds of a hash waits for the last, so it takes this many vectors to fill the time.
_ROUNDS, _INTERLEAVED = 20, 4
# Each chunk keeps its own totals, and adding them up must stay a small part of the work.
_STEPS_A_SUMMED_ELEMENT = 100


@dataclasses.dataclass(frozen=True)
class Cut:
    axes: tuple[BatchAxis, ...]
    """Outermost first. If there are several `lanes`, they run along the last."""
    lanes: int
    division: sums.Division

    @property
    def counts(self) -> list[int]:
        """How many tiles there are along each axis. A last one that is not full overlaps."""
        sizes = [axis.size for axis in self.axes]
        return [*sizes[:-1], *(-(-size // self.lanes) for size in sizes[-1:])]

    @property
    def tiles(self) -> int:
        return math.prod(self.counts)

    @property
    def items(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def varies(self, value: Value) -> bool:
        return self.lanes > 1 and self.division.varies(value, self.axes[-1])

    def shape(self, value: Value) -> tuple[int, ...]:
        """The shape of one item's part of `value`."""
        cut = [axis.positions.get(value) for axis in self.axes]
        return tuple(1 if axis in cut else size for axis, size in enumerate(value.shape))


@dataclasses.dataclass(frozen=True)
class Plan:
    program: Program
    cut: Cut
    estimate: costs.Estimate
    chunks: int
    """How many runs of tiles the threads share."""
    shapes: dict[Value, tuple[int, ...]]
    """The whole shapes of the parameters, tables and results."""
    prologue: Block
    """What each chunk computes before its tiles."""
    tile: Block
    """Its results are those numbered in `tiled_results`, then a share of each of `sums`."""
    tiled_results: list[int]
    sums: list[Value]
    epilogue: Block
    """The other results, from the parameters and the finished sums."""

    def interleaves(self, width: int) -> bool:
        """Whether it hashes several vectors side by side, each of which must keep pace."""
        sizes = (x.size * (self.cut.lanes if x.varies else 1) for x in _hashed(self.tile))
        return max(sizes, default=0) == _INTERLEAVED * width

    @property
    def totals(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of the array that holds each chunk's total, for each sum."""
        wide = np.dtype(np.float64)
        return [
            ((self.chunks, *x.shape), wide if x.dtype.kind == "f" else x.dtype) for x in self.sums
        ]


def plan(program: Program, width: int, finest: bool = False) -> Plan:
    """The fastest plan for vectors of `width` lanes, or the one with the most items if `finest`.

    The shapes in `program` become a tile's.
    """
    estimates = [(cut, costs.estimate(program, cut, width)) for cut in _cuts(program, width)]
    if not any(op.name == "while" for op in program.main.walk()):
        # The estimates count instructions, and not the time that a hash waits for them.
        estimates = [x for x in estimates if x[0].lanes == _INTERLEAVED * width] or estimates
    cut, estimate = min(estimates, key=lambda x: (-x[0].items * finest, x[1].time))
    main, division = program.main, cut.division
    shapes = {value: value.shape for value in (*main.parameters, *program.tables, *main.results)}

    tile = sums.count_once(division.tiled, division)
    tiled_results = [i for i, value in enumerate(main.results) if division.has[value]]
    tile.results = [main.results[i] for i in tiled_results]
    tile.results += [sums.as_share(tile, x, frozenset(cut.axes), division) for x in division.sums]
    tile.ops = needed(tile.ops, tile.results)
    made = (
        x
        for op in tile.walk()
        for x in (*op.results, *(p for b in op.blocks for p in b.parameters))
    )
    for value in dict.fromkeys((*shapes, *made)):
        value.varies, value.shape = cut.varies(value), cut.shape(value)

    computed = {value for op in division.shared for value in op.results}
    early = [value for value in tile.captured() if value in computed]
    late = [value for i, value in enumerate(main.results) if i not in tiled_results]
    prologue, epilogue = (Block([], needed(division.shared, x), x) for x in (early, late))
    summed = _STEPS_A_SUMMED_ELEMENT * sum(value.size for value in division.sums)
    worthwhile = min(estimate.steps / costs.STEPS_A_CHUNK, max(2, estimate.steps / max(summed, 1)))
    chunks = max(1, min(cut.tiles, _MOST_CHUNKS, int(worthwhile)))
    return Plan(
        program,
        cut,
        estimate,
        chunks,
        shapes,
        prologue,
        tile,
        tiled_results,
        division.sums,
        epilogue,
    )


def _cuts(program: Program, width: int) -> Iterator[Cut]:
    whole = sums.divide(program, ())
    assert whole is not None
    yield Cut((), 1, whole)
    found = batch_axes.find(program)[:_MOST_AXES]
    hashes = _hashed(program.main)
    for number in range(1, 2 ** len(found)):
        chosen = [axis for bit, axis in enumerate(found) if number >> bit & 1]
        if (division := sums.divide(program, chosen)) is None:
            continue
        chosen = _in_memory_order(program, chosen)
        yield Cut(tuple(chosen), 1, division)
        for axis in chosen:
            order = (*(other for other in chosen if other is not axis), axis)
            # Two vectors at a time hide each other's latency.
            for lanes in {min(axis.size, width), min(axis.size, 2 * width)}:
                yield Cut(order, lanes, division)
            cut = Cut(order, _INTERLEAVED * width, division)
            if axis.size >= cut.lanes and any(
                cut.varies(x) and max(cut.shape(x)) == 1 for x in hashes
            ):
                yield cut


def _hashed(block: Block) -> list[Value]:
    """The states of its random generators."""
    found = [op.result for op in block.walk() if op.name == "xor" and op.result.dtype == np.uint32]
    return found if len(found) >= _ROUNDS else []


def _in_memory_order(program: Program, axes: Sequence[BatchAxis]) -> list[BatchAxis]:
    largest = max((*program.main.parameters, *program.main.results), key=lambda value: value.size)
    return sorted(axes, key=lambda axis: axis.positions.get(largest, -1))
