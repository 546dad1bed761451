"""The routes of samplers that JAX hides behind a primitive of their own."""

import math
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..threefry.keys import fast_keys, is_threefry, split
from .definition import MANY, gamma

Array = jax.Array


def _is_plain(keys: Array, site: Any, options: dict[str, Any]) -> bool:
    is_local = not site.may_be_split and options.get("out_sharding") is None
    return is_local and is_threefry(keys) and math.prod(site.results[0].shape) >= MANY


@jd.route("random_gamma", platform="cpu")
def _(keys: Array, a: Array, *, log_space: bool, site: Any, **options: Any) -> Any:
    if a.dtype not in ("float32", "float64") or not _is_plain(keys, site, options):
        return NotImplemented
    a = jnp.broadcast_to(a, site.results[0].shape)
    return gamma(split(jax.random.key_data(keys), a.shape[keys.ndim :]), a, log_space)


# JAX 0.10 has no such primitive: its loops are in the program, where their bits are routed.
@jd.route("random_poisson", platform="cpu")
def _(keys: Array, rate: Array, *, site: Any, **options: Any) -> Any:
    if not _is_plain(keys, site, options):
        return NotImplemented
    return site.eqn.primitive.bind(fast_keys(jax.random.key_data(keys)), rate, **options)
