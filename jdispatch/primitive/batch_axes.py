"""Which axes of a call's operands and results are batch axes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jdispatch.errors import ShapeError
from jdispatch.primitive.call import Call
from jdispatch.primitive.template import Template
from jdispatch.registry.traits import Batched
from jdispatch.schema import describe, message


@dataclasses.dataclass(frozen=True)
class BatchAxes:
    shape: tuple[Any, ...]
    """The batch axes of all operands, broadcast together."""
    ranks: tuple[int | None, ...]
    """For each operand, how many batch axes lead it; `None` if it is shared by the whole batch."""
    summed: tuple[int, ...] = ()
    """The results that are sums over the batch axes. All others start with `shape`."""

    def spans(self, index: int, shape: Sequence[Any]) -> list[int | None]:
        """For each axis of operand `index`, the batch axis that it spans in full, if any."""
        rank = self.ranks[index] or 0
        first = len(self.shape) - rank
        return [
            first + axis if axis < rank and size == self.shape[first + axis] else None
            for axis, size in enumerate(shape)
        ]

    def result_spans(self, index: int, shape: Sequence[Any]) -> list[int | None]:
        rank = 0 if index in self.summed else len(self.shape)
        return [axis if axis < rank else None for axis in range(len(shape))]


def batch_axes(
    call: Call, operands: Sequence[Any], results: Template, result_types: Sequence[Any]
) -> BatchAxes | None:
    """The batch axes of a `Batched` or `Elementwise` call. Checks that its results have them."""
    schema = call.schema
    trait = call.entry.read().trait(Batched)
    if trait is None:
        return None
    cores = [trait.core_rank(schema, argument) for argument in schema.arguments]
    cores += [None] * (len(call.arguments.trees) - len(cores))
    ranks = tuple(
        None if (core := cores[owner]) is None else len(operand.shape) - core
        for owner, operand in zip(call.arguments.owners(), operands)
    )
    shapes = [x.shape[:rank] for x, rank in zip(operands, ranks) if rank is not None]
    if not shapes:
        return None
    try:
        shape = jax.lax.broadcast_shapes(*shapes)
    except ValueError:
        text = f"it is {trait}, but the batch axes {shapes} don't broadcast together"
        raise ShapeError(message(schema, text)) from None
    names = [result.name for result in schema.functional_returns] or [""]
    summed = tuple(i for i, owner in enumerate(results.owners()) if names[owner] in trait.summed)
    for index, result in enumerate(result_types):
        if index not in summed and result.shape[: len(shape)] != shape:
            text = f"it is {trait}, but its result {describe(result)} lacks the batch axes {shape}"
            raise ShapeError(message(schema, text))
    return BatchAxes(shape, ranks, summed)
