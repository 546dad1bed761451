"""`array::cumsum`, `cumprod`, `cummax`, `cummin` and `cumlogsumexp`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from ..recurrence.definition import recurrence_columns, recurrence_columns_backward
from ..shared.columns import before, down_columns, has_steps, strip_tasks
from ..shared.rows import FLOATS, cpu_kernel, one_program, resolve_axis

Array = jax.Array
_BATCHED = [jd.traits.Batched]


def _along(name: str, scan: Any, x: Array, axis: int | None, reverse: bool, dtype: Any) -> Array:
    x, axis = resolve_axis(name, jnp.atleast_1d(x), axis)
    if dtype is not None:
        x = x.astype(dtype)
    x = x.astype(int) if x.dtype == bool else x
    result = down_columns(lambda columns: scan(columns, reverse), axis, x)
    return result if dtype is None else result.astype(dtype)


def _single_pass(operator: Any, how: str) -> None:
    """XLA's CPU scans make several passes over the data; these make one."""
    operator.register_kernel("cpu", name="single_pass", when=has_steps)(
        cpu_kernel("scans.cpu:running", strip_tasks, specialize=lambda x, _: (how,))
    )


def _downwards(fn: Callable[..., Array], reverse: bool, *arrays: Array) -> Array:
    """`fn`, which runs down the columns, in the direction of a scan."""
    return jnp.flip(fn(*(jnp.flip(x, -2) for x in arrays)), -2) if reverse else fn(*arrays)


@jd.op(
    "array::cumsum(Tensor x, int? axis=-1, ScalarType? dtype=None, *, bool reverse=False)"
    " -> Tensor",
    composite=True,
)
@one_program("axis", "dtype", "reverse")
def cumsum(x: Array, axis: int | None = -1, dtype: Any = None, *, reverse: bool = False) -> Array:
    """The running sum along `axis`, as `jnp.cumsum`; with `reverse`, from the end.

    Unlike in `jnp`, the default is the last axis. `axis=None` flattens `x`.
    """
    return _along("cumsum", cumsum_columns, x, axis, reverse, dtype)


@jd.op(
    "array::cumsum_columns(Num<*b n c> x, bool reverse=False) -> Num<*b n c>",
    traits=[jd.traits.Batched, jd.traits.Linear],
)
def cumsum_columns(x: Array, reverse: bool = False) -> Array:
    """The running sum down each column, or up it."""
    return jax.lax.cumsum(x, x.ndim - 2, reverse)


cumsum_columns.register_kernel("cpu", name="single_pass", when=has_steps)(
    cpu_kernel("scans.cpu:cumsum", strip_tasks)
)


@cumsum_columns.register_vjp
def _(cotangent: Array, output: Array, x: Array, reverse: bool) -> tuple[Array]:
    return (cumsum_columns(cotangent, not reverse),)


@jd.op(
    "array::cumprod(Tensor x, int? axis=-1, ScalarType? dtype=None, *, bool reverse=False)"
    " -> Tensor",
    composite=True,
)
@one_program("axis", "dtype", "reverse")
def cumprod(x: Array, axis: int | None = -1, dtype: Any = None, *, reverse: bool = False) -> Array:
    """The running product along `axis`, as `jnp.cumprod`; with `reverse`, from the end.

    Unlike in `jnp`, the default is the last axis. `axis=None` flattens `x`.
    """
    return _along("cumprod", cumprod_columns, x, axis, reverse, dtype)


@jd.op("array::cumprod_columns(Num<*b n c> x, bool reverse=False) -> Num<*b n c>", _BATCHED)
def cumprod_columns(x: Array, reverse: bool = False) -> Array:
    """The running product down each column, or up it."""
    return jax.lax.cumprod(x, x.ndim - 2, reverse)


_single_pass(cumprod_columns, "product")


@cumprod_columns.register_jvp
def _(tangents: tuple[Array], output: Array, x: Array, reverse: bool) -> Array:
    def tangent(x: Array, y: Array, dx: Array) -> Array:
        return recurrence_columns(x, before(y, 1) * dx)

    return _downwards(tangent, reverse, x, output, tangents[0])


@cumprod_columns.register_vjp
def _(cotangent: Array, output: Array, x: Array, reverse: bool) -> tuple[Array]:
    def gradient(x: Array, y: Array, dy: Array) -> Array:
        return before(y, 1) * recurrence_columns_backward(x, y, dy)[1]

    return (_downwards(gradient, reverse, x, output, cotangent),)


