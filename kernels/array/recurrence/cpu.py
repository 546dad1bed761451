"""CPU kernels of `linear_recurrence`, a vector of columns at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import LANES, convert, lanes, load, load_first, store, store_first

from ..shared.columns import RUN, next_run, task_columns

Array = np.ndarray


@jd.numba_helper(inline=True)
def _load_as(state: Any, x: Array, at: int, count: int) -> Any:
    return convert(load_first(x, at, count, 0), state)


def recurrence(state_dtype: str) -> Callable[..., None]:
    like = np.dtype(state_dtype).type(0)

    def kernel(task: int, n_tasks: int, a: Array, b: Array, h: Array) -> None:
        _forward(task, n_tasks, a, b, h, like)

    return kernel


def recurrence_backward(state_dtype: str) -> Callable[..., None]:
    like = np.dtype(state_dtype).type(0)

    def kernel(
        task: int, n_tasks: int, a: Array, h: Array, dh: Array, da: Array, db: Array
    ) -> None:
        _backward(task, n_tasks, a, h, dh, da, db, like)

    return kernel


@jd.numba_helper(inline=True)
def _forward(task: int, n_tasks: int, a: Array, b: Array, h: Array, like: Any) -> None:
    n, c = a.shape[-2:]
    column, stop = task_columns(task, n_tasks, a)
    if c == 1:
        for row in range(column, stop):
            value = np.float64(0)
            for i in range(row * n, (row + 1) * n):
                value = a.flat[i] * value + b.flat[i]
                h.flat[i] = value
    elif c <= lanes(a):  # The state fits in registers, and no step waits for memory.
        for start in range(column * n, stop * n, n * c):
            state = simd.splat(like, 0, lanes(a))
            for i in range(start, start + n * c, c):
                state = _step(a, b, h, i, c, state)
    else:
        states = simd.aligned_empty(RUN, like)
        while column < stop:
            start, width = next_run(a, column, stop)
            _clear(states, width)
            for line in range(start, start + n * c, c):
                for at in range(0, width, lanes(a)):
                    state = _step(a, b, h, line + at, width - at, load(states, at, lanes(a)))
                    store(states, at, state)
            column += width


@jd.numba_helper(inline=True)
def _clear(states: Array, width: int) -> None:
    for at in range(0, width, LANES):
        store(states, at, simd.splat(states, 0, LANES))


@jd.numba_helper(inline=True)
def _step(a: Array, b: Array, h: Array, i: int, count: int, state: Any) -> Any:
    state = simd.fma(_load_as(state, a, i, count), state, _load_as(state, b, i, count))
    store_first(h, i, count, convert(state, h))
    return state


@jd.numba_helper(inline=True)
def _backward(
    task: int, n_tasks: int, a: Array, h: Array, dh: Array, da: Array, db: Array, like: Any
) -> None:
    n, c = a.shape[-2:]
    column, stop = task_columns(task, n_tasks, a)
    if c == 1:
        for row in range(column, stop):
            value, zero = np.float64(0), h.dtype.type(0)
            for i in range((row + 1) * n - 1, row * n - 1, -1):
                value += dh.flat[i]
                da.flat[i], db.flat[i] = value * (h.flat[i - 1] if i > row * n else zero), value
                value *= a.flat[i]
    elif c <= lanes(a):
        for start in range(column * n, stop * n, n * c):
            carry = simd.splat(like, 0, lanes(a))
            for i in range(start + (n - 1) * c, start - 1, -c):
                before = load_first(h, i - c, c if i > start else 0, 0)
                carry = _step_back(a, dh, da, db, i, c, before, carry)
    else:
        carries = simd.aligned_empty(RUN, like)
        while column < stop:
            start, width = next_run(a, column, stop)
            _clear(carries, width)
            for line in range(start + (n - 1) * c, start - 1, -c):
                for at in range(0, width, lanes(a)):
                    i, count = line + at, width - at
                    before = load_first(h, i - c, count if line > start else 0, 0)
                    carry = load(carries, at, lanes(a))
                    store(carries, at, _step_back(a, dh, da, db, i, count, before, carry))
            column += width


@jd.numba_helper(inline=True)
def _step_back(
    a: Array, dh: Array, da: Array, db: Array, i: int, count: int, before: Any, carry: Any
) -> Any:
    total = carry + _load_as(carry, dh, i, count)
    store_first(da, i, count, convert(total, da) * before)
    store_first(db, i, count, convert(total, db))
    return total * _load_as(carry, a, i, count)
