"""The CPU kernel of `unique`."""

import numpy as np

import jdispatch as jd
from jdispatch import simd

from ..shared import cpu_sort
from ..shared.cpu_keys import (
    ZERO,
    count_below,
    nans_last,
    read_keys,
    room_for_keys,
    sift,
    tied_keys,
    write_values,
)

Array = np.ndarray


def unique(task: int, n_tasks: int, x: Array, size: int, out: Array, counts: Array) -> None:
    n, turn = x.shape[-1], nans_last(x)
    keys = room_for_keys(n, x)
    spare = len(keys) // 3
    slots = 1 << 64 - simd.leading_zeros(min(16 * size, n // 4, 1 << 20) | 1)
    recent = np.empty(slots, keys.dtype)
    first, stop = simd.share(task, n_tasks, len(x))
    for row in range(first, stop):
        read_keys(x, row * n, n, keys)
        count = _drop_recent(keys, n, recent)
        cpu_sort.quicksort(keys, count)
        distinct, previous = 1, keys[0]
        for i in range(1, count):
            key = keys[i]
            keys[np.uint64(distinct)] = key
            distinct += key != previous
            previous = key
        kept, start = min(distinct, size), row * size
        for kind in range(2 if turn else 0):  # The first zero and the first NaN stand for all.
            low, high = tied_keys(x, kind == 1)
            at = count_below(keys, ZERO, kept, low)
            if at < kept and keys[at] == low:
                sift(x, row * n, n, turn, low, high, keys, spare)
                keys[at] = keys[spare]
        write_values(keys, kept, turn, out, start, start + size)
        for i in range(kept, size):
            out.flat[start + i] = out.flat[start]
        counts[row] = kept


@jd.numba_helper
def _drop_recent(keys: Array, count: int, recent: Array) -> int:
    """Removes most repeats before the sort, with a hash table in which a collision just evicts."""
    shift = np.uint64(simd.leading_zeros(recent.size) + 1)
    for i in range(recent.size):
        recent[i] = keys[0]
    kept = 1
    for i in range(1, count):
        key = keys[i]
        slot = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> shift
        keys[np.uint64(kept)] = key
        kept += recent[slot] != key
        recent[slot] = key
    return kept
