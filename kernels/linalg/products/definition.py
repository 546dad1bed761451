"""`linalg::matmul`."""

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..entries import dot, entries, packed
from ..lanes import BATCHED, register_lanes

Array = jax.Array


@jd.op("linalg::matmul(Float<*b m k> a, Float<*b k n> b) -> Float<*b m n>", BATCHED)
def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for each pair of matrices, at full precision on every device."""
    return jnp.matmul(a, b, precision="highest")


def _unrolled(a: Array, b: Array) -> Array:
    columns = entries(b.mT)
    return packed([[dot(row, column) for column in columns] for row in entries(a)])


register_lanes(matmul, _unrolled, flops=2)


@matmul.register_jvp
def _(tangents: tuple[Array, Array], output: Array, a: Array, b: Array) -> Array:
    return matmul(tangents[0], b) + matmul(a, tangents[1])


@matmul.register_vjp
def _(cotangent: Array, output: Array, a: Array, b: Array) -> tuple[Array, Array]:
    return matmul(cotangent, b.mT).astype(a.dtype), matmul(a.mT, cotangent).astype(b.dtype)
