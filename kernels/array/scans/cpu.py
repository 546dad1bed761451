"""CPU kernels that scan once along the second to last axis.

They take a vector of columns at a time. A single column is a row in memory, and they scan that
within vectors.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import LANES, convert, lanes, load, load_first, shift_lanes, splat, store, where

from ..shared.columns import RUN, next_line, next_run, task_columns

Array = np.ndarray
# Vectors of a row that are summed plainly before their sum joins the total without loss.
_PLAIN_VECTORS = 4
# After this many lines a column's error joins its total, before it is a long sum itself.
_PLAIN_LINES = 16


@jd.numba_helper(inline=True)
def _read(x: Array, start: int, done: int, stop: int, reverse: bool, neutrals: Any) -> Any:
    """The position of a row's next elements, their number, and they in the order of the scan.

    Going forwards they run on into the rows before `stop`, whose results are written later.
    """
    n = x.shape[-2]
    at = start + (max(n - done - LANES, 0) if reverse else done)
    count = n - done if reverse else stop * n - at
    vector = load_first(x, at, count, neutrals)
    return at, count, simd.reverse_lanes(vector) if reverse else vector


@jd.numba_helper(inline=True)
def _write(out: Array, at: int, count: int, reverse: bool, vector: Any) -> None:
    simd.store_first(out, at, count, simd.reverse_lanes(vector) if reverse else vector)


@jd.numba_helper(inline=True)
def _add_exactly(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    """Adds `term` to `total`, and what that rounds away to `error` (Knuth's two-sum)."""
    new = total + term
    taken = new - total
    lost = (total - (new - taken)) + (term - taken)
    return new, error + where(lost == lost, lost, 0)  # NaN once `new` is infinite.


def cumsum(task: int, n_tasks: int, x: Array, reverse: bool, out: Array) -> None:
    n, c = x.shape[-2:]
    column, stop = task_columns(task, n_tasks, x)
    if c == 1:
        for row in range(column, stop):
            _sum_row(x, row * n, stop, reverse, out)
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
            line, room = next_line(x, start, width, t, reverse)
            for at in range(0, width, lanes(x)):
                term = load_first(x, line + at, room - at, 0)
                total, error = _add_exactly(load(totals, at), load(errors, at), term)
                store(totals, at, total)
                store(errors, at, error)
                simd.store_first(out, line + at, room - at, total + error)
        column += width


@jd.numba_helper(inline=True)
def _sum_row(x: Array, start: int, stop: int, reverse: bool, out: Array) -> None:
    n = x.shape[-2]
    total = recent = zeros = splat(x, 0, LANES)
    for block in range(0, n, _PLAIN_VECTORS * LANES):
        for done in range(block, min(block + _PLAIN_VECTORS * LANES, n), LANES):
            at, count, terms = _read(x, start, done, stop, reverse, zeros)
            sums = simd.running_sum(terms)
            _write(out, at, count, reverse, total + (recent + sums))
            recent = recent + sums[LANES - 1]
        total, recent = _add_exactly(total, zeros, recent)


def _within_vector(combine: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @jd.numba_helper(inline=True)
    def scan(vector: Any, neutrals: Any) -> Any:
        vector = combine(vector, shift_lanes(vector, 1, neutrals))
        vector = combine(vector, shift_lanes(vector, 2, neutrals))
        vector = combine(vector, shift_lanes(vector, 4, neutrals))
        return combine(vector, shift_lanes(vector, 8, neutrals))

    return scan


def running(how: str) -> Callable[..., None]:
    """The kernel of a running "product", "greatest" or "least"."""
    combine, neutral = {
        "product": (operator.mul, _one),
        "greatest": (simd.maximum, simd.lowest),
        "least": (simd.minimum, simd.highest),
    }[how]
    scan = _within_vector(combine)

    def kernel(task: int, n_tasks: int, x: Array, reverse: bool, out: Array) -> None:
        n, c = x.shape[-2:]
        column, stop = task_columns(task, n_tasks, x)
        if c == 1:
            for row in range(column, stop):
                earlier = neutrals = splat(x, neutral(x), LANES)
                for done in range(0, n, LANES):
                    at, count, terms = _read(x, row * n, done, stop, reverse, neutrals)
                    terms = scan(terms, neutrals)
                    _write(out, at, count, reverse, combine(terms, earlier))
                    earlier = combine(splat(terms, terms[LANES - 1]), earlier)
            return
        states = simd.aligned_empty(RUN, out)
        while column < stop:
            start, width = next_run(x, column, stop)
            for t in range(n):
                line, room = next_line(x, start, width, t, reverse)
                for at in range(0, width, lanes(x)):
                    vector = load_first(x, line + at, room - at, 0)
                    vector = combine(vector, load(states, at)) if t else vector
                    store(states, at, vector)
                    simd.store_first(out, line + at, room - at, vector)
            column += width

    return kernel


@jd.numba_helper(inline=True)
def _one(like: Array) -> int:
    return 1


@jd.numba_helper(inline=True)
def _greater(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


_peaks = _within_vector(_greater)


@jd.numba_helper(inline=True)
def _terms(new: Any, peak: Any) -> tuple[Any, Any]:
    """`a` and `b` for the step `others = a * others + b` of `cumlogsumexp`."""
    ratio = simd.exp(where(new == peak, 0, -simd.absolute(new - peak)))
    return where(new > peak, ratio, 1), ratio


def cumlogsumexp(task: int, n_tasks: int, x: Array, reverse: bool, out: Array) -> None:
    """Each result is `peak + log1p(others)`, with `peak` the greatest element so far.

    `others` is the sum of `exp(x - peak)` so far, but for the peak's own 1, and is kept in float64.
    """
    n, c = x.shape[-2:]
    column, stop = task_columns(task, n_tasks, x)
    if c == 1:
        for row in range(column, stop):
            _log_sum_row(x, row * n, stop, reverse, out)
        return
    peaks, sums = simd.aligned_empty(RUN, out), simd.aligned_empty(RUN, np.float64)
    while column < stop:
        start, width = next_run(x, column, stop)
        for t in range(n):
            line, room = next_line(x, start, width, t, reverse)
            for at in range(0, width, lanes(sums)):
                new = load_first(x, line + at, room - at, 0, lanes(sums))
                peak, others = new, splat(sums, 0)
                if t:
                    peak = load(peaks, at, lanes(sums))
                    a, b = _terms(convert(new, sums), convert(peak, sums))
                    peak, others = _greater(new, peak), simd.fma(a, load(sums, at), b)
                store(peaks, at, peak)
                store(sums, at, others)
                simd.store_first(out, line + at, room - at, peak + simd.log1p(convert(others, x)))
        column += width


@jd.numba_helper(inline=True)
def _log_sum_row(x: Array, start: int, stop: int, reverse: bool, out: Array) -> None:
    peak = lowest = splat(x, -np.inf, LANES)
    others = 0.0
    for done in range(0, x.shape[-2], LANES):
        at, count, new = _read(x, start, done, stop, reverse, lowest)
        peaks = _greater(_peaks(new, lowest), peak)
        a, b = _terms(new, shift_lanes(peaks, 1, peak))
        a, b = a * shift_lanes(a, 1, 1), simd.fma(a, shift_lanes(b, 1, 0), b)
        a, b = a * shift_lanes(a, 2, 1), simd.fma(a, shift_lanes(b, 2, 0), b)
        a, b = a * shift_lanes(a, 4, 1), simd.fma(a, shift_lanes(b, 4, 0), b)
        a, b = a * shift_lanes(a, 8, 1), simd.fma(a, shift_lanes(b, 8, 0), b)
        _write(out, at, count, reverse, peaks + simd.log1p(simd.fma(a, others, b)))
        if peaks[LANES - 1] != peak[0]:
            others *= np.exp(np.float64(peak[0]) - peaks[LANES - 1])
        peak, others = splat(peaks, peaks[LANES - 1]), others + b[LANES - 1]
