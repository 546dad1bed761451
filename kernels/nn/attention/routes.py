"""The route of a scatter that writes a few rows into a large array, as a step of decoding does.

XLA writes in place only if nothing else is fused with the write, and never in bfloat16. Otherwise
it copies the whole array, up to four times.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import jdispatch as jd

from .cache import write_cache

_LEAST_ELEMENTS = 1 << 14
_LEAST_WIDTH = 16


@jd.route(lax.scatter_p, platform="cpu")
def _(cache: Array, indices: Array, rows: Array, *, dimension_numbers: Any, **params: Any) -> Any:
    if indices.shape[1:] != (1,) or not jnp.issubdtype(cache.dtype, jnp.floating):
        return NotImplemented
    (axis,), count = dimension_numbers.scatter_dims_to_operand_dims, len(indices)
    others = tuple(other for other in range(cache.ndim) if other != axis)
    before, length, after = cache.shape[:axis], cache.shape[axis], cache.shape[axis + 1 :]
    is_plain = (
        dimension_numbers == lax.ScatterDimensionNumbers(others, (axis,), (axis,))
        and rows.shape == (*before, count, *after)
        and params["mode"] != lax.GatherScatterMode.CLIP
        and params["update_jaxpr"] is None
    )
    is_large = cache.size >= _LEAST_ELEMENTS and math.prod(after) >= _LEAST_WIDTH
    if not (is_plain and is_large and 4 * count <= length):
        return NotImplemented
    return write_cache.functional(cache, indices.ravel(), rows, axis)
