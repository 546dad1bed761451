"""CPU kernels that sort, and the one that undoes a sort for its gradient."""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

import jdispatch as jd
from jdispatch.simd import first_lanes, lanes, load, load_masked, share, splat, store_first

from ._keys_numba import count_below, pad, read_keys, scratch, sort_padded, stable_order
from ._lanes import key_dtype, last_key, mask_bits, sort_keys, values_of

Array = np.ndarray


@jd.numba_helper
def _write_values(keys: Array, count: int, out: Array, start: int) -> None:
    for at in range(0, count, lanes(out)):
        store_first(out, start + at, count - at, values_of(out, load(keys, at)))


@jd.numba_helper
def _copy_matches(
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
    first, stop = share(task, n_tasks, len(x))
    for start in range(first * n, stop * n, n):
        inexact = read_keys(x, start, n, keys)
        sort_padded(keys, n)
        _write_values(keys, n, out, start)
        if inexact:  # Zeros that differ in their bits, and such NaNs, keep the order they came in.
            for key in (0, np.int64(last_key(x))):
                _copy_matches(x, start, n, key, out, start + count_below(keys, n, key), start + n)


def argsort(task: int, n_tasks: int, x: Array, descending: bool, out: Array) -> None:
    n = x.shape[-1]
    keys, pairs = scratch(n, key_dtype(x)), scratch(n, np.int64)
    first, stop = share(task, n_tasks, len(x))
    for row in range(first, stop):
        read_keys(x, row * n, n, keys)
        stable_order(keys, n, -1 if descending else 0, pairs, out[row])


def scatter(task: int, n_tasks: int, values: Array, positions: Array, n: int, out: Array) -> None:
    k = values.shape[-1]
    first, stop = share(task, n_tasks, len(values))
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
    first, stop = share(task, n_tasks, len(x))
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
        _write_values(keys, kept, out, start)
        if inexact:  # The first zero and the first NaN stand for all of their kind.
            pad(keys, kept)
            for key in (0, np.int64(last_key(x))):
                to = start + count_below(keys, kept, key)
                _copy_matches(x, row * n, n, key, out, to, min(to + 1, start + kept))
        for i in range(kept, size):
            out.flat[start + i] = out.flat[start]
        counts[row] = kept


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
