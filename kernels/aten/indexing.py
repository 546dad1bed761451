"""Reading and writing at positions given by tensors.

A compiled program can't raise where PyTorch reports an index out of range. Reads there give NaN
(the lowest value for integers) and writes are dropped.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import along, concrete, one_of, require_rank, with_axis
from .dtypes import BOOL, INTEGER, cast, category, limits, require, require_same

# Negative positions count from the end in `index` and `index_put` only.
NO_WRAP: dict[str, Any] = {"mode": "fill", "wrap_negative_indices": False}


def take(x: Array, index: Array, axis: int = 0) -> Array:
    """`jnp.take`, where a negative position is out of range."""
    require("an index", index.dtype, INTEGER)
    return x.at[(slice(None),) * axis + (index,)].get(**NO_WRAP)


@jd.op("aten::index_select(Tensor self, int dim, Tensor index) -> Tensor")
def index_select(x: Array, dim: int, index: Array) -> Array:
    require_rank("index", index, 0, 1)
    rows, axis = with_axis(x, dim)
    selected = take(rows, index.ravel(), axis)
    return selected if x.ndim else selected.reshape(())


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (np.bool_, np.uint8)


def _subscript(x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    """NumPy's subscript for `indices`, with masks turned into positions."""
    subscript: list[Any] = []
    for index in indices:
        if index is None:
            subscript.append(slice(None))
        elif _is_mask(index):
            covered = x.shape[len(subscript) : len(subscript) + index.ndim]
            if index.shape != covered:
                raise jd.ShapeError(f"a mask of shape {index.shape} can't index {covered}")
            mask = concrete(index, "how many elements a mask selects depends on its values")
            subscript.extend(mask.nonzero() if mask.ndim else [bool(mask)])
        else:
            require("an index", index.dtype, INTEGER)
            subscript.append(index)
    return tuple(subscript)


@jd.op("aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor", composite=True)
def index(x: Array, indices: list[Array | None]) -> Array:
    return jnp.asarray(x).at[_subscript(x, indices)].get(mode="fill")


