"""Operators on row-sparse values, and gradient descent with either kind of gradient."""

from typing import Any

import jax.numpy as jnp
from jax import Array

import jdispatch as jd
from jdispatch.legacy import SelectedRows

from ._common import aten, composite
from .arithmetic import align, scale

jd.Library("phi").class_(SelectedRows)


@composite(
    "scale_sr(phi.SelectedRows x, Scalar scale=1.0, float bias=0.0, bool bias_after_scale=True) "
    "-> phi.SelectedRows"
)
def scale_sr(x: SelectedRows, factor: Any, bias: float, bias_after_scale: bool) -> SelectedRows:
    """Scales the selected rows. A row gets the bias once, however often it is repeated."""
    values = scale(x.values, factor)
    if bias and x.rows.size:
        order = jnp.argsort(x.rows)
        first = jnp.ones(x.rows.shape, bool).at[order[1:]].set(jnp.diff(x.rows[order]) != 0)
        biased = scale(x.values, factor, bias, bias_after_scale)
        values = aten.where(align(first, values.ndim, 0), biased, values)
    return SelectedRows(x.rows, values, x.height)


@composite("multiply_raw_sr(phi.SelectedRows x, Tensor y, int axis) -> phi.SelectedRows")
def multiply_raw_sr(x: SelectedRows, y: Array, axis: int) -> SelectedRows:
    """`multiply_raw` of the dense array that `x` stands for and a `y` that is no larger."""
    aligned = align(y, len(x.shape), axis)
    if any(size not in (1, whole) for size, whole in zip(aligned.shape, x.shape)):
        raise jd.ShapeError(f"`y` of shape {list(y.shape)} does not broadcast to {list(x.shape)}")
    if len(aligned) > 1:
        aligned = jnp.take(aligned, x.rows, axis=0, mode="clip")
    return SelectedRows(x.rows, aten.mul(x.values, aligned), x.height)


@composite("multiply_sr(phi.SelectedRows x, Tensor y) -> phi.SelectedRows")
def multiply_sr(x: SelectedRows, y: Array) -> SelectedRows:
    """`multiply` of the dense array that `x` stands for and a `y` that is no larger."""
    return multiply_raw_sr(x, y, -1)


@composite("sgd(Tensor param, Scalar learning_rate, Tensor grad) -> (Tensor param_out)")
def sgd(param: Array, learning_rate: Any, grad: Array) -> Array:
    """`param - learning_rate * grad`."""
    if grad.shape != param.shape:
        raise jd.ShapeError(f"`grad` has shape {list(grad.shape)}, `param` {list(param.shape)}")
    return aten.sub(param, aten.mul(grad, learning_rate)).astype(param.dtype)


@composite(
    "sgd_sr(Tensor param, Scalar learning_rate, phi.SelectedRows grad) -> (Tensor param_out)"
)
def sgd_sr(param: Array, learning_rate: Any, grad: SelectedRows) -> Array:
    """`sgd` on the selected rows alone: in place, where `param` is donated to `jax.jit`."""
    steps = aten.mul(grad.values, -learning_rate).astype(param.dtype)
    return SelectedRows(grad.rows, steps, grad.height).add_to(param)
