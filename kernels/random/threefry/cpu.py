"""Threefry-2x32 with 20 rounds (Salmon and others, 2011), on a vector of counters at a time."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import LANES, load, splat

Array = np.ndarray
WIDE = 2 * LANES
"""Each round waits for the last, so it takes this many lanes to keep a processor busy."""
_PARITY = 0x1BD11BDA
_EVEN, _ODD = (13, 15, 26, 6), (17, 29, 16, 24)
_INTERLEAVED = tuple(lane + word * LANES for lane in range(LANES) for word in (0, 1))


@jd.numba_helper(inline=True)
def _round(x: Any, y: Any, turn: int) -> tuple[Any, Any]:
    x = x + y
    return x, (y << turn | y >> 32 - turn) ^ x


@jd.numba_helper(inline=True)
def _rounds(x: Any, y: Any, turns: tuple[int, ...]) -> tuple[Any, Any]:
    a, b, c, d = turns
    x, y = _round(x, y, a)
    x, y = _round(x, y, b)
    x, y = _round(x, y, c)
    return _round(x, y, d)


@jd.numba_helper(inline=True)
def hashed(a: Any, b: Any, counters: Any) -> tuple[Any, Any]:
    c = a ^ b ^ _PARITY
    x, y = _rounds(a, counters + b, _EVEN)
    x, y = _rounds(x + b, y + (c + 1), _ODD)
    x, y = _rounds(x + c, y + (a + 2), _EVEN)
    x, y = _rounds(x + a, y + (b + 3), _ODD)
    x, y = _rounds(x + b, y + (c + 4), _EVEN)
    return x + c, y + (a + 5)


@jd.numba_helper(inline=True)
def _fill(task: int, n_tasks: int, key: Array, start: Array | None, count: int, out: Array) -> None:
    """Writes both words of each hash if there is a `start`, or else their exclusive or."""
    size = len(key) * count
    first, stop = simd.share(task, n_tasks, -(-size // LANES))
    row, column = divmod(first * LANES, count)
    mixed = np.zeros(3 * LANES, np.uint32)
    for at in range(first * LANES, stop * LANES, LANES):
        if column + LANES < count:
            a, b = splat(key, key.flat[2 * row]), splat(key, key.flat[2 * row + 1])
            counters = simd.lane_numbers(key) + (column + _start(start, row))
            column += LANES
        else:  # The lanes belong to several keys.
            for i in range(min(LANES, size - at)):
                mixed[i], mixed[LANES + i] = key.flat[2 * row], key.flat[2 * row + 1]
                mixed[2 * LANES + i] = column + _start(start, row) & 0xFFFFFFFF
                row, column = (row, column + 1) if column + 1 < count else (row + 1, 0)
            a, b, counters = load(mixed, 0), load(mixed, LANES), load(mixed, 2 * LANES)
        x, y = hashed(a, b, counters)
        if start is None:
            simd.store_first(out, at, size - at, x ^ y)
        else:
            simd.store_first(out, 2 * at, 2 * (size - at), simd.shuffle(x, y, _INTERLEAVED))


@jd.numba_helper(inline=True)
def _start(start: Array | None, row: int) -> Any:
    return 0 if start is None else np.int64(start.flat[row])


def words(task: int, n_tasks: int, key: Array, start: Array, count: int, out: Array) -> None:
    _fill(task, n_tasks, key, start, count, out)


def bits(task: int, n_tasks: int, key: Array, count: int, out: Array) -> None:
    _fill(task, n_tasks, key, None, count, out)