@jd.op("array::cummax(Tensor x, int? axis=-1, *, bool reverse=False) -> Tensor", composite=True)
@one_program("axis", "reverse")
def cummax(x: Array, axis: int | None = -1, *, reverse: bool = False) -> Array:
    """The greatest element so far along `axis`, as `lax.cummax`, whose default is axis 0."""
    return _along("cummax", cummax_columns, x, axis, reverse, jnp.result_type(x))


@jd.op("array::cummax_columns(Real<*b n c> x, bool reverse=False) -> Real<*b n c>", _BATCHED)
def cummax_columns(x: Array, reverse: bool = False) -> Array:
    """The greatest element so far down each column, or up it."""
    return jax.lax.cummax(x, x.ndim - 2, reverse)


_single_pass(cummax_columns, "greatest")


@jd.op("array::cummin(Tensor x, int? axis=-1, *, bool reverse=False) -> Tensor", composite=True)
@one_program("axis", "reverse")
def cummin(x: Array, axis: int | None = -1, *, reverse: bool = False) -> Array:
    """The least element so far along `axis`, as `lax.cummin`, whose default is axis 0."""
    return _along("cummin", cummin_columns, x, axis, reverse, jnp.result_type(x))


@jd.op("array::cummin_columns(Real<*b n c> x, bool reverse=False) -> Real<*b n c>", _BATCHED)
def cummin_columns(x: Array, reverse: bool = False) -> Array:
    """The least element so far down each column, or up it."""
    return jax.lax.cummin(x, x.ndim - 2, reverse)


_single_pass(cummin_columns, "least")


@jd.op(
    "array::cumlogsumexp(Tensor x, int? axis=-1, *, bool reverse=False) -> Tensor", composite=True
)
@one_program("axis", "reverse")
def cumlogsumexp(x: Array, axis: int | None = -1, *, reverse: bool = False) -> Array:
    """`log(cumsum(exp(x)))` without overflow, as `lax.cumlogsumexp`, whose default is axis 0."""
    return _along("cumlogsumexp", cumlogsumexp_columns, x, axis, reverse, None)


@jd.op(
    "array::cumlogsumexp_columns(Float<*b n c> x, bool reverse=False) -> Float<*b n c>", _BATCHED
)
def cumlogsumexp_columns(x: Array, reverse: bool = False) -> Array:
    """`cumlogsumexp` down each column, or up it."""
    return jax.lax.cumlogsumexp(x, x.ndim - 2, reverse)


# XLA takes a logarithm and an exponential for each pair in a tree; this takes one an element.
cumlogsumexp_columns.register_kernel("cpu", name="single_pass", when=has_steps)(
    cpu_kernel("scans.cpu:cumlogsumexp", functools.partial(strip_tasks, steps=8), dtypes=FLOATS)
)


def _ratio(a: Array, b: Array) -> Array:
    """`exp(a - b)`, and 1 for two equal infinities."""
    return jnp.exp(jnp.where(jnp.isinf(a) & (a == b), 0, a - b))


def _softmax_so_far(x: Array) -> tuple[Array, Array, Array]:
    """`decay` and `weight`, whose recurrence is the `total` of `exp(x - peak)` so far.

    Ratios of neighbouring results would be simpler, but in a long scan they round to 1.
    """
    peak = cummax_columns(jax.lax.stop_gradient(x))
    decay, weight = _ratio(before(peak, -np.inf), peak), _ratio(x, peak)
    return decay, weight, recurrence_columns(decay, weight)


@cumlogsumexp_columns.register_jvp
def _(tangents: tuple[Array], output: Array, x: Array, reverse: bool) -> Array:
    def tangent(x: Array, dx: Array) -> Array:
        decay, weight, total = _softmax_so_far(x)
        return recurrence_columns(decay, weight * dx) / total

    return _downwards(tangent, reverse, x, tangents[0])


@cumlogsumexp_columns.register_vjp
def _(cotangent: Array, output: Array, x: Array, reverse: bool) -> tuple[Array]:
    def gradient(x: Array, dy: Array) -> Array:
        decay, weight, total = _softmax_so_far(x)
        return weight * recurrence_columns_backward(decay, total, dy / total)[1]

    return (_downwards(gradient, reverse, x, cotangent),)


for _operator in (cumsum_columns, cumprod_columns, cummax_columns, cummin_columns):
    _operator.register_interface(jd.interfaces.Cost, lambda x, _: x.size)
cumlogsumexp_columns.register_interface(jd.interfaces.Cost, lambda x, _: 6 * x.size)
for _operator in (cumsum_columns, cumprod_columns, cumlogsumexp_columns):
    _operator.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.FLOAT32)
