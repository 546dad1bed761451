"""CPU kernels that run once along the second to last axis, a vector of columns at a time."""

from typing import Any

import numpy as np

import jdispatch as jd

from .._simd import first_lanes, fma, lanes, load, load_masked, splat, store, store_masked, where
from .._tuning import share
from ._lanes import lane, reverse_lanes, running_sum
from ._sorting_numba import scratch
from .scanning import STRIP

Array = np.ndarray


@jd.numba_helper
def _columns(task: int, n_tasks: int, x: Array) -> tuple[int, int]:
    """A task's share of the columns of all the matrices, numbered through, in whole strips."""
    c = x.shape[-1]
    strips = -(-c // STRIP)
    first, stop = share(task, n_tasks, x.size // (x.shape[-2] * c) * strips)
    return first // strips * c + first % strips * STRIP, stop // strips * c + stop % strips * STRIP


@jd.numba_helper
def _next_run(x: Array, column: int, stop: int) -> tuple[int, int]:
    """The position of `column`'s first element, and how many columns to take along with it."""
    n, c = x.shape[-2:]
    return column // c * n * c + column % c, min(stop - column, c - column % c, 4 * STRIP)


@jd.numba_helper
def _add_exactly(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    """Adds `term` to `total`, and what that rounds away to `error` (Knuth's two-sum)."""
    new = total + term
    taken = new - total
    lost = (total - (new - taken)) + (term - taken)
    return new, error + where(lost == lost, lost, splat(lost, 0))  # NaN once `new` is infinite.


def cumsum(task: int, n_tasks: int, x: Array, reverse: bool, out: Array) -> None:
    n, c = x.shape[-2:]
    column, stop = _columns(task, n_tasks, x)
    if c == 1:
        for row in range(column, stop):
            _sum_row(x, row * n, n, reverse, out)
        return
    totals, errors = scratch(4 * STRIP, out.dtype), scratch(4 * STRIP, out.dtype)
    while column < stop:
        start, width = _next_run(x, column, stop)
        _clear(totals, width)
        _clear(errors, width)
        for t in range(n):
            line = start + (n - 1 - t if reverse else t) * c
            for at in range(0, width, lanes(x)):
                inside = first_lanes(x, width - at)
                term = load_masked(x, line + at, inside)
                total, error = _add_exactly(load(totals, at), load(errors, at), term)
                store(totals, at, total)
                store(errors, at, error)
                store_masked(out, line + at, total + error, inside)
        column += width


@jd.numba_helper
def _clear(state: Array, width: int) -> None:
    for at in range(0, width, lanes(state)):
        store(state, at, splat(state, 0))


@jd.numba_helper
def _sum_row(x: Array, start: int, n: int, reverse: bool, out: Array) -> None:
    width = lanes(x)
    total = error = splat(x, 0)
    for done in range(0, n, width):
        inside = first_lanes(x, n - done)
        if reverse:
            at = start + max(n - done - width, 0)
            sums = reverse_lanes(running_sum(reverse_lanes(load_masked(x, at, inside))))
            term = lane(sums, 0)
        else:
            at = start + done
            sums = running_sum(load_masked(x, at, inside))
            term = lane(sums, width - 1)
        store_masked(out, at, total + (error + sums), inside)
        total, error = _add_exactly(total, error, splat(x, term))


def recurrence(task: int, n_tasks: int, a: Array, b: Array, h: Array) -> None:
    n, c = a.shape[-2:]
    column, stop = _columns(task, n_tasks, a)
    if c == 1:
        for row in range(column, stop):
            value = h.dtype.type(0)
            for i in range(row * n, (row + 1) * n):
                value = a.flat[i] * value + b.flat[i]
                h.flat[i] = value
        return
    states = scratch(4 * STRIP, h.dtype)
    while column < stop:
        start, width = _next_run(a, column, stop)
        _clear(states, width)
        for line in range(start, start + n * c, c):
            for at in range(0, width, lanes(a)):
                inside, i = first_lanes(a, width - at), line + at
                state = fma(load_masked(a, i, inside), load(states, at), load_masked(b, i, inside))
                store(states, at, state)
                store_masked(h, i, state, inside)
        column += width


def recurrence_backward(
    task: int, n_tasks: int, a: Array, h: Array, dh: Array, da: Array, db: Array
) -> None:
    n, c = a.shape[-2:]
    column, stop = _columns(task, n_tasks, a)
    if c == 1:
        for row in range(column, stop):
            value = zero = h.dtype.type(0)
            for i in range((row + 1) * n - 1, row * n - 1, -1):
                value += dh.flat[i]
                da.flat[i], db.flat[i] = value * (h.flat[i - 1] if i > row * n else zero), value
                value *= a.flat[i]
        return
    carries = scratch(4 * STRIP, h.dtype)
    while column < stop:
        start, width = _next_run(a, column, stop)
        _clear(carries, width)
        for line in range(start + (n - 1) * c, start - 1, -c):
            for at in range(0, width, lanes(a)):
                inside, i = first_lanes(a, width - at), line + at
                total = load(carries, at) + load_masked(dh, i, inside)
                before = load_masked(h, i - c, inside) if line > start else splat(h, 0)
                store(carries, at, total * load_masked(a, i, inside))
                store_masked(da, i, total * before, inside)
                store_masked(db, i, total, inside)
        column += width
