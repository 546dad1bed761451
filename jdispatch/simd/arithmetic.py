"""Functions that work on each lane apart. They take plain numbers too."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jdispatch.simd.intrinsics import intrinsic
from jdispatch.simd.vectors import alike, lanewise


@intrinsic
def where(mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes of `mask`, and `b` in the others."""
    [mask] = alike("where", "b", mask)
    return lanewise("where", "biuf", lambda a, b: np.where(mask, a, b), a, b)


@intrinsic
def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction and with one rounding where the processor can."""

    def fused(a: Any, b: Any, c: Any) -> Any:
        return (a.astype(np.longdouble if a.dtype.kind == "f" else a.dtype) * b + c).astype(a.dtype)

    return lanewise("fma", "iuf", fused, a, b, c)


@intrinsic
def maximum(a: Any, b: Any) -> Any:
    """As `jnp.maximum`: NaN wins, and 0.0 is above -0.0. `where(a > b, a, b)` is faster."""

    def greater(a: Any, b: Any) -> Any:
        return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))

    return lanewise("maximum", "iuf", greater, a, b)


@intrinsic
def minimum(a: Any, b: Any) -> Any:
    """As `jnp.minimum`: NaN wins, and -0.0 is below 0.0. `where(a < b, a, b)` is faster."""

    def lesser(a: Any, b: Any) -> Any:
        return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))

    return lanewise("minimum", "iuf", lesser, a, b)


@intrinsic
def absolute(x: Any) -> Any:
    """Each lane without its sign. As in NumPy, the least signed integer stays as it is."""
    return lanewise("absolute", "iuf", np.abs, x)


def _of_floats(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def python_form(*operands: Any) -> Any:
        operands = tuple(float(x) if isinstance(x, int | np.integer) else x for x in operands)
        return lanewise(name, "f", function, *operands)

    python_form.__name__ = python_form.__qualname__ = name
    python_form.__doc__ = f"`{name}` of each lane of a vector of floats."
    return intrinsic(python_form)


sqrt = _of_floats("sqrt", np.sqrt)
floor = _of_floats("floor", np.floor)
ceil = _of_floats("ceil", np.ceil)
rint = _of_floats("rint", np.rint)
copysign = _of_floats("copysign", np.copysign)
exp = _of_floats("exp", np.exp)
exp_nonpositive = _of_floats("exp_nonpositive", np.exp)
expm1 = _of_floats("expm1", np.expm1)
log = _of_floats("log", np.log)
log1p = _of_floats("log1p", np.log1p)
tanh = _of_floats("tanh", np.tanh)
sin = _of_floats("sin", np.sin)
cos = _of_floats("cos", np.cos)
erf = _of_floats("erf", lambda x: np.vectorize(math.erf, [x.dtype])(x))
pow = _of_floats("pow", np.power)
atan2 = _of_floats("atan2", np.arctan2)


@intrinsic
def xla_log(x: Any, formula: int) -> Any:
    """`log` of float32 lanes, compiled with XLA's roundings. `formula` is `xla_log_formula()`."""
    return lanewise("xla_log", "f", np.log, x)


@intrinsic
def leading_zeros(integer: Any) -> int:
    """How many of the 64 bits of one integer are zero, from the top down to the first 1."""
    return 64 - (int(integer) % 2**64).bit_length()


@intrinsic
def trailing_zeros(integer: Any) -> int:
    """The place of one integer's lowest 1, or 64 for zero."""
    return (int(integer) & -int(integer)).bit_length() - 1 if integer else 64
