"""Comparisons, logic, and choosing between tensors element by element."""

import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

from .arguments import require_rank
from .arithmetic import Binary, define_binary
from .dtypes import BOOL, FLOAT, INTEGER, cast, promote, require, result_type

Operator = Callable[[Array, Array], Array]


def _in_common_type(fn: Operator, *categories: int) -> Binary:
    def kernel(dtype: np.dtype, x: Array, other: Array) -> Array:
        if categories:
            require("the operands' common type", dtype, *categories)
        return fn(cast(x, dtype), cast(other, dtype))

    return kernel


def _on_truth_values(fn: Operator) -> Binary:
    return lambda dtype, x, other: fn(cast(x, bool), cast(other, bool))


for _name in ("eq", "ne"):
    define_binary(_in_common_type(getattr(operator, _name)), f"{_name}.Tensor", f"{_name}.Scalar")
for _name in ("lt", "le", "gt", "ge"):
    _ordering = _in_common_type(getattr(operator, _name), BOOL, INTEGER, FLOAT)
    define_binary(_ordering, f"{_name}.Tensor", f"{_name}.Scalar")
for _name, _fn in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    _bitwise = _in_common_type(_fn, BOOL, INTEGER)
    define_binary(_bitwise, f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar")
    define_binary(_on_truth_values(_fn), f"logical_{_name}")


@jd.op("aten::where.self(Tensor condition, Tensor self, Tensor other) -> Tensor")
def where(condition: Array, x: Array, other: Array) -> Array:
    if condition.dtype != np.uint8:  # PyTorch still takes its first mask type.
        require("`condition`", condition.dtype, BOOL)
    x, other = promote(x, other)
    return jnp.where(condition, x, other)


@jd.op_family(
    "aten::masked_fill.{T}(Tensor self, Tensor mask, {T} value) -> Tensor", T=["Scalar", "Tensor"]
)
def masked_fill(x: Array, mask: Array, value: Array) -> Array:
    require("`mask`", mask.dtype, BOOL)
    require_rank("value", value, 0)
    return jnp.where(mask, cast(value, x.dtype), x)


def _bounds(low: Array | None, high: Array | None) -> list[Array]:
    bounds = [bound for bound in (low, high) if bound is not None]
    if not bounds:
        raise jd.ArgumentError("at least one of `min` and `max` must be given")
    return bounds


def _clamp(dtype: np.dtype, x: Array, low: Array | None, high: Array | None) -> Array:
    """Selects, so that an element on a bound keeps its whole gradient."""
    require("the operands' common type", dtype, BOOL, INTEGER, FLOAT)
    x = cast(x, dtype)
    for bound, beyond in ((low, operator.lt), (high, operator.gt)):
        if bound is not None:
            bound = cast(bound, dtype)
            x = jnp.where(beyond(x, bound) | jnp.isnan(bound), bound, x)
    return x


@jd.op("aten::clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor", preferred=True)
def clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    return _clamp(result_type(x, numbers=_bounds(low, high)), x, low, high)


@jd.op("aten::clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor")
def clamp_tensor(x: Array, low: Array | None, high: Array | None) -> Array:
    return _clamp(result_type(x, *_bounds(low, high)), x, low, high)
