"""The CPU kernel of `top_k`, which sorts only the few elements that pass a threshold."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import lanes, load, splat, store

from ..shared import cpu_sort
from ..shared.cpu_keys import ZERO, keys_of, last_key, room_for_keys
from ..shared.cpu_network import padded, sort_by_network

Array = np.ndarray


def top_k(task: int, n_tasks: int, x: Array, k: int, values: Array, indices: Array) -> None:
    n = x.shape[-1]
    keys, pairs = room_for_keys(n, x), cpu_sort.room_for_pairs(n)
    places = simd.aligned_empty(n + lanes(x), keys)
    groups = padded(keys, 2 * k)
    first, stop = simd.share(task, n_tasks, len(x))
    for row in range(first, stop):
        start = row * n
        floor = _floor(x, start, n, k, groups, keys) if 2 * groups <= n else ~last_key(x)
        count = _collect(x, start, n, k, floor, keys, places)
        cpu_sort.stable_order(keys, places, count, ~ZERO, pairs)
        for i in range(k):
            index = pairs[i] & cpu_sort.LOW_HALF
            indices[row, i] = index
            values[row, i] = x.flat[start + index]


@jd.numba_helper
def _floor(x: Array, start: int, n: int, k: int, groups: int, maxima: Array) -> Any:
    """A key that at least `k` of the row reach, and seldom many more.

    It is the k-th greatest of the maxima of interleaved groups, so sorted rows are no worse.
    """
    for at in range(0, groups, lanes(x)):
        store(maxima, at, keys_of(x, load(x, start + at), ZERO))
    for sweep in range(start + groups, start + n, groups):
        for at in range(0, min(groups, start + n - sweep - lanes(x) + 1), lanes(x)):
            store(maxima, at, simd.maximum(load(maxima, at), keys_of(x, load(x, sweep + at), ZERO)))
    sort_by_network(maxima, ZERO, groups)
    return np.int64(maxima[groups - k])


@jd.numba_helper
def _collect(x: Array, start: int, n: int, k: int, floor: int, keys: Array, places: Array) -> int:
    """Gathers the keys above `floor` and the first `k` on it, with their positions."""
    floors = splat(keys, floor)
    count = ties = 0
    for at in range(0, n, lanes(x)):
        inside = simd.first_lanes(x, n - at)
        vector = keys_of(x, simd.load_masked(x, start + at, inside), ZERO)
        chosen = simd.mask_bits(inside & (vector > floors))
        level = simd.mask_bits(inside & (vector == floors)) if ties < k else 0
        while level and ties < k:
            chosen |= level & -level
            level &= level - 1
            ties += 1
        while chosen:
            index = simd.trailing_zeros(chosen)
            keys[np.uint64(count)] = vector[index]
            places[np.uint64(count)] = at + index
            chosen &= chosen - 1
            count += 1
    return count
