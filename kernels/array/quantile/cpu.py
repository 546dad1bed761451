"""The CPU kernel that finds a few elements of a sorted row without sorting all of it."""

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import lanes, load

from ..shared.cpu_keys import ZERO, count_below, last_key, read_keys, room_for_keys
from ..shared.cpu_sort import sort_ranks

Array = np.ndarray


def ranked(
    task: int, n_tasks: int, x: Array, ranks: Array, values: Array, positions: Array
) -> None:
    n, k = x.shape[-1], len(ranks)
    keys, unsorted = room_for_keys(n, x), room_for_keys(n, x)
    least, greatest = n, ZERO
    for j in range(k):
        rank = min(max(np.int64(ranks[j]), 0), n - 1)
        least, greatest = min(least, rank), max(greatest, rank)
    first, stop = simd.share(task, n_tasks, len(x))
    for row in range(first, stop):
        read_keys(x, row * n, n, unsorted)
        has_nan = simd.first_lanes(x, 0)
        for at in range(0, n, lanes(x)):
            vector = load(unsorted, at)
            simd.store(keys, at, vector)
            has_nan = has_nan | (vector == last_key(x)) & simd.first_lanes(x, n - at)
        if simd.any_lane(has_nan):
            for j in range(k):
                values[row, j], positions[row, j] = np.nan, n
            continue
        if n <= lanes(x):
            simd.sort_vectors(keys, 0, 1)
        else:
            sort_ranks(keys, n, least, greatest + 1)
        for j in range(k):
            rank = min(max(np.int64(ranks[j]), 0), n - 1)
            if not j or ranks[j] != ranks[j - 1]:
                at = _locate(unsorted, n, keys[rank], rank)
            values[row, j], positions[row, j] = x.flat[row * n + at], at


@jd.numba_helper(inline=True)
def _locate(keys: Array, n: int, key: int, rank: int) -> int:
    """Where the element stands that a stable sort puts at `rank`, given its key."""
    skip = rank - count_below(keys, n, key)
    at = 0
    while True:
        matches = simd.mask_bits(load(keys, at) == key)
        while matches:
            if not skip:
                return at + simd.trailing_zeros(matches)
            matches &= matches - 1
            skip -= 1
        at += lanes(keys)
