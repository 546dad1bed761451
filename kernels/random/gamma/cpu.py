"""The rejection method of Marsaglia and Tsang (2000), with the keys and roundings of JAX.

`fold_in(key, i)` is `split(key, n)[i]`, and spares the hashes of the keys that go unused. An
attempt then costs six hashes, and a draw's own key one more.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random

import jdispatch as jd

from ..threefry.keys import fast_keys, plain_keys

Array = jax.Array
# Between one in 20 and none of the first attempts fail, so the others take one turn or two.
_RETRIED = 32


class _Attempt(NamedTuple):
    key: Array
    normal_key: Array
    cube: Array
    is_rejected: Array


def _reduced(a: Array) -> Array:
    """Below 1, it draws for `a + 1` and scales that by a power of a uniform number."""
    return jnp.where(a >= 1, a, a + 1) - 1 / 3


def _attempt(key: Array, normal_key: Array, d: Array, c: Array) -> _Attempt:
    x = random.normal(random.fold_in(normal_key, 1), (), d.dtype)
    u, v = random.uniform(random.fold_in(key, 2), (), d.dtype), 1 + x * c
    square, cube = x * x, v * v * v
    is_outside = u >= 1 - 0.0331 * (square * square)
    is_above = lax.log(u) >= square * 0.5 + d * (1 - cube + lax.log(cube))
    return _Attempt(key, normal_key, cube, (v <= 0) | (is_outside & is_above))


def _cube(key: Array, a: Array, c: Array, insists: bool) -> Array:
    def again(last: _Attempt) -> _Attempt:
        # If the cube is not positive, only the normal number is drawn anew.
        is_new = last.cube > 0
        key = lax.select(is_new, random.fold_in(last.key, 0), last.key)
        normal_key = random.fold_in(lax.select(is_new, key, last.normal_key), is_new)
        return _attempt(key, normal_key, _reduced(a), c)

    if insists:
        start = _Attempt(key, key, jnp.ones_like(a), jnp.ones_like(a, bool))
        return lax.while_loop(lambda last: last.is_rejected, again, start).cube
    key = random.fold_in(key, 0)
    first = _attempt(key, random.fold_in(key, 1), _reduced(a), c)
    return jnp.where(first.is_rejected, -1, first.cube)


def _each(fn: Callable[..., Array], keys: Array, *arrays: Array) -> Array:
    """`fn` for each element of the rows, with its own part of its row's key."""
    numbers = jnp.arange(arrays[0].shape[1], dtype="uint32")
    own = jax.vmap(jax.vmap(random.fold_in, (None, 0)), (0, None))(keys, numbers)
    return jax.vmap(jax.vmap(fn))(own, *arrays)


def _first(keys: Array, a: Array, c: Array) -> Array:
    return _each(functools.partial(_cube, insists=False), keys, a, c)


def _retry(keys: Array, number: Array, a: Array, c: Array) -> Array:
    own = jax.vmap(random.fold_in)(keys, number)
    return jax.vmap(functools.partial(_cube, insists=True))(own, a, c)


def _boost(keys: Array, a: Array, log_space: bool) -> Array:
    draw: Any = random.exponential if log_space else random.uniform
    return _each(lambda key, a: draw(random.fold_in(key, 1), (), a.dtype), keys, a)


@jd.op("random::gamma_attempt(UInt32<m 2> key, Float<m n> a, Float<m n> c) -> Float<m n>")
def gamma_attempt(key: Array, a: Array, c: Array) -> Array:
    """A step of `gamma`: the cube from each draw's first attempt, or -1 if that is rejected."""
    return _first(plain_keys(key), a, c)


@jd.op("random::gamma_retry(UInt32<m 2> key, UInt32<m> number, Float<m> a, Float<m> c) -> Float<m>")
def gamma_retry(key: Array, number: Array, a: Array, c: Array) -> Array:
    """A step of `gamma`: the cube that is accepted in the end, for one draw of each key."""
    return _retry(plain_keys(key), number, a, c)


@jd.op("random::gamma_boost(UInt32<m 2> key, Float<m n> a, bool log_space) -> Float<m n>")
def gamma_boost(key: Array, a: Array, log_space: bool) -> Array:
    """A step of `gamma`: the uniform or exponential numbers that scale draws for `a` below 1."""
    return _boost(plain_keys(key), a, log_space)


def _register(operator: Any, plain: Callable[..., Any]) -> None:
    """Compiles the operator's own code if that rounds as XLA does, and else has XLA run `plain`.

    With any other logarithm, a draw would now and then be rejected that JAX accepts.
    """
    operator.register_kernel("cpu", name="xla")(plain)
    compiled = jd.compiled_kernel(operator.__wrapped__, exact=True)
    operator.register_kernel("cpu", name="lanes")(compiled)


_register(gamma_attempt, lambda key, a, c: _first(fast_keys(key), a, c))
_register(gamma_retry, lambda key, number, a, c: _retry(fast_keys(key), number, a, c))
_register(gamma_boost, lambda key, a, log_space: _boost(fast_keys(key), a, log_space))


def _cubes(key: Array, a: Array, c: Array) -> Array:
    """One attempt for all, and the loop only for those that need it, a batch at a time."""

    def retry(cubes: Array) -> Array:
        [at] = jd.ops.array.nonzero(cubes < 0, a.size // _RETRIED)
        row, number = jnp.divmod(at.astype("uint32"), a.shape[1])
        return cubes.at[at].set(gamma_retry(key[row], number, a.ravel()[at], c.ravel()[at]))

    first = gamma_attempt(key, a, c).ravel()
    return lax.while_loop(lambda cubes: (cubes < 0).any(), retry, first).reshape(a.shape)


def draws(key: Array, a: Array, log_space: bool) -> Array:
    """The root and the power stay with XLA, whose results depend on the processor."""
    shape, key, a = a.shape, key.reshape(-1, 2), a.reshape(-1, a.shape[-1])
    cubes = _cubes(key, a, a.dtype.type(1 / 3) / lax.sqrt(_reduced(a)))
    # Outside of the branches XLA folds the logarithm of a constant, as it does in JAX's own code.
    logs = lax.log(_reduced(a)) + lax.log(cubes) if log_space else None

    def unboosted() -> Array:
        return _reduced(a) * cubes if logs is None else logs

    def boosted() -> Array:
        x = gamma_boost(key, a, log_space)
        if log_space:
            return unboosted() + jnp.where((a >= 1) | (x == 0), 0, -x * (1 / a))
        return unboosted() * jnp.where(a >= 1, 1, lax.pow(1 - x, 1 / a))

    return lax.cond((a >= 1).all(), unboosted, boosted).reshape(shape)
