"""`random::gamma`, by the rejection method of Marsaglia and Tsang (2000).

Keys are split, and floats rounded, just as in `jax.random.gamma`. The arithmetic stays with XLA,
since with any other logarithm a draw would now and then be rejected that JAX accepts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random

import jdispatch as jd

from ..threefry.keys import THREEFRY, fast_keys

Array = jax.Array
MANY = 256
# At most one in 18 first attempts fails, so the others seldom need a second turn.
_RETRIED = 14


class _Attempt(NamedTuple):
    key: Array
    cube: Array
    is_rejected: Array


def _attempt(key: Array, d: Array, insists: bool) -> _Attempt:
    """If it `insists`, the normal number is drawn again until its cube is positive."""
    key, normal_key, uniform_key = random.split(key, 3)
    c = d.dtype.type(1 / 3) / lax.sqrt(d)

    def draw(key: Array) -> tuple[Array, Array, Array]:
        key, own = random.split(key)
        x = random.normal(own, (), d.dtype)
        return key, x, 1 + x * c

    drawn = draw(normal_key)
    if insists:
        drawn = lax.while_loop(lambda last: last[2] <= 0, lambda last: draw(last[0]), drawn)
    _, x, v = drawn
    square, cube, u = x * x, v * v * v, random.uniform(uniform_key, (), d.dtype)
    is_outside = u >= 1 - 0.0331 * (square * square)
    is_above = lax.log(u) >= square * 0.5 + d * (1 - cube + lax.log(cube))
    return _Attempt(key, cube, (v <= 0) | (is_outside & is_above))


def _accepted(key: Array, d: Array) -> Array:
    start = _Attempt(key, jnp.ones_like(d), jnp.ones_like(d, bool))
    return lax.while_loop(lambda s: s.is_rejected, lambda s: _attempt(s.key, d, True), start).cube


def _all_together(keys: Array, d: Array) -> Array:
    return jax.vmap(_accepted)(keys, d)


def _failures_apart(keys: Array, d: Array) -> Array:
    """One attempt for all, and the loop only for those that need it, a batch at a time."""
    _, cubes, pending = jax.vmap(lambda key, d: _attempt(key, d, False))(keys, d)

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        cubes, pending = state
        [at] = jd.ops.array.nonzero(pending, d.size // _RETRIED)
        return cubes.at[at].set(_all_together(keys[at], d[at])), pending.at[at].set(False)

    return lax.while_loop(lambda state: state[1].any(), retry, (cubes, pending))[0]


def _draws(keys: Array, a: Array, log_space: bool, cubes_of: Any) -> Array:
    shape, keys, a = a.shape, keys.ravel(), a.ravel()
    keys, boost_keys = jax.vmap(random.split, out_axes=1)(keys)
    # Below 1, it draws for `a + 1` and scales that by a power of a uniform number.
    is_large = a >= 1
    d = jnp.where(is_large, a, a + 1) - 1 / 3
    cubes = cubes_of(keys, d)

    def boosts() -> Array:
        if log_space:
            logs = -jax.vmap(lambda key: random.exponential(key, (), a.dtype))(boost_keys)
            return jnp.where(is_large | (logs == 0), 0, logs * (1 / a))
        u = jax.vmap(lambda key: random.uniform(key, (), a.dtype))(boost_keys)
        return jnp.where(is_large, 1, lax.pow(1 - u, 1 / a))

    boost = lax.cond(is_large.all(), lambda: jnp.full_like(a, not log_space), boosts)
    return (lax.log(d) + lax.log(cubes) + boost if log_space else d * cubes * boost).reshape(shape)


@jd.op(
    "random::gamma(UInt32<*b 2> key, Float<*b> a, bool log_space=False) -> Float<*b>",
    traits=[jd.traits.Batched],
)
def gamma(key: Array, a: Array, log_space: bool = False) -> Array:
    """A draw from the gamma distribution of shape `a` for the data of each key, or its logarithm.

    With the keys from `jax.random.split(key, a.shape)`, these are `jax.random.gamma`'s numbers.
    """
    return _draws(random.wrap_key_data(key, impl=THREEFRY), a, log_space, _all_together)


def _is_many(key: Any, a: Any, log_space: bool) -> bool:
    return bool(a.size >= MANY and jax.threefry_partitionable.value)


# On a CPU, JAX makes one draw after the other.
@gamma.register_kernel("cpu", name="batches", when=_is_many)
def _(key: Array, a: Array, log_space: bool) -> Array:
    return _draws(fast_keys(key), a, log_space, _failures_apart)


@gamma.register_jvp
def _(tangents: tuple[Any, Array], output: Array, key: Array, a: Array, log_space: bool) -> Array:
    if not log_space:
        return tangents[1] * lax.random_gamma_grad(a, output)
    sample = jnp.maximum(jnp.exp(output), jnp.finfo(a.dtype).tiny)
    return tangents[1] * (lax.random_gamma_grad(a, sample) / sample)


gamma.register_interface(jd.interfaces.Cost, lambda key, a, _: 1500 * a.size)
