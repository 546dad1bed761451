"""Rows of keys in scratch memory.

A key is a signed integer as wide as the value that it stands for, and ordered as that value is.
`like` is an array of the values, or of their keys.

Every bit pattern has a key of its own. With a `turn` of 0 their order is that of `lax.top_k`, in
which -NaN is the least. With `nans_last(like)` it is that of `jnp.sort`, but for its ties.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import first_lanes, lanes, store, where

Array = np.ndarray
# The sorting network takes whole blocks of this many vectors.
BLOCK_VECTORS = 4
# Vectors to spare after a row of keys: for its padding, and to align each part of a quicksort.
SLACK = 80
# Numba would compile a helper once more for each argument that is a plain literal.
ZERO: Any = np.int64(0)


@jd.numba_helper(inline=True)
def last_key(like: Array) -> Any:
    """The greatest key, which pads a row."""
    return np.int64(simd.highest(simd.integer_dtype(like)))


@jd.numba_helper(inline=True)
def nans_last(like: Array) -> int:
    """The number of negative NaNs. With it taken from each key, theirs wrap around to the top."""
    return (1 << (23 if lanes(like) == simd.LANES else 52)) - 1 if like.dtype.type(0.5) else 0


@jd.numba_helper(inline=True)
def tied_keys(like: Array, nans: bool) -> tuple[int, int]:
    """The least and greatest key of the NaNs, or of the zeros and denormals, with NaNs last."""
    turn, last = nans_last(like), last_key(like)
    return (last - 2 * turn + 1, last) if nans else (-2 * turn - 1, ZERO)


@jd.numba_helper(inline=True)
def keys_of(like: Array, values: Any, turn: int) -> Any:
    bits = simd.as_bits(values)
    if not like.dtype.type(0.5):
        return bits
    return (bits ^ where(bits < 0, simd.splat(bits, last_key(like)), 0)) - turn


@jd.numba_helper(inline=True)
def values_of(like: Array, keys: Any, turn: int) -> Any:
    return simd.bitcast(keys_of(like, keys + turn, ZERO), like)


@jd.numba_helper(inline=True)
def tie(like: Array, keys: Any) -> Any:
    """For keys with NaNs last, the least of those that `jnp.sort` takes as equal on a CPU."""
    if not like.dtype.type(0.5):
        return keys
    (zero, _), (nan, _) = tied_keys(like, np.False_), tied_keys(like, np.True_)
    return where((keys > zero) & (keys <= 0), zero, simd.minimum(keys, nan))


@jd.numba_helper
def room_for_keys(count: int, like: Array) -> Array:
    """Room for `count` keys, then twice as much that sorting them may use."""
    vectors = count // lanes(like) + SLACK
    return simd.aligned_empty(3 * vectors * lanes(like), simd.integer_dtype(like))


@jd.numba_helper(inline=True)
def read_keys(x: Array, start: int, count: int, keys: Array) -> None:
    """Fills `keys` from `x`, with one key for all that `jnp.sort` takes as equal."""
    for at in range(0, count, lanes(x)):
        values = simd.load_first(x, start + at, count - at, 0)
        store(keys, at, tie(x, keys_of(x, values, nans_last(x))))


@jd.numba_helper(inline=True)
def read_exact_keys(x: Array, start: int, count: int, turn: int, keys: Array) -> None:
    for at in range(0, count, lanes(x)):
        store(keys, at, keys_of(x, simd.load_first(x, start + at, count - at, 0), turn))


@jd.numba_helper(inline=True)
def write_values(keys: Array, count: int, turn: int, out: Array, start: int, stop: int) -> None:
    """It may overwrite `out` up to `stop`, since many processors store part of a vector slowly."""
    for at in range(0, count, lanes(out)):
        values = values_of(out, simd.load(keys, at), turn)
        simd.store_first(out, start + at, stop - start - at, values)


@jd.numba_helper(inline=True)
def count_below(keys: Array, start: int, count: int, bound: int) -> int:
    """How many of `count` sorted keys are less than `bound`."""
    found, span = start, count + 1
    while span > 1:
        half = span >> 1
        found += half * (keys[np.uint64(found + half - 1)] < bound)
        span -= half
    return found - start


@jd.numba_helper(borrows=True)
def sift(
    x: Array, start: int, n: int, turn: int, low: int, high: int, keys: Array, to: int
) -> tuple[int, int, Any]:
    """Copies the keys of a row that lie from `low` to `high`, in the order in which they stand.

    It returns how many are less, how many it copied, and the greatest key of the row.
    """
    simd.never_inline()
    lows, highs = simd.splat(keys, low), simd.splat(keys, high)
    below, peak = simd.splat(keys, 0), simd.splat(keys, ~last_key(x))
    at, end, stop = start, to, start + n
    while at + lanes(x) <= stop:
        found = keys_of(x, simd.load(x, at), turn)
        is_less = found < lows
        end += simd.store_selected(keys, end, found, ~(is_less | (found > highs)))
        below, peak = below - where(is_less, simd.splat(keys, -1), 0), simd.maximum(peak, found)
        at += lanes(x)
    inside = first_lanes(x, stop - at)
    found = keys_of(x, simd.load_masked(x, at, inside), turn)
    end += simd.store_selected(keys, end, found, inside & (found >= lows) & (found <= highs))
    less = simd.sum_lanes(below) + simd.count_lanes(inside & (found < lows))
    return less, end - to, np.int64(simd.max_lane(where(inside, simd.maximum(peak, found), peak)))
