"""Sums, means, extremes and other reductions."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import Ints, axes_of, reduced_axes, with_axis
from .dtypes import (
    BOOL,
    COMPLEX,
    FLOAT,
    INTEGER,
    accumulator,
    as_index,
    cast,
    category,
    given_or,
    require,
    widen,
)

Reduce = Callable[..., Array]
_DTYPE = "*, ScalarType? dtype=None"


def _total(fn: Reduce, x: Array, dims: Ints | None, keepdim: bool, dtype: np.dtype) -> Array:
    return cast(fn(widen(cast(x, dtype)), reduced_axes(dims, x.ndim), keepdims=keepdim), dtype)


@jd.op(f"aten::sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, {_DTYPE}) -> Tensor")
def sum_over(x: Array, dims: Ints | None, keepdim: bool, *, dtype: np.dtype | None) -> Array:
    return _total(jnp.sum, x, dims, keepdim, accumulator(x, dtype))


@jd.op(f"aten::sum(Tensor self, {_DTYPE}) -> Tensor", composite=True)
def sum_all(x: Array, *, dtype: np.dtype | None) -> Array:
    return sum_over(x, None, False, dtype=dtype)


@jd.op(f"aten::prod.dim_int(Tensor self, int dim, bool keepdim=False, {_DTYPE}) -> Tensor")
def prod_over(x: Array, dim: int, keepdim: bool, *, dtype: np.dtype | None) -> Array:
    return _total(jnp.prod, x, [dim], keepdim, accumulator(x, dtype))


@jd.op(f"aten::prod(Tensor self, {_DTYPE}) -> Tensor")
def prod_all(x: Array, *, dtype: np.dtype | None) -> Array:
    return _total(jnp.prod, x.ravel(), None, False, accumulator(x, dtype))


@jd.op(f"aten::mean.dim(Tensor self, int[1]? dim, bool keepdim=False, {_DTYPE}) -> Tensor")
def mean_over(x: Array, dims: Ints | None, keepdim: bool, *, dtype: np.dtype | None) -> Array:
    dtype = given_or(dtype, x.dtype)
    require("`dtype`, or else `self`,", dtype, FLOAT, COMPLEX)
    return _total(jnp.mean, x, dims, keepdim, dtype)


@jd.op(f"aten::mean(Tensor self, {_DTYPE}) -> Tensor")
def mean_all(x: Array, *, dtype: np.dtype | None) -> Array:
    return mean_over(x, None, False, dtype=dtype)


@jd.op(f"aten::cumsum(Tensor self, int dim, {_DTYPE}) -> Tensor")
def cumsum(x: Array, dim: int, *, dtype: np.dtype | None) -> Array:
    dtype = accumulator(x, dtype)
    rows, axis = with_axis(widen(cast(x, dtype)), dim)
    return cast(jd.ops.array.cumsum(rows, axis), dtype).reshape(x.shape)


@jd.op(f"aten::cumprod(Tensor self, int dim, {_DTYPE}) -> Tensor")
def cumprod(x: Array, dim: int, *, dtype: np.dtype | None) -> Array:
    dtype = accumulator(x, dtype)
    return cast(jnp.cumprod(*with_axis(widen(cast(x, dtype)), dim)), dtype).reshape(x.shape)


@jd.op("aten::logcumsumexp(Tensor self, int dim) -> Tensor")
def logcumsumexp(x: Array, dim: int) -> Array:
    require("`self`", x.dtype, FLOAT)
    return cast(lax.cumlogsumexp(*with_axis(widen(x), dim)), x.dtype).reshape(x.shape)


def _define_running_extreme(name: str, running: Reduce) -> None:
    @jd.op(f"aten::{name}(Tensor self, int dim) -> (Tensor values, Tensor indices)")
    def both(x: Array, dim: int) -> tuple[Array, Array]:
        """The last of equal elements is the extreme, and a NaN beats any number."""
        require("`self`", x.dtype, BOOL, INTEGER, FLOAT)
        rows, axis = with_axis(x, dim)
        keys = lax.stop_gradient(cast(rows, np.uint8) if x.dtype == bool else rows)
        leads = (keys == running(keys, axis)) | (keys != keys)
        where = lax.cummax(
            jnp.where(leads, lax.broadcasted_iota(np.int32, rows.shape, axis), 0), axis
        )
        found = jnp.take_along_axis(rows, where, axis, mode="promise_in_bounds")
        return found.reshape(x.shape), as_index(where).reshape(x.shape)


_define_running_extreme("cummax", lax.cummax)
_define_running_extreme("cummin", lax.cummin)


def _root(x: Array, p: float = 2) -> Array:
    """The `p`th root, with PyTorch's gradient of 0 at 0."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0 if p > 0 else jnp.inf, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))


