"""The `prim` namespace: a tensor's attributes, and assertions, as operators."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd


@jd.op("prim::ndim(Tensor a) -> int", composite=True)
def _ndim(a: Array) -> int:
    return jd.ops.aten.dim(a)


@jd.op("prim::T(Tensor(a) a) -> Tensor(a)", composite=True)
def _reverse_axes(a: Array) -> Array:
    return jd.ops.aten.numpy_T(a)


@jd.op("prim::require(Bool<*b> holds, str message) -> Bool<*b>", traits=[jd.traits.Elementwise])
def _require(holds: Array, message: str) -> Array:
    """All true. On a CPU it first raises `message` if an element of `holds` is false."""
    return jnp.ones_like(holds)


@_require.register_kernel("cpu", name="raising")
@jd.numpy_kernel
def _raising(holds: np.ndarray, message: str) -> np.ndarray:
    if not np.all(holds):
        raise ValueError(message)
    return np.asarray(holds)


@jd.op("prim::checked(Tensor a, Tensor holds, str message) -> Tensor", composite=True)
def _checked(a: Array, holds: Array, message: str) -> Array:
    """`a`, which can't be computed on a CPU unless all of `holds` is true."""
    # XLA would drop a check that no result depends on.
    return jnp.where(_require(jnp.all(holds), message), a, jnp.zeros_like(a))
