"""CPU kernels that sort, and the one that undoes a sort for its gradient.

With more tasks than rows, each task takes the elements of one row that lie in one range of values.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import first_lanes, lanes, load, share, splat, store

from ..shared import cpu_sort
from ..shared.cpu_keys import (
    ZERO,
    count_below,
    keys_of,
    last_key,
    nans_last,
    read_exact_keys,
    read_keys,
    room_for_keys,
    sift,
    tie,
    tied_keys,
    values_of,
    write_values,
)
from ..shared.cpu_network import sorted_sample
from ..shared.cpu_short import order_rows, room_for_orders

Array = np.ndarray
_SAMPLE = np.int64(1024)


@jd.numba_helper(inline=True)
def _range_of(x: Array, start: int, turn: int, part: int, parts: int, scratch: Array) -> Any:
    """The least and the greatest key of one task's part of a row. No tie spans two parts."""
    sorted_sample(x, start, x.shape[-1], turn, _SAMPLE, scratch, ZERO)
    last = last_key(x)
    for i in range(0, _SAMPLE, lanes(x)):
        store(scratch, i, simd.maximum(tie(x, load(scratch, i)), -last))
    low = scratch[part * _SAMPLE // parts] if part else ~last
    return low, scratch[(part + 1) * _SAMPLE // parts] - 1 if part + 1 < parts else last


@jd.numba_helper
def _sort_part(x: Array, start: int, turn: int, part: int, parts: int, keys: Array) -> Any:
    """Sorts one task's part of a row into `keys`. It returns how many lie below, and its size."""
    below, count = ZERO, x.shape[-1]
    if parts > 1:
        low, high = _range_of(x, start, turn, part, parts, keys)
        below, count, _ = sift(x, start, count, turn, low, high, keys, ZERO)
    else:
        read_exact_keys(x, start, count, turn, keys)
    cpu_sort.sort(keys, count)
    return below, count


def sort(task: int, n_tasks: int, x: Array, out: Array) -> None:
    n, parts, turn = x.shape[-1], max(n_tasks // len(x), 1), nans_last(x)
    keys = room_for_keys(n, x)
    first, stop = share(task // parts, n_tasks // parts, len(x))
    for row in range(first, stop):
        below, count = _sort_part(x, row * n, turn, task % parts, parts, keys)
        for kind in range(2 if turn else 0):
            low, high = tied_keys(x, kind == 1)
            if count > 1 and keys[count - 1] >= low:
                _restore_order(x, row * n, low, high, keys, count)
        to = row * n + below
        write_values(keys, count, turn, out, to, to + count if parts > 1 else stop * n)


@jd.numba_helper(inline=True)
def _restore_order(x: Array, start: int, low: int, high: int, keys: Array, count: int) -> None:
    """Puts the sorted keys from `low` to `high`, which tie, in the order that they have in `x`."""
    first = count_below(keys, ZERO, count, low)
    if first + 1 < count and keys[first + 1] <= high:
        same = count_below(keys, ZERO, count, min(keys[first], high - 1) + 1)
        if first < same < count and keys[same] <= high:
            spare = len(keys) // 3
            _, found, _ = sift(x, start, x.shape[-1], nans_last(x), low, high, keys, spare)
            for at in range(0, found, lanes(x)):
                simd.store_first(keys, first + at, found - at, load(keys, spare + at))


def ends(task: int, n_tasks: int, x: Array, least: int, size: int, out: Array) -> None:
    n, width, parts = x.shape[-1], lanes(x), max(n_tasks // len(x), 1)
    keys = room_for_keys(n, x)
    first, stop = share(task // parts, n_tasks // parts, len(x))
    for row in range(first, stop):
        below, count = _sort_part(x, row * n, ZERO, task % parts, parts, keys)
        rising, to = min(least - below, count), row * size + below
        write_values(keys, rising, ZERO, out, to, to + (n if parts == 1 and n == size else rising))
        above = n - below - count
        falling, to = min(size - least - above, count), row * size + least + above
        whole = max(falling, 0) & -width
        for at in range(0, whole, width):
            greatest = simd.reverse_lanes(load(keys, count - width - at))
            store(out, to + at, values_of(out, greatest, ZERO))
        for at in range(whole, falling):
            store(out, to + at, values_of(out, load(keys, count - 1 - at, 1), ZERO))


def argsort(task: int, n_tasks: int, x: Array, descending: bool, out: Array) -> None:
    n, parts, flip = x.shape[-1], max(n_tasks // len(x), 1), -np.int64(descending)
    keys, pairs = room_for_keys(n, x), cpu_sort.room_for_pairs(n)
    places = simd.aligned_empty(n + lanes(x), keys)
    for i in range(n if parts == 1 else 0):
        places[i] = i
    first, stop = share(task // parts, n_tasks // parts, len(x))
    for row in range(first, stop):
        below, count = ZERO, n
        if parts > 1:
            below, count = _read_part(x, row * n, task % parts, parts, keys, places)
        else:
            read_keys(x, row * n, n, keys)
        cpu_sort.stable_order(keys, places, count, flip, pairs)
        to = row * n + (n - below - count if descending else below)
        for i in range(count):
            out.flat[to + i] = pairs[i] & cpu_sort.LOW_HALF


@jd.numba_helper
def _read_part(x: Array, start: int, part: int, parts: int, keys: Array, places: Array) -> Any:
    """As `read_keys` for one task's part of a row, with the positions. It returns as `sift`."""
    simd.never_inline()
    n, turn = x.shape[-1], nans_last(x)
    low, high = _range_of(x, start, turn, part, parts, keys)
    below = count = ZERO
    for at in range(0, n, lanes(x)):
        found = keys_of(x, simd.load_first(x, start + at, n - at, 0), turn)
        inside = first_lanes(x, n - at)
        is_in = inside & (found >= low) & (found <= high)
        simd.store_selected(places, count, simd.lane_numbers(places) + at, is_in)
        count += simd.store_selected(keys, count, tie(x, found), is_in)
        below += simd.count_lanes(inside & (found < low))
    return below, count


def sort_short(task: int, n_tasks: int, x: Array, out: Array) -> None:
    n, order = x.shape[-1], room_for_orders(x)
    first, stop = share(task, n_tasks, len(x))
    for block in range(first, stop, lanes(x)):
        for row in range(order_rows(x, block, stop, ZERO, order)):
            for i in range(n):
                out[block + row, i] = x[block + row, np.uint64(order[np.uint64(row * n + i)])]


def argsort_short(task: int, n_tasks: int, x: Array, descending: bool, out: Array) -> None:
    n, order = x.shape[-1], room_for_orders(x)
    first, stop = share(task, n_tasks, len(x))
    for block in range(first, stop, lanes(x)):
        for i in range(n * order_rows(x, block, stop, -np.int64(descending), order)):
            out.flat[block * n + i] = order[i]


def scatter(task: int, n_tasks: int, values: Array, positions: Array, n: int, out: Array) -> None:
    k = values.shape[-1]
    first, stop = share(task, n_tasks, len(values))
    for row in range(first, stop):
        for at in range(0, n, lanes(out)):
            simd.store_first(out, row * n + at, n - at, splat(out, 0))
        for i in range(row * k, (row + 1) * k):
            if 0 <= positions.flat[i] < n:
                out.flat[row * n + np.int64(positions.flat[i])] += values.flat[i]
