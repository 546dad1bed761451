"""The CPU kernel that finds a few elements of a sorted row without sorting all of it.

As in Floyd and Rivest's method, a sample tells between which two keys a rank is likely to lie. One
pass keeps just the keys between them, and after a few such passes the rest are sorted.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd

from ..shared.cpu_keys import (
    ZERO,
    count_below,
    last_key,
    nans_last,
    read_exact_keys,
    room_for_keys,
    sift,
    tied_keys,
)
from ..shared.cpu_network import sort_by_network, sorted_sample
from ..shared.cpu_short import order_rows, room_for_orders

Array = np.ndarray
# So many keys are sorted as fast as they are narrowed down.
_FEW = 192
_MOST_ROUNDS = 24
# For more ranks than these, in a row that fits the cache, one sort is faster than all their passes.
_FEW_RANKS, _CACHED = 8, 1 << 16
_STEP = 64


def ranked(
    task: int, n_tasks: int, x: Array, ranks: Array, values: Array, positions: Array
) -> None:
    n, k, turn = x.shape[-1], len(ranks), nans_last(x)
    keys = room_for_keys(n, x)
    (zero, _), (nan, _) = tied_keys(x, np.False_), tied_keys(x, np.True_)
    first, stop = simd.share(task, n_tasks, len(x))
    for row in range(first, stop):
        # The `count` keys from the rank `below` on stand in order at the start of `keys`.
        below = count = peak = at = ZERO
        if n <= _FEW or (k > _FEW_RANKS and n <= _CACHED):
            read_exact_keys(x, row * n, n, turn, keys)
            sort_by_network(keys, ZERO, n)
            count, peak = n, np.int64(keys[n - 1])
        for j in range(k):
            rank = min(max(np.int64(ranks[j]), 0), n - 1)
            if not below <= rank < below + count:
                below, count, peak = _select(x, row * n, rank, keys)
            if peak >= nan:
                values[row, j], positions[row, j] = np.nan, n
                continue
            if not j or ranks[j] != ranks[j - 1]:
                key = np.int64(keys[rank - below])
                if zero <= key <= 0:  # Zeros and denormals tie, and have the exponent 0.
                    less = sift(x, row * n, n, turn, zero, zero - 1, keys, len(keys) // 3)[0]
                    at = _locate(x, row * n, last_key(x) - turn, ZERO, rank - less)
                else:
                    skip = rank - below - count_below(keys, ZERO, count, key)
                    bits = key + turn if key > 0 else (key + turn) ^ last_key(x)
                    at = _locate(x, row * n, ~ZERO, bits, skip)
            values[row, j], positions[row, j] = x.flat[row * n + at], at


@jd.numba_helper(borrows=True)
def _select(x: Array, start: int, rank: int, keys: Array) -> tuple[int, int, int]:
    """Sorts the keys around `rank`. It returns the first's rank, their number, and the greatest."""
    size = x.shape[-1]
    below, count, peak, are_equal = _narrow(x, start, size, nans_last(x), rank, np.False_, keys)
    rounds = 0
    while count > _FEW and not are_equal and rounds < _MOST_ROUNDS:
        is_stuck, size, source = count > size - size // 4, count, len(keys) // 3
        for at in range(0, size, simd.lanes(keys)):
            simd.store(keys, source + at, simd.load(keys, at))
        less, count, _, are_equal = _narrow(keys, source, size, ZERO, rank - below, is_stuck, keys)
        below, rounds = below + less, rounds + 1
    if not are_equal:
        sort_by_network(keys, ZERO, count)
    return below, count, peak


@jd.numba_helper(inline=True)
def _narrow(x: Array, start: int, n: int, turn: int, rank: int, is_stuck: bool, keys: Array) -> Any:
    """As `sift` for some range around `rank`, and whether that is a single key.

    Where ties have kept most of the keys in the last round, it is stuck, and tries a single key.
    """
    size, last = 64 if n < 1 << 12 else 256 if n < 1 << 16 else 1024, last_key(x)
    sorted_sample(x, start, n, turn, np.int64(size), keys, ZERO)
    middle = rank * size // n
    # Two standard deviations of the rank's place in the sample.
    margin = 0 if is_stuck else 1 + int(2 * np.sqrt(middle * (size - middle) / size))
    low = np.int64(keys[middle - margin]) if middle >= margin else ~last
    high = np.int64(keys[middle + margin]) if middle + margin < size else last
    while True:
        below, count, peak = sift(x, start, n, turn, low, high, keys, ZERO)
        if below <= rank < below + count:
            return below, count, peak, low == high
        low, high = (~last, low - 1) if rank < below else (high + 1, last)


@jd.numba_helper(borrows=True)
def _locate(x: Array, start: int, mask: int, bits: int, skip: int) -> int:
    """Where an element stands that has `bits` under `mask`, after `skip` others that do."""
    at = 0
    while True:
        found = simd.as_bits(simd.load_first(x, start + at, x.size - start - at, 0, _STEP))
        matches = simd.mask_bits(found & mask == bits)
        while matches:
            if not skip:
                return at + simd.trailing_zeros(matches)
            matches &= matches - 1
            skip -= 1
        at += _STEP


def ranked_short(
    task: int, n_tasks: int, x: Array, ranks: Array, values: Array, positions: Array
) -> None:
    n, order = x.shape[-1], room_for_orders(x)
    first, stop = simd.share(task, n_tasks, len(x))
    for block in range(first, stop, simd.lanes(x)):
        for i in range(order_rows(x, block, stop, ZERO, order)):
            row = block + i
            has_nan = np.isnan(x.flat[row * n + order[i * n + n - 1]])
            for j in range(len(ranks)):
                at = order[i * n + min(max(ranks[j], 0), n - 1)]
                values[row, j] = x.dtype.type(np.nan) if has_nan else x.flat[row * n + at]
                positions[row, j] = n if has_nan else at
