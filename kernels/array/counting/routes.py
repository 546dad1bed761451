"""The route of a scatter that counts, as in `jnp.bincount` and `histogram`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from .definition import bincount


@jd.route(jax.lax.scatter_add_p, platform="cpu")
def _(
    base: jax.Array,
    indices: jax.Array,
    terms: jax.Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    site: Any,
    **_: Any,
) -> Any:
    ones = site.operands[2].constant
    is_count = ones is not None and (ones == 1).all() and base.dtype.kind in "if"
    is_flat = (
        dimension_numbers == jax.lax.ScatterDimensionNumbers((), (0,), (0,)) and base.ndim == 1
    )
    # Fewer elements are not worth the pass over all the bins.
    is_many = max(base.size, 4096) <= indices.size < 2**31 and indices.dtype in ("int32", "int64")
    if not (is_count and is_flat and is_many and base.dtype.itemsize >= 4):
        return NotImplemented
    bins, length = indices.ravel(), len(base)
    if mode == jax.lax.GatherScatterMode.CLIP:
        bins = jnp.minimum(bins, length - 1)
    else:
        bins = jnp.where(bins < 0, length, bins)
    return base + bincount(bins, length).astype(base.dtype)
