"""Sorting and searching, on the `array` operators."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

from .arguments import one_of, require_rank, require_shape, with_axis
from .dtypes import BOOL, FLOAT, INTEGER, as_index, cast, category, limits, require, result_type
from .gradients import with_gradient_of

_RESULTS = "(Tensor values, Tensor indices)"


@jd.op("aten::argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor")
def argsort(x: Array, dim: int, descending: bool) -> Array:
    require("`self`", x.dtype, BOOL, INTEGER, FLOAT)
    rows, axis = with_axis(x, dim)
    return as_index(jd.ops.array.argsort(rows, axis, descending=descending)).reshape(x.shape)


@jd.op(f"aten::sort(Tensor self, int dim=-1, bool descending=False) -> {_RESULTS}")
def sort(x: Array, dim: int, descending: bool) -> tuple[Array, Array]:
    # Sorting the values alone is the faster sort, and XLA drops a result that is not used.
    order = argsort(x, dim, descending)
    rows, axis = with_axis(x, dim)
    return jd.ops.array.sort(rows, axis, descending=descending).reshape(x.shape), order


@jd.op(
    "aten::argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False)"
    " -> Tensor",
    composite=True,
)
def argsort_stable(x: Array, *, stable: bool, dim: int, descending: bool) -> Array:
    return argsort(x, dim, descending)


@jd.op(
    "aten::sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False)"
    f" -> {_RESULTS}",
    composite=True,
)
def sort_stable(x: Array, *, stable: bool | None, dim: int, descending: bool) -> Any:
    return sort(x, dim, descending)


@jd.op(
    "aten::topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True)"
    f" -> {_RESULTS}"
)
def topk(x: Array, k: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Array, Array]:
    require("`self`", x.dtype, INTEGER, FLOAT)
    rows, axis = with_axis(x, dim)
    if not 0 <= k <= rows.shape[axis]:
        raise jd.ShapeError(f"`k` is {k}, but dimension {dim} of {x.shape} has fewer elements")
    if x.ndim == 0:
        return x, as_index(jnp.zeros(()))
    keys = jax.lax.stop_gradient(jnp.moveaxis(x, axis, -1))
    if category(x.dtype) == FLOAT:
        # `top_k` orders NaNs by their sign; to PyTorch each is the largest number.
        keys = jnp.where(jnp.isnan(keys), jnp.nan, keys)
        keys = keys if largest else -keys
    elif not largest:
        keys = ~keys
    order = jnp.moveaxis(jd.ops.array.top_k(keys, k)[1], -1, axis)
    return jnp.take_along_axis(x, order, axis, mode="promise_in_bounds"), as_index(order)


def _define_median(name: str, skips_nan: bool) -> None:
    @jd.op(f"aten::{name}.dim(Tensor self, int dim, bool keepdim=False) -> {_RESULTS}")
    def along_axis(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        """The lower of the two middle elements."""
        require("`self`", x.dtype, INTEGER, FLOAT)
        rows, axis = with_axis(x, dim)
        if not rows.shape[axis]:
            raise jd.ShapeError(f"an empty dimension has no median, and `self` has shape {x.shape}")
        # NaNs sort last, so the first of them stands right after the numbers.
        numbers = jnp.sum(rows == rows, axis, np.int32, keepdims=True)
        rank = jnp.maximum(numbers - 1, 0) // 2
        rank = rank if skips_nan else jnp.where(numbers < rows.shape[axis], numbers, rank)
        where = jnp.take_along_axis(
            argsort(rows, axis, False), rank, axis, mode="promise_in_bounds"
        )
        found = jnp.take_along_axis(rows, where, axis, mode="promise_in_bounds")
        return (found, where) if keepdim and x.ndim else (found.squeeze(axis), where.squeeze(axis))

    @jd.op(f"aten::{name}(Tensor self) -> Tensor")
    def whole(x: Array) -> Array:
        """The elements that equal the median share its gradient."""
        if not x.size:
            return jnp.full(
                (), np.nan if category(x.dtype) == FLOAT else limits(x.dtype)[0], x.dtype
            )
        value = along_axis(jax.lax.stop_gradient(x).ravel(), 0, False)[0]
        if category(x.dtype) != FLOAT:
            return value
        equal = (x == value) | (jnp.isnan(x) & jnp.isnan(value))
        return with_gradient_of(value, jnp.mean(x, where=equal))


_define_median("median", False)
_define_median("nanmedian", True)


@jd.op_family(
    "aten::searchsorted.{T}(Tensor sorted_sequence, {T} self, *, bool out_int32=False, "
    "bool right=False, str? side=None, Tensor? sorter=None) -> Tensor",
    T=["Tensor", "Scalar"],
)
def searchsorted(
    sequence: Array, x: Array, *, out_int32: bool, right: bool, side: str | None, sorter: Any
) -> Array:
    if one_of("side", side, (None, "left", "right")) == "left" and right:
        raise jd.ArgumentError('`right=True` contradicts `side="left"`')
    if sequence.ndim == 0 or (sequence.ndim > 1 and sequence.shape[:-1] != x.shape[:-1]):
        raise jd.ShapeError(
            f"`sorted_sequence` {sequence.shape} must be a vector, "
            f"or match `self` {x.shape} in all dimensions but the last"
        )
    require_shape("sorter", sorter, sequence.shape)
    if sorter is not None:
        sequence = jnp.take_along_axis(sequence, sorter, -1)

    def search(row: Array, values: Array) -> Array:
        return jd.ops.array.searchsorted(row, values, side=side or ("right" if right else "left"))

    dtype = result_type(sequence, x)
    sequence, x = cast(sequence, dtype), cast(x, dtype)
    if sequence.ndim == 1:
        found = search(sequence, x)
    else:
        rows = math.prod(x.shape[:-1])
        found = jax.vmap(search)(*(a.reshape(rows, a.shape[-1]) for a in (sequence, x)))
    return cast(found, np.int32 if out_int32 else np.int64).reshape(x.shape)


@jd.op(
    "aten::bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, "
    "bool right=False) -> Tensor",
    composite=True,
)
def bucketize(x: Array, boundaries: Array, **options: bool) -> Array:
    require_rank("boundaries", boundaries, 1)
    return jd.ops.aten.searchsorted.Tensor(boundaries, x, **options)
