"""CPU kernels that count elements, and that list the ones that are not zero."""

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import LANES, add_atomically, share

Array = np.ndarray
_BLOCK = 4096


def count_bins(task: int, n_tasks: int, x: Array, length: int, weights: None, out: Array) -> None:
    """Tasks share the elements evenly, so a row may be counted by several."""
    n = x.shape[-1]
    first, stop = share(task, n_tasks, x.size)
    elements, totals = x.ravel(), out.ravel()
    while first < stop:
        row = first // n
        part = elements[first : min(stop, (row + 1) * n)]
        if part.size == n:
            _tally(part, totals[row * length : (row + 1) * length])
        else:
            counts = np.zeros(length, out.dtype)
            _tally(part, counts)
            for i in range(length):
                add_atomically(out, row * length + i, counts[i])
        first += part.size


@jd.numba_helper
def _tally(x: Array, counts: Array) -> None:
    for i in range(x.size):
        bin = np.uint64(max(x[i], x.dtype.type(0)))
        if bin < np.uint64(counts.size):
            counts[bin] += 1


def weigh_bins(task: int, n_tasks: int, x: Array, length: int, weights: Array, out: Array) -> None:
    n = x.shape[-1]
    totals = np.zeros(length, np.float64)  # A float32 sum stops growing at 2**24 terms.
    first, stop = share(task, n_tasks, len(x))
    for row in range(first, stop):
        for i in range(row * n, (row + 1) * n):
            bin = np.uint64(max(x.flat[i], x.dtype.type(0)))
            if bin < np.uint64(length):
                totals[bin] += weights.flat[i]
        for i in range(length):
            out[row, i], totals[i] = totals[i], 0


def nonzero(task: int, n_tasks: int, x: Array, size: int, out: Array, counts: Array) -> None:
    n, width = x.shape[-1], LANES
    found = simd.aligned_empty(_BLOCK + width, np.int32)
    first, stop = share(task, n_tasks, len(x))
    for row in range(first, stop):
        count = 0
        for block in range(0, n, _BLOCK):
            new = 0
            for at in range(block, min(block + _BLOCK, n), width):
                is_set = simd.load_first(x, row * n + at, n - at, 0, LANES) != 0
                new += simd.store_selected(found, new, simd.lane_numbers(found) + at, is_set)
            new = min(new, size - count)
            for i in range(new):
                out.flat[row * size + count + i] = found[i]
            count += new
            if count == size:
                break
        for i in range(row * size + count, (row + 1) * size):
            out.flat[i] = 0
        counts[row] = count
