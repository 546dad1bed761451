"""The maxima and the winning taps of a vector of windows.

The usual path reads whole vectors, whatever lies in the lanes that are not wanted, and takes them
for plain numbers. A careful path redoes a vector that has others, or that the array's end cuts off.
"""

from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    any_lane,
    as_bits,
    bitcast,
    load,
    load_first,
    maximum,
    never_inline,
    splat,
    where,
)

from ..shared.regions import list_taps

# The offset of a tap that lies on the padding. It stays negative when a lane's number is added.
PADDING = -(1 << 30)
# Taps are taken so many at first, and then so many at a time: 2 x 2 and 3 x 3 leave none over.
FIRST, FURTHER = 4, 5


class Taps(NamedTuple):
    """Those of a region's taps that lie on the image."""

    listed: np.ndarray
    """The offset of each, and its number in the window."""
    offsets: np.ndarray
    """The offsets alone, and then the last one again, which changes no maximum and wins none."""
    number: int
    end: int
    """From this corner on, the last tap's vector would leave the array."""


@jd.numba_helper
def room_for_taps(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty((count, 2), np.int64), np.empty(count + FURTHER, np.int32)


@jd.numba_helper(borrows=True)
def fill_taps(
    room: tuple[np.ndarray, np.ndarray], region: np.ndarray, size: int
) -> tuple[int, int]:
    """Lists a region's taps for an array of `size` elements, and gives the rest of their `Taps`."""
    never_inline()
    listed, offsets = room
    count = list_taps(listed, region, 1, 1, 0)
    if not count:
        return 0, PADDING
    for tap in range(count + FURTHER):
        offsets[tap] = listed[min(tap, count - 1), 0]
    return count, size - LANES + 1 - listed[count - 1, 0]


@jd.numba_helper(inline=True, borrows=True)
def _tap(input: np.ndarray, at: int, taps: Taps, number: int) -> Any:
    return load(input, at + taps.offsets[np.uint64(number)], LANES)


@jd.numba_helper(inline=True)
def _larger(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


@jd.numba_helper(inline=True)
def _joined(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any]:
    """The processor's own maximum, a sum that has any NaN, and the bits that all have in common."""
    common = (as_bits(a) & as_bits(b)) & (as_bits(c) & as_bits(d))
    return _larger(_larger(a, b), _larger(c, d)), (a + b) + (c + d), common


@jd.numba_helper(inline=True, borrows=True)
def _four(input: np.ndarray, at: int, taps: Taps, first: int) -> tuple[Any, Any, Any, Any]:
    return (
        _tap(input, at, taps, first), _tap(input, at, taps, first + 1),
        _tap(input, at, taps, first + 2), _tap(input, at, taps, first + 3),
    )  # fmt: skip


@jd.numba_helper(borrows=True)
def _careful_maxima(input: np.ndarray, at: int, offsets: np.ndarray, count: int) -> Any:
    never_inline()
    best = splat(input, -np.inf, LANES)
    for tap in range(count):
        place = at + offsets[tap]
        best = maximum(best, load_first(input, place, input.size - place, 0, LANES))
    return best


@jd.numba_helper(inline=True, borrows=True)
def maxima(input: np.ndarray, at: int, taps: Taps) -> Any:
    """As `maximum` gives them, for the windows whose corners are the lanes from `at` on."""
    if at < taps.end:
        best, total, common = _joined(*_four(input, at, taps, np.int64(0)))
        for tap in range(FIRST, taps.number, FURTHER):
            four, last = _joined(*_four(input, at, taps, tap)), _tap(input, at, taps, tap + 4)
            best, total = _larger(_larger(best, last), four[0]), (total + last) + four[1]
            common &= as_bits(last) & four[2]
        if not any_lane(total != total):
            # The maximum has a minus sign only if all have one.
            return bitcast(as_bits(best) & (common | ~as_bits(splat(best, -0.0))), best)
    return _careful_maxima(input, at, taps.offsets, taps.number)


class Rule(NamedTuple):
    """How a window that has NaN or infinities finds its winner."""

    like_lax: bool
    to_beat: float
    """What the best value starts from, by lax's rule."""


@jd.numba_helper(borrows=True)
def _careful_winners(input: np.ndarray, at: int, listed: np.ndarray, count: int, rule: Rule) -> Any:
    never_inline()
    best = splat(input, rule.to_beat if rule.like_lax else -np.inf, LANES)
    winner, done = splat(as_bits(best), listed[0, 0] if count and not rule.like_lax else PADDING), 0
    # By lax's rule the padding takes part, as minus infinity.
    for tap in range(len(listed) if rule.like_lax else count):
        offset = left = PADDING
        if done < count and (listed[done, 1] == tap or not rule.like_lax):
            offset, left, done = listed[done, 0], input.size - at - listed[done, 0], done + 1
        value = load_first(input, at + offset, left, -np.inf, LANES)
        wins = ~(best >= value) if rule.like_lax else (value > best) | (value != value)
        best, winner = where(wins, value, best), where(wins, offset, winner)
    return winner


@jd.numba_helper(inline=True, borrows=True)
def _challenged(leader: tuple[Any, Any], value: Any, taps: Taps, number: int) -> tuple[Any, Any]:
    best, winner = leader
    return _larger(best, value), where(value > best, taps.offsets[np.uint64(number)], winner)


@jd.numba_helper(inline=True, borrows=True)
def winners(input: np.ndarray, at: int, taps: Taps, rule: Rule) -> Any:
    """The offset of each lane's winning tap. Among finite numbers, it is the first of the best."""
    if at < taps.end:
        four = _four(input, at, taps, np.int64(0))
        leader, total = (four[0], splat(as_bits(four[0]), taps.offsets[0])), _joined(*four)[1]
        for i in range(1, FIRST):
            leader = _challenged(leader, four[i], taps, i)
        for tap in range(FIRST, taps.number, FURTHER):
            four, last = _four(input, at, taps, tap), _tap(input, at, taps, tap + 4)
            for i in range(FURTHER):
                leader = _challenged(leader, four[i] if i < 4 else last, taps, tap + i)
            total = (total + last) + _joined(*four)[1]
        if not any_lane(total - total != 0):
            return leader[1]
    return _careful_winners(input, at, taps.listed, taps.number, rule)
