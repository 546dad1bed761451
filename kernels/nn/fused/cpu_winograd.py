"""Dense 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a block of 4 pixels, not 36.

The transforms of this smallest form only add and halve, so it is as accurate as the direct sum,
and a NaN reaches only the pixels that read it.

A task transforms a run of blocks once, and then passes its panels of weights over them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    fma,
    load,
    load_first,
    prefetch,
    share,
    splat,
    store,
    store_first,
    where,
)

from ..shared.fused_tile import PANEL, PIXELS, RUN, tile
from ..shared.panels import aligned, multiples, pack, row_parts
from ..shared.tiles import never_inline
from ..shared.window import Ints

# A run has about this many blocks. Transforming a panel's weights costs what ten of them do.
BLOCKS = 96
# With this many numbers or fewer, all of a task's transformed weights are kept between runs.
KEPT = 1 << 16


@jd.numba_helper(inline=True)
def _spread_taps(a: Any, b: Any, c: Any) -> tuple[Any, Any, Any, Any]:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


@jd.numba_helper(inline=True)
def _mix_pixels(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any, Any]:
    return a - c, b + c, c - b, b - d


@jd.numba_helper(inline=True)
def _store_four(array: np.ndarray, at: int, step: int, vectors: Any) -> None:
    for i in range(4):
        store(array, at + i * step, vectors[i])


@jd.numba_helper(inline=True)
def _tap_row(packed: np.ndarray, at: int) -> tuple[Any, Any, Any, Any]:
    return _spread_taps(load(packed, at), load(packed, at + PANEL), load(packed, at + 2 * PANEL))


@jd.numba_helper
def _transform_weights(factors: np.ndarray, size: int, packed: np.ndarray, channels: int) -> None:
    """Makes 16 matrices, each followed by affine maps that change nothing; then the real maps."""
    never_inline()
    for channel in range(channels):
        for lane in range(0, PANEL, LANES):
            at = channel * 9 * PANEL + lane
            a, b = _tap_row(packed, at), _tap_row(packed, at + 3 * PANEL)
            c = _tap_row(packed, at + 6 * PANEL)
            for j in range(4):
                place = j * size + channel * PANEL + lane
                _store_four(factors, place, 4 * size, _spread_taps(a[j], b[j], c[j]))
    for i in range(0, 4 * PANEL, LANES):
        store(factors, 16 * size + i, load(packed, 9 * channels * PANEL + i))
        for matrix in range(16):
            store(factors, matrix * size + channels * PANEL + i, splat(packed, 1 - i // PANEL % 2))


@jd.numba_helper(inline=True)
def _pixel_row(x: np.ndarray, image: int, row: int, column: int, channel: int) -> Any:
    height, width, channels = x.shape[-3:]
    at = ((image * height + row) * width + column) * channels + channel
    count = (channels - channel) * (0 <= row < height)
    for ahead in (6, 7):  # What the next block but one adds.
        prefetch(x, at + ahead * channels)
    return _mix_pixels(
        load_first(x, at, count * (0 <= column < width), 0),
        load_first(x, at + channels, count * (0 <= column + 1 < width), 0),
        load_first(x, at + 2 * channels, count * (0 <= column + 2 < width), 0),
        load_first(x, at + 3 * channels, count * (0 <= column + 3 < width), 0),
    )


@jd.numba_helper
def _transform_block(
    mixed: np.ndarray, at: int, step: int, x: np.ndarray, image: int, row: int, column: int
) -> None:
    """Writes 16 vectors of channels, `step` apart, for the 4x4 pixels from (row, column) on."""
    never_inline()
    for channel in range(0, x.shape[-1], LANES):
        a = _pixel_row(x, image, row, column, channel)
        b = _pixel_row(x, image, row + 1, column, channel)
        c = _pixel_row(x, image, row + 2, column, channel)
        d = _pixel_row(x, image, row + 3, column, channel)
        for j in range(4):
            mixes = _mix_pixels(a[j], b[j], c[j], d[j])
            _store_four(mixed, at + j * step + channel, 4 * step, mixes)


@jd.numba_helper(inline=True)
def _clip(value: Any, low: Any, high: Any) -> Any:
    value = where(value < low, low, value)
    return where(value > high, high, value)


@jd.numba_helper(inline=True)
def _signed_sum(products: np.ndarray, at: int, step: int, sign: int) -> Any:
    return fma(load(products, at + step) + load(products, at + 2 * step), sign, load(products, at))


@jd.numba_helper
def _finish_block(
    out: np.ndarray, corner: Any, first: int, products: np.ndarray, at: int, step: int,
    affine: np.ndarray, activation: Any,
) -> None:  # fmt: skip
    """Each pixel of a block is a signed sum of 3x3 of the 4x4 products."""
    (height, width, channels), (image, top, left) = out.shape[-3:], corner
    low, high, gated = activation
    for i in range(min(2, height - top)):
        for j in range(min(2, width - left)):
            position = ((image * height + top + i) * width + left + j) * channels + first
            for lane in range(0, min(PANEL, channels - first), LANES):
                start = at + (4 * i + j) * step + lane
                a = _signed_sum(products, start, step, 1 - 2 * j)
                b = _signed_sum(products, start + 4 * step, step, 1 - 2 * j)
                c = _signed_sum(products, start + 8 * step, step, 1 - 2 * j)
                y = fma(fma(b + c, 1 - 2 * i, a), load(affine, lane), load(affine, PANEL + lane))
                y = _clip(y, low, high)
                if gated:
                    y = y * _clip(fma(y, 1 / 6, 0.5), 0, 1)
                y = fma(y, load(affine, 2 * PANEL + lane), load(affine, 3 * PANEL + lane))
                store_first(out, position + lane, channels - first - lane, y)


def convolve(
    task: int, n_tasks: int, x: np.ndarray, filter: np.ndarray, affine: np.ndarray, strides: Ints,
    paddings: Ints, dilations: Ints, groups: int, clip: Sequence[float], gated: bool,
    out: np.ndarray,
) -> None:  # fmt: skip
    channels, weights = x.shape[-1], filter.reshape(-1)
    images, height, width, out_channels = out.shape
    activation = np.float32(clip[0]), np.float32(clip[1]), gated
    plain = np.float32(-np.inf), np.float32(np.inf), False
    down, across = (height + 1) // 2, (width + 1) // 2
    total = images * down * across
    parts = row_parts(n_tasks, total, BLOCKS)
    begin, end = share(task % (n_tasks // parts), n_tasks // parts, -(-out_channels // PANEL))
    start, stop = share(task // (n_tasks // parts), parts, total)

    # Each array holds 16 matrices. An extra vector keeps them out of each other's cache sets.
    size = (channels + 4) * PANEL + LANES
    room = 16 * size + 4 * PANEL
    keeps = (end - begin) * channels * PANEL * 16 <= KEPT
    runs = max((stop - start) // (4 * PIXELS if keeps else BLOCKS), 1)
    most = -(-(stop - start) // (runs * PIXELS)) * PIXELS
    pitch = -(-channels // LANES) * LANES
    mixed_step, product_step = most * pitch + LANES, most * PANEL + LANES
    mixed, products = aligned(16 * mixed_step), aligned(16 * product_step)
    packed = aligned((9 * channels + 4) * PANEL)
    kept = aligned(room * (end - begin if keeps else 1))
    starts, offsets = multiples(most, pitch), multiples(channels, 1)
    corners = np.empty((most, 3), np.intp)
    for run in range(start, stop if begin < end else start, most):
        blocks = min(most, stop - run)
        for block in range(blocks):
            row, left = divmod(run + block, across)
            image, top, left = row // down, row % down * 2, left * 2
            corners[block, 0], corners[block, 1], corners[block, 2] = image, top, left
            corner = top - paddings[0], left - paddings[2]
            _transform_block(mixed, block * pitch, mixed_step, x, image, *corner)
        for block in range(blocks, most):
            starts[block] = 0
        for panel in range(begin, end):
            first, factors = panel * PANEL, kept[keeps * (panel - begin) * room :]
            if run == start or not keeps:
                pack(packed, weights, True, affine, first)
                _transform_weights(factors, size, packed, channels)
            fetched = (first + PANEL) * 9 * channels
            for k in range(16):
                source, matrix = mixed[k * mixed_step :], factors[k * size :]
                for block in range(0, blocks, PIXELS):
                    is_wanted = fetched < (first + 2 * PANEL) * 9 * channels and not keeps
                    ahead = weights, fetched * is_wanted, LANES * is_wanted
                    fetched += channels // RUN * LANES
                    tile(
                        source, starts, block, offsets, matrix, False, plain, packed[:0], ahead,
                        products, k * product_step + block * PANEL, PANEL, PIXELS,
                        min(PANEL, out_channels - first), 0, channels,
                    )  # fmt: skip
            maps = factors[16 * size :]
            for block in range(blocks):
                place = corners[block, 0], corners[block, 1], corners[block, 2]
                at = block * PANEL
                _finish_block(out, place, first, products, at, product_step, maps, activation)
