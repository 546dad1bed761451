"""The route of `lax.top_k`, which `jnp.partition` and `argpartition` come to."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..shared.rows import NUMBERS, is_plain
from ..sorting.definition import ends_rows
from .definition import top_k_along


def _reversed(site: Any) -> Any:
    """The operand of an equation that reverses the order of all numbers, or `None`."""
    if site is None or site.primitive != ("neg" if site.results[0].dtype.kind == "f" else "not"):
        return None
    return site.operands[0]


def _other_end(site: Any) -> Any:
    """If a `top_k` is the first half of `jnp.partition`, its result and its operand."""
    x, back = _reversed(site.operands[0].producer), site.results[0].sole_reader
    join = back.results[0].sole_reader if x and _reversed(back) else None
    if not (join and join.primitive == "concatenate" and len(join.operands) == 2):
        return None
    (lesser, greater), axis = join.operands, site.params["axis"]
    other = greater.producer
    if not (other and other.primitive == "top_k" and lesser is back.results[0]):
        return None
    is_alike = other.operands[0] is x and other.params["axis"] == join.params["dimension"] == axis
    is_whole = join.results[0].shape == x.shape and greater is other.results[0]
    return (join.results[0], x) if is_alike and is_whole else None


def _ends(x: jax.Array, least: int, size: int, axis: int) -> jax.Array:
    return jnp.moveaxis(ends_rows(jnp.moveaxis(x, axis, -1), least, size), -1, axis)


@jd.route(jax.lax.top_k_p, platform="cpu")
def _(x: jax.Array, *, k: int, axis: int, site: Any, is_stable: bool = True, **_: Any) -> Any:
    values, indices = site.results
    if not indices.is_used and x.dtype in NUMBERS:
        if found := _other_end(site):
            return {found[0]: _ends(found[1].array, k, x.shape[axis], axis)}
        if 16 * k > x.shape[axis]:
            # For much of a row, sorting it without its positions is faster than a threshold.
            return {values: _ends(x, 0, k, axis)}
    return tuple(top_k_along(x, k, axis=axis)) if is_stable and is_plain(x) else NotImplemented
