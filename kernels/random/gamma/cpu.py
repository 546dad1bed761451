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


def _scaled(cubes: Array, a: Array, log_space: bool) -> Array:
    return cubes if log_space else _reduced(a) * cubes


def _first(keys: Array, a: Array, c: Array, log_space: bool) -> tuple[Array, Array]:
    cubes = _each(functools.partial(_cube, insists=False), keys, a, c)
    return jnp.where(cubes < 0, -1, _scaled(cubes, a, log_space)), (~(a >= 1)).sum(dtype="int32")


def _retry(keys: Array, number: Array, a: Array, c: Array, log_space: bool) -> Array:
    own = jax.vmap(random.fold_in)(keys, number)
    return _scaled(jax.vmap(functools.partial(_cube, insists=True))(own, a, c), a, log_space)


def _boost(keys: Array, a: Array, log_space: bool) -> Array:
    draw: Any = random.exponential if log_space else random.uniform
    return _each(lambda key, a: draw(random.fold_in(key, 1), (), a.dtype), keys, a)


@jd.op(
    "random::gamma_attempt(UInt32<m 2> key, Float<m n> a, Float<m n> c, bool log_space)"
    " -> (Float<m n> draws, Int32<> small)"
)
def gamma_attempt(key: Array, a: Array, c: Array, log_space: bool) -> tuple[Array, Array]:
    """A step of `gamma`: each first attempt, or -1 if it fails; and how many of `a` are below 1."""
    return _first(plain_keys(key), a, c, log_space)


@jd.op(
    "random::gamma_retry(UInt32<m 2> key, UInt32<m> number, Float<m> a, Float<m> c,"
    " bool log_space) -> Float<m>"
)
def gamma_retry(key: Array, number: Array, a: Array, c: Array, log_space: bool) -> Array:
    """A step of `gamma`: the attempt that is accepted in the end, for one draw of each key."""
    return _retry(plain_keys(key), number, a, c, log_space)


@jd.op("random::gamma_boost(UInt32<m 2> key, Float<m n> a, bool log_space) -> Float<m n>")
def gamma_boost(key: Array, a: Array, log_space: bool) -> Array:
    """A step of `gamma`: the uniform or exponential numbers that scale draws for `a` below 1."""
    return _boost(plain_keys(key), a, log_space)


def _with_fast_keys(body: Callable[..., Any]) -> Callable[..., Any]:
    return lambda key, *others: body(fast_keys(key), *others)


# With any logarithm but XLA's, a draw would now and then be rejected that JAX accepts. So where the
# compiler lacks that, XLA runs the step.
for _step, _body in ((gamma_attempt, _first), (gamma_retry, _retry), (gamma_boost, _boost)):
    _step.register_kernel("cpu", name="xla")(_with_fast_keys(_body))
    _step.register_kernel("cpu", name="lanes")(jd.compiled_kernel(_step.__wrapped__, exact=True))


def draws(key: Array, a: Array, log_space: bool) -> Array:
    """One attempt for all, and the loop only for those that need it, a batch at a time.

    The root and the power stay with XLA, whose results depend on the processor.
    """
    shape, key, a = a.shape, key.reshape(-1, 2), a.reshape(-1, a.shape[-1])
    c = a.dtype.type(1 / 3) / lax.sqrt(_reduced(a))

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        [at] = jd.ops.array.nonzero(state[0] < 0, a.size // _RETRIED)
        row, number = jnp.divmod(at.astype("uint32"), a.shape[1])
        found = gamma_retry(key[row], number, a.ravel()[at], c.ravel()[at], log_space)
        return state[0].at[at].set(found), at[-1] > 0

    first, small = gamma_attempt(key, a, c, log_space)
    start = first.ravel(), jnp.array(True)
    x = lax.while_loop(lambda state: state[1], retry, start)[0].reshape(a.shape)
    x = lax.log(_reduced(a)) + lax.log(x) if log_space else x

    def boosted() -> Array:
        u = gamma_boost(key, a, log_space)
        if log_space:
            return x + jnp.where((a >= 1) | (u == 0), 0, -u * (1 / a))
        return x * jnp.where(a >= 1, 1, lax.pow(1 - u, 1 / a))

    return lax.cond(small > 0, boosted, lambda: x).reshape(shape)
