"""Reshaping, slicing, joining and splitting. A view is a plain value here."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim

import jdispatch as jd

from .arguments import Ints, axes_of, axis_of, require_rank, require_shape, with_axis
from .dtypes import cast, promote

# Exported programs write "to the end" as the largest int64.
_TO_THE_END = 2**63 - 1


@jd.op("aten::alias(Tensor(a) self) -> Tensor(a)")
def alias(x: Array) -> Array:
    return x


@jd.op("aten::detach(Tensor(a) self) -> Tensor(a)", composite=True)
def detach(x: Array) -> Array:
    return lax.stop_gradient(x)


@jd.op("aten::view(Tensor(a) self, SymInt[] size) -> Tensor(a)")
def view(x: Array, size: Ints) -> Array:
    shape, known = size, [n for n in size if n != -1]
    if len(size) - len(known) == 1 and math.prod(known) != 0:
        shape = [x.size // math.prod(known) if n == -1 else n for n in size]
    if any(n < 0 for n in shape) or math.prod(shape) != x.size:
        raise jd.ShapeError(f"a tensor of shape {x.shape} can't take the shape {list(size)}")
    return x.reshape(shape)


@jd.op("aten::reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)", composite=True)
def reshape(x: Array, shape: Ints) -> Array:
    return view(x, shape)


@jd.op(
    "aten::flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)",
    composite=True,
)
def flatten(x: Array, start_dim: int, end_dim: int) -> Array:
    start, stop = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    if start >= stop:
        raise jd.ShapeError(f"`start_dim` ({start_dim}) comes after `end_dim` ({end_dim})")
    return view(x, [*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]])


@jd.op("aten::unsqueeze(Tensor(a) self, int dim) -> Tensor(a)")
def unsqueeze(x: Array, dim: int) -> Array:
    return jnp.expand_dims(x, axis_of(dim, x.ndim + 1))


@jd.op("aten::squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)")
def squeeze_several(x: Array, dims: Ints) -> Array:
    return x.squeeze([axis for axis in axes_of(dims, x.ndim) if x.shape[axis] == 1])


@jd.op("aten::squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)", composite=True)
def squeeze_one(x: Array, dim: int) -> Array:
    return squeeze_several(x, [dim])


@jd.op("aten::squeeze(Tensor(a) self) -> Tensor(a)", composite=True)
def squeeze_all(x: Array) -> Array:
    return squeeze_several(x, list(range(x.ndim)))


@jd.op("aten::permute(Tensor(a) self, int[] dims) -> Tensor(a)")
def permute(x: Array, dims: Ints) -> Array:
    if len(dims) != x.ndim:
        raise jd.ShapeError(f"`dims` must order all {x.ndim} dimensions, but is {list(dims)}")
    return x.transpose(axes_of(dims, x.ndim))


@jd.op("aten::transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)")
def transpose(x: Array, dim0: int, dim1: int) -> Array:
    first, second = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return x if first == second else x.swapaxes(first, second)


@jd.op("aten::numpy_T(Tensor(a) self) -> Tensor(a)", composite=True)
def reverse_axes(x: Array) -> Array:
    return permute(x, list(reversed(range(x.ndim))))


@jd.op("aten::t(Tensor(a) self) -> Tensor(a)", composite=True)
def t(x: Array) -> Array:
    require_rank("self", x, 0, 1, 2)
    return reverse_axes(x)


@jd.op("aten::expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)")
def expand(x: Array, size: Ints, *, implicit: bool) -> Array:
    added = max(len(size) - x.ndim, 0)
    shape = [*size[:added], *(old if n == -1 else n for n, old in zip(size[added:], x.shape))]
    fits = all(old in (1, n) for old, n in zip(x.shape, shape[added:]))
    if len(size) < x.ndim or not fits or any(n < 0 for n in shape):
        raise jd.ShapeError(f"a tensor of shape {x.shape} can't be expanded to {list(size)}")
    return jnp.broadcast_to(x, shape)


@jd.op("aten::repeat(Tensor self, SymInt[] repeats) -> Tensor")
def repeat(x: Array, repeats: Ints) -> Array:
    if len(repeats) < x.ndim or any(n < 0 for n in repeats):
        raise jd.ShapeError(
            f"`repeats` needs a count for each of {x.ndim} dimensions, but is {list(repeats)}"
        )
    return jnp.tile(x, repeats)


@jd.op("aten::flip(Tensor self, int[] dims) -> Tensor")
def flip(x: Array, dims: Ints) -> Array:
    return lax.rev(x, axes_of(dims, x.ndim))


@jd.op("aten::diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)")
def diagonal(x: Array, offset: int, dim1: int, dim2: int) -> Array:
    planes = jnp.moveaxis(x, axes_of([dim1, dim2], x.ndim), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    steps = jnp.arange(max(min(planes.shape[-2] - row, planes.shape[-1] - column), 0))
    return planes[..., row + steps, column + steps]


@jd.op("aten::tril(Tensor self, SymInt diagonal=0) -> Tensor")
def tril(x: Array, offset: int) -> Array:
    return jnp.tril(x, offset)


@jd.op("aten::triu(Tensor self, SymInt diagonal=0) -> Tensor")
def triu(x: Array, offset: int) -> Array:
    return jnp.triu(x, offset)


def _existing_axis(x: Array, dim: int) -> int:
    if x.ndim == 0:
        raise jd.ShapeError("the tensor must have at least one dimension, but has none")
    return axis_of(dim, x.ndim)


def _bounds(length: int, start: int | None, end: int | None, step: int) -> tuple[int, int]:
    """As `slice.indices`, but for symbolic sizes too."""

    def clip(position: int) -> Any:
        return max_dim(position + length, 0) if position < 0 else min_dim(position, length)

    if step <= 0:
        raise jd.ArgumentError(f"`step` must be positive, but is {step}; `aten.flip` reverses")
    first = 0 if start is None else clip(start)
    return first, length if end in (None, _TO_THE_END) else max_dim(clip(end or 0), first)


_RANGE = "int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1"


@jd.op(f"aten::slice.Tensor(Tensor(a) self, {_RANGE}) -> Tensor(a)")
def slice_(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    axis = _existing_axis(x, dim)
    return lax.slice_in_dim(x, *_bounds(x.shape[axis], start, end, step), step, axis)


@jd.op(f"aten::slice_scatter(Tensor self, Tensor src, {_RANGE}) -> Tensor")
def slice_scatter(
    x: Array, src: Array, dim: int, start: int | None, end: int | None, step: int
) -> Array:
    axis = _existing_axis(x, dim)
    where = (slice(None),) * axis + (slice(*_bounds(x.shape[axis], start, end, step), step),)
    require_shape("src", src, x[where].shape)
    return x.at[where].set(cast(src, x.dtype))


@jd.op("aten::unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)")
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    rows, axis = with_axis(x, dim)
    if step < 1 or not 0 <= size <= rows.shape[axis]:
        raise jd.ShapeError(f"dimension {dim} of {x.shape} has no windows of {size}, {step} apart")
    starts = jnp.arange((rows.shape[axis] - size) // step + 1) * step
    windows = rows.take(starts[:, None] + jnp.arange(size)[None], axis, mode="clip")
    return jnp.moveaxis(windows, axis + 1, -1) if x.ndim else windows[0]


def _position(x: Array, dim: int, index: int) -> tuple[int, int]:
    axis = _existing_axis(x, dim)
    if not -x.shape[axis] <= index < x.shape[axis]:
        raise jd.ShapeError(f"index {index} is out of range for dimension {dim} of {x.shape}")
    return axis, index + x.shape[axis] if index < 0 else index


@jd.op("aten::select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)")
def select(x: Array, dim: int, index: int) -> Array:
    axis, index = _position(x, dim, index)
    return lax.slice_in_dim(x, index, index + 1, 1, axis).squeeze(axis)


@jd.op("aten::select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor")
def select_scatter(x: Array, src: Array, dim: int, index: int) -> Array:
    axis, index = _position(x, dim, index)
    require_shape("src", src, x.shape[:axis] + x.shape[axis + 1 :])
    return lax.dynamic_update_index_in_dim(x, cast(src, x.dtype), index, axis)


def _joined(tensors: Sequence[Array]) -> list[Array]:
    if not tensors:
        raise jd.ArgumentError("`tensors` must hold at least one tensor")
    return promote(*tensors)


@jd.op("aten::cat(Tensor[] tensors, int dim=0) -> Tensor")
def cat(tensors: list[Array], dim: int) -> Array:
    tensors = _joined(tensors)
    # An empty vector joins tensors of any rank.
    parts = [x for x in tensors if x.shape != (0,)]
    return jnp.concatenate(parts, _existing_axis(parts[0], dim)) if parts else tensors[0]


@jd.op("aten::stack(Tensor[] tensors, int dim=0) -> Tensor")
def stack(tensors: list[Array], dim: int) -> Array:
    parts = _joined([jnp.expand_dims(x, axis_of(dim, x.ndim + 1)) for x in tensors])
    for x in tensors:
        require_shape("tensors", x, tensors[0].shape)
    return jnp.concatenate(parts, dim)


@jd.op(
    "aten::split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]"
)
def split_with_sizes(x: Array, sizes: Ints, dim: int) -> list[Array]:
    axis = _existing_axis(x, dim)
    if sum(sizes) != x.shape[axis] or any(n < 0 for n in sizes):
        raise jd.ShapeError(f"the sizes {list(sizes)} don't add up to dimension {dim} of {x.shape}")
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, stop, 1, axis) for start, stop in edges]


@jd.op(
    "aten::split.sizes(Tensor(a -> *) self, SymInt[] split_size, int dim=0) -> Tensor(a)[]",
    composite=True,
)
def split_sizes(x: Array, sizes: Ints, dim: int) -> list[Array]:
    return split_with_sizes(x, sizes, dim)


@jd.op(
    "aten::split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]",
    composite=True,
)
def split(x: Array, size: int, dim: int) -> list[Array]:
    length = x.shape[_existing_axis(x, dim)]
    if size < (1 if length else 0):
        raise jd.ArgumentError(f"`split_size` must be positive, but is {size}")
    sizes = [min(size, length - start) for start in range(0, length, size or 1)]
    return split_with_sizes(x, sizes or [0], dim)


@jd.op("aten::unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]")
def unbind(x: Array, dim: int) -> list[Array]:
    axis = _existing_axis(x, dim)
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]
