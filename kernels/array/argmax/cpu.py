"""The CPU kernel of `argmax` and `argmin`."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import lanes, load, load_first, splat, store, where

from ..shared.columns import RUN, next_run, task_columns

Array = np.ndarray


def extreme(task: int, n_tasks: int, x: Array, least: bool, out: Array) -> None:
    column, stop = task_columns(task, n_tasks, x)
    # Each call has its own copy of the loops, in which `least` is a constant.
    if least:
        _search(x, column, stop, np.True_, out)
    else:
        _search(x, column, stop, np.False_, out)


@jd.numba_helper(inline=True)
def _search(x: Array, column: int, stop: int, least: bool, out: Array) -> None:
    n, c = x.shape[-2:]
    if c == 1:
        for row in range(column, stop):
            out.flat[row] = _of_row(x, row * n, n, least)
        return
    bests, places = simd.aligned_empty(RUN, x), simd.aligned_empty(RUN, simd.integer_dtype(x))
    while column < stop:
        start, columns = next_run(x, column, stop)
        for t in range(n):
            for at in range(0, columns, lanes(x)):
                new = load_first(x, start + t * c + at, columns - at, 0)
                best, place = (load(bests, at), load(places, at)) if t else (new, splat(places, 0))
                wins = ~(new >= best if least else new <= best) & (best == best)
                store(bests, at, where(wins, new, best))
                store(places, at, where(wins, t, place))
        for i in range(columns):
            out.flat[column + i] = places[i]
        column += columns


@jd.numba_helper(inline=True)
def _better(a: Any, b: Any, least: bool) -> Any:
    return where(a < b if least else a > b, a, b)


@jd.numba_helper(inline=True)
def _of_row(x: Array, start: int, n: int, least: bool) -> int:
    """Each lane notes the step at which it first saw its best, and one step is read again."""
    width, step = lanes(x), 4 * lanes(x)
    best = first = splat(x, x.flat[start])  # It pads the row, since it wins only at the start.
    steps = splat(simd.integer_dtype(x), 0)
    total = splat(x, 0)  # NaN if there is one, and sometimes with infinities.
    for next_at in range(0, n, step):
        at = max(min(next_at, n - step), 0)  # The last step overlaps the one before it.
        if n >= step:
            a, b = load(x, start + at), load(x, start + at + width)
            c, d = load(x, start + at + 2 * width), load(x, start + at + 3 * width)
        else:
            a, b = load_first(x, start, n, first), load_first(x, start + width, n - width, first)
            c = load_first(x, start + 2 * width, n - 2 * width, first)
            d = load_first(x, start + 3 * width, n - 3 * width, first)
        total += (a + b) + (c + d)
        new = _better(_better(_better(a, b, least), _better(c, d, least), least), best, least)
        best, steps = new, where(new != best, at, steps)
    if simd.any_lane(total != total):
        for at in range(0, n, width):
            vector = load_first(x, start + at, n - at, 0)
            if simd.any_lane(vector != vector):
                return at + simd.trailing_zeros(simd.mask_bits(vector != vector))
    found = simd.min_lane(best) if least else simd.max_lane(best)
    at = int(simd.min_lane(where(best == found, steps, n)))
    matches = 0
    for i in range(0, step, width):
        vector = load_first(x, start + at + i, x.size - start - at - i, 0)
        matches |= simd.mask_bits(vector == found) << i
    return at + simd.trailing_zeros(matches)
