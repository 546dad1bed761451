"""`jnp.nonzero` of a vector with a size, which `flatnonzero` and `where` call."""

from typing import Any

import jax
import jax.numpy as jnp

from ..shared.rows import NUMBERS, flattened, sizes_like
from .definition import TESTS, nonzero, passing_rows


def _replacement(x: Any, size: int, match: Any) -> Any:
    """It takes in a comparison with a number, if the array that is compared is there anyway."""
    mask = match.value("x")
    site = mask.producer if mask.shape == x.shape else None
    if site and site.primitive == "reshape" and site.params["dimensions"] is None:
        site = site.operands[0].producer
    if site and site.primitive in TESTS:
        values, bound = site.operands
        is_stored = not (values.producer and values.sole_reader)
        if is_stored and not bound.shape and values.dtype in NUMBERS:
            return passing_rows(flattened(values.array), bound.array, site.primitive, size)[0]
    return nonzero(x, size)[0]


@nonzero.register_pattern(
    example=[jax.ShapeDtypeStruct((7,), bool)],
    options=sizes_like,
    replacement=_replacement,
)
def _(x: Any, size: int) -> Any:
    return jnp.nonzero(x, size=size)[0]
