"""Elementwise functions of one tensor."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

import jdispatch as jd

from .dtypes import BOOL, COMPLEX, FLOAT, INTEGER, cast, category, inexact, require, working

Unary = Callable[[Array], Array]


def define_unary(name: str, kernel: Unary) -> None:
    jd.op(f"aten::{name}(Tensor self) -> Tensor", traits=[jd.traits.Elementwise])(kernel)


def in_floats(fn: Unary) -> Unary:
    """`fn` with integers taken as float32, and narrow floats rounded only once."""

    def kernel(x: Array) -> Array:
        dtype = inexact(x.dtype)
        return cast(fn(cast(x, working(dtype))), dtype)

    return kernel


def _rounding(fn: Unary) -> Unary:
    def kernel(x: Array) -> Array:
        require("`self`", x.dtype, INTEGER, FLOAT)
        return fn(x) if category(x.dtype) == FLOAT else x

    return kernel


def absolute(x: Array) -> Array:
    """`|x|`, with PyTorch's slope of 0 at 0, where JAX's is 1."""
    return jnp.abs(jnp.where(x == 0, jnp.zeros_like(x), x))


def _neg(x: Array) -> Array:
    require("`self`", x.dtype, INTEGER, FLOAT, COMPLEX)
    return -x


def _sign(x: Array) -> Array:
    """Unlike JAX's, 0 for NaN."""
    require("`self`", x.dtype, BOOL, INTEGER, FLOAT)
    if category(x.dtype) == BOOL:
        return x
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _bitwise_not(x: Array) -> Array:
    require("`self`", x.dtype, BOOL, INTEGER)
    return ~x


_IN_FLOATS: dict[str, Unary] = {
    "acos": jnp.acos,
    "acosh": jnp.acosh,
    "asin": jnp.asin,
    "asinh": jnp.asinh,
    "atan": jnp.atan,
    "atanh": jnp.atanh,
    "cos": jnp.cos,
    "cosh": jnp.cosh,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "exp": jnp.exp,
    "exp2": jnp.exp2,
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log10": jnp.log10,
    "log1p": jnp.log1p,
    "log2": jnp.log2,
    "reciprocal": jnp.reciprocal,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "sin": jnp.sin,
    "sinh": jnp.sinh,
    "sqrt": jnp.sqrt,
    "tan": jnp.tan,
    "tanh": jnp.tanh,
}
_ROUNDING: dict[str, Unary] = {
    "ceil": jnp.ceil,
    "floor": jnp.floor,
    "round": jnp.round,
    "trunc": jnp.trunc,
}
_OTHERS: dict[str, Unary] = {
    "abs": absolute,
    "bitwise_not": _bitwise_not,
    "isfinite": jnp.isfinite,
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "logical_not": lambda x: ~cast(x, bool),
    "neg": _neg,
    "sign": _sign,
}

for _name, _fn in _IN_FLOATS.items():
    define_unary(_name, in_floats(_fn))
for _name, _fn in _ROUNDING.items():
    define_unary(_name, _rounding(_fn))
for _name, _fn in _OTHERS.items():
    define_unary(_name, _fn)
