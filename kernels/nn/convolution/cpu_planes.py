"""Filters planes of one channel each, with a stride of 1. Lanes are neighbouring pixels.

A patch of a plane is copied with its padding. In the copy each tap is one offset, whatever the
result's row, so the patch is filtered as one long row, of which the margins are dropped.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    aligned_empty,
    fma,
    lanes,
    load,
    never_inline,
    read_ahead,
    share,
    splat,
    store,
)

from ..shared.products import LONGEST, ZERO, copy_numbers
from ..shared.regions import Settings
from ..shared.tile import NARROW

# So many results are summed at a time, in eight registers.
WIDE = 8 * NARROW
# A patch has about so many results, which stay in the first-level cache, and so many in a row.
PATCH, COLUMNS = 2048, 256


@jd.numba_helper(borrows=True)
def _clear(array: np.ndarray, at: int, stop: int) -> None:
    """Also clears up to a vector after `stop`."""
    while at < stop:
        store(array, at, splat(array, 0, NARROW))
        at += NARROW


@jd.numba_helper(borrows=True)
def _copy_patch(patch: np.ndarray, size: Any, source: Any, corner: Any) -> None:
    """`source` is an array, the plane's origin, its height and its width."""
    never_inline()
    (rows, line), (x, origin, height, width), (top, left) = size, source, corner
    low = min(max(-left, 0), line)
    count, cleared = min(width - left, line) - low, ZERO
    for row in range(max(-top, 0), min(height - top, rows) * (count > 0)):
        _clear(patch, cleared, row * line + low)
        copy_numbers(patch, row * line + low, x, origin + (top + row) * width + left + low, count)
        cleared = row * line + low + count
    _clear(patch, cleared, rows * line + WIDE)


@jd.numba_helper(borrows=True)
def _filter(target: Any, patch: np.ndarray, factors: Any, offsets: np.ndarray, ahead: Any) -> None:
    """Adds up to `LONGEST` taps at a time. `ahead` has two arrays and where to fetch from each."""
    never_inline()
    (sums, count), (weights, origin, step, bias), (x, reading, out, writing) = (
        target,
        factors,
        ahead,
    )
    for at in range(0, count, WIDE):
        reading = read_ahead(x, reading, WIDE // lanes(x))
        writing = read_ahead(out, writing, WIDE // lanes(x))
        for first in range(0, len(offsets), LONGEST):
            y = splat(patch, 0 if first else bias, WIDE)
            for tap in range(first, min(first + LONGEST, len(offsets))):
                weight = weights[np.uint64(origin + tap * step)]
                y = fma(load(patch, at + offsets[np.uint64(tap)], WIDE), weight, y)
            store(sums, at, y + load(sums, at, WIDE) if first else y)


@jd.numba_helper
def convolve(
    task: int, n_tasks: int, x: np.ndarray, weights: np.ndarray, out: np.ndarray, shapes: Any,
    settings: Settings, layout: tuple[int, bool, bool], ending: Any,
) -> None:  # fmt: skip
    """Takes the arguments of `cpu_direct`'s functions. Of the ending, only the bias counts."""
    (channels, channels_first, filters_first), (size, _, padding, dilation, _) = layout, settings
    depth, height, width = shapes[1][2:] if channels_first else shapes[1][1:4]
    source_height, source_width = shapes[0][3:] if channels_first else shapes[0][2:4]
    taps, below, beside = (
        size[1] * size[2],
        (size[1] - 1) * dilation[1],
        (size[2] - 1) * dilation[2],
    )
    across = -(-width // max(COLUMNS if below else PATCH, 8 * beside))
    columns = -(-width // across)
    down = -(-height // max(PATCH // columns, 2 * below, 1))
    rows, line = -(-height // down), columns + beside
    patch = aligned_empty((rows + below) * line + WIDE + NARROW, out)
    sums, offsets = aligned_empty(rows * line + WIDE, out), np.empty(taps, np.int64)
    for tap in range(taps):
        offsets[tap] = tap // size[2] * dilation[1] * line + tap % size[2] * dilation[2]
    for unit in range(*share(task, n_tasks, len(out) // (height * width) * down * across)):
        rest, left = divmod(unit, across)
        plane, top = divmod(rest, down)
        top, left, channel = top * rows, left * columns, plane // depth % channels
        count, origin = min(rows, height - top), plane * source_height * source_width
        corner, to = (top - padding[2], left - padding[4]), (plane * height + top) * width + left
        _copy_patch(patch, (count + below, line), (x, origin, source_height, source_width), corner)
        first, step = (channel * taps, 1) if filters_first else (channel, channels)
        reading = origin + min(corner[0] + count + below, source_height) * source_width
        reading = reading if across == 1 else origin + corner[0] * source_width + corner[1] + line
        bias = ending[0][channels + channel] if len(ending[0]) else np.float32(0)
        factors, ahead = (weights, first, step, bias), (x, reading, out, to)
        _filter((sums, count * line - beside), patch, factors, offsets, ahead)
        for row in range(count):
            copy_numbers(out, to + row * width, sums, row * line, min(columns, width - left))
