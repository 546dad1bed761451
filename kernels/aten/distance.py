"""Norms of vectors, and the distances between them."""

from typing import Any

import numpy as np
from jax import Array

import jdispatch as jd

from .arguments import Ints, concrete, reduced_axes, require_rank
from .dtypes import COMPLEX, FLOAT, cast, given_or, require, require_same, widen
from .reduction import vector_norm
from .unary import absolute


@jd.op(
    "aten::linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, "
    "ScalarType? dtype=None) -> Tensor",
    composite=True,
)
def linalg_vector_norm(
    x: Array, order: Any, dims: Ints | None, keepdim: bool, *, dtype: np.dtype | None
) -> Array:
    require("`self`", x.dtype, FLOAT, COMPLEX)
    p = float(concrete(order, "the formula depends on `ord`"))
    magnitudes = absolute(cast(x, given_or(dtype, x.dtype)))
    norm = vector_norm(widen(magnitudes), p, reduced_axes(dims, x.ndim), keepdim)
    return cast(norm, magnitudes.dtype)


def _distance(a: Array, b: Array, p: float) -> Array:
    require("the points", a.dtype, FLOAT)
    if p < 0:
        raise jd.ArgumentError(f"`p` must not be negative, but is {p}")
    return cast(vector_norm(absolute(widen(a) - widen(b)), p, [-1]), a.dtype)


@jd.op("aten::_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor")
def cdist(x1: Array, x2: Array, p: float, compute_mode: int | None) -> Array:
    require_same(x1=x1, x2=x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise jd.ShapeError(
            f"`x1` and `x2` must hold rows of one length, but have shapes {x1.shape} and {x2.shape}"
        )
    return _distance(x1[..., :, None, :], x2[..., None, :, :], p)


@jd.op("aten::_pdist_forward(Tensor self, float p=2.) -> Tensor")
def pdist(x: Array, p: float) -> Array:
    require_rank("self", x, 2)
    return _distance(x[:, None], x[None], p)[np.triu_indices(x.shape[0], 1)]
