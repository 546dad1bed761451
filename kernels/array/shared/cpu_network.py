"""A bitonic sorting network for any number of keys, whose cost no data can raise."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import first_lanes, lanes, load, reverse_lanes, store, where

from .cpu_keys import BLOCK_VECTORS, keys_of, last_key

Array = np.ndarray
_TWO_BLOCKS = 2 * BLOCK_VECTORS


@jd.numba_helper(inline=True)
def padded(keys: Array, count: int) -> int:
    """The least size from `count` up that the network can sort."""
    unit = lanes(keys) if count <= 2 * lanes(keys) else BLOCK_VECTORS * lanes(keys)
    return (count + unit - 1) & -unit


@jd.numba_helper(borrows=True)
def sort_by_network(keys: Array, start: int, count: int) -> None:
    """Pads and sorts in place. It overwrites one more vector after the padding.

    The size need not be a power of two: an exchange with a missing key changes nothing, so that
    last vector can stand for all the missing ones.
    """
    simd.never_inline()
    width, block = lanes(keys), BLOCK_VECTORS * lanes(keys)
    stop = start + padded(keys, count)
    for at in range(start + (count & -width), stop + 1, width):
        inside = first_lanes(keys, start + count - at)
        store(keys, at, where(inside, load(keys, at), last_key(keys)))
    if count <= width:
        return simd.sort_vectors(keys, start, 1)
    if count <= 2 * width:
        return simd.sort_vectors(keys, start, 2)
    for at in range(start, stop - block, 2 * block):
        simd.sort_vectors(keys, at, _TWO_BLOCKS)
    if stop - start & block:
        simd.sort_vectors(keys, stop - block, BLOCK_VECTORS)
    half = 2 * block
    while start + half < stop:
        first = start
        while first + half < stop:
            _merge(keys, first, half, min(first + 2 * half, stop))
            first += 2 * half
        half *= 2


@jd.numba_helper(inline=True)
def _merge(keys: Array, first: int, half: int, stop: int) -> None:
    """Merges the sorted run of `half` keys at `first` with the one from there to `stop`."""
    width, block, run = lanes(keys), BLOCK_VECTORS * lanes(keys), half >> 1
    for i in range(first, first + run, width):
        # The lanes of the second run stay reversed, which the later steps do not notice.
        mirror = 2 * (first + half) - width - i
        k, m = min(mirror - run, stop), min(mirror, stop)
        a, d = _in_order(load(keys, i), reverse_lanes(load(keys, m)))
        b, c = _in_order(load(keys, i + run), reverse_lanes(load(keys, k)))
        _store_in_order(keys, i, i + run, a, b)
        _store_in_order(keys, k, m, c, d)
    while run > 2 * block:
        quarter, start = run >> 2, first
        while start < stop:
            for i in range(start, min(start + quarter, stop), width):
                j, k = min(i + quarter, stop), min(i + 2 * quarter, stop)
                m = min(i + 3 * quarter, stop)
                a, c = _in_order(load(keys, i), load(keys, k))
                b, d = _in_order(load(keys, j), load(keys, m))
                _store_in_order(keys, i, j, a, b)
                _store_in_order(keys, k, m, c, d)
            start += run
        run = quarter
    while first < stop:
        if run > block and first + run <= stop:
            simd.merge_vectors(keys, first, _TWO_BLOCKS)
        else:
            simd.merge_vectors(keys, first, BLOCK_VECTORS)
        first += run


@jd.numba_helper(inline=True)
def _in_order(a: Any, b: Any) -> tuple[Any, Any]:
    return simd.minimum(a, b), simd.maximum(a, b)


@jd.numba_helper(inline=True)
def _store_in_order(keys: Array, low: int, high: int, a: Any, b: Any) -> None:
    store(keys, low, simd.minimum(a, b))
    store(keys, high, simd.maximum(a, b))


@jd.numba_helper(inline=True)
def sorted_sample(x: Array, start: int, n: int, turn: int, size: int, keys: Array, to: int) -> None:
    """The keys of `size` elements from all over a row, taken four neighbours at a time."""
    step = 4 * n // size - 1 | 1  # Odd, since periodic data mostly has an even period.
    at = start + (n - 4 - (size // 4 - 1) * step) // 2
    for i in range(to, to + size, 4):
        store(keys, i, keys_of(x, load(x, at, 4), turn))
        at += step
    sort_by_network(keys, to, size)
