"""Elementwise arithmetic on two tensors, or a tensor and a number.

None of these is `Elementwise`: that would fold a `vmap` into the call, and a tensor that gains an
axis promotes differently.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import one_of
from .dtypes import (
    BOOL,
    COMPLEX,
    FLOAT,
    INTEGER,
    cast,
    category,
    inexact,
    promote,
    require,
    result_type,
    working,
)

# Takes the operands' common type, the operands, then the schema's other arguments.
Binary = Callable[..., Array]


def define_binary(
    fn: Binary, on_tensors: str, on_number: str | None = None, rest: tuple[str, str] = ("", "")
) -> None:
    """Define the overloads whose `other` is a tensor and a number; `rest` ends their schemas."""

    def tensor_kernel(x: Array, other: Array, *args: Any, **kwargs: Any) -> Array:
        return fn(result_type(x, other), x, other, *args, **kwargs)

    def number_kernel(x: Array, other: Array, *args: Any, **kwargs: Any) -> Array:
        return fn(result_type(x, numbers=[other]), x, other, *args, **kwargs)

    jd.op(f"aten::{on_tensors}(Tensor self, Tensor other{rest[0]}) -> Tensor")(tensor_kernel)
    if on_number:
        jd.op(f"aten::{on_number}(Tensor self, Scalar other{rest[1]}) -> Tensor")(number_kernel)


def compute(fn: Callable[..., Array], dtype: np.dtype, *operands: Array) -> Array:
    return cast(fn(*(cast(x, working(dtype)) for x in operands)), dtype)


def _add(dtype: np.dtype, x: Array, other: Array, alpha: Array) -> Array:
    if category(dtype) < FLOAT:
        require("`alpha` for integer tensors", jnp.result_type(alpha), BOOL, INTEGER)
    return compute(lambda a, b, scale: a + scale * b, dtype, x, other, alpha)


def _sub(dtype: np.dtype, x: Array, other: Array, alpha: Array) -> Array:
    for operand in (x, other):
        require("an operand of a subtraction", jnp.result_type(operand), INTEGER, FLOAT, COMPLEX)
    return _add(dtype, x, other, -cast(alpha, jnp.result_type(alpha, 1)))


def _rsub(dtype: np.dtype, x: Array, other: Array, alpha: Array) -> Array:
    return _sub(dtype, other, x, alpha)


def _mul(dtype: np.dtype, x: Array, other: Array) -> Array:
    return compute(jnp.multiply, dtype, x, other)


def _floor_quotient(a: Array, b: Array) -> Array:
    if category(a.dtype) == INTEGER:
        return a // b
    return lax.stop_gradient(jnp.where(b == 0, a / b, a // b))


def _truncated_quotient(a: Array, b: Array) -> Array:
    if category(a.dtype) == INTEGER:
        return lax.div(*jnp.broadcast_arrays(a, b))
    return lax.stop_gradient(jnp.trunc(a / b))


def _on_reals(fn: Callable[[Array, Array], Array]) -> Binary:
    def kernel(dtype: np.dtype, x: Array, other: Array) -> Array:
        require("the operands' common type", dtype, INTEGER, FLOAT)
        return compute(fn, dtype, x, other)

    return kernel


def _div(dtype: np.dtype, x: Array, other: Array, rounding_mode: str | None = None) -> Array:
    if one_of("rounding_mode", rounding_mode, (None, "floor", "trunc")) is None:
        return compute(jnp.divide, inexact(dtype), x, other)
    quotient = _floor_quotient if rounding_mode == "floor" else _truncated_quotient
    return _on_reals(quotient)(dtype, x, other)


def _angle(y: Array, x: Array) -> Array:
    # PyTorch's gradient at the origin is 0, where JAX's is NaN.
    origin = (x == 0) & (y == 0)
    elsewhere = jnp.atan2(jnp.where(origin, 1, y), jnp.where(origin, 1, x))
    return jnp.where(origin, lax.stop_gradient(jnp.atan2(y, x)), elsewhere)


def _atan2(dtype: np.dtype, y: Array, x: Array) -> Array:
    return compute(_angle, inexact(dtype), y, x)


def _integer_power(base: Array, exponent: Array) -> Array:
    """By squaring, over every bit of the exponent; `jnp.power` reads only the lowest six."""

    def step(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    base, exponent = jnp.broadcast_arrays(base, exponent)
    start = (jnp.ones_like(base), base, exponent)
    result, _, _ = lax.fori_loop(0, 8 * base.dtype.itemsize, step, start)
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


def _power(base: Array, exponent: Array) -> Array:
    if category(base.dtype) == BOOL:
        return base | ~exponent
    if category(base.dtype) == INTEGER:
        return _integer_power(base, exponent)
    # 0 ** 0 is 1 ** 0, which has the finite gradients that PyTorch gives.
    return jnp.power(jnp.where((base == 0) & (exponent == 0), 1, base), exponent)


_ALPHA = (", *, Scalar alpha=1", ", Scalar alpha=1")
_MODE = (", *, str? rounding_mode",) * 2
define_binary(_add, "add.Tensor", "add.Scalar", _ALPHA)
define_binary(_sub, "sub.Tensor", "sub.Scalar", _ALPHA)
define_binary(_rsub, "rsub.Tensor", "rsub.Scalar", _ALPHA)
define_binary(_mul, "mul.Tensor", "mul.Scalar")
define_binary(_div, "div.Tensor", "div.Scalar")
define_binary(_div, "div.Tensor_mode", "div.Scalar_mode", _MODE)
define_binary(_on_reals(_floor_quotient), "floor_divide", "floor_divide.Scalar")
define_binary(_on_reals(jnp.fmod), "fmod.Tensor", "fmod.Scalar")
define_binary(_on_reals(jnp.remainder), "remainder.Tensor", "remainder.Scalar")
define_binary(_atan2, "atan2")


def _shift(move: Callable[[Array, Array], Array]) -> Binary:
    def kernel(dtype: np.dtype, x: Array, other: Array) -> Array:
        require("the operands' common type", dtype, INTEGER)
        return compute(move, dtype, x, other)

    return kernel


for _side, _move in {"left": jnp.left_shift, "right": jnp.right_shift}.items():
    define_binary(_shift(_move), f"__{_side[0]}shift__.Tensor", f"__{_side[0]}shift__.Scalar")
    _name = f"bitwise_{_side}_shift.Tensor"
    define_binary(_shift(_move), _name, f"{_name}_Scalar")


@jd.op("aten::atan2.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)")
def atan2_out(y: Array, x: Array, *, out: Array) -> Array:
    require("`out`", out.dtype, FLOAT, COMPLEX)
    return cast(jd.ops.aten.atan2.default(y, x), out.dtype)


@jd.op("aten::pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor")
def pow_tensor(base: Array, exponent: Array) -> Array:
    return compute(_power, result_type(base, exponent), base, exponent)


@jd.op("aten::pow.Scalar(Scalar self, Tensor exponent) -> Tensor")
def pow_of_number(base: Array, exponent: Array) -> Array:
    return compute(_power, result_type(exponent, numbers=[base]), base, exponent)


_ROOTS = {0.5: jnp.sqrt, -0.5: lax.rsqrt}


@jd.op("aten::pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor", composite=True)
def pow_by_number(base: Array, exponent: Any) -> Array:
    """Small whole exponents become products and halves become roots, as in PyTorch."""
    dtype = result_type(base, numbers=[exponent])
    if isinstance(exponent, int | float) and category(dtype) != BOOL:
        if category(dtype) == INTEGER and exponent < 0:
            raise jd.ArgumentError(
                "integers to negative integer powers are not allowed; "
                f"convert `self` to floats, or write the exponent as {float(exponent)}"
            )
        if exponent in range(-2, 4):
            return compute(lambda x: lax.integer_pow(x, int(exponent)), dtype, base)
        if exponent in _ROOTS:
            return compute(_ROOTS[exponent], dtype, base)
    wide = working(dtype)
    return cast(pow_tensor(cast(base, wide), cast(exponent, wide)), dtype)


@jd.op("aten::square(Tensor self) -> Tensor", composite=True)
def square(x: Array) -> Array:
    return pow_by_number(x, 2)


def _extremum(pick: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def kernel(x: Array, other: Array) -> Array:
        x, other = promote(x, other)
        require("the operands' common type", x.dtype, BOOL, INTEGER, FLOAT)
        return pick(x, other)

    return kernel


for _name, _pick in {"maximum": jnp.maximum, "minimum": jnp.minimum}.items():
    jd.op(f"aten::{_name}(Tensor self, Tensor other) -> Tensor")(_extremum(_pick))
