"""Sorts the keys in an array from `room_for_keys`: quicksort, down to a bitonic network."""

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import first_lanes, lanes, load, splat, store

from .cpu_keys import ZERO, last_key, room_for_keys
from .cpu_network import sort_by_network

Array = np.ndarray
LOW_HALF = 0xFFFFFFFF
# The network is the faster up to this many keys, of 32 and of 64 bits.
_LEAF, _WIDE_LEAF = 4096, 256
# Keys that are split this often go to the network.
_DEEPEST = 48
_WORTH_A_LOOK = 2048


@jd.numba_helper(inline=True)
def _leaf(keys: Array) -> int:
    return _LEAF if lanes(keys) == simd.LANES else _WIDE_LEAF


@jd.numba_helper(inline=True)
def sort(keys: Array, count: int) -> None:
    if count < _WORTH_A_LOOK or not _sort_nearly_sorted(keys, count):
        quicksort(keys, count)


@jd.numba_helper(inline=True)
def quicksort(keys: Array, count: int) -> None:
    if count <= _leaf(keys):
        sort_by_network(keys, ZERO, count)
    else:
        _split_and_sort(keys, count)


@jd.numba_helper
def _split_and_sort(keys: Array, count: int) -> None:
    """The second and the last third of `keys` are stacks.

    A part's lesser keys stay where they are and come next, and its greater ones wait on the other
    stack, so every store can be a whole vector.
    """
    simd.never_inline()
    width = lanes(keys)
    waiting = np.empty((_DEEPEST, 4), np.int64)
    start, size, spare, depth = ZERO, count, len(keys) // 3, ZERO
    rank = n_waiting = 0
    while True:
        if size <= _leaf(keys) or depth == _DEEPEST:
            sort_by_network(keys, start, size)
        elif not _is_sorted(keys, start, size):
            depth += 1
            lesser = _split(keys, start, size, spare, depth)
            free = start if start else len(keys) // 3 * 2
            waiting[n_waiting, 0], waiting[n_waiting, 1] = spare, size - lesser
            waiting[n_waiting, 2], waiting[n_waiting, 3] = free, depth
            n_waiting += 1
            size, spare = lesser, spare + (size - lesser + width - 1 & -width)
            continue
        for at in range(0, size, width):
            store(keys, rank + at, load(keys, start + at))
        rank += size
        if rank == count:
            return
        n_waiting -= 1
        start, size = waiting[n_waiting, 0], waiting[n_waiting, 1]
        spare, depth = waiting[n_waiting, 2], waiting[n_waiting, 3]


@jd.numba_helper(inline=True)
def _is_sorted(keys: Array, start: int, size: int) -> bool:
    for at in range(start, start + size - 1, lanes(keys)):
        descents = load(keys, at) > load(keys, at + 1)
        if simd.any_lane(descents & first_lanes(keys, start + size - 1 - at)):
            return False
    return True


@jd.numba_helper(inline=True)
def _split(keys: Array, start: int, size: int, spare: int, depth: int) -> int:
    """Moves about the greater half of the keys to `spare`, and returns how many are left."""
    width = lanes(keys)
    step = size // width - 1 | 1  # Odd, since periodic data mostly has an even period.
    for i in range(width):
        keys[spare + i] = keys[start + step // 2 + i * step]
    simd.sort_vectors(keys, spare, 1)
    pivot = np.int64(keys[spare + width // 2])
    # A key that fills most of the part goes to each side in turn, which leaves it by itself.
    if pivot == keys[spare] and depth & 1 and pivot != last_key(keys):
        pivot += 1
    pivots, low, high = splat(keys, pivot), start, spare
    whole = start + (size & -width)
    for at in range(start, whole, width):
        vector = load(keys, at)
        is_less = vector < pivots
        low += simd.store_selected(keys, low, vector, is_less)
        high += simd.store_selected(keys, high, vector, ~is_less)
    vector, inside = load(keys, whole), first_lanes(keys, size & width - 1)
    simd.store_selected(keys, high, vector, inside & (vector >= pivots))
    return low - start + simd.store_selected(keys, low, vector, inside & (vector < pivots))


@jd.numba_helper
def _sort_nearly_sorted(keys: Array, count: int) -> bool:
    """Sets aside both keys of each descent, sorts those, and merges them back.

    If they come to more than an eighth, it gives up and has changed nothing.
    """
    simd.never_inline()
    width, last, bottom = lanes(keys), last_key(keys), len(keys) // 3
    seen = 0
    for i in range(16):
        at = i * (count >> 4)
        seen += simd.count_lanes(load(keys, at) > load(keys, at + 1))
    if seen > 2 * width:
        return False
    strays = room_for_keys(count // 8, keys)
    top, n_strays, at = bottom, ZERO, 0
    while at < count:
        if top > bottom and keys[top - 1] > keys[at]:
            if n_strays > count // 8:
                return False
            strays[n_strays], strays[n_strays + 1] = keys[top - 1], keys[at]
            n_strays, top, at = n_strays + 2, top - 1, at + 1
            continue
        vector = load(keys, at)
        store(keys, top, vector)
        descents = simd.mask_bits(vector > load(keys, at + 1))
        run = min(simd.trailing_zeros(descents) + 1 if descents else width, count - at)
        top, at = top + run, at + run
    quicksort(strays, n_strays)
    strays[n_strays] = last
    store(keys, top, splat(keys, last))
    at, to = bottom, 0
    for i in range(n_strays + 1):
        bounds = splat(keys, strays[i])
        while True:
            vector = load(keys, at)
            store(keys, to, vector)
            run = simd.count_lanes(vector < bounds)
            if run < width:
                break
            at, to = at + width, to + width
        keys[to + run] = strays[i]
        at, to = at + run, to + run + 1
    for i in range(to, count):
        keys[i] = last
    return True


@jd.numba_helper(inline=True)
def stable_order(keys: Array, places: Array, count: int, flip: int, pairs: Array) -> None:
    """Sorts ascending `places` by their `keys ^ flip`, into the low halves of `pairs`.

    Each 32 bits of a key are sorted together with a position, the less significant ones first.
    """
    if lanes(keys) == simd.LANES:
        for i in range(count):
            pairs[i] = (np.int64(keys[i]) ^ flip) << 32 | places[i]
        return sort(pairs, count)
    for i in range(count):
        pairs[i] = (np.int64(keys[i]) ^ flip ^ 1 << 31) << 32 | i
    sort(pairs, count)
    for i in range(count):
        earlier = pairs[i] & LOW_HALF
        keys[count + i] = places[earlier]
        pairs[i] = (np.int64(keys[earlier]) ^ flip) & ~LOW_HALF | i
    sort(pairs, count)
    for i in range(count):
        pairs[i] = keys[count + (pairs[i] & LOW_HALF)]


@jd.numba_helper
def room_for_pairs(count: int) -> Array:
    return room_for_keys(count, np.empty(0, np.int64))
