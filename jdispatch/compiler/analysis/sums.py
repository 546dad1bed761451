"""Decides whether a program can run a tile of its batch at a time, though it sums over the batch.

Such a sum is left out of the tile, which then holds its own *share* of the result. Shares can be
added, moved about, scaled and carried by loops, as the gradient of a shared parameter is. They are
added up once all tiles are done, and whatever else reads them runs after that.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from jdispatch.compiler.analysis.axes import BatchAxis, carried
from jdispatch.compiler.graph import Block, Op, Program, Value

Axes = frozenset[BatchAxis]
_NONE: Axes = frozenset()
# Operations that are linear in these operands taken together. `None` is all of them.
_LINEAR = {
    "add": None, "subtract": None, "negate": None, "view": None, "reshape": None, "assemble": None,
    "select": (1, 2), "dynamic_slice": (0,), "gather": (0,), "dynamic_update_slice": (0, 1),
}  # fmt: skip


class _Mixes(Exception):
    """A tile would need more of a sum than its own share."""


@dataclasses.dataclass
class Division:
    """The operations of a program's main block, by when they run."""

    has: dict[Value, Axes]
    """The batch axes of each value."""
    shares: dict[Value, Axes]
    """The batch axes that each value has yet to be summed over."""
    shared: list[Op]
    """Those that are the same for every tile, and those that follow the sums."""
    tiled: list[Op]
    sums: list[Value]

    def varies(self, value: Value, axis: BatchAxis) -> bool:
        return axis in self.has[value] or axis in self.shares[value]


def divide(program: Program, axes: Sequence[BatchAxis]) -> Division | None:
    """`None` if the program can't be cut along all of `axes`."""
    has: dict[Value, Axes] = collections.defaultdict(frozenset)
    for axis in axes:
        for value in axis.positions:
            has[value] |= {axis}
    division = Division(has, collections.defaultdict(frozenset), [], [], [])
    late: set[Value] = set()
    try:
        for op in program.main.ops:
            inside = [op, *(inner for block in op.blocks for inner in block.walk())]
            if not any(has[x] for step in inside for x in (*step.operands, *step.results)):
                division.shared.append(op)
                late.update(op.results if not late.isdisjoint(op.uses) else ())
                continue
            if not late.isdisjoint(op.uses):
                return None
            _infer(op, division)
            division.tiled.append(op)
            finished = [value for value in op.results if not has[value]]
            # A count of steps, say, comes out alike in each tile, but no tile is meant to store it.
            late.update(value for value in finished if division.shares[value])
            division.sums += finished
    except _Mixes:
        return None
    read_later = {*program.main.results, *(x for op in division.shared for x in op.uses)}
    division.sums = [value for value in division.sums if value in read_later]
    everything = frozenset(axes)
    fits = all(has[x] in (_NONE, everything) for x in program.main.results)
    return division if fits and all(division.shares[x] for x in division.sums) else None


def _infer(op: Op, division: Division) -> None:
    shares = division.shares
    if op.name in ("while", "case"):
        while True:
            for block in op.blocks:
                for inner in block.ops:
                    _infer(inner, division)
            before = [shares[result] for result in op.results]
            for alike in carried(op):
                shares[alike[0]] = _union(shares[value] for value in alike)
                if op.name == "while":
                    shares[alike[-1]] = shares[alike[0]]
            known = [shares[result] for result in op.results]
            if op.name == "case" or known == before:
                break
        if shares[op.blocks[0].results[0] if op.name == "while" else op.operands[0]]:
            raise _Mixes
        return
    found = _union(shares[value] for value in op.uses)
    if op.name == "reduce" and op.attributes["is_sum"]:
        found |= division.has[op.operands[0]] - division.has[op.result]
    elif found:
        holders = [place for place, value in enumerate(op.uses) if shares[value]]
        is_divided = op.name == "divide" and holders == [0] and op.result.dtype.kind == "f"
        is_scaled = is_divided or (op.name == "multiply" and len(holders) == 1)
        if not is_scaled and not set(holders) <= set(_linear_places(op)):
            raise _Mixes
    for result in op.results:
        if found & division.has[result]:
            raise _Mixes
        shares[result] = found


def _linear_places(op: Op) -> Sequence[int]:
    return _LINEAR.get(op.name, ()) or (range(len(op.operands)) if op.name in _LINEAR else ())


def _union(sets: Iterable[Axes]) -> Axes:
    return _NONE.union(*sets)


def count_once(ops: Sequence[Op], division: Division) -> Block:
    """`ops`, with each term that is added to a share counted for the first item alone."""
    block = Block()
    for op in ops:
        wanted = [division.shares[result] for result in op.results]
        operands, blocks = list(op.operands), op.blocks
        if op.name in ("while", "case"):
            blocks = []
            for source in op.blocks:
                inner = count_once(source.ops, division)
                inner.parameters, inner.results = source.parameters, source.results
                if op.name == "case" or blocks:
                    inner.results = [
                        as_share(inner, *x, division) for x in zip(source.results, wanted)
                    ]
                blocks.append(inner)
            if op.name == "while":
                operands = [as_share(block, *pair, division) for pair in zip(operands, wanted)]
        elif any(wanted):
            for place in _linear_places(op):
                operands[place] = as_share(block, operands[place], wanted[0], division)
        block.ops.append(Op(op.name, operands, op.results, op.attributes, blocks))
    return block


def as_share(block: Block, value: Value, axes: Axes, division: Division) -> Value:
    if not (missing := axes - division.shares[value]):
        return value
    result = block.add("once", [value], value.like(), axes=missing)
    division.shares[result], division.has[result] = axes, division.has[value]
    for axis in division.has[value]:
        axis.positions[result] = axis.positions[value]
    return result
