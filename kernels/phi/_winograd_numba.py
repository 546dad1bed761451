"""Dense 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a block of 4 pixels, not 36.

The transforms of this smallest form only add and halve, so it is as accurate as the direct sum,
and a NaN reaches only the pixels that read it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

import jdispatch as jd

from .._simd import LANES, load, load_first, prefetch, store
from .._tuning import share
from ._fused_numba import Ints, aligned, pack, row_parts
from ._fused_tile import PANEL, PIXELS, tile

# So many blocks of one row go through the three stages together, and stay in cache.
BLOCKS = 16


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
def _transform_weights(factors: np.ndarray, packed: np.ndarray, channels: int) -> None:
    """Makes 16 matrices, each followed by the rows of affine maps that change nothing."""
    size = (channels + 4) * PANEL
    for channel in range(channels):
        for lane in range(0, PANEL, LANES):
            lane = min(lane, PANEL - LANES)
            at = channel * 9 * PANEL + lane
            a, b = _tap_row(packed, at), _tap_row(packed, at + 3 * PANEL)
            c = _tap_row(packed, at + 6 * PANEL)
            for j in range(4):
                place = j * size + channel * PANEL + lane
                _store_four(factors, place, 4 * size, _spread_taps(a[j], b[j], c[j]))
    for matrix in range(16):
        for i in range(4 * PANEL):
            factors[matrix * size + channels * PANEL + i] = 1 - i // PANEL % 2


@jd.numba_helper(inline=True)
def _pixel_row(x: np.ndarray, image: int, row: int, column: int, channel: int) -> Any:
    height, width, channels = x.shape[-3:]
    at = ((image * height + row) * width + column) * channels + channel
    count = (channels - channel) * (0 <= row < height)
    for ahead in (2 * BLOCKS + 2, 2 * BLOCKS + 3):  # What the next run of blocks adds.
        prefetch(x, at + ahead * channels)
    return _mix_pixels(
        load_first(x, at, count * (0 <= column < width), 0),
        load_first(x, at + channels, count * (0 <= column + 1 < width), 0),
        load_first(x, at + 2 * channels, count * (0 <= column + 2 < width), 0),
        load_first(x, at + 3 * channels, count * (0 <= column + 3 < width), 0),
    )


@jd.numba_helper(inline=True)
def _transform_block(
    mixed: np.ndarray, at: int, step: int, x: np.ndarray, image: int, row: int, column: int
) -> None:
    """Writes 16 vectors of channels, `step` apart, for the 4x4 pixels from (row, column) on."""
    for channel in range(0, x.shape[-1], LANES):
        a = _pixel_row(x, image, row, column, channel)
        b = _pixel_row(x, image, row + 1, column, channel)
        c = _pixel_row(x, image, row + 2, column, channel)
        d = _pixel_row(x, image, row + 3, column, channel)
        for j in range(4):
            mixes = _mix_pixels(a[j], b[j], c[j], d[j])
            _store_four(mixed, at + j * step + channel, 4 * step, mixes)


@jd.numba_helper
def _output_weights(signs: np.ndarray, packed: np.ndarray, channels: int) -> None:
    """Each pixel of a block is a signed sum of 3x3 of the 4x4 products; then the affine maps."""
    for corner in range(4):
        for term in range(13):
            flips = (corner // 2 > 0 and term // 3 > 0) != (corner % 2 > 0 and term % 3 > 0)
            for lane in range(PANEL):
                affine = packed[(9 * (channels - 1) + term) * PANEL + lane]
                signs[(corner * 13 + term) * PANEL + lane] = 1 - 2 * flips if term < 9 else affine


@jd.numba_helper
def _multiples(count: int, step: int) -> np.ndarray:
    multiples = np.empty(count, np.intp)
    for i in range(count):
        multiples[i] = i * step
    return multiples


def convolve(
    task: int, n_tasks: int, x: np.ndarray, filter: np.ndarray, affine: np.ndarray, strides: Ints,
    paddings: Ints, dilations: Ints, groups: int, clip: Sequence[float], gated: bool,
    out: np.ndarray,
) -> None:  # fmt: skip
    channels = x.shape[-1]
    height, width, out_channels = out.shape[-3:]
    activation = np.float32(clip[0]), np.float32(clip[1]), gated
    plain = np.float32(-np.inf), np.float32(np.inf), False
    pitch = -(-channels // LANES) * LANES
    # Each holds 16 matrices with a row for each block. The extra vector keeps them out of each
    # other's cache sets.
    mixed_step, product_step = BLOCKS * pitch + LANES, BLOCKS * PANEL + LANES
    mixed, products = aligned(16 * mixed_step), aligned(16 * product_step)
    size = (channels + 4) * PANEL
    packed, factors = aligned((9 * channels + 4) * PANEL), aligned(16 * size)
    signs = aligned(4 * 13 * PANEL)
    mixed_starts, product_starts = _multiples(BLOCKS, pitch), _multiples(BLOCKS, PANEL)
    each_channel, nine = _multiples(channels, 1), _multiples(9, product_step)
    for term in range(9):
        nine[term] += term // 3 * product_step

    down, across = (height + 1) // 2, (width + 1) // 2
    rows = out.size // (height * width * out_channels) * down
    panels, parts = -(-out_channels // PANEL), row_parts(n_tasks, rows, across)
    for unit in range(*share(task, n_tasks, parts * panels)):
        first = unit % panels * PANEL
        count = min(PANEL, out_channels - first)
        pack(packed, filter, affine, first, count)
        _transform_weights(factors, packed, channels)
        _output_weights(signs, packed, channels)
        for row in range(*share(unit // panels, parts, rows)):
            image, top = row // down, row % down * 2
            for left in range(0, width, 2 * BLOCKS):
                blocks = min(BLOCKS, across - left // 2)
                for block in range(blocks):
                    corner = top - paddings[0], left + 2 * block - paddings[2]
                    _transform_block(mixed, block * pitch, mixed_step, x, image, *corner)
                for k in range(16):
                    source, weights = mixed[k * mixed_step :], factors[k * size :]
                    for block in range(0, blocks, PIXELS):
                        tile(
                            source, mixed_starts, block, each_channel, weights, False, plain,
                            products, k * product_step + block * PANEL, PANEL, PIXELS, count,
                            0, channels,
                        )  # fmt: skip
                for k in range(2 * min(2, height - top)):
                    i, j = k // 2, k % 2
                    source, weights = (
                        products[(4 * i + j) * product_step :],
                        signs[13 * k * PANEL :],
                    )
                    for block in range(0, blocks, PIXELS):
                        column = left + 2 * block + j
                        position = ((image * height + top + i) * width + column) * out_channels
                        tile(
                            source, product_starts, block, nine, weights, True, activation, out,
                            position + first, 2 * out_channels, (width - column + 1) // 2, count,
                            0, 9,
                        )  # fmt: skip
