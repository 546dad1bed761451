"""The route of `jax.random.gamma`, which `beta`, `dirichlet`, `t` and others call."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..rejection import is_plain
from ..threefry.keys import are_default
from .definition import gamma


@jd.route("random_gamma", platform="cpu")
def _(keys: jax.Array, a: jax.Array, *, log_space: bool, site: Any, **options: Any) -> Any:
    shape = site.results[0].shape
    if not (is_plain(keys, site) and are_default(options)):
        return NotImplemented
    rows = jnp.broadcast_to(a, shape).reshape(*keys.shape, -1)
    return gamma(jax.random.key_data(keys), rows, log_space).reshape(shape)
