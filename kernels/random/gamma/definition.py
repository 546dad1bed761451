"""`random::gamma`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random

import jdispatch as jd

from ..rejection import is_many
from ..threefry.keys import for_each_key
from . import cpu

Array = jax.Array


@jd.op(
    "random::gamma(UInt32<*b 2> key, Float<*b n> a, bool log_space=False) -> Float<*b n>",
    traits=[jd.traits.Batched],
)
def gamma(key: Array, a: Array, log_space: bool = False) -> Array:
    """What `jax.random.gamma`, or `loggamma`, draws for the key with this data."""
    sampler: Any = random.loggamma if log_space else random.gamma
    return for_each_key(lambda key, a: sampler(key, a, dtype=a.dtype), key, a)


def _suits(key: Any, a: Any, log_space: bool) -> bool:
    return is_many(key, a) and a.dtype in ("float32", "float64")


# On a CPU, JAX makes one draw after the other, or loops over all until the last is accepted.
gamma.register_kernel("cpu", name="batches", when=_suits)(cpu.draws)


@gamma.register_jvp
def _(tangents: tuple[Any, Array], output: Array, key: Array, a: Array, log_space: bool) -> Array:
    if not log_space:
        return tangents[1] * lax.random_gamma_grad(a, output)
    sample = jnp.maximum(jnp.exp(output), jnp.finfo(a.dtype).tiny)
    return tangents[1] * (lax.random_gamma_grad(a, sample) / sample)


gamma.register_interface(jd.interfaces.Cost, lambda key, a, _: 1500 * a.size)
