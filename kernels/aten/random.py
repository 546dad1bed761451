"""Random operators, and the context that gives them their keys."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

from .arguments import LIKE_OPTIONS, OPTIONS, PLACEMENT, Ints
from .dtypes import COMPLEX, FLOAT, cast, given_or, inexact, require, widen, working


@dataclasses.dataclass
class _Stream:
    key: Array
    trace: Any  # The transformation that was running when the context opened.
    draws: int = 0


_stream: contextvars.ContextVar[_Stream | None] = contextvars.ContextVar("stream", default=None)

# Differentiation runs a function once for one result. Every other transformation may reuse what it
# traced, for later calls, loop steps or batch elements, and a draw would then repeat.
_RUN_ONCE = ("JVPTrace", "LinearizeTrace")


def _current_trace() -> Any:
    with jax.extend.core.take_current_trace() as trace:
        return trace


def _is_key(key: Any) -> bool:
    if not isinstance(key, Array | np.ndarray):
        return False
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.ndim == 0
    return key.ndim == 1 and key.dtype == np.uint32  # As `jax.random.PRNGKey` makes.


@contextlib.contextmanager
def random_key(key: Array) -> Iterator[None]:
    """Let the random `aten` operators in the block draw from `key`, each draw a different one.

    Open it inside any `jit`, `vmap` or loop body, with a key that is passed in.
    """
    if not _is_key(key):
        raise jd.ArgumentError(f"random_key needs one key, such as jax.random.key(0), not {key!r}")
    token = _stream.set(_Stream(key, _current_trace()))
    try:
        yield
    finally:
        _stream.reset(token)


def next_key() -> Array:
    """A key for one draw, from the innermost `random_key`."""
    stream = _stream.get()
    if stream is None:
        raise jd.ArgumentError(
            "a random draw needs a key: call it inside `with random_key(key):`, "
            "from jdispatch_kernels.aten"
        )
    trace = _current_trace()
    while trace is not stream.trace and type(trace).__name__ in _RUN_ONCE:
        trace = trace.parent_trace
    if trace is not stream.trace:
        raise jd.ArgumentError(
            "it draws inside a `jit`, `scan`, `while_loop`, `vmap` or the like that was "
            "entered after `random_key` opened, so its numbers would repeat. Pass a key in and "
            "open `with random_key(key):` inside."
        )
    stream.draws += 1
    return jax.random.fold_in(stream.key, stream.draws)


def _uniform(key: Array, size: Ints, dtype: np.dtype) -> Array:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.lax.complex(*jax.random.uniform(key, (2, *size), jnp.finfo(dtype).dtype))
    return jax.random.uniform(key, size, dtype)


def _define_distribution(name: str, sample: Callable[..., Array]) -> None:
    @jd.op(f"aten::{name}(SymInt[] size, *, {OPTIONS}) -> Tensor", composite=True)
    def sized(size: Ints, *, dtype: np.dtype | None, **placement: Any) -> Array:
        dtype = given_or(dtype, np.float32)
        require("`dtype`", dtype, FLOAT, COMPLEX)
        return sample(next_key(), tuple(size), dtype)

    @jd.op(f"aten::{name}_like(Tensor self, *, {LIKE_OPTIONS}) -> Tensor", composite=True)
    def like(x: Array, *, dtype: np.dtype | None, **placement: Any) -> Array:
        return sized(x.shape, dtype=given_or(dtype, x.dtype))


_define_distribution("rand", _uniform)
_define_distribution("randn", jax.random.normal)


@jd.op(f"aten::randperm(SymInt n, *, ScalarType? dtype=4, {PLACEMENT}) -> Tensor", composite=True)
def randperm(n: int, *, dtype: np.dtype | None, **placement: Any) -> Array:
    if n < 0:
        raise jd.ArgumentError(f"`n` must not be negative, but is {n}")
    order = jax.random.permutation(next_key(), n)
    return cast(order, given_or(dtype, np.int64))


def _like(x: Array, generator: None, sample: Callable[..., Array]) -> Array:
    if generator is not None:
        raise jd.ArgumentError("`generator` must be None: the numbers come from `random_key`")
    return cast(sample(next_key(), x.shape, working(inexact(x.dtype))), x.dtype)


_GENERATOR = "*, Generator? generator=None) -> Tensor"


@jd.op(f"aten::bernoulli.p(Tensor self, float p, {_GENERATOR}", composite=True)
def bernoulli(x: Array, p: float, *, generator: None) -> Array:
    if not 0 <= p <= 1:
        raise jd.ArgumentError(f"the probability must be from 0 to 1, but is {p}")
    return _like(x, generator, lambda *draw: _uniform(*draw) < p)


@jd.op(f"aten::bernoulli(Tensor self, {_GENERATOR}", composite=True)
def bernoulli_of_each(x: Array, *, generator: None) -> Array:
    return _like(x, generator, lambda *draw: _uniform(*draw) < x)


@jd.op(f"aten::uniform(Tensor self, float from=0., float to=1., {_GENERATOR}", composite=True)
def uniform(x: Array, low: float, high: float, *, generator: None) -> Array:
    return _like(x, generator, lambda *draw: low + (high - low) * _uniform(*draw))


@jd.op(
    f"aten::normal_functional(Tensor self, float mean=0., float std=1., {_GENERATOR}",
    composite=True,
)
def normal(x: Array, mean: float, std: float, *, generator: None) -> Array:
    return _like(x, generator, lambda *draw: mean + std * jax.random.normal(*draw))


@jd.op(f"aten::exponential(Tensor self, float lambd=1., {_GENERATOR}", composite=True)
def exponential(x: Array, rate: float, *, generator: None) -> Array:
    return _like(x, generator, lambda *draw: jax.random.exponential(*draw) / rate)


_INTEGERS = f"SymInt high, SymInt[] size, *, ScalarType? dtype=4, {PLACEMENT}) -> Tensor"


@jd.op(f"aten::randint.low(SymInt low, {_INTEGERS}", composite=True)
def randint(low: int, high: int, size: Ints, *, dtype: np.dtype | None, **placement: Any) -> Array:
    if low >= high:
        raise jd.ArgumentError(f"`low` must be less than `high`, but they are {low} and {high}")
    return cast(jax.random.randint(next_key(), tuple(size), low, high), given_or(dtype, np.int64))


@jd.op(f"aten::randint({_INTEGERS}", composite=True)
def randint_from_zero(high: int, size: Ints, **options: Any) -> Array:
    return randint(0, high, size, **options)


@jd.op(
    "aten::native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)", composite=True
)
def native_dropout(x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if not 0 <= p <= 1:
        raise jd.ArgumentError(f"the dropout probability must be from 0 to 1, but is {p}")
    if train is False or p == 0:
        return jnp.asarray(x), jnp.ones(jnp.shape(x), bool)
    require("`input`", x.dtype, FLOAT, COMPLEX)
    keep = jax.random.bernoulli(next_key(), np.float32(1 - p), x.shape)
    wide = widen(x)
    return cast(wide * cast(keep, wide.dtype) * (0 if p == 1 else 1 / (1 - p)), x.dtype), keep


@jd.op("aten::dropout(Tensor input, float p, bool train) -> Tensor", composite=True)
def dropout(x: Array, p: float, train: bool) -> Array:
    return native_dropout(x, p, train)[0]
