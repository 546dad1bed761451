"""CPU kernels that sort, and the one that undoes a sort for its gradient.

With more tasks than rows, each task takes the elements of one row that lie in one range of values.
"""

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import first_lanes, lanes, share, splat

from ..shared import cpu_sort
from ..shared.cpu_keys import (
    last_key,
    read_keys,
    restore_bits,
    room_for_keys,
    sort_keys,
    values_of,
    write_values,
)

Array = np.ndarray
_SAMPLE = np.int64(1024)


@jd.numba_helper
def _read_part(
    x: Array, start: int, part: int, parts: int, sample: Array, keys: Array, places: Array | None
) -> tuple[int, int, bool]:
    """As `read_keys`, for one of a row's ranges. First come its size and how many lie below it."""
    simd.never_inline()
    n, width = x.shape[-1], lanes(x)
    for i in range(_SAMPLE):
        sample[i] = sort_keys(x, splat(x, x.flat[start + i * n // _SAMPLE]))[0]
    cpu_sort.sort(sample, _SAMPLE)
    low = splat(keys, np.int64(sample[part * _SAMPLE // parts]) if part else ~last_key(x))
    high = splat(keys, sample[(part + 1) * _SAMPLE // parts])
    is_last, inexact = first_lanes(x, width * (part + 1 == parts)), first_lanes(x, 0)
    count = below = 0
    for at in range(0, n, width):
        inside = first_lanes(x, n - at)
        values = simd.load_first(x, start + at, n - at, 0)
        found = sort_keys(x, values)
        is_below = inside & (found < low)
        is_in = inside & ~is_below & (is_last | (found < high))
        if places is None:
            inexact = inexact | (simd.as_bits(values) != simd.as_bits(values_of(x, found)))
        else:
            simd.store_selected(places, count, simd.lane_numbers(places) + at, is_in)
        count += simd.store_selected(keys, count, found, is_in)
        below += simd.count_lanes(is_below)
    return count, below, simd.any_lane(inexact)


def sort(task: int, n_tasks: int, x: Array, out: Array) -> None:
    n, parts = x.shape[-1], max(n_tasks // len(x), 1)
    keys = room_for_keys(n, x)
    first, stop = share(task // parts, n_tasks // parts, len(x))
    for start in range(first * n, stop * n, n):
        if parts > 1:
            count, below, inexact = _read_part(x, start, task % parts, parts, keys, keys, None)
        else:
            count, below, inexact = n, 0, read_keys(x, start, n, keys)
        cpu_sort.sort(keys, count)
        write_values(keys, count, out, start + below)
        if inexact:
            restore_bits(x, start, n, keys, count, out, start + below)


def argsort(task: int, n_tasks: int, x: Array, descending: bool, out: Array) -> None:
    n, parts = x.shape[-1], max(n_tasks // len(x), 1)
    keys, pairs = room_for_keys(n, x), cpu_sort.room_for_pairs(n)
    places = simd.aligned_empty(n + lanes(x), keys)
    for i in range(n if parts == 1 else 0):
        places[i] = i
    first, stop = share(task // parts, n_tasks // parts, len(x))
    for start in range(first * n, stop * n, n):
        count, below = n, 0
        if parts > 1:
            count, below, _ = _read_part(x, start, task % parts, parts, pairs, keys, places)
        else:
            read_keys(x, start, n, keys)
        cpu_sort.stable_order(keys, places, count, -np.int64(descending), pairs)
        to = start + (n - below - count if descending else below)
        for i in range(count):
            out.flat[to + i] = pairs[i] & cpu_sort.LOW_HALF


def scatter(task: int, n_tasks: int, values: Array, positions: Array, n: int, out: Array) -> None:
    k = values.shape[-1]
    first, stop = share(task, n_tasks, len(values))
    for row in range(first, stop):
        for at in range(0, n, lanes(out)):
            simd.store_first(out, row * n + at, n - at, splat(out, 0))
        for i in range(row * k, (row + 1) * k):
            if 0 <= positions.flat[i] < n:
                out.flat[row * n + np.int64(positions.flat[i])] += values.flat[i]
