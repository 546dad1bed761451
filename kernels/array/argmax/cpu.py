"""The CPU kernel of `argmax` and `argmin`."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import as_bits, lanes, load, load_first, splat, store, where

from ..shared.columns import RUN, next_run, task_columns
from ..shared.cpu_keys import last_key

Array = np.ndarray


@jd.numba_helper(inline=True)
def _flipped(like: Array, vector: Any, flip: Any) -> Any:
    return simd.bitcast(as_bits(vector) ^ flip, like)


def extreme(task: int, n_tasks: int, x: Array, least: bool, out: Array) -> None:
    n, c = x.shape[-2:]
    width = lanes(x)
    # The bits that reverse the order, so that what follows seeks the greatest.
    reversing = ~last_key(x) if x.dtype.type(0.5) else -1
    flip = splat(simd.integer_dtype(x), reversing if least else 0)
    column, stop = task_columns(task, n_tasks, x)
    if c == 1:
        for row in range(column, stop):
            out.flat[row] = _of_row(x, row * n, n, flip)
        return
    bests, places = simd.aligned_empty(RUN, x), simd.aligned_empty(RUN, flip)
    while column < stop:
        start, columns = next_run(x, column, stop)
        for t in range(n):
            for at in range(0, columns, width):
                new = _flipped(x, load_first(x, start + t * c + at, columns - at, 0), flip)
                best, place = (load(bests, at), load(places, at)) if t else (new, splat(flip, 0))
                wins = ~(new <= best) & (best == best)
                store(bests, at, where(wins, new, best))
                store(places, at, where(wins, t, place))
        for i in range(columns):
            out.flat[column + i] = places[i]
        column += columns


@jd.numba_helper(inline=True)
def _greater(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


@jd.numba_helper(inline=True)
def _of_row(x: Array, start: int, n: int, flip: Any) -> int:
    """Each lane notes the step at which it first saw its greatest, and one step is read again."""
    width = lanes(x)
    first = splat(x, x.flat[start])  # It pads the row, since it can win nowhere but at the start.
    best, steps = _flipped(x, first, flip), splat(flip, 0)
    has_nan, whole = simd.first_lanes(x, 0), n & -4 * width
    for at in range(0, whole, 4 * width):
        a = _flipped(x, load(x, start + at), flip)
        b = _flipped(x, load(x, start + at + width), flip)
        c = _flipped(x, load(x, start + at + 2 * width), flip)
        d = _flipped(x, load(x, start + at + 3 * width), flip)
        has_nan = has_nan | ((a != a) | (b != b)) | ((c != c) | (d != d))
        peak = _greater(_greater(a, b), _greater(c, d))
        best, steps = _greater(peak, best), where(peak > best, at, steps)
    for at in range(whole, n, width):
        peak = _flipped(x, load_first(x, start + at, n - at, first), flip)
        has_nan = has_nan | (peak != peak)
        best, steps = _greater(peak, best), where(peak > best, at, steps)
    if simd.any_lane(has_nan):
        best, at = simd.bitcast(splat(flip, -1), x), 0  # NaN, which equals nothing.
    else:
        greatest = splat(x, simd.max_lane(best))
        best, at = greatest, int(simd.min_lane(where(best == greatest, steps, n)))
    while True:
        vector = _flipped(x, load_first(x, start + at, n - at, first), flip)
        matches = simd.mask_bits((vector == best) | (vector != vector))
        if matches:
            return at + simd.trailing_zeros(matches)
        at += width
