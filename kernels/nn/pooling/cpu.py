"""The Numba kernels of max pooling.

They take a segment of a row of windows at a time. Lanes are channels. Where those are few, a
segment is swept instead: every place is pooled as if the stride were 1, and some are picked.
"""

from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    integer_dtype,
    lane_numbers,
    lanes,
    load,
    load_first,
    never_inline,
    prefetch_far,
    share,
    should_stream,
    shuffle,
    store,
    store_first,
    where,
    write,
)

from ..shared.regions import FOLDED, Regions, cut, for_images, list_positions, own, select
from .cpu_windows import Rule, Taps, fill_taps, maxima, room_for_taps, winners

# A segment has about this many results, and so many segments are listed at a time.
SEGMENT, CHUNK = 512, 64
# Up to here, adding a whole vector to every pixel of a window beats adding each lane to its winner.
FEW_TAPS = 12
# At least so many elements of a gradient are cleared at a time.
CLEARED = 1024
# With one channel and a stride of 2, as most poolings have whose channels come first, a vector
# holds so many windows, and these shuffles lead from its lanes to them and back.
PAIRS = LANES // 2
EVENS = tuple(range(0, LANES, 2))
TWICE, EVENS_TWICE = tuple(i // 2 for i in range(LANES)), tuple(i & -2 for i in range(LANES))


class Layout(NamedTuple):
    channels: int
    step: int
    """From one window to the next in a row."""
    sweeps: bool
    fold: int
    """The most windows of a segment."""


@jd.numba_helper
def _plan(
    input: np.ndarray, pooled: Any, size: Any, stride: Any, padding: Any, dilation: Any
) -> tuple[Layout, Regions, Any, np.ndarray]:
    """The last two are room for lists of taps and of segments."""
    never_inline()
    image, output, channels = input.shape[1:4], pooled[1:4], pooled[4]
    step, fold = stride[2] * channels, min(max(SEGMENT // channels, 1), output[2])
    settings = size, stride, padding, dilation, (1, 1, 1)
    return (
        Layout(channels, step, stride[2] == 1 or step < LANES, fold),
        cut(image, output, settings, (channels, channels), fold),
        room_for_taps(size[0] * size[1] * size[2]),
        np.empty((CHUNK, 2), np.int64),
    )


@jd.numba_helper
def _places(p: Layout, is_needed: bool) -> tuple[np.ndarray, int]:
    """Where a segment's results lie among the lanes that are worked out, and the room for those."""
    never_inline()
    pitch = p.step if p.sweeps else p.channels
    places, place, channel = np.empty(p.fold * p.channels * is_needed, np.uint32), 0, 0
    for i in range(len(places)):
        places[i], channel = place + channel, channel + 1
        if channel == p.channels:
            place, channel = place + pitch, 0
    return places, p.fold * pitch * is_needed + LANES


@jd.numba_helper(inline=True)
def _pieces(p: Layout, windows: int) -> tuple[int, int]:
    """A segment is so many stretches of so many neighbouring lanes."""
    return (1, (windows - 1) * p.step + p.channels) if p.sweeps else (windows, p.channels)


@jd.numba_helper(inline=True)
def _overlapping(start: int, length: int, width: int) -> int:
    """Moves a stretch's last vector back over the one before it, where it needs no mask."""
    return max(min(start, length - width), 0)


# Each of the innermost loops has a function to itself, and so has all of the registers.
@jd.numba_helper(borrows=True)
def _pool(
    out: np.ndarray,
    target: int,
    input: np.ndarray,
    corner: int,
    p: Layout,
    windows: int,
    taps: Taps,
) -> None:
    never_inline()
    pieces, length = _pieces(p, windows)
    for piece in range(pieces):
        for following in range(0, length, LANES):
            lane = _overlapping(following, length, LANES)
            best = maxima(input, corner + piece * p.step + lane, taps)
            # A short piece spills into the later ones, which are written after it.
            store_first(out, target + piece * length + lane, (pieces - piece) * length, best)


@jd.numba_helper(borrows=True)
def _pool_pairs(
    out: np.ndarray, input: np.ndarray, segments: np.ndarray, count: int, windows: int, taps: Taps
) -> None:
    never_inline()
    for i in range(count):
        corner, target = segments[i, 0], segments[i, 1]
        # Where the next segment's results follow these, it does no harm to spill into them.
        room = windows + (
            windows if i + 1 < count and segments[i + 1, 1] == target + windows else 0
        )
        for following in range(0, windows, PAIRS):
            window = _overlapping(following, windows, PAIRS)
            best = maxima(input, corner + 2 * window, taps)
            store_first(out, target + window, room, shuffle(best, best, EVENS))


def forward(
    task: int, n_tasks: int, input: np.ndarray, kernel_size: Any, stride: Any, padding: Any,
    dilation: Any, out: np.ndarray,
) -> None:  # fmt: skip
    p, regions, room, segments = _plan(input, out.shape, kernel_size, stride, padding, dilation)
    pixels, flat, images = input.reshape(-1), out.reshape(-1), len(input)
    region = for_images(0, images, input.size // images, out.size // images)
    has_pairs = p.channels == 1 and p.step == 2
    picks = p.sweeps and p.step != p.channels and not has_pairs
    places, swept_lanes = _places(p, picks)
    swept = np.empty(swept_lanes, out.dtype)
    for number in range(regions.total):
        start, stop = own(task, n_tasks, number, select(region, regions, number), 1)
        taps, windows = Taps(*room, *fill_taps(room, region, input.size)), region[3, FOLDED]
        for chunk in range(start, stop, CHUNK):
            count = min(CHUNK, stop - chunk)
            list_positions(segments, region, chunk, count)
            if has_pairs:
                _pool_pairs(flat, pixels, segments, count, windows, taps)
                continue
            for i in range(count):
                corner, target = segments[i, 0], segments[i, 1]
                _pool(
                    swept if picks else flat, target * (not picks), pixels, corner, p, windows, taps
                )
                for j in range(picks * windows * p.channels):
                    flat[np.uint64(target + j)] = swept[places[j]]


@jd.numba_helper(borrows=True)
def _list_winners(
    found: np.ndarray, input: np.ndarray, corner: int, p: Layout, windows: int, taps: Taps,
    rule: Rule,
) -> None:  # fmt: skip
    """The offset from `corner` of the winner in each lane of a segment, or a negative number."""
    never_inline()
    pieces, length = _pieces(p, windows)
    for piece in range(pieces):
        for lane in range(0, length, LANES):
            at = piece * p.step + lane
            winner = winners(input, corner + at, taps, rule)
            store(found, piece * length + lane, winner + lane_numbers(winner) + at)


def tangent(
    task: int, n_tasks: int, tangent: np.ndarray, input: np.ndarray, kernel_size: Any, stride: Any,
    padding: Any, dilation: Any, like_lax: bool, out: np.ndarray,
) -> None:  # fmt: skip
    p, regions, room, segments = _plan(input, out.shape, kernel_size, stride, padding, dilation)
    given, pixels, flat = tangent.reshape(-1), input.reshape(-1), out.reshape(-1)
    region = for_images(0, len(input), input.size // len(input), out.size // len(input))
    places, swept_lanes = _places(p, np.bool_(True))
    # lax's gather starts from minus infinity.
    found, rule = np.empty(swept_lanes, integer_dtype(input)), Rule(like_lax, -np.inf)
    for number in range(regions.total):
        start, stop = own(task, n_tasks, number, select(region, regions, number), 1)
        taps, windows = Taps(*room, *fill_taps(room, region, input.size)), region[3, FOLDED]
        for chunk in range(start, stop, CHUNK):
            list_positions(segments, region, chunk, min(CHUNK, stop - chunk))
            for i in range(min(CHUNK, stop - chunk)):
                corner, target = segments[i, 0], segments[i, 1]
                _list_winners(found, pixels, corner, p, windows, taps, rule)
                for j in range(windows * p.channels):
                    winner = np.int64(found[places[j]])
                    flat[target + j] = given[np.uint64(corner + winner)] if winner >= 0 else 0


Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The input's gradient, the result's gradient and the input."""


@jd.numba_helper(borrows=True)
def _spread(
    arrays: Arrays, corner: int, target: int, p: Layout, windows: int, taps: Taps, rule: Rule,
    owned: tuple[int, int], adds: bool, streams: bool, ahead: int,
) -> None:  # fmt: skip
    """Gives every `owned` pixel of a segment's windows its gradient, a whole vector at a time.

    The next row of windows lies `ahead`.
    """
    never_inline()
    out, grad, input = arrays
    for window in range(windows):
        for following in range(0, p.channels, LANES):
            channel = min(following, p.channels - LANES)
            at = corner + window * p.step + channel
            winner = winners(input, at, taps, rule)
            # As in a sum, adding 0 does away with -0.0 and denormals.
            cotangent = load(grad, target + window * p.channels + channel, LANES) + 0
            if adds and channel < following:
                cotangent = where(lane_numbers(winner) >= following - channel, cotangent, 0)
            is_owned = owned[0] <= at and at + taps.offsets[np.uint64(taps.number)] < owned[1]
            for tap in range(FEW_TAPS):
                if tap == taps.number:
                    break
                offset = taps.offsets[tap]
                if is_owned or owned[0] <= at + offset < owned[1]:
                    part = where(winner == offset, cotangent, 0)
                    if adds:
                        prefetch_far(out, at + offset + ahead)
                        part += load(out, at + offset, LANES)
                    write(out, at + offset, LANES, part, streams)


@jd.numba_helper(borrows=True)
def _spread_pairs(
    arrays: Arrays, segments: np.ndarray, count: int, windows: int, taps: Taps, rule: Rule
) -> None:
    """As `_spread`, for one channel and windows that are two pixels wide and don't overlap."""
    never_inline()
    out, grad, input = arrays
    for i in range(count):
        for following in range(0, windows, PAIRS):
            window = _overlapping(following, windows, PAIRS)
            at, target = segments[i, 0] + 2 * window, segments[i, 1] + window
            winner = winners(input, at, taps, rule)
            winner = shuffle(winner, winner, EVENS_TWICE) - (lane_numbers(winner) & 1)
            cotangent = load_first(grad, target, grad.size - target, 0, PAIRS)
            cotangent = shuffle(cotangent, cotangent, TWICE) + 0
            for tap in range(0, FEW_TAPS, 2):
                if tap == taps.number:
                    break
                part = where(winner == taps.offsets[tap], cotangent, 0)
                store_first(out, at + taps.offsets[tap], 2 * windows, part)


@jd.numba_helper(borrows=True)
def _largest(region: np.ndarray, regions: Regions) -> int:
    best = most = 0
    for number in range(regions.total):
        windows = select(region, regions, number) * region[3, FOLDED]
        best, most = (number, windows) if windows > most else (best, most)
    return best


@jd.numba_helper(inline=True, borrows=True)
def _clear(out: np.ndarray, cleared: int, needed: int, last: int) -> int:
    """Clears on from `cleared` to `needed` at least, but not past `last`, and tells how far."""
    if cleared >= min(needed, last):
        return cleared
    stop = min(needed + CLEARED, last)
    for at in range(cleared, stop):
        out[np.uint64(at)] = 0
    return stop


def backward(
    task: int, n_tasks: int, grad: np.ndarray, input: np.ndarray, kernel_size: Any, stride: Any,
    padding: Any, dilation: Any, like_lax: bool, out: np.ndarray,
) -> None:  # fmt: skip
    """Windows overlap, so a task owns a stretch of `out` and visits all that touch it."""
    p, regions, room, segments = _plan(input, grad.shape, kernel_size, stride, padding, dilation)
    arrays = flat, given, pixels = out.reshape(-1), grad.reshape(-1), input.reshape(-1)
    size, ahead = input.size // len(input), stride[1] * input.shape[3] * p.channels
    unit = size if len(input) >= 4 * n_tasks or n_tasks == 1 else p.channels
    first, last = share(task, n_tasks, input.size // unit)
    owned = first, last = first * unit, last * unit
    overlap, tiles, are_few = np.bool_(False), True, len(room[0]) <= FEW_TAPS
    for axis in range(3):
        overlap |= stride[axis] <= (kernel_size[axis] - 1) * dilation[axis]
        tiles &= stride[axis] == kernel_size[axis] and dilation[axis] == 1 and not padding[2 * axis]
        tiles &= grad.shape[axis + 1] * stride[axis] >= input.shape[axis + 1]
    spreads = are_few and p.channels >= LANES
    has_pairs = are_few and p.channels == 1 and p.step == kernel_size[2] == 2 and not overlap
    has_pairs &= unit == size and not padding[4] and PAIRS <= grad.shape[3] <= input.shape[3] // 2
    # Where the windows tile the image, each pixel is written once. Otherwise `out` is cleared just
    # ahead of the largest region's windows, so that it is still in the cache when they come.
    cleared = last if tiles and (spreads or has_pairs) else first
    streams = tiles and lanes(out) == LANES and should_stream(out, 2)
    region = for_images(first // size, -(-last // size), size, grad.size // len(input))
    (places, swept_lanes), largest = (
        _places(p, not (spreads or has_pairs)),
        _largest(region, regions),
    )
    # lax's scatter starts from the window's first value, which beats NaN whatever it is.
    found, rule = np.empty(swept_lanes, integer_dtype(input)), Rule(like_lax, np.nan)
    for number in range(largest, largest + regions.total):
        positions = select(region, regions, number % regions.total)
        taps, windows = Taps(*room, *fill_taps(room, region, input.size)), region[3, FOLDED]
        reach = input.size - taps.end + windows * p.step
        for chunk in range(0, positions if taps.number else 0, CHUNK):
            count = min(CHUNK, positions - chunk)
            list_positions(segments, region, chunk, count)
            if has_pairs:
                cleared = _clear(flat, cleared, segments[count - 1, 0] + reach, last)
                _spread_pairs(arrays, segments, count, windows, taps, rule)
                continue
            for i in range(count):
                corner, target = segments[i, 0], segments[i, 1]
                if corner >= last or corner + reach <= first:
                    continue
                cleared = _clear(flat, cleared, corner + reach, last)
                if spreads:
                    _spread(
                        arrays,
                        corner,
                        target,
                        p,
                        windows,
                        taps,
                        rule,
                        owned,
                        overlap,
                        streams,
                        ahead,
                    )
                    continue
                _list_winners(found, pixels, corner, p, windows, taps, rule)
                low = max(first - corner, 0)
                for j in range(windows * p.channels):
                    winner = np.int64(found[places[j]])
                    if np.uint64(winner - low) < np.uint64(last - corner - low):
                        flat[np.uint64(corner + winner)] += given[np.uint64(target + j)]
    _clear(flat, cleared, last, last)
