"""Convolution of channels-last images whose lanes are channels, on strips of eight results.

That suits a depthwise one, and one with too few filters to fill a vector, which adds up the lanes.
Along a row the window has no stride and no dilation, so each pixel is loaded once for all the taps
of that row. Their number is a constant of the code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    aligned_empty,
    fma,
    load,
    never_inline,
    prefetch,
    share,
    splat,
    store,
    sum_lanes,
    transpose,
)

from ..shared.products import ZERO, copy_numbers, finish_at
from ..shared.regions import Settings
from ..shared.tile import NARROW

STRIP = 8
# Tasks share a row in parts of so many results.
PART = 256


@jd.numba_helper(inline=True, borrows=True)
def _term(total: Any, pixel: Any, weights: Any, tap: int, taps: int) -> Any:
    return fma(pixel, weights[tap], total) if 0 <= tap < taps else total


@jd.numba_helper(inline=True, borrows=True)
def _add(s: Any, pixels: Any, i: int, w: Any) -> Any:
    """Adds pixel `i` to the sums of the results that read it, if it is on the image."""
    x, at, step, taps, low, high = pixels
    if not (low <= i < high and i < STRIP - 1 + taps):
        return s
    p = load(x, at + i * step, NARROW)
    return (
        _term(s[0], p, w, i, taps), _term(s[1], p, w, i - 1, taps), _term(s[2], p, w, i - 2, taps),
        _term(s[3], p, w, i - 3, taps), _term(s[4], p, w, i - 4, taps),
        _term(s[5], p, w, i - 5, taps), _term(s[6], p, w, i - 6, taps),
        _term(s[7], p, w, i - 7, taps),
    )  # fmt: skip


@jd.numba_helper(inline=True, borrows=True)
def _add_seven(s: Any, pixels: Any, i: int, w: Any) -> Any:
    s = _add(
        _add(_add(_add(s, pixels, i, w), pixels, i + 1, w), pixels, i + 2, w), pixels, i + 3, w
    )
    return _add(_add(_add(s, pixels, i + 4, w), pixels, i + 5, w), pixels, i + 6, w)


@jd.numba_helper(inline=True, borrows=True)
def _sum_strip(arrays: Any, rows: np.ndarray, taps: int, low: int, high: int) -> Any:
    """Up to seven `taps` in each of `rows`. Pixels `low` to `high` of the strip's are there."""
    x, origin, weights, first, step = arrays
    zero, row, last = splat(x, 0, NARROW), np.uint64(0), (taps - 1) * step
    s = zero, zero, zero, zero, zero, zero, zero, zero
    while rows[row, 1] >= 0:
        pixels, at = (x, origin + rows[row, 0], step, taps, low, high), first + rows[row, 1]
        w = (
            load(weights, at, NARROW), load(weights, at + step * min(1, taps - 1), NARROW),
            load(weights, at + step * min(2, taps - 1), NARROW),
            load(weights, at + step * min(3, taps - 1), NARROW),
            load(weights, at + step * min(4, taps - 1), NARROW),
            load(weights, at + step * min(5, taps - 1), NARROW), load(weights, at + last, NARROW),
        )  # fmt: skip
        s = _add_seven(_add_seven(s, pixels, ZERO, w), pixels, ZERO + 7, w)
        row += np.uint64(1)
    return s


@jd.numba_helper(inline=True, borrows=True)
def _put(target: Any, i: int, y: Any, ending: Any) -> None:
    out, at, step, count, channel = target
    if i < count:
        finish_at(out, at + i * step, NARROW, y, ending, channel)


@jd.numba_helper(inline=True, borrows=True)
def _strip_at(source: Any, factors: Any, rows: np.ndarray, result: int, channel: int) -> Any:
    """The sums of a vector of channels, for the strip from `result` on."""
    (x, origin, width, channels, before), (weights, first, taps) = source, factors
    column = result - before
    arrays = x, origin + column * channels + channel, weights, first + channel, channels
    if column >= 0 and column + STRIP - 1 + taps <= width:  # This copy needs no tests.
        return _sum_strip(arrays, rows, taps, ZERO, STRIP - 1 + taps)
    return _sum_strip(arrays, rows, taps, -column, width - column)


