"""Activations and softmax. Slopes at the kinks are PyTorch's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import one_of, with_axis
from .dtypes import FLOAT, INTEGER, cast, require, widen
from .unary import define_unary, in_floats

Kernel = Callable[..., Array]


def _on_floats(fn: Kernel) -> Kernel:
    """`fn` in the working type of its first argument, which its `Scalar`s take too."""

    @functools.wraps(fn)
    def kernel(x: Array, *numbers: Array, **options: Any) -> Array:
        require("`self`", x.dtype, FLOAT)
        wide = widen(x)
        return cast(fn(wide, *(cast(n, wide.dtype) for n in numbers), **options), x.dtype)

    return kernel


def _relu(x: Array) -> Array:
    require("`self`", x.dtype, INTEGER, FLOAT)
    return jnp.where(x <= 0, jnp.zeros_like(x), x)


@jd.op("aten::hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor")
def hardtanh(x: Array, low: Array, high: Array) -> Array:
    require("`self`", x.dtype, INTEGER, FLOAT)
    return _clipped(x, cast(low, x.dtype), cast(high, x.dtype))


def _clipped(x: Array, low: Any, high: Any) -> Array:
    """With a slope of 0 at the bounds. `jd.accelerate` fuses this spelling into a product."""
    x = jnp.where(x <= low, low, x)
    return jnp.where(x >= high, high, x)


def _hardsigmoid(x: Array) -> Array:
    return _clipped(x + 3, 0, 6) / 6


define_unary("relu", _relu)
define_unary("silu", in_floats(lambda x: x * lax.logistic(x)))
define_unary("hardsigmoid", _on_floats(_hardsigmoid))
define_unary("hardswish", _on_floats(lambda x: x * _hardsigmoid(x)))


@jd.op("aten::leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor")
@_on_floats
def leaky_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, x * slope)


@jd.op("aten::elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor")
@_on_floats
def elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    negative = jnp.where(x > 0, 0, x)  # An overflow in the unused branch would spoil the gradient.
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(negative * input_scale))


@jd.op("aten::softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor")
@_on_floats
def softplus(x: Array, beta: Array, threshold: Array) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@jd.op('aten::gelu(Tensor self, *, str approximate="none") -> Tensor')
@_on_floats
def gelu(x: Array, *, approximate: str) -> Array:
    if one_of("approximate", approximate, ("none", "tanh")) == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _define_softmax(name: str, fn: Kernel) -> None:
    def kernel(x: Array, dim: int, half_to_float: bool) -> Array:
        require("`self`", x.dtype, FLOAT)
        rows, axis = with_axis(widen(x), dim)
        return cast(fn(rows, axis), rows.dtype if half_to_float else x.dtype).reshape(x.shape)

    core = jd.op(f"aten::_{name}(Tensor self, int dim, bool half_to_float) -> Tensor")(kernel)

    @jd.op(
        f"aten::{name}.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", composite=True
    )
    def with_dtype(x: Array, dim: int, dtype: np.dtype | None) -> Array:
        return core(x if dtype is None else cast(x, dtype), dim, False)


_define_softmax("softmax", jax.nn.softmax)
_define_softmax("log_softmax", jax.nn.log_softmax)


@jd.op(
    "aten::_safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", composite=True
)
def safe_softmax(x: Array, dim: int, dtype: np.dtype | None) -> Array:
    """A row that is all minus infinity gives zeros, and has no gradient."""
    is_hidden = jd.ops.aten.all(x == -jnp.inf, dim, True)
    return jnp.where(is_hidden, 0, jd.ops.aten.softmax(jnp.where(is_hidden, 0, x), dim, dtype))
