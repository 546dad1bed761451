"""Rows of integer keys in scratch memory, and a bitonic sort whose cost ignores the data."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

import jdispatch as jd
from jdispatch.simd import any_lane, first_lanes, lanes, load, load_masked, splat, store, where

from ._lanes import (
    BLOCK_VECTORS,
    count_lanes,
    differing,
    last_key,
    reverse_lanes,
    sort_bitonic_block,
    sort_block,
    sort_keys,
    sort_two_vectors,
    sort_vector,
    values_of,
)

Array = np.ndarray
_CACHE_LINE = 64
_LOW_HALF = 0xFFFFFFFF


@jd.numba_helper
def scratch(count: int, dtype: Any) -> Array:
    """Room for `count` keys and their padding, where no vector straddles two cache lines."""
    spare = np.empty(count + 2 * _CACHE_LINE, dtype)
    return spare[-np.int64(spare.ctypes.data) % _CACHE_LINE // spare.itemsize :]


@jd.numba_helper
def padded(keys: Array, count: int) -> int:
    """The least size from `count` up that the network can sort."""
    unit = lanes(keys) if count <= 2 * lanes(keys) else BLOCK_VECTORS * lanes(keys)
    return (count + unit - 1) & -unit


@jd.numba_helper
def pad(keys: Array, count: int) -> None:
    for at in range(count, padded(keys, count), lanes(keys)):
        store(keys, at, splat(keys, last_key(keys)))


@jd.numba_helper
def read_keys(x: Array, start: int, count: int, keys: Array) -> bool:
    """Fills and pads `keys` from `x`, and says whether they fail to determine some value."""
    last = splat(keys, last_key(x))
    inexact = first_lanes(x, 0)
    for at in range(0, padded(keys, count), lanes(x)):
        inside = first_lanes(x, count - at)
        values = load_masked(x, start + at, inside)
        ordered = sort_keys(values)
        inexact = inexact | differing(values, values_of(x, ordered))
        store(keys, at, where(inside, ordered, last))
    return any_lane(inexact)


@jd.numba_helper
def count_below(keys: Array, count: int, bound: int) -> int:
    """How many of the padded `keys` are less than `bound`."""
    bounds = splat(keys, bound)
    total = 0
    for at in range(0, count, lanes(keys)):
        total += count_lanes(load(keys, at) < bounds)
    return total


@jd.numba_helper
def sort_padded(keys: Array, count: int) -> None:
    """Sorts in place, depth first so that most passes stay in the cache.

    The size need not be a power of two: an exchange with a missing key would change nothing.
    """
    size, block = padded(keys, count), BLOCK_VECTORS * lanes(keys)
    if size == lanes(keys):
        return sort_vector(keys, 0)
    if size == 2 * lanes(keys):
        return sort_two_vectors(keys, 0)
    for end in range(block, (1 << 64 - leading_zeros(size - 1)) + 1, block):
        if end <= size:
            sort_block(keys, end - block)
        half = block
        while not end & half:
            if end - half < size:
                _merge(keys, end - half, half, min(end, size))
            half *= 2


@jd.numba_helper
def _merge(keys: Array, middle: int, half: int, stop: int) -> None:
    """Merges the sorted run of `half` keys before `middle` with the one from there to `stop`."""
    width = lanes(keys)
    for right in range(middle, stop, width):
        left = 2 * middle - width - right
        low, high = _in_order(load(keys, left), reverse_lanes(load(keys, right)))
        store(keys, left, low)
        store(keys, right, reverse_lanes(high))
    block = BLOCK_VECTORS * width
    for start in range(middle - half, stop, block):
        # Halves the largest bitonic run that starts here until a block is left.
        gap = (1 << trailing_zeros(start | half)) >> 1
        while gap >= block:
            for right in range(start + gap, min(start + 2 * gap, stop), width):
                low, high = _in_order(load(keys, right - gap), load(keys, right))
                store(keys, right - gap, low)
                store(keys, right, high)
            gap >>= 1
        sort_bitonic_block(keys, start)


@jd.numba_helper
def _in_order(a: Any, b: Any) -> tuple[Any, Any]:
    return where(a < b, a, b), where(a > b, a, b)


@jd.numba_helper
def stable_order(keys: Array, count: int, flip: int, pairs: Array, order: Array) -> None:
    """Puts in `order` the positions that sort `keys ^ flip`, with ties in the order they stand.

    Each 32 bits of a key are sorted together with a position, the less significant ones first.
    """
    for i in range(count):
        digit = keys[i] ^ flip
        pairs[i] = (digit if keys.itemsize == 4 else digit ^ 1 << 31) << 32 | i
    pad(pairs, count)
    sort_padded(pairs, count)
    for i in range(count):
        order[i] = pairs[i] & _LOW_HALF
    if keys.itemsize == 8:
        for i in range(count):
            pairs[i] = (keys[order[i]] ^ flip) & ~_LOW_HALF | i
        sort_padded(pairs, count)
        for i in range(count):
            pairs[i] = order[pairs[i] & _LOW_HALF]
        for i in range(count):
            order[i] = pairs[i]