def _define_spread(name: str, finish: Callable[[Array], Array]) -> None:
    @jd.op(
        f"aten::{name}.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, "
        "bool keepdim=False) -> Tensor",
        preferred=True,
    )
    def corrected(x: Array, dims: Ints | None, *, correction: Any, keepdim: bool) -> Array:
        require("`self`", x.dtype, FLOAT, COMPLEX)
        axes = reduced_axes(dims, x.ndim)
        deviation = widen(x) - jnp.mean(widen(x), axes, keepdims=True)
        squares = jnp.sum((deviation * deviation.conj()).real, axes, keepdims=keepdim)
        count = cast(math.prod(x.shape[axis] for axis in axes), squares.dtype)
        freedom = count - cast(1 if correction is None else correction, squares.dtype)
        return cast(finish(squares / jnp.maximum(freedom, 0)), x.real.dtype)

    @jd.op(
        f"aten::{name}.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)"
        " -> Tensor",
        composite=True,
    )
    def over(x: Array, dims: Ints | None, unbiased: bool, keepdim: bool) -> Array:
        return corrected(x, dims, correction=int(unbiased), keepdim=keepdim)

    @jd.op(f"aten::{name}(Tensor self, bool unbiased=True) -> Tensor", composite=True)
    def whole(x: Array, unbiased: bool) -> Array:
        return over(x, None, unbiased, False)


_define_spread("var", lambda variance: variance)
_define_spread("std", _root)


@jd.op(
    "aten::var_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, "
    "bool keepdim=False) -> (Tensor, Tensor)",
    composite=True,
)
def var_mean(x: Array, dims: Ints | None, *, correction: Any, keepdim: bool) -> tuple[Array, Array]:
    variance = jd.ops.aten.var.correction(x, dims, correction=correction, keepdim=keepdim)
    return variance, mean_over(x, dims, keepdim, dtype=None)


def _keeping_nan(extreme: Reduce, x: Array, axes: Ints, keepdim: bool, **options: Any) -> Array:
    """`jnp.max` or `jnp.min`. JAX 0.10 hands long ones to a CPU library that skips NaN."""
    found = extreme(x, axes, keepdims=keepdim, **options)
    if category(x.dtype) != FLOAT:
        return found
    return jnp.where(jnp.any(jnp.isnan(x), axes, keepdims=keepdim), jnp.nan, found)


def vector_norm(magnitudes: Array, p: float, axes: Ints, keepdim: bool = False) -> Array:
    """The `p`-norm of non-negative numbers, where zeros get no gradient."""
    if p == 0:
        return jnp.sum(magnitudes != 0, axes, magnitudes.dtype, keepdims=keepdim)
    if p == math.inf:
        return _keeping_nan(jnp.max, magnitudes, axes, keepdim, initial=0)
    if p == -math.inf:
        return _keeping_nan(jnp.min, magnitudes, axes, keepdim)
    if p == 1:
        return jnp.sum(magnitudes, axes, keepdims=keepdim)
    powers = magnitudes * magnitudes if p == 2 else _root(magnitudes, 1 / p)
    return _root(jnp.sum(powers, axes, keepdims=keepdim), p)


def _define_truth(name: str, fn: Reduce) -> None:
    @jd.op(f"aten::{name}.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor")
    def over_several(x: Array, dims: Ints | None, keepdim: bool) -> Array:
        # Here alone, an empty list reduces nothing.
        axes = None if dims is None else axes_of(dims, x.ndim)
        truth = fn(cast(x, bool), axes, keepdims=keepdim)
        return cast(truth, np.uint8) if x.dtype == np.uint8 else truth

    @jd.op(f"aten::{name}.dim(Tensor self, int dim, bool keepdim=False) -> Tensor", composite=True)
    def over_one(x: Array, dim: int, keepdim: bool) -> Array:
        return over_several(x, [dim], keepdim)

    @jd.op(f"aten::{name}(Tensor self) -> Tensor", composite=True, preferred=True)
    def whole(x: Array) -> Array:
        return over_several(x, None, False)


_define_truth("any", jnp.any)
_define_truth("all", jnp.all)


def _ordered_axes(x: Array, dims: Ints | None) -> tuple[int, ...]:
    require("`self`", x.dtype, BOOL, INTEGER, FLOAT)
    axes = reduced_axes(dims, x.ndim)
    if any(x.shape[axis] == 0 for axis in axes):
        raise jd.ShapeError(f"an empty dimension has no extreme, and `self` has shape {x.shape}")
    return axes


def _define_extreme(name: str, extreme: Reduce, position: Reduce) -> None:
    @jd.op(f"aten::a{name}(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor")
    def values(x: Array, dims: Ints, keepdim: bool) -> Array:
        return _keeping_nan(extreme, x, _ordered_axes(x, dims), keepdim)

    @jd.op(f"aten::arg{name}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor")
    def indices(x: Array, dim: int | None, keepdim: bool) -> Array:
        axes = _ordered_axes(x, None if dim is None else [dim])
        return as_index(position(x, axes[0] if len(axes) == 1 else None, keepdims=keepdim))

    @jd.op(
        f"aten::{name}.dim(Tensor self, int dim, bool keepdim=False)"
        " -> (Tensor values, Tensor indices)"
    )
    def both(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        """Gathers, so that the first of equal elements gets the whole gradient."""
        rows, axis = with_axis(x, dim)
        where = indices(rows, axis, True)
        found = jnp.take_along_axis(rows, where, axis, mode="promise_in_bounds")
        return (found, where) if keepdim and x.ndim else (found.squeeze(axis), where.squeeze(axis))

    @jd.op(f"aten::{name}(Tensor self) -> Tensor", composite=True)
    def whole(x: Array) -> Array:
        return values(x, [], False)


_define_extreme("max", jnp.max, jnp.argmax)
_define_extreme("min", jnp.min, jnp.argmin)
