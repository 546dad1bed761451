"""The Numba kernels of max pooling.

They take a segment of a row of windows at a time. Lanes are channels. Where those are few, a
segment is swept instead: every place is pooled as if the stride were 1, and some are picked.
"""

from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    any_lane,
    as_bits,
    bitcast,
    fma,
    integer_dtype,
    lane_numbers,
    lanes,
    load,
    load_first,
    maximum,
    never_inline,
    share,
    splat,
    store,
    store_first,
    where,
)

from ..shared.regions import (
    FOLDED,
    Regions,
    cut,
    for_images,
    list_positions,
    list_taps,
    own,
    select,
)

# A segment has about this many results, and so many segments are listed at a time.
SEGMENT, CHUNK = 512, 64
# The offset of a tap that lies on the padding. It stays negative when a lane's number is added.
PADDING = -(1 << 30)
# Up to here, adding a whole vector to every pixel of a window beats adding each lane to its winner.
FEW_TAPS = 12


class Plan(NamedTuple):
    regions: Regions
    channels: int
    step: int
    """From one window to the next in a row."""
    sweeps: bool
    places: np.ndarray
    """Where each of a segment's results lies among the lanes that are worked out."""
    room: int
    """For those lanes."""
    source_size: int
    target_size: int
    """These two are of one image."""
    taps: np.ndarray
    segments: np.ndarray
    """These two are room for lists."""


