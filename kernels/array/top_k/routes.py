"""The route of `lax.top_k`, which `jnp.partition` and `argpartition` come to."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..shared.rows import NUMBERS, is_plain
from ..sorting.definition import sort
from .definition import top_k_along


def _greatest(x: jax.Array, k: int, axis: int) -> jax.Array:
    def ordered(bits: jax.Array) -> jax.Array:
        """As `top_k` orders the numbers with these bits. It is its own inverse."""
        is_reversed = (bits < 0) & (x.dtype.kind == "f")
        return jnp.where(is_reversed, bits ^ jnp.iinfo(bits.dtype).max, bits)

    keys = sort(~ordered(x.view(f"int{8 * x.dtype.itemsize}")), axis)
    return ordered(~jax.lax.slice_in_dim(keys, 0, k, axis=axis)).view(x.dtype)


@jd.route(jax.lax.top_k_p, platform="cpu")
def _(x: jax.Array, *, k: int, axis: int, site: Any, is_stable: bool = True, **_: Any) -> Any:
    values, indices = site.results
    if not indices.is_used and x.dtype in NUMBERS and 8 * k > x.shape[axis] >= 32:
        # For much of a row, sorting it without its positions is faster than a threshold.
        return {values: _greatest(x, k, axis)}
    return tuple(top_k_along(x, k, axis=axis)) if is_stable and is_plain(x) else NotImplemented
