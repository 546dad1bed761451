"""Splits a compiled program's batch between devices."""

import dataclasses
from collections.abc import Sequence

from jdispatch.compiler.analysis import axes as batch_axes
from jdispatch.compiler.analysis.tiling import Plan
from jdispatch.compiler.graph import Program, Value


def obstacle(plan: Plan) -> str | None:
    """Why each device can't run the program on its own part of the batch, if it can't."""
    program, has = plan.program, plan.cut.division.has
    if not plan.cut.axes or not any(has[value] for value in program.main.parameters):
        return "it has no batch axis to split between devices"
    for op in plan.tile.walk():
        counts = op.name == "iota" and any(
            a.positions.get(op.result) == op.attributes["axis"] for a in plan.cut.axes
        )
        if counts or op.name == "once" or any(has[x] and x in program.tables for x in op.operands):
            return "its items depend on their place in a batch that may be split between devices"
    shares = _shares(plan)
    if any(op.result not in shares for op in plan.epilogue.ops if not shares.isdisjoint(op.uses)):
        return "it computes with a sum over a batch that may be split between devices"
    return None


def _shares(plan: Plan) -> set[Value]:
    """The sums over the batch, as they are and rearranged."""
    found = set(plan.sums)
    for op in plan.epilogue.ops:
        if op.name in ("view", "reshape", "negate", "add") and found.issuperset(op.operands):
            found.add(op.result)
    return found


@dataclasses.dataclass(frozen=True)
class Batch:
    """A plan's batch axes, in the terms of `primitive.sharding.partition`."""

    plan: Plan

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.plan.cut.axes)

    @property
    def summed(self) -> tuple[int, ...]:
        program, shares = self.plan.program, _shares(self.plan)
        return tuple(
            i for (i, _), x in zip(program.result_parts, program.main.results) if x in shares
        )

    def spans(self, index: int, shape: Sequence[int]) -> list[int | None]:
        parts = self.plan.program.parts.items()
        return self._spans(next(value for value, part in parts if part[0] == index))

    def result_spans(self, index: int, shape: Sequence[int]) -> list[int | None]:
        parts = zip(self.plan.program.main.results, self.plan.program.result_parts)
        return self._spans(next(value for value, part in parts if part[0] == index))

    def _spans(self, value: Value) -> list[int | None]:
        found = {axis.positions.get(value): n for n, axis in enumerate(self.plan.cut.axes)}
        return [found.get(axis) for axis in range(len(value.shape))]


def resized(program: Program, shapes: Sequence[Sequence[int]]) -> Program:
    """Gives the program's batch axes the sizes that they have in operands of `shapes`."""
    for axis in batch_axes.find(program):
        given = (
            shapes[i][axis.positions[x]]
            for x, (i, _) in program.parts.items()
            if x in axis.positions
        )
        size = next(given, axis.size)
        for value, position in axis.positions.items():
            value.shape = (*value.shape[:position], size, *value.shape[position + 1 :])
    return program