@jd.numba_helper
def _plan(
    input: np.ndarray, pooled: Any, size: Any, stride: Any, padding: Any, dilation: Any
) -> Plan:
    never_inline()
    image, output, channels = input.shape[1:4], pooled[1:4], pooled[4]
    step, fold = stride[2] * channels, min(max(SEGMENT // channels, 1), output[2])
    sweeps = stride[2] == 1 or step < lanes(input)
    pitch, places = step if sweeps else channels, np.empty(fold * channels, np.uint32)
    for i in range(len(places)):
        places[i] = np.uint32(i) // np.uint32(channels) * (pitch - channels) + i
    settings = size, stride, padding, dilation, (1, 1, 1)
    return Plan(
        cut(image, output, settings, (channels, channels), fold),
        channels, step, sweeps, places, fold * pitch + lanes(input),
        image[0] * image[1] * image[2] * channels, output[0] * output[1] * output[2] * channels,
        np.empty((size[0] * size[1] * size[2], 2), np.int64), np.empty((CHUNK, 2), np.int64),
    )  # fmt: skip


@jd.numba_helper(inline=True, borrows=True)
def _pieces(p: Plan, windows: int) -> tuple[int, int]:
    """A segment is so many stretches of so many neighbouring lanes."""
    return (1, (windows - 1) * p.step + p.channels) if p.sweeps else (windows, p.channels)


@jd.numba_helper(inline=True, borrows=True)
def _maximum(input: np.ndarray, at: int, count: int, taps: np.ndarray, n_taps: int) -> Any:
    """As `maximum`, but faster: the processor's own, with signs and flaws followed on the side."""
    best, flaws = splat(input, -np.inf), splat(input, 0)
    signs, tap = as_bits(splat(input, -0.0)), 0
    while tap < n_taps:
        value = load_first(input, at + taps[np.uint64(tap), 0], count, 0)
        best, flaws = where(value > best, value, best), fma(value, 0, flaws)
        signs, tap = signs & as_bits(value), tap + 1
    if not any_lane(flaws != flaws):
        return where(best == 0, bitcast(signs, input), best)
    for tap in range(n_taps):
        best = maximum(best, load_first(input, at + taps[np.uint64(tap), 0], count, 0))
    return best


def forward(
    task: int, n_tasks: int, input: np.ndarray, kernel_size: Any, stride: Any, padding: Any,
    dilation: Any, out: np.ndarray,
) -> None:  # fmt: skip
    p, flat = _plan(input, out.shape, kernel_size, stride, padding, dilation), out.reshape(-1)
    region = for_images(0, len(input), p.source_size, p.target_size)
    taps, segments, places, swept = p.taps, p.segments, p.places, np.empty(p.room, out.dtype)
    picks = p.sweeps and p.step != p.channels
    for number in range(p.regions.total):
        start, stop = own(task, n_tasks, number, select(region, p.regions, number), 1)
        n_taps, (pieces, length) = list_taps(taps, region, 1, 1, 0), _pieces(p, region[3, FOLDED])
        for chunk in range(start, stop, CHUNK):
            list_positions(segments, region, chunk, min(CHUNK, stop - chunk))
            for i in range(min(CHUNK, stop - chunk)):
                corner, target = segments[i, 0], segments[i, 1]
                for piece in range(pieces):
                    for following in range(0, length, lanes(input)):
                        # The last vector overlaps the one before it, and needs no mask.
                        lane = max(min(following, length - lanes(input)), 0)
                        best = _maximum(input, corner + piece * p.step + lane, length, taps, n_taps)
                        if picks:
                            store(swept, lane, best)
                        else:
                            store_first(out, target + piece * length + lane, length, best)
                for j in range(picks * region[3, FOLDED] * p.channels):
                    flat[np.uint64(target + j)] = swept[places[j]]


@jd.numba_helper
def _list_offsets(offsets: np.ndarray, taps: np.ndarray, region: np.ndarray, like_lax: bool) -> int:
    """The taps' offsets, in order. By lax's rule the padding takes part, as minus infinity."""
    count = list_taps(taps, region, 1, 1, 0)
    offsets[:] = PADDING
    for i in range(count):
        offsets[taps[i, 1] if like_lax else i] = taps[i, 0]
    return len(offsets) if like_lax else count


class Rule(NamedTuple):
    """How a region's winners are found."""

    offsets: np.ndarray
    taps: int
    like_lax: bool
    to_beat: float
    """What the best value starts from, by lax's rule."""


@jd.numba_helper(inline=True, borrows=True)
def _winner(input: np.ndarray, at: int, count: int, rule: Rule) -> Any:
    """The offset of each lane's winning tap."""
    offsets, n_taps, like_lax, start = rule
    best = splat(input, start if like_lax else -np.inf)
    winner = splat(as_bits(best), PADDING if like_lax else offsets[0])
    if like_lax:
        for tap in range(n_taps):
            offset = offsets[np.uint64(tap)]
            value = load_first(input, at + offset, count if offset >= 0 else 0, -np.inf)
            stays = best >= value
            best, winner = where(stays, best, value), where(stays, winner, offset)
    else:
        for tap in range(n_taps):
            offset = offsets[np.uint64(tap)]
            value = load_first(input, at + offset, count, -np.inf)
            wins = (value > best) | (value != value)
            best, winner = where(wins, value, best), where(wins, offset, winner)
    return winner


@jd.numba_helper(inline=True, borrows=True)
def _list_winners(
    winners: np.ndarray, input: np.ndarray, corner: int, p: Plan, windows: int, rule: Rule
) -> None:
    """The offset from `corner` of the winner in each lane of a segment, or a negative number."""
    pieces, length = _pieces(p, windows)
    for piece in range(pieces):
        for following in range(0, length, lanes(input)):
            lane = max(min(following, length - lanes(input)), 0)
            at = piece * p.step + lane
            found = _winner(input, corner + at, length, rule)
            store(winners, piece * length + lane, found + lane_numbers(found) + at)


@jd.numba_helper(inline=True, borrows=True)
def _spread(
    out: np.ndarray, grad: np.ndarray, input: np.ndarray, segment: tuple[int, int, int], p: Plan,
    rule: Rule, owned: tuple[int, int], adds: bool,
) -> None:  # fmt: skip
    """Gives every `owned` pixel of a segment's windows its gradient, a whole vector at a time."""
    corner, target, windows = segment
    for window in range(windows):
        for channel in range(0, p.channels, lanes(input)):
            at = corner + window * p.step + channel
            winner = _winner(input, at, lanes(input), rule)
            cotangent = load(grad, target + window * p.channels + channel)
            for tap in range(rule.taps):
                offset = rule.offsets[np.uint64(tap)]
                if offset >= 0 and owned[0] <= at + offset < owned[1]:
                    before = load(out, at + offset) if adds else splat(out, 0)
                    store(out, at + offset, before + where(winner == offset, cotangent, 0))


def tangent(
    task: int, n_tasks: int, tangent: np.ndarray, input: np.ndarray, kernel_size: Any, stride: Any,
    padding: Any, dilation: Any, like_lax: bool, out: np.ndarray,
) -> None:  # fmt: skip
    p = _plan(input, out.shape, kernel_size, stride, padding, dilation)
    given, flat, segments, places = tangent.reshape(-1), out.reshape(-1), p.segments, p.places
    region, kind = for_images(0, len(input), p.source_size, p.target_size), integer_dtype(input)
    offsets, winners = np.empty(len(p.taps), kind), np.empty(p.room, kind)
    for number in range(p.regions.total):
        start, stop = own(task, n_tasks, number, select(region, p.regions, number), 1)
        # lax's gather starts from minus infinity.
        rule = Rule(offsets, _list_offsets(offsets, p.taps, region, like_lax), like_lax, -np.inf)
        for chunk in range(start, stop, CHUNK):
            list_positions(segments, region, chunk, min(CHUNK, stop - chunk))
            for i in range(min(CHUNK, stop - chunk)):
                corner, target = segments[i, 0], segments[i, 1]
                _list_winners(winners, input, corner, p, region[3, FOLDED], rule)
                for j in range(region[3, FOLDED] * p.channels):
                    winner = np.int64(winners[places[j]])
                    flat[target + j] = given[np.uint64(corner + winner)] if winner >= 0 else 0


def backward(
    task: int, n_tasks: int, grad: np.ndarray, input: np.ndarray, kernel_size: Any, stride: Any,
    padding: Any, dilation: Any, like_lax: bool, out: np.ndarray,
) -> None:  # fmt: skip
    """Windows overlap, so a task owns a stretch of `out` and visits all that touch it."""
    p = _plan(input, grad.shape, kernel_size, stride, padding, dilation)
    given, flat, segments, places = grad.reshape(-1), out.reshape(-1), p.segments, p.places
    # Where the windows tile the image, each pixel is written once and needs no clearing.
    tiles = spreads = len(p.taps) <= FEW_TAPS and not p.channels % lanes(input)
    for axis in range(3):
        tiles &= stride[axis] == kernel_size[axis] and dilation[axis] == 1 and not padding[2 * axis]
        tiles &= grad.shape[axis + 1] * stride[axis] >= input.shape[axis + 1]
    unit = p.source_size if len(input) >= 4 * n_tasks else p.channels
    first, last = share(task, n_tasks, input.size // unit)
    first, last, size = first * unit, last * unit, p.source_size
    if not tiles:
        flat[first:last] = 0
    region, kind = (
        for_images(first // size, -(-last // size), size, p.target_size),
        integer_dtype(input),
    )
    offsets, winners = np.empty(len(p.taps), kind), np.empty(p.room, kind)
    for number in range(p.regions.total):
        count, windows = select(region, p.regions, number), region[3, FOLDED]
        # lax's scatter starts from the window's first value, which beats NaN whatever it is.
        rule = Rule(offsets, _list_offsets(offsets, p.taps, region, like_lax), like_lax, np.nan)
        reach = np.int64(offsets.max()) + windows * p.step
        for chunk in range(0, count, CHUNK):
            list_positions(segments, region, chunk, min(CHUNK, count - chunk))
            for i in range(min(CHUNK, count - chunk)):
                corner, target = segments[i, 0], segments[i, 1]
                if corner >= last or corner + reach <= first:
                    continue
                if spreads:
                    segment = corner, target, windows
                    _spread(out, grad, input, segment, p, rule, (first, last), not tiles)
                    continue
                _list_winners(winners, input, corner, p, windows, rule)
                low = max(first - corner, 0)
                for j in range(windows * p.channels):
                    winner = np.int64(winners[places[j]])
                    if np.uint64(winner - low) < np.uint64(last - corner - low):
                        flat[np.uint64(corner + winner)] += given[np.uint64(target + j)]
