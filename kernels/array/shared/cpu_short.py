"""Orders short rows with one row in each lane, by comparing all pairs of their elements."""

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import lanes, load, splat, store, where

from .cpu_keys import read_keys

Array = np.ndarray


@jd.numba_helper(inline=True)
def room_for_orders(x: Array) -> Array:
    return simd.aligned_empty(3 * x.shape[-1] * lanes(x), simd.integer_dtype(x))


@jd.numba_helper(inline=True)
def order_rows(x: Array, first: int, stop: int, flip: int, order: Array) -> int:
    """Starts `order` with the stable `argsort` of the next rows, and returns their number.

    With all bits of `flip` set, it is descending.
    """
    n, width = x.shape[-1], lanes(x)
    rows, keys, ranks = min(width, stop - first), n * width, 2 * n * width
    read_keys(x, first * n, rows * n, order)
    starts = simd.lane_numbers(order) * n
    for i in range(n):
        store(order, keys + i * width, simd.gather(order, starts + i) ^ flip)
    # An element's rank is its position, less the greater ones before it, plus the lesser after it.
    for i in range(n):
        key, rank = load(order, keys + i * width), splat(order, i)
        for j in range(0, i * width, width):
            passed = where(load(order, keys + j) > key, splat(order, -1), 0)
            store(order, ranks + j, load(order, ranks + j) - passed)
            rank += passed
        store(order, ranks + i * width, rank)
    for row in range(rows):
        for i in range(n):
            order[np.uint64(row * n + order[np.uint64(ranks + i * width + row)])] = i
    return rows
