"""The Numba kernel of `nn::fused_conv2d`, dense or depthwise.

A task has a share of the output channels and of the rows. It transposes its weights, a group of
panels at a time, and copies bands of the input into a padded buffer, so no tile meets a border.
"""

from collections.abc import Sequence

import numpy as np

import jdispatch as jd
from jdispatch.simd import LANES, load_first, share, store

from ..shared.fused_tile import HALF, PANEL, PIXELS, tile
from ..shared.panels import GROUP, aligned, pack, row_parts, upcoming, zero

Ints = Sequence[int]
# Transposing a panel's weights costs what a few pixels do, so a task should have many more.
LEAST_PIXELS = 128
# A band of this many numbers stays in the second-level cache.
BAND = 1 << 16


@jd.numba_helper
def _stage_row(
    band: np.ndarray,
    at: int,
    end: int,
    x: np.ndarray,
    start: int,
    left: int,
    count: int,
    pitch: int,
) -> None:
    """Fills `band[at:end]` with `count` channels of a row of `x`, after `left` pixels of zeros."""
    columns, channels = x.shape[-2:]
    zero(band, at, at + left * pitch)
    at += left * pitch
    runs, run = (1, columns * channels) if pitch == channels == count else (columns, count)
    for column in range(runs):
        for done in range(0, run, LANES):
            value = load_first(x, start + column * channels + done, run - done, 0)
            store(band, at + column * pitch + done, value)
    zero(band, at + columns * pitch, end)


def convolve(
    task: int, n_tasks: int, x: np.ndarray, filter: np.ndarray, affine: np.ndarray, strides: Ints,
    paddings: Ints, dilations: Ints, groups: int, clip: Sequence[float], gated: bool,
    out: np.ndarray,
) -> None:  # fmt: skip
    height, width, channels = x.shape[-3:]
    out_height, out_width, out_channels = out.shape[-3:]
    _, depth, window_height, window_width = filter.shape
    depthwise = groups > 1
    activation = np.float32(clip[0]), np.float32(clip[1]), gated
    padding = paddings[0] + paddings[1] + paddings[2] + paddings[3]
    staged = depthwise or padding > 0

    # `pitch` numbers lie between two pixels of the source, and `row_pitch` between two rows.
    pitch = channels
    if depthwise:
        pitch = HALF if channels <= HALF else min(-(-channels // LANES) * LANES, PANEL)
    elif staged and channels % 64 == 0:
        pitch += LANES  # Or the pixels under a tile would share a few of the cache's sets.
    row_pitch = (width + paddings[2] + paddings[3]) * pitch
    reach = (window_height - 1) * dilations[0] + 1
    # Where the weights outweigh the image, it is copied whole, once for all of them.
    room = max(BAND, 0 if depthwise else filter.size // 2)
    band_rows = min(max((room // row_pitch - reach) // strides[0] + 1, reach), out_height)
    if not staged:
        band_rows = BAND // (16 * out_width) + 1
    band = aligned(staged * ((band_rows - 1) * strides[0] + reach) * row_pitch + 2 * PANEL)
    starts = np.empty(band_rows * out_width + PIXELS, np.intp)
    offsets = np.empty(depth * window_height * window_width, np.intp)
    size = (offsets.size + 4) * PANEL
    group = 1 if depthwise else max(GROUP // size, 1)
    weights = aligned(group * size)
    for i in range(window_height):
        for j in range(window_width):
            place = i * dilations[0] * row_pitch + j * dilations[1] * pitch
            for channel in range(depth):
                offsets[(channel * window_height + i) * window_width + j] = place + channel

    flat_filter, source = filter.reshape(-1), band if staged else x.reshape(-1)
    rows = out.size // (out_width * out_channels)
    parts = row_parts(n_tasks, rows, -(-LEAST_PIXELS // out_width))
    shares, held = n_tasks // parts, -1
    begin, last = share(task % shares, shares, -(-out_channels // PANEL))
    for panel in range(begin, last, group):
        first, panels, turn = panel * PANEL, min(group, last - panel), 0
        for i in range(panels):
            pack(weights[i * size :], flat_filter, True, affine, first + i * PANEL)
        row, stop = share(task // shares, parts, rows)
        while row < stop:
            image, top = divmod(row, out_height)
            taken = min(band_rows, stop - row, out_height - top if staged else rows)
            is_stale, held = depthwise or (staged and held != row), row
            for i in range(is_stale * ((taken - 1) * strides[0] + reach)):
                source_row, at = top * strides[0] - paddings[0] + i, i * row_pitch
                if 0 <= source_row < height:
                    start = (image * height + source_row) * width * channels + depthwise * first
                    wanted = min(PANEL, channels - first) if depthwise else channels
                    _stage_row(band, at, at + row_pitch, x, start, paddings[2], wanted, pitch)
                else:
                    zero(band, at, at + row_pitch)
            for i in range(taken):
                image, top = divmod(row + i, out_height)
                source_row = i * strides[0] if staged else image * height + top * strides[0]
                for j in range(out_width):
                    starts[i * out_width + j] = source_row * row_pitch + j * strides[1] * pitch
            pixels = taken * out_width
            for spare in range(PIXELS):
                starts[pixels + spare] = starts[0]
            for pixel in range(0, pixels, PIXELS):
                position = (row * out_width + pixel) * out_channels + first
                start, end = 0, offsets.size
                if depthwise and dilations[0] == 1:
                    # In images a few rows high, much of the window lies in the padding.
                    upper, lower = pixel // out_width, (pixel + PIXELS - 1) // out_width
                    above = paddings[0] - row % out_height * strides[0]
                    start = max(above - lower * strides[0], 0) * window_width
                    end = min((height + above - upper * strides[0]) * window_width, end)
                for i in range(panels):
                    later = first + (panels + i) * PANEL
                    tile(
                        source, starts, pixel, offsets, weights[i * size :], depthwise, activation,
                        band[:0], upcoming(flat_filter, True, out_channels, later, turn), out,
                        position + i * PANEL, out_channels, pixels - pixel,
                        min(PANEL, out_channels - first - i * PANEL), start, end,
                    )  # fmt: skip
                turn += 1
            row += taken
