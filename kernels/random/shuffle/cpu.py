"""A radix sort by only as many leading bits as tell most random keys apart."""

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import LANES

Array = np.ndarray
# With this many bits more than it takes to count the keys, one in 64 is left out of order.
_SPARE_BITS = 4


@jd.numba_helper
def _sort_by_two_digits(keys: Array, values: Array, pairs: Array, shift: int, digit: int) -> None:
    # Unsigned positions spare Numba's test for negative ones.
    low, high = np.uint64(shift), np.uint64(shift + digit)
    mask, half = np.uint64((1 << digit) - 1), np.uint64(32)
    lows, highs = np.zeros(1 << digit, np.uint32), np.zeros(1 << digit, np.uint32)
    for i in range(len(pairs)):
        lows[keys[i] >> low & mask] += 1
        highs[keys[i] >> high & mask] += 1
    below = above = 0
    for i in range(len(lows)):
        lows[i], below = below, below + lows[i]
        highs[i], above = above, above + highs[i]
    for i in range(len(pairs)):
        key = np.uint64(keys[i])
        at = lows[key >> low & mask]
        lows[key >> low & mask] = at + 1
        pairs[at] = np.uint64(np.uint32(values[i])) << half | key
    for i in range(len(pairs)):
        pair = pairs[i]
        at = highs[np.uint32(pair) >> high & mask]
        highs[np.uint32(pair) >> high & mask] = at + 1
        keys[at], values[at] = pair, pair >> half


@jd.numba_helper
def _mend(keys: Array, values: Array, count: int) -> bool:
    """An insertion sort, which gives up after `count` moves."""
    moves, i = 0, 1
    while i < count and moves <= count:
        falls = simd.mask_bits(simd.load(keys, i) < simd.load(keys, i - 1))
        i += simd.trailing_zeros(falls) if falls else LANES
        if falls and i < count:
            key, value, at = keys[i], values[i], i
            while at and keys[at - 1] > key:
                keys[at], values[at] = keys[at - 1], values[at - 1]
                at -= 1
            keys[at], values[at] = key, value
            moves, i = moves + i - at, i + 1
    return i >= count


@jd.numba_helper
def _sort_part(bits: Array, x: Array, out: Array, part: int, known: int) -> None:
    """Sorts the elements whose first `known` bits spell `part`, into their stretch of `out`."""
    n, first = len(x), part << 32 - known
    last = first + (1 << 32 - known) - 1
    start = count = 0
    for i in range(0, n, LANES):
        some, is_real = simd.load_first(bits, i, n - i, 0), simd.first_lanes(bits, n - i)
        start += simd.count_lanes(is_real & (some < first))
        count += simd.count_lanes(is_real & (some <= last))
    count -= start
    keys, pairs = np.empty(count + LANES, np.uint32), np.empty(count, np.uint64)
    values, at = out[start : start + count], 0
    for i in range(0, n, LANES):
        some = simd.load_first(bits, i, n - i, 0)
        is_own = simd.first_lanes(bits, n - i) & (some - first <= last - first)
        own = simd.load_first(x, i, n - i, 0)
        if at + LANES <= count:
            simd.store_selected(values, at, own, is_own)
            at += simd.store_selected(keys, at, some, is_own)
        else:  # A whole vector would reach into another task's stretch.
            for lane in range(LANES if simd.any_lane(is_own) else 0):
                if is_own[lane]:
                    keys[at], values[at] = some[lane], own[lane]
                    at += 1
    digit = min((64 - simd.leading_zeros(count) + _SPARE_BITS + 1) // 2, (32 - known) // 2)
    _sort_by_two_digits(keys, values, pairs, 32 - known - 2 * digit, digit)
    if not _mend(keys, values, count):
        _sort_by_two_digits(keys, values, pairs, 0, 16)


def shuffle(task: int, n_tasks: int, bits: Array, x: Array, out: Array) -> None:
    known = 63 - simd.leading_zeros(max(1, n_tasks // len(x)))
    first, stop = simd.share(task, n_tasks, len(x) << known)
    for piece in range(first, stop):
        row = piece >> known
        _sort_part(bits[row], x[row], out[row], piece - (row << known), known)
