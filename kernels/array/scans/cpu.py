"""CPU kernels that scan once along the second to last axis, a vector of columns at a time."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import lanes, load, load_first, reverse_lanes, splat, store, store_first

from ..shared.columns import RUN, next_run, task_columns

Array = np.ndarray
# Vectors of a row that are summed plainly before their sum joins the total without loss.
_PLAIN_VECTORS = 4
# After this many lines a column's error joins its total, before it is a long sum itself.
_PLAIN_LINES = 16


@jd.numba_helper(inline=True)
def _add_exactly(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    """Adds `term` to `total`, and what that rounds away to `error` (Knuth's two-sum)."""
    new = total + term
    taken = new - total
    lost = (total - (new - taken)) + (term - taken)
    return new, error + simd.where(lost == lost, lost, 0)  # NaN once `new` is infinite.


def cumsum(task: int, n_tasks: int, x: Array, reverse: bool, out: Array) -> None:
    n, c = x.shape[-2:]
    column, stop = task_columns(task, n_tasks, x)
    if c == 1:
        for row in range(column, stop):
            _sum_row(x, row * n, n, reverse, out)
        return
    totals, errors = simd.aligned_empty(RUN, out), simd.aligned_empty(RUN, out)
    zeros = splat(x, 0)
    while column < stop:
        start, width = next_run(x, column, stop)
        for t in range(n):
            if not t % _PLAIN_LINES:
                for at in range(0, width, lanes(x)):
                    total, error = zeros, zeros
                    if t:
                        total, error = _add_exactly(load(totals, at), zeros, load(errors, at))
                    store(totals, at, total)
                    store(errors, at, error)
            line = start + (n - 1 - t if reverse else t) * c
            for at in range(0, width, lanes(x)):
                term = load_first(x, line + at, width - at, 0)
                total, error = _add_exactly(load(totals, at), load(errors, at), term)
                store(totals, at, total)
                store(errors, at, error)
                store_first(out, line + at, width - at, total + error)
        column += width


@jd.numba_helper
def _sum_row(x: Array, start: int, n: int, reverse: bool, out: Array) -> None:
    width = lanes(x)
    total = recent = zeros = splat(x, 0)
    for block in range(0, n, _PLAIN_VECTORS * width):
        for done in range(block, min(block + _PLAIN_VECTORS * width, n), width):
            at = start + (max(n - done - width, 0) if reverse else done)
            terms = load_first(x, at, n - done, 0)
            if reverse:
                sums = reverse_lanes(simd.running_sum(reverse_lanes(terms)))
            else:
                sums = simd.running_sum(terms)
            store_first(out, at, n - done, total + (recent + sums))
            recent = recent + (sums[0] if reverse else sums[width - 1])
        total, recent = _add_exactly(total, zeros, recent)


def running(how: str) -> Callable[..., None]:
    """The kernel of a running "product", "greatest" or "least"."""
    combine, neutral = {
        "product": (operator.mul, _one),
        "greatest": (simd.maximum, simd.lowest),
        "least": (simd.minimum, simd.highest),
    }[how]

    def kernel(task: int, n_tasks: int, x: Array, reverse: bool, out: Array) -> None:
        n, c = x.shape[-2:]
        column, stop = task_columns(task, n_tasks, x)
        width, neutrals = lanes(x), splat(x, neutral(x))
        if c == 1:
            for start in range(column * n, stop * n, n):
                earlier = neutrals
                for done in range(0, n, width):
                    at = start + (max(n - done - width, 0) if reverse else done)
                    vector = load_first(x, at, n - done, neutrals)
                    vector = reverse_lanes(vector) if reverse else vector
                    vector = combine(vector, simd.shift_lanes(vector, 1, neutrals))
                    vector = combine(vector, simd.shift_lanes(vector, 2, neutrals))
                    vector = combine(vector, simd.shift_lanes(vector, 4, neutrals))
                    vector = combine(vector, simd.shift_lanes(vector, 8, neutrals))
                    vector = combine(vector, earlier)
                    earlier = splat(x, vector[width - 1])
                    store_first(out, at, n - done, reverse_lanes(vector) if reverse else vector)
            return
        states = simd.aligned_empty(RUN, out)
        while column < stop:
            start, columns = next_run(x, column, stop)
            for t in range(n):
                line = start + (n - 1 - t if reverse else t) * c
                for at in range(0, columns, width):
                    vector = load_first(x, line + at, columns - at, 0)
                    vector = combine(vector, load(states, at)) if t else vector
                    store(states, at, vector)
                    store_first(out, line + at, columns - at, vector)
            column += columns

    return kernel


@jd.numba_helper(inline=True)
def _one(like: Array) -> int:
    return 1
