"""Elementwise arithmetic, sums and matrix products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

import jdispatch as jd

from ._common import Ints, aten, composite


def _divide(x: Array, y: Array) -> Array:
    integers = not jnp.issubdtype(jnp.result_type(x, y), jnp.inexact)
    return aten.div(x, y, rounding_mode="trunc") if integers else aten.div(x, y)


@composite("align(Tensor x, int rank, int axis=-1) -> Tensor")
def align(x: Array, rank: int, axis: int) -> Array:
    """`x` with `rank` axes, of which its own start at `axis`, or are the last if that is -1."""
    start = rank - x.ndim if axis == -1 else axis
    if x.ndim == rank:
        return x
    if not 0 <= start <= rank - x.ndim:
        raise jd.ShapeError(
            f"an operand of shape {list(x.shape)} can't start at axis {axis} of {rank}"
        )
    return x.reshape((1,) * start + x.shape + (1,) * (rank - x.ndim - start))


def _define_elementwise(name: str, operation: Callable[[Array, Array], Array]) -> None:
    @composite(f"{name}(Tensor x, Tensor y) -> Tensor")
    def broadcasting(x: Array, y: Array) -> Array:
        """Broadcasts as NumPy does."""
        return operation(x, y)

    @composite(f"{name}_raw(Tensor x, Tensor y, int axis) -> Tensor")
    def raw(x: Array, y: Array, axis: int) -> Array:
        """The operand with fewer axes is lined up with the other from `axis` on."""
        rank = max(x.ndim, y.ndim)
        return operation(align(x, rank, axis), align(y, rank, axis))


_define_elementwise("add", lambda x, y: aten.add(x, y))
_define_elementwise("subtract", lambda x, y: aten.sub(x, y))
_define_elementwise("multiply", lambda x, y: aten.mul(x, y))
_define_elementwise("divide", _divide)


@composite(
    "scale(Tensor x, Scalar scale=1.0, float bias=0.0, bool bias_after_scale=True) -> Tensor"
)
def scale(x: Array, scale: Any, bias: Any, bias_after_scale: bool) -> Array:
    """`x * scale + bias`, or `(x + bias) * scale`. Both numbers are cast to `x`'s dtype first."""
    if not isinstance(scale, int | float):
        scale = scale.astype(x.dtype)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        scale, bias = int(scale) if isinstance(scale, float) else scale, int(bias)
    if not bias:
        return aten.mul(x, scale)
    if bias_after_scale:
        return aten.add(aten.mul(x, scale), bias)
    return aten.mul(aten.add(x, bias), scale)


@composite("add_n(Tensor[] x) -> Tensor")
def add_n(x: Sequence[Array]) -> Array:
    """The sum of arrays of one shape."""
    if len(shapes := {term.shape for term in x}) != 1:
        raise jd.ShapeError(f"the terms must have one shape, but have {sorted(shapes)}")
    return functools.reduce(aten.add, x)


@composite("sum(Tensor x, int[] axis=[], ScalarType? dtype=None, bool keepdim=False) -> Tensor")
def sum_(x: Array, axis: Ints, dtype: Any, keepdim: bool) -> Array:
    """The sum along `axis`; along every axis if that is empty."""
    return aten.sum(x, axis or None, keepdim, dtype=dtype)


@composite("mean(Tensor x, int[] axis=[], bool keepdim=False) -> Tensor")
def mean(x: Array, axis: Ints, keepdim: bool) -> Array:
    """The mean along `axis`; along every axis if that is empty."""
    return aten.mean(x, axis or None, keepdim)


@composite("matmul(Tensor x, Tensor y, bool trans_x=False, bool trans_y=False) -> Tensor")
def matmul(x: Array, y: Array, trans_x: bool, trans_y: bool) -> Array:
    """As `jnp.matmul`. A vector is never transposed."""
    x, y = (a.mT if flag and a.ndim > 1 else a for a, flag in ((x, trans_x), (y, trans_y)))
    return aten.matmul(x, y)


@composite(
    "matmul_raw(Tensor x, Tensor y, bool transpose_x=False, bool transpose_y=False, "
    "float alpha=1.0) -> Tensor"
)
def matmul_raw(x: Array, y: Array, transpose_x: bool, transpose_y: bool, alpha: float) -> Array:
    """The product times `alpha`."""
    if (transpose_x and x.ndim == 1) or (transpose_y and y.ndim == 1):
        raise jd.ArgumentError("the old matmul of a transposed vector is not supported")
    return scale(matmul(x, y, transpose_x, transpose_y), alpha)
