"""New tensors, copies and conversions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import LIKE_OPTIONS, OPTIONS, Ints, concrete
from .dtypes import INTEGER, canonical, cast, category, given_or, number_type


def _filled(size: Ints, value: Any, dtype: np.dtype) -> Array:
    if any(n < 0 for n in size):
        raise jd.ShapeError(f"a tensor can't have the negative size in {list(size)}")
    return jnp.broadcast_to(cast(value, dtype), size)


@jd.op(f"aten::full(SymInt[] size, Scalar fill_value, *, {OPTIONS}) -> Tensor")
def full(size: Ints, value: Any, *, dtype: np.dtype | None, **placement: Any) -> Array:
    return _filled(size, value, given_or(dtype, number_type(value)))


@jd.op(f"aten::full_like(Tensor self, Scalar fill_value, *, {LIKE_OPTIONS}) -> Tensor")
def full_like(x: Array, value: Any, *, dtype: np.dtype | None, **placement: Any) -> Array:
    return _filled(x.shape, value, given_or(dtype, x.dtype))


@jd.op("aten::fill.Scalar(Tensor self, Scalar value) -> Tensor")
def fill(x: Array, value: Array) -> Array:
    return _filled(x.shape, value, x.dtype)


@jd.op(f"aten::scalar_tensor(Scalar s, *, {OPTIONS}) -> Tensor")
def scalar_tensor(value: Array, *, dtype: np.dtype | None, **placement: Any) -> Array:
    return cast(value, given_or(dtype, np.float32))


def _define_constant(schema: str, schema_like: str, value: int) -> None:
    @jd.op(schema, composite=True)
    def sized(size: Ints, *, dtype: np.dtype | None, **placement: Any) -> Array:
        return full(size, float(value), dtype=dtype)

    @jd.op(schema_like, composite=True)
    def like(x: Array, *, dtype: np.dtype | None, **placement: Any) -> Array:
        return full_like(x, value, dtype=dtype)


for _name, _options, _value in (
    ("zeros", OPTIONS, 0),
    ("ones", OPTIONS, 1),
    ("empty.memory_format", LIKE_OPTIONS, 0),
):
    _define_constant(
        f"aten::{_name}(SymInt[] size, *, {_options}) -> Tensor",
        f"aten::{_name.partition('.')[0]}_like(Tensor self, *, {LIKE_OPTIONS}) -> Tensor",
        _value,
    )


@jd.op(f"aten::empty_strided(SymInt[] size, SymInt[] stride, *, {OPTIONS}) -> Tensor")
def empty_strided(size: Ints, stride: Ints, *, dtype: np.dtype | None, **placement: Any) -> Array:
    return _filled(size, 0, given_or(dtype, np.float32))


def _known(number: Any) -> Any:
    if jax.export.is_symbolic_dim(number):
        return number
    return concrete(number, "the result's length depends on the bounds").item()


@jd.op(
    f"aten::arange.start_step(Scalar start, Scalar end, Scalar step=1, *, {OPTIONS}) -> Tensor",
    composite=True,
)
def arange(start: Any, end: Any, step: Any, *, dtype: np.dtype | None, **placement: Any) -> Array:
    bounds = [_known(number) for number in (start, end, step)]
    if dtype == np.int64:  # For this type alone, PyTorch truncates before it counts.
        bounds = [int(n) if isinstance(n, float) and math.isfinite(n) else n for n in bounds]
    start, end, step = bounds
    fractional = any(isinstance(number, float) for number in bounds)
    dtype = given_or(dtype, np.float32 if fractional else np.int64)
    if step == 0 or (end - start) * step < 0 or (fractional and not math.isfinite(end - start)):
        raise jd.ArgumentError(f"steps of {step} never lead from {start} to {end}")
    if not fractional:
        return cast(start + step * lax.iota(canonical(np.int64), -((start - end) // step)), dtype)
    steps = np.arange(math.ceil((end - start) / step))
    if category(dtype) == INTEGER:
        start, step = int(start), int(step)
    # On the host, since PyTorch rounds each element once from float64, which JAX may lack.
    return jnp.asarray((start + step * steps).astype(dtype))


@jd.op(f"aten::arange(Scalar end, *, {OPTIONS}) -> Tensor", composite=True)
def arange_to(end: Any, **options: Any) -> Array:
    return arange(0, end, 1, **options)


@jd.op("aten::clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor")
def clone(x: Array, *, memory_format: Any) -> Array:
    return jnp.copy(x)


@jd.op("aten::copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor")
def copy(x: Array, src: Array, non_blocking: bool) -> Array:
    return jnp.broadcast_to(cast(src, x.dtype), x.shape)


@jd.op(
    f"aten::_to_copy(Tensor self, *, {OPTIONS}, bool non_blocking=False, "
    "MemoryFormat? memory_format=None) -> Tensor"
)
def to_copy(x: Array, *, dtype: np.dtype | None, **placement: Any) -> Array:
    return cast(x, given_or(dtype, x.dtype))