@jd.numba_helper(inline=True, borrows=True)
def _depthwise_row(target: Any, source: Any, factors: Any, rows: Any, ending: Any) -> None:
    (out, to, result, stop, _), (offsets, reading, _) = target, rows
    channels, channel = source[3], ZERO
    writing = to + (result + 2 * STRIP) * channels
    while result < stop:
        for line in range(0, STRIP * NARROW, LANES):
            prefetch(source[0], reading + line)
            prefetch(out, writing + line)
        reading, writing = reading + STRIP * NARROW, writing + STRIP * NARROW
        s = _strip_at(source, (factors[0], ZERO, factors[1]), offsets, result, channel)
        strip = out, to + result * channels + channel, channels, stop - result, channel
        _put(strip, ZERO, s[0], ending)
        _put(strip, ZERO + 1, s[1], ending)
        _put(strip, ZERO + 2, s[2], ending)
        _put(strip, ZERO + 3, s[3], ending)
        _put(strip, ZERO + 4, s[4], ending)
        _put(strip, ZERO + 5, s[5], ending)
        _put(strip, ZERO + 6, s[6], ending)
        _put(strip, ZERO + 7, s[7], ending)
        if channel == channels - NARROW:
            channel, result = ZERO, result + STRIP
        else:  # The last vector overlaps the one before.
            channel = min(channel + NARROW, channels - NARROW)


@jd.numba_helper(inline=True, borrows=True)
def _summing_row(target: Any, source: Any, factors: Any, rows: Any, ending: Any) -> None:
    """The channels fill whole vectors."""
    (out, to, result, stop, filters), (offsets, reading, totals) = target, rows
    (weights, taps), filter = factors, ZERO
    while result < stop:
        own, channel = (weights, len(weights) // filters * filter, taps), ZERO
        while channel < source[3]:
            for line in range(0, STRIP * NARROW * (not filter), LANES):
                prefetch(source[0], reading + line)
            reading += STRIP * NARROW * (not filter)
            s = _strip_at(source, own, offsets, result, channel)
            for i in range(STRIP):
                at = i * NARROW
                store(totals, at, s[i] + load(totals, at, NARROW) if channel else s[i])
            channel += NARROW
        for i in range(min(stop - result, STRIP)):
            y = splat(out, sum_lanes(load(totals, i * NARROW, NARROW)), 1)
            finish_at(out, to + (result + i) * filters + filter, 1, y, ending, filter)
        result, filter = (result + STRIP, ZERO) if filter + 1 == filters else (result, filter + 1)


@jd.numba_helper(borrows=True)
def _list_rows(offsets: np.ndarray, shape: Any, settings: Settings, plane: int, row: int) -> int:
    """Writes where a result's rows of pixels and of taps start, and then -1. Returns the last."""
    never_inline()
    (size, stride, padding, dilation, _), count, i, j, last = settings, 0, 0, 0, 0
    while i < size[0]:
        down = plane * stride[0] - padding[0] + i * dilation[0]
        across = row * stride[1] - padding[2] + j * dilation[1]
        if 0 <= down < shape[1] and 0 <= across < shape[2]:
            offsets[count, 0] = last = (down * shape[2] + across) * shape[3] * shape[4]
            offsets[count, 1] = (i * size[1] + j) * size[2] * shape[4]
            count += 1
        i, j = (i + 1, 0) if j + 1 == size[1] else (i, j + 1)
    offsets[count, 1] = -1
    return last


def convolver(taps: int, is_depthwise: bool) -> Callable[..., None]:
    """For windows of so many columns."""
    convolve_row = _depthwise_row if is_depthwise else _summing_row

    @jd.numba_helper
    def convolve(
        task: int, n_tasks: int, x: np.ndarray, weights: np.ndarray, out: np.ndarray, shapes: Any,
        settings: Settings, layout: tuple[int, bool, bool], ending: Any,
    ) -> None:  # fmt: skip
        """Takes the arguments of `cpu_direct`'s functions. There are `NARROW` channels or more."""
        size, shape, (images, planes, height, width, filters) = settings[0], shapes[0], shapes[1]
        channels, count = shape[4], size[0] * size[1] * size[2]
        factors, totals = aligned_empty(len(weights), out), aligned_empty(STRIP * NARROW, out)
        # They are put in the order of filters, taps and channels.
        if layout[2]:
            for at in range(0, len(weights), count * channels):
                transpose((factors, at, channels), (weights, at, count), channels, count)
        elif is_depthwise:
            copy_numbers(factors, ZERO, weights, ZERO, len(weights))
        else:
            count *= channels
            transpose((factors, ZERO, count), (weights, ZERO, filters), count, filters)
        offsets, parts = np.empty((size[0] * size[1] + 1, 2), np.int64), -(-width // PART)
        for unit in range(*share(task, n_tasks, images * planes * height * parts)):
            line, part = divmod(unit, parts)
            rest, row = divmod(line, height)
            image, plane = divmod(rest, planes)
            origin, first = image * shape[1] * shape[2] * shape[3] * channels, part * PART
            # What follows in the window's last row is fetched meanwhile.
            reading = origin + _list_rows(offsets, shape, settings, plane, row)
            reading += (first + 2 * STRIP) * channels
            convolve_row(
                (out, line * width * filters, first, min(first + PART, width), filters),
                (x, origin, shape[3], channels, settings[2][4]), (factors, np.int64(taps)),
                (offsets, reading, totals), ending,
            )  # fmt: skip

    return convolve
