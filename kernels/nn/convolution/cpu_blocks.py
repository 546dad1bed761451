"""Cuts a convolution into blocks of results for Winograd's method, and mixes their pixels.

Along one axis, two neighbouring results of `r` taps take `r + 1` products and not `2 * r`. Each
product, a term, multiplies a mix of pixels by a mix of taps and goes into one of four sums:

    sum   one tap    two taps         three taps
    s0    x0 * w0    (x0 - x1) * w0   (x0 - x2) * w0
    s1    x1 * w0    (x2 - x1) * w1   (x3 - x1) * w2
    s2               x1 * (w0 + w1)   (x1 + x2) * (w0 + w1 + w2) / 2
    s3                                (x2 - x1) * (w0 - w1 + w2) / 2

The results are `s0 + s2 + s3` and `s1 + s2 - s3`. Any window is cut into such pieces of up to three
taps, a stride apart, and the savings of the axes multiply. A dilated or transposed convolution
falls into phases, whose results lie between each other's, and each is a plain convolution.

Larger blocks would save more. These only add and halve, so they are about as accurate as the direct
sum, and a result depends only on the pixels that it reads. They do subtract one infinity from
another, so work that comes out not finite is done again with pieces of one tap.
"""

from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import LANES, load, never_inline, splat, store

from ..shared.products import ZERO
from ..shared.regions import Settings

# An axis of a phase has so many results, in so many blocks of SIDE results: two, or else one.
RESULTS, BLOCKS, SIDE, SUMS, TERMS = range(5)
# The flat offsets of its first result and of its first pixel, and the steps to the next ones.
TARGET, TARGET_STEP, SOURCE, SOURCE_STEP = range(5, 9)
# It has so many pixels. The first window starts at FIRST, and covers REACH of them.
PIXELS, FIRST, REACH, STRIDE, TAP_STEP = range(9, 14)
# A term's sum, the last sum of its piece, and the piece's first tap and its place in the window.
SUM, LAST, TAP, PLACE = range(4)
# The share of each of a piece's taps in a term, by LAST and SUM.
_SHARES = np.array([
    [(1, 0, 0)] * 4,
    [(1, 0, 0)] * 4,
    [(1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 0, 0)],
    [(1, 0, 0), (0, 0, 1), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5)],
], np.float32)  # fmt: skip
MOST_TAPS = np.int64(3)
# Over all three axes, a term mixes so many taps at most, and a tap goes into so many terms.
MIXED = 27


class Phase(NamedTuple):
    axes: np.ndarray
    """The fields above for planes, rows and columns. The last row has the batch's steps."""
    pieces: np.ndarray
    """The terms of each axis."""
    blocks: int
    terms: int
    sums: int
    """These three count over all axes together."""


@jd.numba_helper
def count_phases(settings: Settings) -> int:
    dilation, spacing = settings[3], settings[4]
    return dilation[0] * dilation[1] * dilation[2] * spacing[0] * spacing[1] * spacing[2]


