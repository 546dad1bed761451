"""Cuts a window's positions into boxes, in each of which the same taps lie on the image.

A kernel that works box by box needs no padded copy and no test at each tap, and it spends nothing
on padding or on the gaps of a transposed convolution.

Along one axis such a stretch of positions is a span. A region is an array of four spans: one for
the images of the batch, and one for each of their three axes.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import never_inline, share

# A span's fields. SOURCE and TARGET are flat offsets: of the pixel under the first position's first
# tap, and of that position's result. FOLDED neighbours count as one position.
COUNT, SOURCE, SOURCE_STEP, TARGET, TARGET_STEP, FOLDED = range(6)
# The taps that lie on the image: how many, the first one's number, and the steps to the next.
TAPS, TAP, TAP_STEP, TAP_SOURCE_STEP = range(6, 10)
_FIELDS = 10

Triple = tuple[int, int, int]
Settings = tuple[Triple, Triple, tuple[int, ...], Triple, Triple]
"""A window's size, stride, padding (before and after each axis), dilation and input dilation."""


class Regions(NamedTuple):
    spans: np.ndarray
    counts: np.ndarray
    """How many spans each axis has."""
    total: int


@jd.numba_helper
def _clamped(reach: int, gap: int, taps: int) -> int:
    """How many of `taps`, `gap` apart, lie less than `reach` from the first."""
    return 0 if reach <= 0 else min(-(-reach // gap), taps)


@jd.numba_helper
def cut(image: Triple, output: Triple, settings: Settings, pitches: Any, fold: int) -> Regions:
    """`pitches` lie between two pixels of the source and of the target.

    Along the last axis, `fold` neighbours are taken as one position. Those that are left over make
    a span of their own.
    """
    never_inline()
    size, stride, padding, dilation, spacing = settings
    room = 0
    for axis in range(3):
        room = max(room, min(output[axis], spacing[axis] * (2 * size[axis] + 1)))
    spans, counts = np.empty((3, 2 * room, _FIELDS), np.int64), np.empty(3, np.int64)
    (source_pitch, target_pitch), tap_pitch = pitches, 1
    for axis in range(2, -1, -1):
        # Between the pixels of a dilated image lies nothing, so a position meets only every
        # `skip`th tap, and the same ones as the position `period` further on.
        apart = spacing[axis]
        period, skip = (
            apart // math.gcd(stride[axis], apart),
            apart // math.gcd(dilation[axis], apart),
        )
        move, gap = stride[axis] * period // apart, dilation[axis] * skip // apart
        found = 0
        for phase in range(min(period, output[axis])):
            tap, at = 0, phase * stride[axis] - padding[2 * axis]
            while tap < size[axis] and at % apart:
                tap, at = tap + 1, at + dilation[axis]
            at, taps = at // apart, _clamped(size[axis] - tap, skip, size[axis])
            position, left = phase, _clamped(output[axis] - phase, period, output[axis])
            while left:
                low, high = _clamped(-at, gap, taps), _clamped(image[axis] - at, gap, taps)
                run = left
                if low:
                    run = _clamped(-at - (low - 1) * gap, move, run)
                if high:
                    run = _clamped(image[axis] - at - (high - 1) * gap, move, run)
                folded = min(run, fold if axis == 2 else 1)
                run -= run % folded
                fields = (
                    run // folded, (at + low * gap) * source_pitch, folded * move * source_pitch,
                    position * target_pitch, folded * period * target_pitch, folded,
                    max(high - low, 0), (tap + low * skip) * tap_pitch, skip * tap_pitch,
                    gap * source_pitch,
                )  # fmt: skip
                for field in range(_FIELDS):
                    spans[axis, found, field] = fields[field]
                found += 1
                at, position, left = at + run * move, position + run * period, left - run
        counts[axis] = found
        source_pitch, target_pitch = source_pitch * image[axis], target_pitch * output[axis]
        tap_pitch *= size[axis]
    return Regions(spans, counts, counts[0] * counts[1] * counts[2])


@jd.numba_helper
def for_images(first: int, stop: int, source_size: int, target_size: int) -> np.ndarray:
    """A region that covers these images of a batch. `select` fills in the rest."""
    region = np.empty((4, _FIELDS), np.int64)
    region[0, COUNT], region[0, SOURCE], region[0, TARGET] = (
        stop - first, first * source_size, first * target_size,
    )  # fmt: skip
    region[0, SOURCE_STEP], region[0, TARGET_STEP] = source_size, target_size
    return region


@jd.numba_helper(borrows=True)
def select(region: np.ndarray, regions: Regions, number: int) -> int:
    """Makes `region` the one of that number, and returns how many positions it has."""
    never_inline()
    positions = region[0, COUNT]
    for axis in range(2, -1, -1):
        number, span = divmod(number, regions.counts[axis])
        for field in range(_FIELDS):
            region[axis + 1, field] = regions.spans[axis, span, field]
        positions *= region[axis + 1, COUNT]
    return int(positions)


@jd.numba_helper
def own(part: int, parts: int, number: int, positions: int, unit: int) -> tuple[int, int]:
    """A task's share of a region's positions, in whole units. Small regions go round the tasks."""
    units = -(-positions // unit)
    first, last = share((part + number * (units < 4 * parts)) % parts, parts, units)
    return first * unit, min(last * unit, positions)


@jd.numba_helper(borrows=True)
def list_positions(table: np.ndarray, region: np.ndarray, first: int, count: int) -> None:
    """Writes the offsets in the source and in the target of `count` of a region's positions."""
    never_inline()
    source = target = left = rows_left = 0
    source_step, target_step = region[3, SOURCE_STEP], region[3, TARGET_STEP]
    for i in range(count):
        if rows_left and not left:  # The next row of a plane is found without a division.
            left, rows_left = region[3, COUNT], rows_left - 1
            source += region[2, SOURCE_STEP] - left * source_step
            target += region[2, TARGET_STEP] - left * target_step
        elif not left:
            rest: Any = np.uint64(first + i)
            source = target = 0
            for axis in range(3, -1, -1):
                size = np.uint64(region[axis, COUNT])
                rest, index = rest // size, np.int64(rest % size)
                source += region[axis, SOURCE] + index * region[axis, SOURCE_STEP]
                target += region[axis, TARGET] + index * region[axis, TARGET_STEP]
                left = region[3, COUNT] - index if axis == 3 else left
                rows_left = region[2, COUNT] - index - 1 if axis == 2 else rows_left
        table[i, 0], table[i, 1] = source, target
        source, target, left = source + source_step, target + target_step, left - 1


@jd.numba_helper(borrows=True)
def list_taps(
    table: np.ndarray, region: np.ndarray, channels: int, tap_pitch: int, channel_pitch: int
) -> int:
    """Writes the offsets in the source and in the weights of a region's taps, and counts them.

    Each tap has an entry for each of `channels`.
    """
    never_inline()
    count = 0
    first = region[1, TAP] + region[2, TAP] + region[3, TAP]
    for i in range(region[1, TAPS]):
        for j in range(region[2, TAPS]):
            source = i * region[1, TAP_SOURCE_STEP] + j * region[2, TAP_SOURCE_STEP]
            tap = first + i * region[1, TAP_STEP] + j * region[2, TAP_STEP]
            channel, left = 0, region[3, TAPS]
            while left:  # One loop, which LLVM can't spend time unrolling.
                table[count, 0] = source + channel
                table[count, 1] = tap * tap_pitch + channel * channel_pitch
                count, channel = count + 1, channel + 1
                if channel == channels:
                    source, tap = source + region[3, TAP_SOURCE_STEP], tap + region[3, TAP_STEP]
                    channel, left = 0, left - 1
    return count
