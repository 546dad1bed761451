"""The route of a product with batch axes."""

import math
from typing import Any

import jax

import jdispatch as jd

from ..lanes import LARGEST, is_among_many
from .definition import matmul

Array = jax.Array


def _as_matrices(x: Array, batch: Any, inner: Any) -> Array:
    """With the contracted axes last."""
    outer = [axis for axis in range(x.ndim) if axis not in (*batch, *inner)]
    sizes = (math.prod(x.shape[axis] for axis in axes) for axes in (outer, inner))
    return x.transpose(*batch, *outer, *inner).reshape(*(x.shape[axis] for axis in batch), *sizes)


@jd.route(jax.lax.dot_general_p, platform="cpu")
def _(a: Array, b: Array, *, dimension_numbers: Any, precision: Any, site: Any, **_: Any) -> Any:
    (inner_a, inner_b), (batch_a, batch_b) = dimension_numbers
    [result] = site.results
    is_plain = precision is None or isinstance(precision, tuple)
    is_float = a.dtype == b.dtype == result.dtype and a.dtype in ("float32", "float64")
    if not (batch_a and inner_a and is_plain and is_float):
        return NotImplemented
    left, right = _as_matrices(a, batch_a, inner_a), _as_matrices(b, batch_b, inner_b)
    if max(*left.shape[-2:], right.shape[-2]) > LARGEST or is_among_many(site):
        return NotImplemented
    return matmul(left, right.mT).reshape(result.shape)
