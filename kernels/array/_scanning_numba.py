"""CPU kernels that run once along the second to last axis, a vector of columns at a time."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import fma, lanes, load, load_first, share, splat, store, store_first, where

from ._keys_numba import scratch
from ._lanes import lane, reverse_lanes, running_sum
from .scanning import STRIP

Array = np.ndarray
# Vectors of a row that are summed plainly before their sum joins the total without loss.
_PLAIN_VECTORS = 4


@jd.numba_helper
def _columns(task: int, n_tasks: int, x: Array) -> tuple[int, int]:
    """A task's share of the columns of all the matrices, numbered through, in whole strips."""
    c = x.shape[-1]
    strips = -(-c // STRIP)
    first, stop = share(task, n_tasks, len(x) * strips)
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
                term = load_first(x, line + at, width - at, 0)
                total, error = _add_exactly(load(totals, at), load(errors, at), term)
                store(totals, at, total)
                store(errors, at, error)
                store_first(out, line + at, width - at, total + error)
        column += width


@jd.numba_helper
def _clear(state: Array, width: int) -> None:
    for at in range(0, width, lanes(state)):
        store(state, at, splat(state, 0))


@jd.numba_helper
def _sum_row(x: Array, start: int, n: int, reverse: bool, out: Array) -> None:
    width = lanes(x)
    total = recent = zeros = splat(x, 0)
    for block in range(0, n, _PLAIN_VECTORS * width):
        for done in range(block, min(block + _PLAIN_VECTORS * width, n), width):
            at = start + (max(n - done - width, 0) if reverse else done)
            terms = load_first(x, at, n - done, 0)
            if reverse:
                sums = reverse_lanes(running_sum(reverse_lanes(terms)))
            else:
                sums = running_sum(terms)
            store_first(out, at, n - done, total + (recent + sums))
            recent += lane(sums, 0) if reverse else lane(sums, width - 1)
        total, recent = _add_exactly(total, zeros, recent)


def recurrence(task: int, n_tasks: int, a: Array, b: Array, h: Array) -> None:
    n, c = a.shape[-2:]
    column, stop = _columns(task, n_tasks, a)
    if c == 1:
        for row in range(column, stop):
            value = h.dtype.type(0)
            for i in range(row * n, (row + 1) * n):
                value = a.flat[i] * value + b.flat[i]
                h.flat[i] = value
    elif c <= lanes(a):  # The state fits in a register, and no step waits for memory.
        for start in range(column * n, stop * n, n * c):
            state = splat(h, 0)
            for i in range(start, start + n * c, c):
                state = _step(a, b, h, i, c, state)
    else:
        states = scratch(4 * STRIP, h.dtype)
        while column < stop:
            start, width = _next_run(a, column, stop)
            _clear(states, width)
            for line in range(start, start + n * c, c):
                for at in range(0, width, lanes(a)):
                    store(states, at, _step(a, b, h, line + at, width - at, load(states, at)))
            column += width


@jd.numba_helper(inline=True)
def _step(a: Array, b: Array, h: Array, i: int, count: int, state: Any) -> Any:
    state = fma(load_first(a, i, count, 0), state, load_first(b, i, count, 0))
    store_first(h, i, count, state)
    return state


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
    elif c <= lanes(a):
        for start in range(column * n, stop * n, n * c):
            carry = splat(h, 0)
            for i in range(start + (n - 1) * c, start - 1, -c):
                before = load_first(h, i - c, c if i > start else 0, 0)
                carry = _step_back(a, dh, da, db, i, c, before, carry)
    else:
        carries = scratch(4 * STRIP, h.dtype)
        while column < stop:
            start, width = _next_run(a, column, stop)
            _clear(carries, width)
            for line in range(start + (n - 1) * c, start - 1, -c):
                for at in range(0, width, lanes(a)):
                    i, count = line + at, width - at
                    before = load_first(h, i - c, count if line > start else 0, 0)
                    carry = _step_back(a, dh, da, db, i, count, before, load(carries, at))
                    store(carries, at, carry)
            column += width


@jd.numba_helper(inline=True)
def _step_back(
    a: Array, dh: Array, da: Array, db: Array, i: int, count: int, before: Any, carry: Any
) -> Any:
    total = carry + load_first(dh, i, count, 0)
    store_first(da, i, count, total * before)
    store_first(db, i, count, total)
    return total * load_first(a, i, count, 0)
