"""CPU kernels that find a few order statistics without sorting the row."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

import jdispatch as jd
from jdispatch.simd import first_lanes, lanes, load, load_masked, share, splat, store, where

from ._keys_numba import count_below, padded, read_keys, scratch, sort_padded, stable_order
from ._lanes import count_lanes, key_dtype, lane, last_key, least_lane, mask_bits, total_keys

Array = np.ndarray
_SORT_UP_TO = 128


def top_k(task: int, n_tasks: int, x: Array, k: int, values: Array, indices: Array) -> None:
    n = x.shape[-1]
    keys, pairs = scratch(n, key_dtype(x)), scratch(n, np.int64)
    found, order = np.empty(n, np.int32), np.empty(n, np.int32)
    groups = padded(keys, 2 * k)
    first, stop = share(task, n_tasks, len(x))
    for row in range(first, stop):
        start = row * n
        floor = _floor(x, start, n, k, groups, keys) if 2 * groups <= n else ~last_key(x)
        count = _collect(x, start, n, k, floor, keys, found)
        stable_order(keys, count, -1, pairs, order)
        for i in range(k):
            index = found[np.uint32(order[i])]
            indices[row, i] = index
            values[row, i] = x.flat[start + index]


@jd.numba_helper
def _floor(x: Array, start: int, n: int, k: int, groups: int, maxima: Array) -> int:
    """A key that at least `k` of the row reach, and seldom many more.

    It is the k-th greatest of the maxima of interleaved groups, so sorted rows are no worse.
    """
    for at in range(0, groups, lanes(x)):
        store(maxima, at, total_keys(load(x, start + at)))
    for sweep in range(start + groups, start + n, groups):
        for at in range(0, min(groups, start + n - sweep - lanes(x) + 1), lanes(x)):
            a, b = load(maxima, at), total_keys(load(x, sweep + at))
            store(maxima, at, where(a > b, a, b))
    sort_padded(maxima, groups)
    return maxima[groups - k]


@jd.numba_helper
def _collect(x: Array, start: int, n: int, k: int, floor: int, keys: Array, found: Array) -> int:
    """Gathers the keys above `floor` and the first `k` on it, with their positions."""
    floors = splat(keys, floor)
    count = ties = 0
    for at in range(0, n, lanes(x)):
        inside = first_lanes(x, n - at)
        vector = total_keys(load_masked(x, start + at, inside))
        chosen = mask_bits(inside & (vector > floors))
        level = mask_bits(inside & (vector == floors)) if ties < k else 0
        while level and ties < k:
            chosen |= level & -level
            level &= level - 1
            ties += 1
        while chosen:
            index = trailing_zeros(chosen)
            keys[np.uint64(count)], found[np.uint64(count)] = lane(vector, index), at + index
            chosen &= chosen - 1
            count += 1
    return count


def median(task: int, n_tasks: int, x: Array, out: Array, positions: Array) -> None:
    n = x.shape[-1]
    lower, upper = (n - 1) // 2, n // 2
    keys = scratch(n, key_dtype(x))
    first, stop = share(task, n_tasks, len(x))
    for row in range(first, stop):
        start = row * n
        read_keys(x, start, n, keys)
        if count_below(keys, n, last_key(x)) < n:
            out[row] = np.nan
            positions[row, 0] = positions[row, 1] = n
            continue
        if n <= _SORT_UP_TO:
            sort_padded(keys, n)
            low, high = np.int64(keys[lower]), np.int64(keys[upper])
            read_keys(x, start, n, keys)
        else:
            low, high = _bisect(keys, n, lower, upper)
        left, right = _locate(keys, n, low, lower), _locate(keys, n, high, upper)
        out[row] = (x.flat[start + left] + x.flat[start + right]) * x.dtype.type(0.5)
        positions[row, 0], positions[row, 1] = left, right


@jd.numba_helper
def _bisect(keys: Array, n: int, lower: int, upper: int) -> tuple[int, int]:
    """The keys of rank `lower` and of `upper`, which is the same or the next.

    Halving the range of keys takes at most one counting pass a bit, whatever the data.
    """
    high = np.int64(last_key(keys))
    low, below, up_to = -high, 0, n  # No number's key is as low as that.
    while low < high and up_to - below > 1:
        pivot = (low | high) - ((low ^ high) >> 1)  # The mean, rounded up, without overflow.
        count = count_below(keys, n, pivot)
        if count <= lower:
            low, below = pivot, count
        else:
            high, up_to = pivot - 1, count
    key = _least_above(keys, n, low - 1)
    return key, key if upper < up_to else _least_above(keys, n, high)


@jd.numba_helper
def _least_above(keys: Array, n: int, bound: int) -> int:
    bounds, least = splat(keys, bound), splat(keys, last_key(keys))
    for at in range(0, n, lanes(keys)):
        vector = load(keys, at)
        vector = where(vector > bounds, vector, splat(keys, last_key(keys)))
        least = where(vector < least, vector, least)
    return int(least_lane(least))


@jd.numba_helper
def _locate(keys: Array, n: int, key: int, rank: int) -> int:
    """Where the element stands that a stable sort puts at `rank`, given its key."""
    skip = rank - count_below(keys, n, key)
    at = 0
    while True:
        level = load(keys, at) == splat(keys, key)
        if skip < count_lanes(level):
            matches = mask_bits(level)
            for _ in range(skip):
                matches &= matches - 1
            return at + trailing_zeros(matches)
        skip -= count_lanes(level)
        at += lanes(keys)
