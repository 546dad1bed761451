"""The CPU kernel of `argmax` and `argmin`."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import as_bits, lanes, load, load_first, splat, store, where

from ..shared.columns import RUN, next_run, task_columns
from ..shared.cpu_keys import last_key

Array = np.ndarray
# A row's greatest element is noted for each block of this many vectors, and one is read again.
_BLOCK_VECTORS = 32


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
def _of_row(x: Array, start: int, n: int, flip: Any) -> int:
    width, stop = lanes(x), start + n
    first = splat(x, x.flat[start])  # It pads the row, since it can win nowhere but at the start.
    best, best_block = _flipped(x, first, flip), start
    for block in range(start, stop, _BLOCK_VECTORS * width):
        peak, has_nan = best, simd.first_lanes(x, 0)
        for at in range(block, min(block + _BLOCK_VECTORS * width, stop), width):
            vector = _flipped(x, load_first(x, at, stop - at, first), flip)
            peak, has_nan = where(peak > vector, peak, vector), has_nan | (vector != vector)
        if simd.any_lane(has_nan):
            best, best_block = simd.bitcast(splat(flip, -1), x), block  # NaN, which equals nothing.
            break
        if simd.any_lane(peak > best):
            best, best_block = splat(x, simd.max_lane(peak)), block
    at = best_block
    while True:
        vector = _flipped(x, load_first(x, at, stop - at, first), flip)
        matches = simd.mask_bits((vector == best) | (vector != vector))
        if matches:
            return at - start + simd.trailing_zeros(matches)
        at += width
