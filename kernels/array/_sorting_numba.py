"""CPU kernels that sort: a bitonic network over integer keys, whose cost ignores the data."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

import jdispatch as jd

from .._simd import (
    any_lane,
    first_lanes,
    lanes,
    load,
    load_masked,
    splat,
    store,
    store_first,
    where,
)
from .._tuning import share
from ._lanes import (
    BLOCK_VECTORS,
    count_lanes,
    differing,
    key_dtype,
    last_key,
    mask_bits,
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


@jd.numba_helper
def write_values(keys: Array, count: int, out: Array, start: int) -> None:
    for at in range(0, count, lanes(out)):
        store_first(out, start + at, count - at, values_of(out, load(keys, at)))


@jd.numba_helper
def copy_matches(
    x: Array, start: int, count: int, key: int, out: Array, to: int, stop: int
) -> None:
    """Copies the values of `x` that have `key`, in their order, to `out` from `to` up to `stop`."""
    for at in range(0, count, lanes(x)):
        inside = first_lanes(x, count - at)
        keys = sort_keys(load_masked(x, start + at, inside))
        matches = mask_bits(inside & (keys == splat(keys, key)))
        while matches and to < stop:
            out.flat[to] = x.flat[start + at + trailing_zeros(matches)]
            matches &= matches - 1
            to += 1


def sort(task: int, n_tasks: int, x: Array, out: Array) -> None:
    n = x.shape[-1]
    keys = scratch(n, key_dtype(x))
    first, stop = share(task, n_tasks, x.size // n)
    for start in range(first * n, stop * n, n):
        inexact = read_keys(x, start, n, keys)
        sort_padded(keys, n)
        write_values(keys, n, out, start)
        if inexact:  # Zeros that differ in their bits, and such NaNs, keep the order they came in.
            for key in (0, np.int64(last_key(x))):
                copy_matches(x, start, n, key, out, start + count_below(keys, n, key), start + n)


def argsort(task: int, n_tasks: int, x: Array, descending: bool, out: Array) -> None:
    n = x.shape[-1]
    keys, pairs = scratch(n, key_dtype(x)), scratch(n, np.int64)
    orders = out.ravel()
    first, stop = share(task, n_tasks, x.size // n)
    for start in range(first * n, stop * n, n):
        read_keys(x, start, n, keys)
        stable_order(keys, n, -1 if descending else 0, pairs, orders[start:])


def scatter(task: int, n_tasks: int, values: Array, positions: Array, n: int, out: Array) -> None:
    k = values.shape[-1]
    first, stop = share(task, n_tasks, values.size // k)
    for row in range(first, stop):
        for at in range(0, n, lanes(out)):
            store_first(out, row * n + at, n - at, splat(out, 0))
        for i in range(row * k, (row + 1) * k):
            if 0 <= positions.flat[i] < n:
                out.flat[row * n + positions.flat[i]] += values.flat[i]


def unique(task: int, n_tasks: int, x: Array, size: int, out: Array, counts: Array) -> None:
    n = x.shape[-1]
    keys = scratch(n, key_dtype(x))
    recent = np.empty(1 << 64 - leading_zeros(min(16 * size, n // 4, 1 << 20) | 1), key_dtype(x))
    first, stop = share(task, n_tasks, x.size // n)
    for row in range(first, stop):
        inexact = read_keys(x, row * n, n, keys)
        count = _drop_recent(keys, n, recent)
        pad(keys, count)
        sort_padded(keys, count)
        distinct, previous = 1, keys[0]
        for i in range(1, count):
            key = keys[i]
            keys[np.uint64(distinct)] = key
            distinct += key != previous
            previous = key
        kept, start = min(distinct, size), row * size
        write_values(keys, kept, out, start)
        if inexact:  # The first zero and the first NaN stand for all of their kind.
            pad(keys, kept)
            for key in (0, np.int64(last_key(x))):
                to = start + count_below(keys, kept, key)
                copy_matches(x, row * n, n, key, out, to, min(to + 1, start + kept))
        for i in range(kept, size):
            out.flat[start + i] = out.flat[start]
        counts.flat[row] = kept


@jd.numba_helper
def _drop_recent(keys: Array, count: int, recent: Array) -> int:
    """Removes most repeats before the sort, with a hash table in which a collision just evicts."""
    shift = np.uint64(leading_zeros(recent.size) + 1)
    recent[:] = keys[0]
    kept = 1
    for i in range(1, count):
        key = keys[i]
        slot = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> shift
        keys[np.uint64(kept)] = key
        kept += recent[slot] != key
        recent[slot] = key
    return kept
