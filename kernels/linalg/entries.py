"""Small matrices as lists of rows of entries, for bodies that `jd.compiled_kernel` compiles.

An entry is an array of the batch's shape, so that it becomes one vector register.
"""

import functools
from collections.abc import Iterable, Sequence

import jax
from jax import lax

Array = jax.Array
Matrix = list[list[Array]]


def entries(a: Array) -> Matrix:
    return [list(jax.numpy.unstack(row, axis=-1)) for row in jax.numpy.unstack(a, axis=-2)]


def packed(rows: Sequence[Sequence[Array]]) -> Array:
    return jax.numpy.stack([jax.numpy.stack(row, -1) for row in rows], -2)


def transposed(rows: Matrix) -> Matrix:
    return [list(column) for column in zip(*rows)]


def identity(rows: int, columns: int, like: Array) -> Matrix:
    zero, one = lax.full_like(like, 0), lax.full_like(like, 1)
    return [[one if i == j else zero for j in range(columns)] for i in range(rows)]


def dot(xs: Iterable[Array], ys: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, map(lax.mul, xs, ys))


def minus(xs: Iterable[Array], factor: Array, ys: Iterable[Array]) -> list[Array]:
    """`xs - factor * ys`."""
    return [lax.sub(x, lax.mul(factor, y)) for x, y in zip(xs, ys)]


def swapped(swaps: Array, xs: Sequence[Array], ys: Sequence[Array]) -> tuple[list[Array], ...]:
    return tuple([lax.select(swaps, b, a) for a, b in zip(p, q)] for p, q in ((xs, ys), (ys, xs)))
