"""Rows of keys in scratch memory.

A key is a signed integer as wide as the value that it stands for, and ordered as that value is.
`like` is an array of the values, or of their keys.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import first_lanes, lanes, load, splat, store, where

Array = np.ndarray
# How many vectors the sorting network takes at once.
BLOCK_VECTORS = 4
# Vectors to spare after a row of keys: for its padding, and to align each part of a quicksort.
SLACK = 80
# Numba would compile a helper once more for each argument that is a plain literal.
ZERO: Any = np.int64(0)


@jd.numba_helper(inline=True)
def last_key(like: Array) -> Any:
    """The greatest key, which stands for NaN and pads a row."""
    return np.int64(simd.highest(simd.integer_dtype(like)))


@jd.numba_helper(inline=True)
def total_keys(like: Array, values: Any) -> Any:
    """Keys in the order of `lax.top_k`, where all bit patterns differ and -NaN is the least."""
    bits = simd.as_bits(values)
    return where(bits < 0, bits ^ last_key(like), bits) if like.dtype.type(0.5) else bits


@jd.numba_helper(inline=True)
def sort_keys(like: Array, values: Any) -> Any:
    """Keys in the order of `jnp.sort` on a CPU: 0 for zeros and denormals, the last for NaNs."""
    bits = simd.as_bits(values)
    if not like.dtype.type(0.5):
        return bits
    last, smallest_normal = last_key(like), 1 << (23 if lanes(like) == simd.LANES else 52)
    magnitude = bits & last
    keys = where(magnitude < smallest_normal, 0, where(bits < 0, -magnitude, magnitude))
    return where(magnitude > last - smallest_normal + 1, last, keys)


@jd.numba_helper(inline=True)
def values_of(like: Array, keys: Any) -> Any:
    """Undoes `sort_keys`, giving one zero and one NaN for all of them."""
    bits = simd.absolute(keys) | keys & ~last_key(like) if like.dtype.type(0.5) else keys
    return simd.bitcast(bits, like)


@jd.numba_helper
def room_for_keys(count: int, like: Array) -> Array:
    """Room for `count` keys, then twice as much that sorting them may use."""
    vectors = count // lanes(like) + SLACK
    return simd.aligned_empty(3 * vectors * lanes(like), simd.integer_dtype(like))


@jd.numba_helper(inline=True)
def padded(keys: Array, count: int) -> int:
    """The least size from `count` up that the network can sort."""
    unit = lanes(keys) if count <= 2 * lanes(keys) else BLOCK_VECTORS * lanes(keys)
    return (count + unit - 1) & -unit


@jd.numba_helper(inline=True)
def read_keys(x: Array, start: int, count: int, keys: Array) -> bool:
    """Fills and pads `keys` from `x`, and says whether they fail to determine some value."""
    inexact = first_lanes(x, 0)
    for at in range(0, padded(keys, count), lanes(x)):
        inside = first_lanes(x, count - at)
        values = simd.load_masked(x, start + at, inside)
        ordered = sort_keys(x, values)
        inexact = inexact | (simd.as_bits(values) != simd.as_bits(values_of(x, ordered)))
        store(keys, at, where(inside, ordered, last_key(x)))
    return simd.any_lane(inexact)


@jd.numba_helper(inline=True)
def write_values(keys: Array, count: int, out: Array, start: int) -> None:
    for at in range(0, count, lanes(out)):
        simd.store_first(out, start + at, count - at, values_of(out, load(keys, at)))


@jd.numba_helper(inline=True)
def count_below(keys: Array, count: int, bound: int) -> int:
    """How many of the first `count` keys are less than `bound`."""
    bounds, whole = splat(keys, bound), count & -lanes(keys)
    total = simd.count_lanes((load(keys, whole) < bounds) & first_lanes(keys, count - whole))
    for at in range(0, whole, lanes(keys)):
        total += simd.count_lanes(load(keys, at) < bounds)
    return total


@jd.numba_helper
def restore_bits(
    x: Array, start: int, n: int, keys: Array, count: int, out: Array, to: int
) -> None:
    """Gives the zeros and NaNs that sorted `keys` left in `out` their own bits again.

    They are taken from the row of `x` in the order in which they stand there.
    """
    simd.never_inline()
    for key in (0, last_key(x)):
        rank = count_below(keys, count, key)
        for at in range(0, n, lanes(x)):
            inside = first_lanes(x, n - at)
            found = sort_keys(x, simd.load_masked(x, start + at, inside))
            matches = simd.mask_bits(inside & (found == key))
            while matches and rank < count and keys[rank] == key:
                out.flat[to + rank] = x.flat[start + at + simd.trailing_zeros(matches)]
                matches &= matches - 1
                rank += 1
            if rank == count or keys[rank] != key:
                break
