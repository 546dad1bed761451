"""`random::poisson`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd
from jdispatch import simd

from ..rejection import MANY, is_many
from . import steps

Array = jax.Array


@jd.op(
    "random::poisson(UInt32<*b 2> key, Float32<*b n> rate) -> Int32<*b n>",
    traits=[jd.traits.Batched],
)
def poisson(key: Array, rate: Array) -> Array:
    """What `jax.random.poisson` draws for the key with this data."""
    return steps.plain(key, rate)


def _suits(key: Any, rate: Any) -> bool:
    return is_many(key, rate) and rate.shape[-1] >= MANY and simd.xla_log_formula() is not None


# JAX runs both of its methods on the whole array, until the slowest element is done.
@poisson.register_kernel("cpu", name="lists", when=_suits)
def _(key: Array, rate: Array) -> Array:
    terms = steps.terms_of(rate.reshape(-1, rate.shape[-1]))
    return jax.lax.cond(
        (jnp.abs(rate) <= steps.GREATEST_RATE).all(),
        lambda: steps.draws(key.reshape(-1, 2), terms).reshape(rate.shape),
        lambda: steps.plain(key, rate),
    )


poisson.register_interface(jd.interfaces.Cost, lambda key, rate: 2000 * rate.size)
