"""The route of a lone Cholesky factorization. `jd.accelerate` compiles the other solvers itself."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..lanes import is_among_many
from .definition import cholesky


@jd.route("cholesky", platform="cpu")
def _(a: jax.Array, *, site: Any, **_: Any) -> Any:
    if a.ndim < 3 or a.dtype not in ("float32", "float64") or is_among_many(site):
        return NotImplemented
    return cholesky(jnp.where(jnp.tri(a.shape[-1], dtype=bool), a, a.mT))
