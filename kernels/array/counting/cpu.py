"""CPU kernels that count elements, and that list the ones that pass a test."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import add_atomically, share

from .definition import TESTS

Array = np.ndarray
_STEP, _BLOCK = 64, 4096
# For each byte, the places of its set bits and then padding; and how many those are.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
_PLACES, _ONES = np.argsort(1 - _BITS, kind="stable").astype(np.int16), _BITS.sum(1, np.uint8)


def count_bins(task: int, n_tasks: int, x: Array, length: int, weights: None, out: Array) -> None:
    """Tasks share the elements evenly, so a row may be counted by several."""
    n = x.shape[-1]
    first, stop = share(task, n_tasks, x.size)
    elements, totals = x.ravel(), out.ravel()
    while first < stop:
        row = first // n
        part = elements[first : min(stop, (row + 1) * n)]
        if part.size == n:
            _tally(part, totals[row * length : (row + 1) * length])
        else:
            counts = np.zeros(length, out.dtype)
            _tally(part, counts)
            for i in range(length):
                add_atomically(out, row * length + i, counts[i])
        first += part.size


@jd.numba_helper
def _tally(x: Array, counts: Array) -> None:
    for i in range(x.size):
        bin = np.uint64(max(x[i], x.dtype.type(0)))
        if bin < np.uint64(counts.size):
            counts[bin] += 1


def weigh_bins(task: int, n_tasks: int, x: Array, length: int, weights: Array, out: Array) -> None:
    n = x.shape[-1]
    totals = np.zeros(length, np.float64)  # A float32 sum stops growing at 2**24 terms.
    first, stop = share(task, n_tasks, len(x))
    for row in range(first, stop):
        for i in range(row * n, (row + 1) * n):
            bin = np.uint64(max(x.flat[i], x.dtype.type(0)))
            if bin < np.uint64(length):
                totals[bin] += weights.flat[i]
        for i in range(length):
            out[row, i], totals[i] = totals[i], 0


def passing(test: str) -> Callable[..., None]:
    which = TESTS.index(test)

    @jd.numba_helper(inline=True)
    def passes(a: Any, b: Any) -> Any:
        return (a < b, a <= b, a > b, a >= b, a == b, a != b)[which]

    def kernel(
        task: int,
        n_tasks: int,
        x: Array,
        bounds: Array,
        test: str,
        size: int,
        out: Array,
        counts: Array,
    ) -> None:
        """With more tasks than rows, each takes a part, after counting what lies before it."""
        n, parts = x.shape[-1], max(n_tasks // len(x), 1)
        low, high = share(task % parts, parts, n // _STEP)
        low, high = low * _STEP, high * _STEP
        found = simd.aligned_empty(_BLOCK + _STEP, _PLACES)
        first, stop = share(task // parts, n_tasks // parts, len(x))
        for row in range(first, stop):
            to, end, bound = row * size, (row + 1) * size, bounds[row]
            for at in range(row * n, row * n + low, _STEP):
                to += simd.count_lanes(passes(simd.load(x, at, _STEP), bound))
            for block in range(low, high, _BLOCK):
                if to >= end:
                    break
                count = 0
                for at in range(0, min(_BLOCK, high - block), _STEP):
                    bits = simd.mask_bits(passes(simd.load(x, row * n + block + at, _STEP), bound))
                    count = _list_bits(bits, at, found, count)
                count = min(count, end - to)
                for at in range(0, count, simd.lanes(out)):
                    places = simd.convert(simd.load(found, at, simd.lanes(out)), out)
                    simd.store_first(out, to + at, count - at, places + block)
                to += count
            if task % parts == parts - 1:
                for at in range(high, n):
                    if passes(x.flat[row * n + at], bound) and to < end:
                        out.flat[to] = at
                        to += 1
                counts[row] = min(to, end) - row * size
                for i in range(to, end):
                    out.flat[i] = 0

    return kernel


@jd.numba_helper(inline=True)
def _list_bits(bits: int, at: int, found: Array, count: int) -> int:
    """Appends the place of each set bit, plus `at`, to the `count` that have been found."""
    if bits:
        first = simd.splat(found, at, 8)
        for i in range(0, _STEP, 8):
            byte = bits >> i & 255
            simd.store(found, count, simd.load(_PLACES, 8 * byte, 8) + first)
            count, first = count + _ONES[byte], first + 8
    return count
