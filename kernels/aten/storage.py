"""Sizes, strides and values read on the host.

A JAX array has no strides, so these see every tensor as the whole of a row-major storage.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

from .arguments import Ints, along, axis_of, concrete
from .dtypes import canonical


@jd.op("aten::dim(Tensor self) -> int", composite=True)
def dim(x: Array) -> int:
    return jnp.ndim(x)


@jd.op("aten::sym_numel(Tensor self) -> SymInt", composite=True)
def numel(x: Array) -> int:
    return math.prod(jnp.shape(x))


def _axis(x: Array, dim: int) -> int:
    if jnp.ndim(x) == 0:
        raise jd.ShapeError(f"dimension {dim} was asked of a tensor that has no dimensions")
    return axis_of(dim, x.ndim)


@jd.op("aten::sym_size.int(Tensor self, int dim) -> SymInt", composite=True)
def size(x: Array, dim: int) -> int:
    return jnp.shape(x)[_axis(x, dim)]


@jd.op("aten::sym_stride.int(Tensor self, int dim) -> SymInt", composite=True)
def stride(x: Array, dim: int) -> int:
    return math.prod(1 if n == 0 else n for n in jnp.shape(x)[_axis(x, dim) + 1 :])


@jd.op("aten::sym_storage_offset(Tensor self) -> SymInt", composite=True)
def storage_offset(x: Array) -> int:
    return 0


# The rank of the tensors that each of PyTorch's channels-last formats describes.
_CHANNELS_LAST = {"channels_last": 4, "channels_last_3d": 5}


@jd.op(
    "aten::sym_is_contiguous(Tensor self, MemoryFormat memory_format=0) -> SymBool", composite=True
)
def is_contiguous(x: Array, memory_format: str) -> bool:
    if memory_format not in _CHANNELS_LAST:
        return True
    shape = jnp.shape(x)
    return len(shape) == _CHANNELS_LAST[memory_format] and 1 in (shape[1], math.prod(shape[2:]))


@jd.op(
    "aten::as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None)"
    " -> Tensor(a)"
)
def as_strided(x: Array, size: Ints, stride: Ints, offset: int | None) -> Array:
    offset = offset or 0
    if len(size) != len(stride) or min([offset, *size, *stride]) < 0:
        raise jd.ArgumentError(
            f"`size` {list(size)} and `stride` {list(stride)} must have one length, "
            "and neither they nor `storage_offset` may be negative"
        )
    if 0 in size:
        return jnp.zeros(size, x.dtype)
    last = offset + sum((n - 1) * step for n, step in zip(size, stride))
    if last >= x.size:
        raise jd.ShapeError(
            f"the view reaches element {last}, but `self` has {x.size}. A JAX array has no storage "
            "beyond its own elements: pass the tensor that `self` was sliced from"
        )
    steps = (along(jnp.arange(n) * s, a, len(size)) for a, (n, s) in enumerate(zip(size, stride)))
    return x.ravel()[sum(steps, offset)]


@jd.op(
    "aten::resize_(Tensor(a!) self, SymInt[] size, *, MemoryFormat? memory_format=None)"
    " -> Tensor(a!)"
)
def resize(x: Array, size: Ints, *, memory_format: Any) -> Array:
    if tuple(size) != x.shape:
        raise jd.ShapeError(
            f"a `jax.Ref` keeps its shape, so `self` {x.shape} can't become {list(size)}. "
            "Make a new tensor with `aten.reshape`, `aten.slice` or `aten.constant_pad_nd`"
        )
    return x


@jd.op("aten::_local_scalar_dense(Tensor self) -> Scalar", composite=True)
def item(x: Array) -> Any:
    values = concrete(x, "the result is a Python number")
    if values.size == 0:
        raise jd.ShapeError("`self` is empty, so it has no value")
    return values.item(0)


@jd.op("aten::nonzero(Tensor self) -> Tensor", composite=True)
def nonzero(x: Array) -> Array:
    if jnp.size(x) == 0:
        return jnp.zeros((0, jnp.ndim(x)), canonical(np.int64))
    values = concrete(x, "the result's shape depends on the values of `self`")
    return jnp.asarray(np.argwhere(values), canonical(np.int64))
