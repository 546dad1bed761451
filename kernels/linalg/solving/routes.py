"""Routes of a lone factorization or substitution. `jd.accelerate` compiles the others whole."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..lanes import is_among_many
from .definition import cholesky, triangular_solve


@jd.route("cholesky", platform="cpu")
def _(a: jax.Array, *, site: Any, **_: Any) -> Any:
    if a.ndim < 3 or a.dtype not in ("float32", "float64") or is_among_many(site):
        return NotImplemented
    return cholesky(jnp.where(jnp.tri(a.shape[-1], dtype=bool), a, a.mT))


@jd.route("triangular_solve", platform="cpu")
def _(
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    site: Any,
    **_: Any,
) -> Any:
    if a.ndim < 3 or a.dtype not in ("float32", "float64") or is_among_many(site):
        return NotImplemented
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    x = triangular_solve(a, b if left_side else b.mT, lower=lower, unit_diagonal=unit_diagonal)
    return x if left_side else x.mT
