"""Factorizations of many small real matrices, unrolled, on lists of rows.

With a matrix in each lane, a row is a few registers, and no work is spent on masked entries.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LARGEST = 8
_LEAST_BATCH = 8


def suits(*arrays: Array) -> bool:
    fit = all(0 < n <= _LARGEST for x in arrays for n in x.shape[-2:])
    is_many = math.prod(arrays[0].shape[:-2]) >= _LEAST_BATCH
    return fit and is_many and not jnp.iscomplexobj(arrays[0])


def _rows(a: Array) -> list[Array]:
    return [lax.index_in_dim(a, i, a.ndim - 2) for i in range(a.shape[-2])]


def _part(row: Array, start: int, stop: int | None = None) -> Array:
    return lax.slice_in_dim(row, start, stop, axis=row.ndim - 1)


def _entry(row: Array, j: int) -> Array:
    return _part(row, j, j + 1)


def _joined(parts: list[Array], axis: int) -> Array:
    return lax.concatenate([x for x in parts if x.size], parts[0].ndim + axis)


def _where(flag: Array, x: Array, y: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(flag, x.shape, range(x.ndim)), x, y)


def _less(row: Array, factor: Array, other: Array) -> Array:
    return lax.sub(row, lax.mul(factor, other))


def cholesky(a: Array) -> Array:
    """Works on the columns of the lower triangle. The upper one stays as it is."""
    columns = _rows(a.mT)
    rest = [_part(column, j) for j, column in enumerate(columns)]
    failed = lax.full_like(_entry(rest[0], 0), False, bool)
    for j, column in enumerate(columns):
        pivot = _entry(rest[j], 0)
        root, failed = lax.sqrt(pivot), lax.bitwise_or(failed, pivot <= 0)
        scaled = lax.mul(_part(rest[j], 1), 1 / root)
        for i in range(len(columns) - j - 1):
            rest[j + 1 + i] = _less(rest[j + 1 + i], _entry(scaled, i), _part(scaled, i))
        columns[j] = _joined([_part(column, 0, j), root, scaled], -1)
    return _joined([_where(failed, lax.full_like(x, np.nan), x) for x in columns], -2).mT


def lu(a: Array) -> tuple[Array, Array, Array]:
    """With LAPACK's choice of pivots."""
    rows, pivots = _rows(a), []
    numbers = [lax.full_like(_entry(rows[0], 0), i, np.int32) for i in range(len(rows))]
    order = numbers.copy()
    for j in range(min(a.shape[-2:])):
        below, best, peak = range(j + 1, len(rows)), numbers[j], lax.abs(_entry(rows[j], j))
        for i in below:
            size = lax.abs(_entry(rows[i], j))
            is_greater = lax.gt(size, peak)
            best, peak = (
                lax.select(is_greater, numbers[i], best),
                lax.select(is_greater, size, peak),
            )
        pivots.append(best)
        for i in below:
            swaps = lax.eq(best, numbers[i])
            for xs in (rows, order):
                xs[j], xs[i] = _where(swaps, xs[i], xs[j]), _where(swaps, xs[j], xs[i])
        pivot = _entry(rows[j], j)
        pivot = lax.select(pivot == 0, lax.full_like(pivot, 1), pivot)
        for i in below:
            factor = lax.div(_entry(rows[i], j), pivot)
            rest = _less(_part(rows[i], j + 1), factor, _part(rows[j], j + 1))
            rows[i] = _joined([_part(rows[i], 0, j), factor, rest], -1)
    return _joined(rows, -2), _joined(pivots, -2)[..., 0], _joined(order, -2)[..., 0]


def substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """Solves with a triangle on the left."""
    triangle, x = _rows(a), _rows(b)
    order = range(len(x)) if lower else range(len(x) - 1, -1, -1)
    for done, i in enumerate(order):
        for j in order[:done]:
            x[i] = _less(x[i], _entry(triangle[i], j), x[j])
        if not unit_diagonal:
            x[i] = lax.div(x[i], _entry(triangle[i], i))
    return _joined(x, -2)
