"""Operators that make, reshape and cut arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

from ._common import Ints, aten, axis_index, composite


@composite("assign(Tensor x) -> Tensor")
def assign(x: Array) -> Array:
    return x


@composite("cast(Tensor x, ScalarType out_dtype) -> Tensor")
def cast(x: Array, out_dtype: np.dtype) -> Array:
    return jnp.astype(x, jax.dtypes.canonicalize_dtype(out_dtype))


@composite("shape(Tensor input) -> Tensor")
def shape(input: Array) -> Array:
    """The sizes as an int32 vector, which is concrete even where `input` is traced."""
    with jax.ensure_compile_time_eval():
        return jnp.asarray(np.array(input.shape, np.int32))


@composite("shape64(Tensor input) -> Tensor")
def shape64(input: Array) -> Array:
    """As `shape`, in int64."""
    with jax.ensure_compile_time_eval():
        return jnp.asarray(np.array(input.shape, np.int64))


@composite("assign_value(int[] shape, Scalar[] values=[], ScalarType? dtype=None) -> Tensor")
def assign_value(shape: Ints, values: Sequence[Any], dtype: np.dtype | None) -> Array:
    """A constant, from its elements in row-major order."""
    if min(shape, default=0) < 0 or math.prod(shape) != len(values):
        raise jd.ShapeError(f"{len(values)} values don't fill the shape {list(shape)}")
    dtype = jax.dtypes.canonicalize_dtype(np.float32 if dtype is None else dtype)
    return jnp.asarray(values, dtype).reshape(shape)


@composite("full(int[] shape=[], Scalar value=0.0, ScalarType? dtype=None) -> Tensor")
def full(shape: Ints, value: Any, dtype: np.dtype | None) -> Array:
    if min(shape, default=0) < 0:
        raise jd.ShapeError(f"`shape` is {list(shape)}, but sizes can't be negative")
    dtype = jax.dtypes.canonicalize_dtype(np.float32 if dtype is None else dtype)
    if isinstance(value, int | float) and jnp.issubdtype(dtype, jnp.integer):
        if not jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max:
            raise jd.ArgumentError(
                f"{value} does not fit {dtype}; 64-bit integers need jax_enable_x64"
            )
        value = int(value)
    return jnp.full(shape, value, dtype)


@composite('full_raw(int[] shape=[], str str_value="0", ScalarType? dtype=None) -> Tensor')
def full_raw(shape: Ints, str_value: str, dtype: np.dtype | None) -> Array:
    """`full` with the value as text, which keeps the digits that a float32 attribute loses."""
    try:
        value = int(str_value) if str_value.lstrip("-").isdigit() else float(str_value)
    except ValueError:
        raise jd.ArgumentError(f"`str_value` is {str_value!r}, which is no number") from None
    return full(shape, value, dtype)


@composite("reshape(Tensor x, int[] shape=[]) -> Tensor")
def reshape(x: Array, shape: Ints) -> Array:
    """A size of 0 copies that of `x`, and one size of -1 takes what is left."""
    sizes = [x.shape[i] if size == 0 and i < x.ndim else size for i, size in enumerate(shape)]
    known = math.prod(size for size in sizes if size != -1)
    if -1 in sizes and known > 0:
        sizes[sizes.index(-1)] = x.size // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise jd.ShapeError(f"can't reshape {list(x.shape)} to {list(shape)}")
    return x.reshape(sizes)


@composite("flatten(Tensor x, int start_axis=1, int stop_axis=1) -> Tensor")
def flatten(x: Array, start_axis: int, stop_axis: int) -> Array:
    """Merges the axes from `start_axis` to `stop_axis`, both included."""
    start = axis_index("start_axis", start_axis, x.ndim)
    stop = axis_index("stop_axis", stop_axis, x.ndim) + 1
    if stop <= start:
        raise jd.ArgumentError(f"`stop_axis` {stop_axis} comes before `start_axis` {start_axis}")
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


@composite("squeeze(Tensor x, int[] axes=[]) -> Tensor")
def squeeze(x: Array, axes: Ints) -> Array:
    """Drops those of `axes` that have size 1; all such axes if none is named."""
    chosen = [axis_index("axes", axis, x.ndim) for axis in axes] or range(x.ndim)
    return x.reshape([size for i, size in enumerate(x.shape) if size != 1 or i not in chosen])


@composite("unsqueeze(Tensor x, int[] axes=[]) -> Tensor")
def unsqueeze(x: Array, axes: Ints) -> Array:
    """Inserts axes of size 1, one after the other."""
    for axis in axes:
        x = jnp.expand_dims(x, axis_index("axes", axis, x.ndim + 1))
    return x


@composite("transpose(Tensor x, int[] axis) -> Tensor")
def transpose(x: Array, axis: Ints) -> Array:
    return aten.permute(x, axis)


@composite("concat(Tensor[] x, int axis=0) -> Tensor")
def concat(x: Sequence[Array], axis: int) -> Array:
    return aten.cat(x, axis)


@composite("stack(Tensor[] x, int axis=0) -> (Tensor y)")
def stack(x: Sequence[Array], axis: int) -> Array:
    return aten.stack(x, axis)


@composite(
    "slice(Tensor input, int[] axes, int[] starts=[], int[] ends=[], int[] infer_flags=[], "
    "int[] decrease_axis=[]) -> Tensor"
)
def slice_(
    input: Array, axes: Ints, starts: Ints, ends: Ints, infer_flags: Ints, decrease_axis: Ints
) -> Array:
    """`starts:ends` along each of `axes`; then drops `decrease_axis`, as an integer index does."""
    if not len(axes) == len(starts) == len(ends):
        raise jd.ArgumentError(
            f"`axes` {list(axes)}, `starts` {list(starts)} and `ends` {list(ends)} differ in length"
        )
    dropped = [axis_index("decrease_axis", axis, input.ndim) for axis in decrease_axis]
    for number, (axis, start, end) in enumerate(zip(axes, starts, ends)):
        axis = axis_index("axes", axis, input.ndim)
        # `x[i]` is saved as `i:i+1`, which for a tensor `i` that holds -1 would be empty.
        last = (start, end) == (-1, 0) and axis in dropped and -1 in infer_flags[number:][:1]
        input = aten.slice(input, axis, start, None if last else end)
    if any(input.shape[axis : axis + 1] != (1,) for axis in dropped):
        raise jd.ShapeError(f"can't drop axes {dropped} of a slice of shape {list(input.shape)}")
    return squeeze(input, dropped) if dropped else input
