"""Small factorizations, short sorts, searches and running sums as JAX code that the compiler takes.

Each works on whole rows under masks, so that items of a batch never take different paths.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdispatch.compiler.front import matrices
from jdispatch.compiler.graph import Unsupported

LARGEST_MATRIX = 32
LONGEST_SORT = 32
_UNROLLED = 4
_INFINITIES = -np.inf, np.inf


def _repeat(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if count > LARGEST_MATRIX:
        raise Unsupported(f"it factors or solves with a matrix of over {LARGEST_MATRIX} rows")
    if count > _UNROLLED:
        return lax.fori_loop(np.int32(0), np.int32(count), step, state)
    for j in range(count):
        state = step(j, state)
    return state


def _grid(a: Array) -> tuple[Array, Array]:
    return _iota(a, -2), _iota(a, -1)


def _iota(like: Array, axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, like.shape, like.ndim + axis)


def _at(a: Array, j: Any, axis: int) -> Array:
    if isinstance(j, int):
        return lax.index_in_dim(a, j, a.ndim + axis)
    return lax.dynamic_index_in_dim(a, j, a.ndim + axis, allow_negative_indices=False)


def _picked(a: Array, mask: Array, axis: int) -> Array:
    """The one entry along `axis` that `mask` marks."""

    def keep(x: Any, y: Any) -> Any:
        return x[0] | y[0], lax.select(y[0], y[1], x[1])

    start, axes = (np.False_, np.zeros((), a.dtype)), (a.ndim + axis,)
    return lax.expand_dims(
        lax.reduce((jnp.broadcast_to(mask, a.shape), a), start, keep, axes)[1], axes
    )


def cholesky(a: Array) -> Array:
    if matrices.suits(a):
        return matrices.cholesky(a)
    rows, columns = _grid(a)

    def step(j: Any, state: Any) -> Any:
        a, failed = state
        column = _at(a, j, -1)
        pivot = _at(column, j, -2).real
        root = lax.sqrt(pivot)
        scaled = column * (1 / root).astype(a.dtype)
        rest = jnp.where((columns > j) & (rows >= columns), a - scaled * scaled.mT.conj(), a)
        done = jnp.where(rows == j, root.astype(a.dtype), scaled)
        return jnp.where((columns == j) & (rows >= j), done, rest), failed | (pivot <= 0)

    a, failed = _repeat(a.shape[-1], step, (a, jnp.zeros((*a.shape[:-2], 1, 1), bool)))
    return jnp.where(failed, np.nan * (1 + 1j) if jnp.iscomplexobj(a) else np.nan, a)


def lu(a: Array) -> tuple[Array, Array, Array]:
    """With LAPACK's choice of pivots."""
    if matrices.suits(a):
        return matrices.lu(a)
    rows, columns = _grid(a)
    numbers = rows[..., :1]

    def swapped(x: Array, j: Any, best: Array) -> Array:
        chosen = _picked(x, numbers == best, -2)
        return jnp.where(numbers == j, chosen, jnp.where(numbers == best, _at(x, j, -2), x))

    def step(j: Any, state: Any) -> Any:
        a, pivots, order = state
        column = _at(a, j, -1)
        size = abs(column.real) + abs(column.imag) if jnp.iscomplexobj(a) else abs(column)
        best = lax.argmax(jnp.where(numbers >= j, size, -1), a.ndim - 2, np.int32)[..., None]
        a = swapped(a, j, best)
        row, column = _at(a, j, -2), _at(a, j, -1)
        pivot = _at(row, j, -1)
        factors = jnp.where(pivot == 0, column, column / pivot)
        below = jnp.where(columns == j, factors, a - factors * row)
        a = jnp.where((rows > j) & (columns >= j), below, a)
        return a, jnp.where(numbers == j, best, pivots), swapped(order, j, best)

    count = min(a.shape[-2:])
    a, pivots, order = _repeat(count, step, (a, numbers, numbers))
    return a, pivots[..., :count, 0], order[..., 0]


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:  # fmt: skip
    a = a.conj() if conjugate_a else a
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    rows, count = _iota(b, -2), a.shape[-1]

    def step(number: Any, b: Array) -> Array:
        j = number if lower else count - 1 - number
        column, row = _at(a, j, -1), _at(b, j, -2)
        row = row if unit_diagonal else row / _at(column, j, -2)
        is_pending = rows > j if lower else rows < j
        return jnp.where(rows == j, row, jnp.where(is_pending, b - column * row, b))

    is_small = matrices.suits(a, b)
    b = matrices.substitute(a, b, lower, unit_diagonal) if is_small else _repeat(count, step, b)
    return b if left_side else b.mT


def sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Stable. The number of elements that come before each one is its new place."""
    if operands[0].shape[dimension] > LONGEST_SORT:
        raise Unsupported(f"it sorts more than {LONGEST_SORT} elements")
    rows = [jnp.moveaxis(x, dimension, -1) for x in operands]
    keys = [k for x in rows[:num_keys] for k in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    pairs = [jnp.broadcast_to(x[..., None], (*x.shape, x.shape[-1])) for x in rows]
    sources, places = _grid(pairs[0])
    comes_first = sources < places
    for key in reversed(keys):
        a, b = key[..., None], key[..., None, :]
        # NaNs come last, and are equal.
        comes_first = (a < b) | ((b != b) & (a == a)) | (((a == b) | (b != b)) & comes_first)
    arrives = comes_first.sum(-2, dtype=np.int32)[..., None] == places
    return [jnp.moveaxis(_picked(x, arrives, -2)[..., 0, :], -1, dimension) for x in pairs]


def _first_extreme(sign: int, x: Array, *, axes: tuple[int, ...], index_dtype: Any) -> Array:
    """JAX's own finds the first of several NaNs only if the elements are taken in order."""

    def pick(a: Any, b: Any) -> Any:
        (u, i), (v, j) = a, b
        is_tie = (u == v) | ((u != u) & (v != v))
        wins = lax.select(is_tie, i < j, (u > v if sign > 0 else u < v) | (u != u))
        return lax.select(wins, u, v), lax.select(wins, i, j)

    x = x.astype(np.uint8) if x.dtype == bool else x
    ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else _INFINITIES
    start = np.array(ends[sign < 0], x.dtype), np.zeros((), index_dtype)
    return lax.reduce((x, lax.broadcasted_iota(index_dtype, x.shape, *axes)), start, pick, axes)[1]


def _running(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """Doubles the distance at each pass, so that sums are pairwise."""
    count, distance = x.shape[axis], 1
    cut = functools.partial(lax.slice_in_dim, axis=axis)
    while distance < count:
        joined = combine(cut(x, 0, count - distance), cut(x, distance, count))
        pieces = (
            [joined, cut(x, count - distance, count)] if reverse else [cut(x, 0, distance), joined]
        )
        x, distance = lax.concatenate(pieces, axis), 2 * distance
    return x


BY_PRIMITIVE: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(_first_extreme, 1),
    "argmin": functools.partial(_first_extreme, -1),
    "cholesky": cholesky,
    "lu": lu,
    "sort": sort,
    "triangular_solve": triangular_solve,
    "cumsum": functools.partial(_running, lax.add),
    "cumprod": functools.partial(_running, lax.mul),
    "cummax": functools.partial(_running, lax.max),
    "cummin": functools.partial(_running, lax.min),
    "cumlogsumexp": functools.partial(_running, jnp.logaddexp),
}
