"""Elimination, unrolled. The right side takes part, so no permutation has to be looked up."""

import jax
import jax.numpy as jnp
from jax import lax

from ..entries import Matrix, entries, identity, minus, packed, swapped

Array = jax.Array


def _eliminated(rows: Matrix) -> tuple[Matrix, Array]:
    """Each row of the triangle from its diagonal on, and whether an odd number were swapped."""
    done, is_odd = [], jnp.zeros_like(rows[0][0], bool)
    while rows:
        top, *rows = rows
        for i, row in enumerate(rows):
            is_greater = lax.gt(lax.abs(row[0]), lax.abs(top[0]))
            top, rows[i] = swapped(is_greater, top, row)
            is_odd = lax.ne(is_odd, is_greater)
        pivot = lax.select(top[0] == 0, jnp.ones_like(top[0]), top[0])
        rows = [minus(row[1:], lax.div(row[0], pivot), top[1:]) for row in rows]
        done.append(top)
    return done, is_odd


def _solved(a: Matrix, b: Matrix) -> Array:
    x: Matrix = []
    for diagonal, *rest in reversed(_eliminated([left + right for left, right in zip(a, b)])[0]):
        row = rest[len(x) :]
        for factor, known in zip(rest, x):
            row = minus(row, factor, known)
        x.insert(0, [lax.div(entry, diagonal) for entry in row])
    return packed(x)


def solve(a: Array, b: Array) -> Array:
    return _solved(entries(a), entries(b))


def inv(a: Array) -> Array:
    rows = entries(a)
    return _solved(rows, identity(len(rows), len(rows), rows[0][0]))


def det(a: Array) -> Array:
    rows, is_odd = _eliminated(entries(a))
    # Exponents are summed apart, so that no partial product overflows.
    fractions, exponents = zip(*(jnp.frexp(row[0]) for row in rows))
    product = jnp.where(is_odd, -1, 1).astype(a.dtype)
    for fraction in fractions:
        product *= fraction
    return jnp.ldexp(product, sum(exponents))
