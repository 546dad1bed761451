"""The `prim` namespace: a tensor's attributes, as operators."""

from jax import Array

import jdispatch as jd


@jd.op("prim::ndim(Tensor a) -> int", composite=True)
def _ndim(a: Array) -> int:
    return jd.ops.aten.dim(a)


@jd.op("prim::T(Tensor(a) a) -> Tensor(a)", composite=True)
def _reverse_axes(a: Array) -> Array:
    return jd.ops.aten.numpy_T(a)
