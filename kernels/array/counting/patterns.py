"""`jnp.nonzero` with a size, which `flatnonzero`, `where` and `argwhere` call."""

from typing import Any

import jax
import jax.numpy as jnp

from ..shared.rows import NUMBERS, flattened, sizes_like
from .definition import TESTS, nonzero, passing_rows

_MASK, _FILL = jax.ShapeDtypeStruct((7,), bool), jax.ShapeDtypeStruct((), jnp.int32)


def _listed(x: Any, size: int, match: Any, fill_value: Any = None) -> Any:
    """It takes in a comparison with a number, if the array that is compared is there anyway."""
    mask, arguments = match.value("x"), (x.astype(jnp.uint8), jnp.uint8(0), "ne")
    site = mask.producer if mask.shape == x.shape else None
    if site and site.primitive == "reshape" and site.params["dimensions"] is None:
        site = site.operands[0].producer
    if site and site.primitive in TESTS:
        values, bound = site.operands
        is_stored = not (values.producer and values.sole_reader)
        if is_stored and not bound.shape and values.dtype in NUMBERS:
            arguments = flattened(values.array), bound.array, site.primitive
    positions, count = passing_rows(*arguments, size)
    if fill_value is None:
        return positions
    return jnp.where(jnp.arange(size) < count, positions, fill_value)


@nonzero.register_pattern(example=[_MASK], options=sizes_like, replacement=_listed)
def _(x: Any, size: int) -> Any:
    return jnp.nonzero(x, size=size)[0]


def _filled(x: Any, fill_value: Any, size: int, match: Any) -> Any:
    return _listed(x, size, match, None if match.value("fill_value").number == 0 else fill_value)


@nonzero.register_pattern(example=[_MASK, _FILL], options=sizes_like, replacement=_filled)
def _(x: Any, fill_value: Any, size: int) -> Any:
    return jnp.nonzero(x, size=size, fill_value=fill_value)[0]


def _flat_positions(x: Any, size: int, match: Any) -> Any:
    return _listed(x, size, match, x.size)


# With several axes, their indices are worked out from these, as JAX 0.10 and 0.12 write them.
@nonzero.register_pattern(example=[_MASK], options=sizes_like, replacement=_flat_positions)
def _(x: Any, size: int) -> Any:
    return jnp.bincount(x.cumsum(), length=size).cumsum()


@nonzero.register_pattern(example=[_MASK], options=sizes_like, replacement=_flat_positions)
def _(x: Any, size: int) -> Any:
    return jnp.zeros(size, int).at[x.cumsum()].add(1, mode="drop").cumsum()
