"""The route of a product with batch axes."""

import math
from typing import Any

import jax

import jdispatch as jd

from ..lanes import LARGEST
from .definition import matmul

Array = jax.Array
_FACTORIZATIONS = {"cholesky", "lu", "triangular_solve", "custom_linear_solve"}
_MANY_PRODUCTS = 8
_NEAR = 200


def _is_among_many(site: Any) -> bool:
    """Whether a product is part of more linear algebra, which is better compiled as a whole."""
    near, seen = [site], {site}
    for each in near:
        readers = (reader for value in each.results for reader in value.readers)
        for other in (*(value.producer for value in each.operands), *readers):
            if other and other not in seen and len(near) < _NEAR:
                seen.add(other)
                near.append(other)
    names = [each.primitive for each in near]
    return names.count("dot_general") >= _MANY_PRODUCTS or not _FACTORIZATIONS.isdisjoint(names)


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
    if max(*left.shape[-2:], right.shape[-2]) > LARGEST or _is_among_many(site):
        return NotImplemented
    return matmul(left, right.mT).reshape(result.shape)
