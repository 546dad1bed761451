"""What the blocks of one native function share, and how arrays move between them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jdispatch.compiler.analysis.axes import BatchAxis
from jdispatch.compiler.codegen import loops
from jdispatch.compiler.codegen.arrays import (
    Array,
    Memory,
    Registers,
)
from jdispatch.compiler.codegen.code import Code, Variable
from jdispatch.compiler.codegen.scratch import Scratch
from jdispatch.compiler.graph import Value

Place = Memory | Variable


@dataclasses.dataclass
class Function:
    code: Code
    scratch: Scratch
    positions: dict[BatchAxis, Any] = dataclasses.field(default_factory=dict)
    """Where along each batch axis the tile's items are."""

    def allocate(self, like: Value) -> Memory:
        return self.scratch.allocate(like.shape, like.dtype, like.varies and self.code.lanes > 1)

    def registers(self, like: Value | Array, elements: Sequence[Any]) -> Registers:
        return Registers(self.code, like.shape, like.dtype, elements)

    def stored(self, array: Array, like: Value) -> Array:
        """`array` as it is now, whatever is written later."""
        if array.size <= self.code.small:
            return self.registers(array, array.elements())
        memory = self.allocate(like)
        loops.fill(memory, array)
        return memory

    def assign(
        self, places: Sequence[Place], arrays: Sequence[Array], likes: Sequence[Value]
    ) -> None:
        """Stores each array in its place, as if all at once."""
        pending: list[list[Any]] = []
        for place, array, like in zip(places, arrays, likes):
            if isinstance(place, Variable):
                place.store(array.elements())
            elif not (
                isinstance(array, Memory) and array.is_whole and array.buffer is place.buffer
            ):
                pending.append([place, array, like])

        def is_safe(move: Any) -> bool:
            others = (array.reads for _, array, _ in (x for x in pending if x is not move))
            return not any(move[0].buffer in reads for reads in (move[1].scrambles, *others))

        while pending:
            if (move := next(filter(is_safe, pending), None)) is not None:
                loops.fill(move[0], move[1])
                pending.remove(move)
            else:
                move = next(x for x in pending if pending[0][0].buffer in x[1].reads)
                move[1] = self.stored(*move[1:])
