"""Householder reflections and Jacobi rotations, unrolled."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..entries import Matrix, dot, entries, identity, minus, packed, swapped, transposed

Array = jax.Array
# Sweeps converge quadratically, and about five are usual.
_MOST_SWEEPS = 30


def _peak(xs: list[Array]) -> Array:
    return functools.reduce(lax.max, map(lax.abs, xs))


def _scale(xs: list[Array]) -> Array:
    """What to divide by so that squares neither overflow nor vanish."""
    info = jnp.finfo(xs[0].dtype)
    return lax.clamp(info.tiny, _peak(xs), 1 / info.tiny)


def _times(xs: list[Array], factor: Array) -> list[Array]:
    return [lax.mul(x, factor) for x in xs]


def _norm(xs: list[Array]) -> Array:
    scale = _scale(xs)
    scaled = _times(xs, 1 / scale)
    return scale * lax.sqrt(dot(scaled, scaled))


def _reflected(column: list[Array], j: int, tau: Array, tail: list[Array]) -> list[Array]:
    amount = tau * (column[j] + dot(tail, column[j + 1 :]))
    return [*column[:j], column[j] - amount, *minus(column[j + 1 :], amount, tail)]


def _qr(columns: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """The columns of both factors, with LAPACK's signs, and what each reflection started from."""
    m, zero = len(columns[0]), jnp.zeros_like(columns[0][0])
    k, reflections, starts = min(m, len(columns)), [], []
    for j in range(min(k, m - 1)):
        head, *tail = columns[j][j:]
        starts.append([head, *tail])
        is_done = functools.reduce(lax.bitwise_and, (x == 0 for x in tail))
        diagonal = jnp.where(is_done, head, -jnp.copysign(_norm([head, *tail]), head))
        tau = jnp.where(is_done, 0, (diagonal - head) / diagonal)
        tail = _times(tail, jnp.where(is_done, 0, 1 / (head - diagonal)))
        later = (_reflected(column, j, tau, tail) for column in columns[j + 1 :])
        columns = [*columns[:j], [*columns[j][:j], diagonal, *[zero] * len(tail)], *later]
        reflections.append((j, tau, tail))
    q = identity(k, m, zero)
    for j, tau, tail in reversed(reflections):
        q[j:] = [_reflected(column, j, tau, tail) for column in q[j:]]
    return q, [column[:k] for column in columns], starts


def qr(a: Array) -> tuple[Array, Array, Array]:
    """The factors, and whether rounding may have decided one of their signs.

    A reflection takes the sign of its first entry, and is left out if the others are all zero.
    That is certain if they lie in a corner of zeros, which no earlier reflection changes.
    """
    columns, info = entries(a.mT), jnp.finfo(a.dtype)
    q, r, starts = _qr(columns)
    error = jnp.full_like(columns[0][0], 32 * info.eps)
    is_sure = _peak([*itertools.chain(*columns)]) < info.max / 32
    for j, (head, *tail) in enumerate(starts[1:], 1):
        # Columns that nearly depend on each other magnify the errors in later ones.
        error *= lax.max(_peak(columns[j - 1]) / abs(r[j - 1][j - 1]), a.dtype.type(1))
        is_cut = _peak([x for column in columns[: j + 1] for x in column[j + 1 :]]) == 0
        is_sure &= is_cut | (lax.min(abs(head), _peak(tail)) > error * _peak(columns[j]))
    return packed(transposed(q)), packed(transposed(r)), ~is_sure


def _rotation(first: Array, second: Array, between: Array) -> tuple[Array, Array, Array]:
    """The cosine, sine and tangent that make the symmetric 2 x 2 matrix diagonal."""
    ratio = (second - first) / (between + between)
    tangent = jnp.copysign(1 / (abs(ratio) + lax.sqrt(ratio * ratio + 1)), ratio)
    tangent = jnp.where(between == 0, 0, tangent)
    cosine = 1 / lax.sqrt(tangent * tangent + 1)
    return cosine, cosine * tangent, tangent


def _rotated(xs: list[Array], ys: list[Array], cosine: Array, sine: Array) -> Any:
    return minus(_times(xs, cosine), sine, ys), minus(_times(ys, cosine), -sine, xs)


def _converged(sweep: Callable[..., Any], is_rough: Callable[..., Array], *start: Matrix) -> Any:
    """Sweeps each item of the batch until it `is_rough` no more, so that none affects another."""

    def loop(*start: Matrix) -> Any:
        def goes_on(state: Any) -> Array:
            return is_rough(state[1]) & (state[0] < _MOST_SWEEPS)

        def step(state: Any) -> Any:
            return state[0] + 1, *sweep(*state[1:])

        return lax.while_loop(goes_on, step, (jnp.int32(0), *start))[1:]

    return functools.reduce(lambda fn, _: jax.vmap(fn), start[0][0][0].shape, loop)(*start)