@jd.numba_helper
def phase_of(number: int, shapes: Any, settings: Settings, longest: int) -> Phase:
    """`shapes` are those of the input and of the result. A piece has up to `longest` taps.

    On each axis, only one of the stride and the two dilations may be above 1.
    """
    never_inline()
    (image, output), (size, stride, padding, dilation, spacing) = shapes, settings
    axes = np.empty((4, TAP_STEP + 1), np.int64)
    pieces = np.empty((3, 2 * max(size[0], size[1], size[2]), 4), np.int64)
    source_step, target_step, tap_step = image[4], output[4], 1
    blocks, terms, sums = image[0], 1, 1
    for axis in range(2, -1, -1):
        apart, step, period = spacing[axis], stride[axis], spacing[axis] * dilation[axis]
        number, phase = divmod(number, period)
        tap = (padding[2 * axis] - phase) % apart
        first, source = divmod(phase - padding[2 * axis] + tap, period)
        results, reach = -((phase - output[axis + 1]) // period), -((tap - size[axis]) // apart)
        side = 1 + (results > 1 and reach > step)
        start = place = found = most = 0
        while start < min(step, reach):
            left = -((place - reach) // step)
            taps = min(2 if left == 4 else left, longest if side == 2 else 1)
            last = taps * (side - 1)
            for each in range(last + 1):
                pieces[axis, found, SUM], pieces[axis, found, LAST] = each, last
                pieces[axis, found, TAP] = (tap + place * apart) * tap_step
                pieces[axis, found, PLACE] = place
                found += 1
            most, place = max(most, last + 1), place + taps * step
            if place >= reach:
                start = place = start + 1
        fields = (
            results, -(-results // side), side, most, found, phase * target_step,
            period * target_step, source * source_step, dilation[axis] * source_step,
            -((source - image[axis + 1]) // dilation[axis]), first, reach, step,
            step * apart * tap_step,
        )  # fmt: skip
        for field in range(len(fields)):
            axes[axis, field] = fields[field]
        blocks, terms, sums = blocks * axes[axis, BLOCKS], terms * found, sums * most
        source_step, target_step = source_step * image[axis + 1], target_step * output[axis + 1]
        tap_step *= size[axis]
    axes[3, SOURCE_STEP], axes[3, TARGET_STEP] = source_step, target_step
    return Phase(axes, pieces, blocks, terms, sums)


@jd.numba_helper
def list_terms(p: Phase) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each term its sum and the number of its taps; those taps; and their shares in it."""
    never_inline()
    terms = np.empty((p.terms, 2), np.int64)
    taps, shares = np.empty((p.terms, MIXED), np.int64), np.empty((p.terms, MIXED), np.float32)
    for term in range(p.terms):
        rest, total, pitch, count = term, 0, 1, 1
        taps[term, 0], shares[term, 0] = 0, 1
        for axis in range(2, -1, -1):
            rest, own = divmod(rest, p.axes[axis, TERMS])
            each, last = p.pieces[axis, own, SUM], p.pieces[axis, own, LAST]
            total, pitch = total + each * pitch, pitch * p.axes[axis, SUMS]
            # Each tap so far gives way to those of this axis. The first copy is written last.
            before, at = count, 0
            for i in range(3):
                at += before * (_SHARES[last, each, i] != 0)
            count, i = at, 3
            while at:
                i -= 1
                share, old = _SHARES[last, each, i], before
                while share and old:
                    at, old = at - 1, old - 1
                    tap = p.pieces[axis, own, TAP] + i * p.axes[axis, TAP_STEP]
                    taps[term, at] = taps[term, old] + tap
                    shares[term, at] = shares[term, old] * share
        terms[term, 0], terms[term, 1] = total, count
    return terms, taps, shares


@jd.numba_helper(inline=True, borrows=True)
def stretch_at(axes: np.ndarray, block: int, stop: int) -> tuple[int, int, int, int, int]:
    """A block's image, plane, row and column, and how many up to `stop` lie in that row."""
    rest, column = divmod(block, axes[2, BLOCKS])
    rest, row = divmod(rest, axes[1, BLOCKS])
    image, plane = divmod(rest, axes[0, BLOCKS])
    return image, plane, row, column, min(stop - block, axes[2, BLOCKS] - column)


@jd.numba_helper(inline=True, borrows=True)
def results_at(axes: np.ndarray, stretch: Any, down: int, across: int) -> tuple[int, int]:
    """The flat offset and the number of a stretch's results in one plane and row of its blocks."""
    image, plane, row, column, count = stretch
    plane, row = plane * axes[0, SIDE] + down, row * axes[1, SIDE] + across
    column *= axes[2, SIDE]
    at = image * axes[3, TARGET_STEP] + axes[0, TARGET] + plane * axes[0, TARGET_STEP]
    at += axes[1, TARGET] + row * axes[1, TARGET_STEP] + axes[2, TARGET]
    count = min(count * axes[2, SIDE], axes[2, RESULTS] - column)
    is_inside = plane < axes[0, RESULTS] and row < axes[1, RESULTS]
    return at + column * axes[2, TARGET_STEP], count * is_inside


@jd.numba_helper(inline=True, borrows=True)
def _pixel(source: np.ndarray, at: int, is_there: Any) -> Any:
    return load(source, at) if is_there else splat(source, 0)


@jd.numba_helper(borrows=True)
def _mix(out: Any, source: Any, last: int, present: int, items: int, channels: int) -> None:
    """Mixes the pixels of a piece, for so many items. Each has a vector of channels or more.

    `out` and `source` are an array, an origin, the step between terms or pixels, and that between
    items. The pixels whose bits are not set in `present` are zeros.
    """
    never_inline()
    (mixed, to, term, _), (x, at, step, _) = out, source
    channel = 0
    while items > 0:
        i, j = at + channel, to + channel
        x0 = _pixel(x, i, present & 1)
        x1 = _pixel(x, i + step, present & 2)
        if last < 2:
            store(mixed, j, x0)
            if last:
                store(mixed, j + term, x1)
        else:
            x2 = _pixel(x, i + 2 * step, present & 4)
            if last == 2:
                store(mixed, j, x0 - x1)
                store(mixed, j + term, x2 - x1)
                store(mixed, j + 2 * term, x1)
            else:
                store(mixed, j, x0 - x2)
                store(mixed, j + term, _pixel(x, i + 3 * step, present & 8) - x1)
                store(mixed, j + 2 * term, x1 + x2)
                store(mixed, j + 3 * term, x2 - x1)
        if channel == channels - LANES:
            channel, items, at, to = 0, items - 1, at + source[3], to + out[3]
        else:  # The last vector overlaps the one before.
            channel = min(channel + LANES, channels - LANES)


@jd.numba_helper(borrows=True)
def _piece(p: Phase, axis: int, term: int, block: int) -> tuple[int, int, int, int]:
    """A piece's last sum, its first pixel's offset, the step to the next, and which are present.

    The last pixel is not if only a result past the end reads it.
    """
    never_inline()
    last, stride, first = p.pieces[axis, term, LAST], p.axes[axis, STRIDE], p.axes[axis, FIRST]
    result = block * p.axes[axis, SIDE]
    pixel, present = first + p.pieces[axis, term, PLACE] + result * stride, 0
    for i in range(4):
        is_read = i < max(last, 1) + (last > 0 and result + 1 < p.axes[axis, RESULTS])
        present |= (is_read and 0 <= pixel + i * stride < p.axes[axis, PIXELS]) << i
    step = p.axes[axis, SOURCE_STEP]
    return last, p.axes[axis, SOURCE] + pixel * step, stride * step, present


@jd.numba_helper(borrows=True)
def scratch_size(p: Phase, blocks: int, channels: int) -> int:
    """What `mix_pixels` needs for so many blocks."""
    columns = min(blocks, p.axes[2, BLOCKS]) * p.axes[2, SIDE] * p.axes[2, STRIDE]
    rows = 4 if p.axes[0, TERMS] == 1 else 20
    return int(rows * ((columns + p.axes[2, REACH] + 1) * channels))


@jd.numba_helper(borrows=True)
def _mix_columns(p: Phase, out: Any, source: Any, stretch: Any, channels: int) -> None:
    """Makes the terms of a stretch of blocks from one padded line of pixels."""
    (mixed, to, term_step, pitch), (lines, at), (column, count) = out, source, stretch[3:]
    step, side, term = p.axes[2, STRIDE] * channels, p.axes[2, SIDE], ZERO
    whole = count - ((column + count) * side > p.axes[2, RESULTS])
    while term < p.axes[2, TERMS]:
        last, start = p.pieces[2, term, LAST], at + p.pieces[2, term, PLACE] * channels
        block, stop, present = ZERO, whole, (2 << last) - 1
        while block < count:  # A second time for a last block that has only one result.
            target = mixed, to + term * term_step + block * pitch, term_step, pitch
            pixels = lines, start + block * side * step, step, side * step
            _mix(target, pixels, last, present, stop - block, channels)
            block, stop, present = stop, count, present >> 1
        term += last + 1


@jd.numba_helper(borrows=True)
def _clear_margins(lines: np.ndarray, line: int, low: int, high: int, length: int) -> None:
    """Clears four lines, at least outside `low` to `high`. A vector may hang over their end."""
    at = 0
    while at < length:
        if at < low or at + LANES > high:
            for i in range(4):
                store(lines, i * line + at, splat(lines, 0))
        at = max(at + LANES, high - high % LANES) if at + LANES >= low else at + LANES


@jd.numba_helper(borrows=True)
def mix_pixels(
    p: Phase, out: Any, source: Any, blocks: tuple[int, int], channels: int, lines: np.ndarray
) -> None:
    """Writes a matrix for each term, with a row of mixed channels for each of a range of `blocks`.

    `out` is an array and the steps between its matrices and rows, and `source` is the input and
    its first channel. A stretch of blocks is mixed along one axis after the other, in `lines`.
    """
    never_inline()
    (mixed, term_step, pitch), (x, first_channel), (block, stop), axes = out, source, blocks, p.axes
    pixel_step, is_flat = axes[2, SOURCE_STEP], axes[0, TERMS] == 1
    while block < stop:
        stretch = stretch_at(axes, block, stop)
        image, plane, row, column, count = stretch
        first = axes[2, FIRST] + column * axes[2, SIDE] * axes[2, STRIDE]
        length = (count * axes[2, SIDE] - 1) * axes[2, STRIDE] + axes[2, REACH]
        low = min(max(-first, 0), length)
        inside, line = max(min(axes[2, PIXELS] - first, length) - low, 0), length * channels + LANES
        _clear_margins(lines, line, low * channels, (low + inside) * channels, length * channels)
        origin = image * axes[3, SOURCE_STEP] + axes[2, SOURCE] + (first + low) * pixel_step
        origin, term = origin + first_channel, ZERO
        to_lines, to = (lines, low * channels, line, channels), (block - blocks[0]) * pitch
        while term < axes[0, TERMS] * axes[1, TERMS]:
            down, across = divmod(term, axes[1, TERMS])
            last_down, at_down, step_down, planes = _piece(p, ZERO, down, plane)
            last, at, step, rows = _piece(p, ZERO + 1, across, row)
            at += origin + at_down
            if not is_flat:
                for i in range(last + 1):
                    _mix(
                        (lines, (4 + i) * line, 4 * line, channels),
                        (x, at + i * step, step_down, pixel_step), last_down, planes,
                        inside * (rows >> i & 1), channels,
                    )  # fmt: skip
            for each in range(last_down + 1):
                if is_flat:
                    _mix(to_lines, (x, at, step, pixel_step), last, rows * planes, inside, channels)
                else:
                    from_planes = lines, 4 * (each + 1) * line, line, channels
                    _mix(to_lines, from_planes, last, rows, inside, channels)
                for i in range(last + 1):
                    number = (term + each * axes[1, TERMS] + i) * axes[2, TERMS]
                    target = mixed, to + number * term_step, term_step, pitch
                    _mix_columns(p, target, (lines, i * line), stretch, channels)
            term += last + 1
            term += last_down * axes[1, TERMS] * (term % axes[1, TERMS] == 0)
        block += count
