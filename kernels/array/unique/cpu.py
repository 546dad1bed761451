"""The CPU kernel of `unique`."""

import numpy as np

import jdispatch as jd
from jdispatch import simd

from ..shared import cpu_sort
from ..shared.cpu_keys import ZERO, read_keys, restore_bits, room_for_keys, write_values

Array = np.ndarray


def unique(task: int, n_tasks: int, x: Array, size: int, out: Array, counts: Array) -> None:
    n = x.shape[-1]
    keys = room_for_keys(n, x)
    slots = 1 << 64 - simd.leading_zeros(min(16 * size, n // 4, 1 << 20) | 1)
    recent = np.empty(slots, keys.dtype)
    first, stop = simd.share(task, n_tasks, len(x))
    for row in range(first, stop):
        inexact = read_keys(x, row * n, n, keys)
        count = _drop_recent(keys, n, recent)
        cpu_sort.sort_ranks(keys, count, ZERO, count)
        distinct, previous = 1, keys[0]
        for i in range(1, count):
            key = keys[i]
            keys[np.uint64(distinct)] = key
            distinct += key != previous
            previous = key
        kept, start = min(distinct, size), row * size
        write_values(keys, kept, out, start)
        if inexact:  # The first zero and the first NaN stand for all of their kind.
            restore_bits(x, row * n, n, keys, kept, out, start)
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
