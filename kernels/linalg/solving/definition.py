"""`linalg::solve`, `inv`, `det`, `cholesky` and `triangular_solve`."""

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..lanes import BATCHED, register_lanes
from ..products.definition import matmul
from . import cpu

Array = jax.Array


@jd.op("linalg::solve(Float<*b n n> a, Float<*b n k> b) -> Float<*b n k>", BATCHED)
def solve(a: Array, b: Array) -> Array:
    """The `x` for which `a @ x == b`, by elimination with row pivoting, as `jnp.linalg.solve`.

    A singular `a` gives infinities or NaN.
    """
    return jnp.linalg.solve(a, b)


register_lanes(solve, cpu.solve, flops=3)


@solve.register_jvp
def _(tangents: tuple[Array, Array], x: Array, a: Array, b: Array) -> Array:
    return solve(a, tangents[1] - matmul(tangents[0], x))


@solve.register_vjp
def _(cotangent: Array, x: Array, a: Array, b: Array) -> tuple[Array, Array]:
    db = solve(a.mT, cotangent)
    return -matmul(db, x.mT).astype(a.dtype), db.astype(b.dtype)


@jd.op("linalg::inv(Float<*b n n> a) -> Float<*b n n>", BATCHED)
def inv(a: Array) -> Array:
    """The inverse of each matrix, as `jnp.linalg.inv`. A singular one gives infinities or NaN."""
    return jnp.linalg.inv(a)


register_lanes(inv, cpu.inv, flops=2)


@inv.register_jvp
def _(tangents: tuple[Array], inverse: Array, a: Array) -> Array:
    return -matmul(matmul(inverse, tangents[0]), inverse)


@inv.register_vjp
def _(cotangent: Array, inverse: Array, a: Array) -> tuple[Array]:
    return (-matmul(matmul(inverse.mT, cotangent), inverse.mT),)


@jd.op("linalg::det(Float<*b n n> a) -> Float<*b>", BATCHED)
def det(a: Array) -> Array:
    """The determinant of each matrix, as `jnp.linalg.det`."""
    return jnp.linalg.det(a)


register_lanes(det, cpu.det, flops=1)


@jd.op("linalg::cholesky(Float<*b n n> a) -> Float<*b n n>", BATCHED)
def cholesky(a: Array) -> Array:
    """The lower triangular `x` for which `x @ x.mT == a`, as `jnp.linalg.cholesky`.

    It takes the mean of `a` and its transpose, and gives NaN if that is not positive definite.
    """
    return jnp.linalg.cholesky(a)


register_lanes(cholesky, cholesky.__wrapped__, flops=1)


@jd.op(
    "linalg::triangular_solve(Float<*b n n> a, Float<*b n k> b, *, bool lower=False,"
    " bool unit_diagonal=False) -> Float<*b n k>",
    BATCHED,
)
def triangular_solve(
    a: Array, b: Array, *, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """`solve` with the upper or `lower` triangle of `a`, as `jax.scipy.linalg.solve_triangular`."""
    return jax.scipy.linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit_diagonal)


register_lanes(triangular_solve, triangular_solve.__wrapped__, flops=1)