@jd.op(
    "aten::index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)"
    " -> Tensor",
    composite=True,
)
def index_put(x: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    x, values = jnp.asarray(x), cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        [(axis, mask)] = given
        if mask.shape == x.shape[axis : axis + mask.ndim]:
            return _put_through_mask(x, axis, mask.astype(bool), values, accumulate)
    subscript = _subscript(x, indices)
    extra_axes = values.ndim - jax.eval_shape(lambda: x[subscript]).ndim
    values = values.squeeze(tuple(range(extra_axes)))
    if not accumulate:
        return x.at[subscript].set(values, mode="drop")
    return add_at(x.at[subscript], values, mode="drop")


def _put_through_mask(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """Each place reads its own value, so no size depends on the mask and it works under `jit`."""
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    extra_axes = values.ndim - (axis + 1 + len(after))
    values = jnp.expand_dims(values.squeeze(tuple(range(extra_axes))), range(-extra_axes))
    count = values.shape[axis]
    values = jnp.broadcast_to(values, (*before, count, *after))
    if count == 1:
        values = values.reshape(*before, *[1] * mask.ndim, *after)
    else:
        text = f"aten::index_put: the mask does not select {count} places, one for each value"
        mask = jd.ops.prim.checked(mask, mask.sum() == count, text)
        numbers = jnp.cumsum(mask).reshape(mask.shape) - 1
        values = jnp.take(values, numbers, axis, mode="clip") if count else x
    chosen = mask.reshape(*mask.shape, *[1] * len(after))
    return jnp.where(chosen, values + x if accumulate else values, x)


def add_at(place: Any, values: Array, **options: Any) -> Array:
    """`place.add`, where booleans add by `or`."""
    return (place.max if category(values.dtype) == BOOL else place.add)(values, **options)


def _coordinates(x: Array, dim: int, index: Array) -> tuple[Array, tuple[Array, ...]]:
    """`x` with at least one axis, and the subscript that `gather` and `scatter` mean."""
    require("`index`", index.dtype, INTEGER)
    x, axis = with_axis(x, dim)
    index = jnp.atleast_1d(index)
    if index.ndim != x.ndim or any(
        a != axis and not n <= x.shape[a] for a, n in enumerate(index.shape)
    ):
        raise jd.ShapeError(
            f"`index` {index.shape} must have the rank of `self` {x.shape}, "
            f"and be no larger outside dimension {dim}"
        )
    return x, tuple(
        index if a == axis else along(jnp.arange(n), a, x.ndim) for a, n in enumerate(index.shape)
    )


@jd.op("aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor")
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Array:
    if index.size == 0:
        return jnp.zeros(index.shape, x.dtype)
    rows, where = _coordinates(x, dim, index)
    return rows.at[where].get(**NO_WRAP).reshape(index.shape)


def _scatter(x: Array, dim: int, index: Array, src: Array, write: Any) -> Array:
    """Check the arguments, then `write(rows, subscript, values)`."""
    require_same(self=x, src=src)
    if index.size == 0:
        return x
    rows, where = _coordinates(x, dim, index)
    shape, src = index.shape or (1,), jnp.atleast_1d(src)
    if src.ndim != len(shape) or any(not n <= m for n, m in zip(shape, src.shape)):
        raise jd.ShapeError(f"`index` {index.shape} must fit inside `src` {src.shape}")
    return write(rows, where, lax.slice(src, (0,) * src.ndim, shape)).reshape(x.shape)


def _set(x: Array, where: Any, values: Any) -> Array:
    return x.at[where].set(values, **NO_WRAP)


def _sum(x: Array, where: Any, values: Array) -> Array:
    return add_at(x.at[where], values, **NO_WRAP)


@jd.op("aten::scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor")
def scatter(x: Array, dim: int, index: Array, src: Array) -> Array:
    return _scatter(x, dim, index, src, _set)


@jd.op("aten::scatter.value(Tensor self, int dim, Tensor index, Scalar value) -> Tensor")
def scatter_value(x: Array, dim: int, index: Array, value: Array) -> Array:
    return _scatter(x, dim, index, jnp.broadcast_to(cast(value, x.dtype), index.shape), _set)


@jd.op("aten::scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor")
def scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return _scatter(x, dim, index, src, _sum)


@jax.custom_jvp
def _product(x: Array, where: Any, values: Array) -> Array:
    place = x.at[where]
    return (place.min if category(x.dtype) == BOOL else place.multiply)(values, **NO_WRAP)


@_product.defjvp
def _product_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX has no rule for repeated positions. A factor's slope is the product of the others."""
    (x, where, values), (dx, _, dvalues) = primals, tangents
    safe_x, safe_values = jnp.where(x == 0, 1, x), jnp.where(values == 0, 1, values)
    nonzero = _product(safe_x, where, safe_values)
    zeros = _sum(cast(x == 0, np.int32), where, cast(values == 0, np.int32))
    slope_x = jnp.where(zeros == cast(x == 0, np.int32), nonzero / safe_x, 0)
    alone = zeros[where] == cast(values == 0, np.int32)
    slope_values = jnp.where(alone, nonzero[where] / safe_values, 0)
    return _product(x, where, values), _sum(slope_x * dx, where, slope_values * dvalues)


def _reduce(x: Array, where: Any, values: Array, *, reduce: str, include_self: bool) -> Array:
    if reduce in ("amax", "amin"):
        if not include_self:
            lowest, highest = limits(x.dtype)
            x = _set(x, where, lowest if reduce == "amax" else highest)
        return getattr(x.at[where], reduce[1:])(values, **NO_WRAP)
    if not include_self:
        x = _set(x, where, cast(reduce == "prod", x.dtype))
    if reduce != "mean":
        return (_product if reduce == "prod" else _sum)(x, where, values)
    counts = _sum(jnp.full(x.shape, include_self, np.int32), where, jnp.ones((), np.int32))
    total, counts = _sum(x, where, values), cast(jnp.maximum(counts, 1), x.dtype)
    return total // counts if category(x.dtype) == INTEGER else cast(total / counts, x.dtype)


@jd.op(
    "aten::scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, "
    "bool include_self=True) -> Tensor"
)
def scatter_reduce(
    x: Array, dim: int, index: Array, src: Array, reduce: str, *, include_self: bool
) -> Array:
    one_of("reduce", reduce, ("sum", "prod", "mean", "amax", "amin"))
    write = functools.partial(_reduce, reduce=reduce, include_self=include_self)
    return _scatter(x, dim, index, src, write)


@jd.op("aten::masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    require("`mask`", mask.dtype, BOOL)
    require_same(self=x, source=source)
    x, mask = jnp.broadcast_arrays(x, mask)
    if source.size == 0:
        return x
    turn = jd.ops.array.cumsum(cast(mask.ravel(), np.int32), 0) - 1
    return jnp.where(mask, take(source.ravel(), turn).reshape(x.shape), x)