def _ascending(rows: Matrix) -> Matrix:
    """By their first entries."""
    for stop in range(len(rows) - 1, 0, -1):
        for i in range(stop):
            rows[i], rows[i + 1] = swapped(rows[i][0] > rows[i + 1][0], rows[i], rows[i + 1])
    return rows


def _normalized(a: Array) -> tuple[Matrix, Array]:
    """The rows over their scale, and that. All are NaN unless all are finite."""
    rows = entries(a)
    flat = [*itertools.chain(*rows)]
    scale = jnp.where(
        functools.reduce(lax.bitwise_and, map(lax.is_finite, flat)), _scale(flat), jnp.nan
    )
    return [_times(row, 1 / scale) for row in rows], scale


def eigh(a: Array) -> tuple[Array, Array]:
    rows, scale = _normalized(a * 0.5 + a.mT * 0.5)
    n, zero = len(rows), jnp.zeros_like(scale)
    pairs = list(itertools.combinations(range(n), 2))

    def sweep(lower: Matrix, vectors: Matrix) -> tuple[Matrix, Matrix]:
        for p, q in pairs:
            cosine, sine, tangent = _rotation(lower[p][p], lower[q][q], lower[q][p])
            shift = tangent * lower[q][p]
            lower[p][p], lower[q][q] = lower[p][p] - shift, lower[q][q] + shift
            lower[q][p] = jnp.zeros_like(shift)
            for r in (r for r in range(n) if r not in (p, q)):
                (i, j), (k, m) = sorted((r, p)), sorted((r, q))
                [lower[j][i]], [lower[m][k]] = _rotated([lower[j][i]], [lower[m][k]], cosine, sine)
            vectors[p], vectors[q] = _rotated(vectors[p], vectors[q], cosine, sine)
        return lower, vectors

    def is_rough(lower: Matrix) -> Array:
        others = [0 * lower[0][0], *(lower[q][p] for p, q in pairs)]
        return _peak(others) > jnp.finfo(a.dtype).eps / 4

    lower = [row[: i + 1] for i, row in enumerate(rows)]
    lower, vectors = _converged(sweep, is_rough, lower, identity(n, n, zero))
    found = _ascending([[lower[i][i], *vectors[i]] for i in range(n)])
    values = jnp.stack([row[0] * scale for row in found], -1)
    return values, packed(transposed([_times(row[1:], _sign(row[1:], scale)) for row in found]))


def _sign(vector: list[Array], scale: Array) -> Array:
    """That of the first entry of the greatest magnitude; NaN if `scale` is."""
    peak = functools.reduce(lambda x, y: lax.select(abs(y) > abs(x), y, x), vector)
    return jnp.copysign(scale / scale, peak)


def svd(a: Array) -> tuple[Array, Array, Array]:
    """Rotates pairs of columns until all are orthogonal (Hestenes), or of rows if fewer."""
    is_wide = a.shape[-2] < a.shape[-1]
    columns, scale = _normalized(a if is_wide else a.mT)
    k, m = len(columns), len(columns[0])
    pairs, eps = list(itertools.combinations(range(k), 2)), jnp.finfo(a.dtype).eps

    def sweep(columns: Matrix, vectors: Matrix) -> tuple[Matrix, Matrix]:
        for p, q in pairs:
            x, y = columns[p], columns[q]
            cosine, sine, _ = _rotation(dot(x, x), dot(y, y), dot(x, y))
            columns[p], columns[q] = _rotated(x, y, cosine, sine)
            vectors[p], vectors[q] = _rotated(vectors[p], vectors[q], cosine, sine)
        return columns, vectors

    def is_rough(columns: Matrix) -> Array:
        # A column that is lost in the rounding of the greatest need not be made orthogonal.
        norms = [lax.sqrt(dot(x, x)) + eps for x in columns]
        rough = (abs(dot(columns[p], columns[q])) > 2 * eps * norms[p] * norms[q] for p, q in pairs)
        return functools.reduce(lax.bitwise_or, rough, norms[0] < 0)

    columns, vectors = _converged(sweep, is_rough, columns, identity(k, k, scale))
    found = _ascending([[-lax.sqrt(dot(x, x)), *x, *v] for x, v in zip(columns, vectors)])
    # Unlike dividing the columns by their norms, this is orthonormal for a singular matrix too.
    q, r, _ = _qr([row[1 : m + 1] for row in found])
    long = [_times(q[j], jnp.copysign(jnp.ones_like(scale), r[j][j])) for j in range(k)]
    short = [row[m + 1 :] for row in found]
    left, right = (short, long) if is_wide else (long, short)
    signs = [_sign(vector, scale) for vector in right]
    left, right = (list(map(_times, side, signs)) for side in (left, right))
    values = jnp.stack([-row[0] * scale for row in found], -1)
    return packed(transposed(left)), values, packed(right)
