"""Dense 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a block of 4 pixels, not 36.

The transforms of this smallest form only add and halve, so it is as accurate as the direct sum,
and a pixel depends only on those that it reads. They do subtract one infinity from another, so
a pixel that comes out not finite is summed again, directly.

A task transforms a run of blocks once, and then passes its panels of weights over them.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    aligned_empty,
    any_lane,
    first_lanes,
    fma,
    load,
    load_first,
    never_inline,
    prefetch,
    share,
    splat,
    store,
    store_first,
)

from ..shared.products import (
    CHANNELS_AT_ONCE,
    LONGEST,
    ZERO,
    Shape,
    finish_into,
    multiply,
    pack,
    pack_cyclic,
    row_parts,
)
from ..shared.regions import Settings
from ..shared.tile import PANEL, ROWS

# A run has about this many blocks. Transforming a panel's weights costs what ten of them do.
BLOCKS = 96
# With this many numbers or fewer, all of a task's transformed weights are kept between runs.
KEPT = 1 << 16
# A run is then short, with about this many transformed numbers, to stay in the cache beside them.
RUN = 1 << 15

Triple = tuple[int, int, int]


@jd.numba_helper
def corner_of(block: int, height: int, width: int) -> Triple:
    """The image, the row and the column of a block's first result."""
    row, left = divmod(block, (width + 1) // 2)
    image, top = divmod(row, (height + 1) // 2)
    return image, 2 * top, 2 * left


@jd.numba_helper(inline=True)
def _spread_taps(a: Any, b: Any, c: Any) -> tuple[Any, Any, Any, Any]:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


@jd.numba_helper(inline=True)
def _mix_pixels(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any, Any]:
    return a - c, b + c, c - b, b - d


@jd.numba_helper(inline=True, borrows=True)
def store_four(array: np.ndarray, at: int, step: int, vectors: Any) -> None:
    for i in range(4):
        store(array, at + i * step, vectors[i])


@jd.numba_helper(inline=True, borrows=True)
def _tap_row(packed: np.ndarray, at: int, step: int) -> tuple[Any, Any, Any, Any]:
    return _spread_taps(load(packed, at), load(packed, at + step), load(packed, at + 2 * step))


@jd.numba_helper(borrows=True)
def _transform_weights(
    factors: np.ndarray, origin: int, size: int, packed: np.ndarray, channels: int
) -> None:
    """Makes 16 matrices, `size` apart, of a panel."""
    never_inline()
    step = channels * PANEL
    for at in range(0, step, LANES):
        a, b = _tap_row(packed, at, step), _tap_row(packed, at + 3 * step, step)
        c = _tap_row(packed, at + 6 * step, step)
        for j in range(4):
            store_four(factors, origin + j * size + at, 4 * size, _spread_taps(a[j], b[j], c[j]))


@jd.numba_helper(inline=True, borrows=True)
def _pixel_row(
    x: np.ndarray, shape: Triple, image: int, row: int, column: int, channel: int
) -> Any:
    height, width, channels = shape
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


@jd.numba_helper(borrows=True)
def transform_block(
    mixed: np.ndarray, at: int, step: int, x: np.ndarray, shape: Triple, corner: Triple
) -> None:
    """Writes 16 vectors of channels, `step` apart, for the 4x4 pixels from `corner` on."""
    never_inline()
    image, row, column = corner
    for channel in range(0, shape[2], LANES):
        a = _pixel_row(x, shape, image, row, column, channel)
        b = _pixel_row(x, shape, image, row + 1, column, channel)
        c = _pixel_row(x, shape, image, row + 2, column, channel)
        d = _pixel_row(x, shape, image, row + 3, column, channel)
        for j in range(4):
            mixes = _mix_pixels(a[j], b[j], c[j], d[j])
            store_four(mixed, at + j * step + channel, 4 * step, mixes)


@jd.numba_helper(inline=True)
def _unmix(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
    return a + b + c, b - c - d


@jd.numba_helper(inline=True, borrows=True)
def load_four(array: np.ndarray, at: int, step: int) -> tuple[Any, Any, Any, Any]:
    return (
        load(array, at), load(array, at + step), load(array, at + 2 * step),
        load(array, at + 3 * step),
    )  # fmt: skip


@jd.numba_helper(inline=True)
def is_flawed(y: Any, count: int) -> bool:
    """Whether one of the first `count` lanes is not finite."""
    return any_lane((y * 0 != 0) & first_lanes(y, count))


@jd.numba_helper(inline=True, borrows=True)
def _make_pixels(products: np.ndarray, at: int, step: int) -> Any:
    """Puts a block's 4 pixels in place of the first of its 16 products, and returns their sum."""
    a, b = _unmix(*load_four(products, at, step)), _unmix(*load_four(products, at + 4 * step, step))
    c = _unmix(*load_four(products, at + 8 * step, step))
    d = _unmix(*load_four(products, at + 12 * step, step))
    left, right = _unmix(a[0], b[0], c[0], d[0]), _unmix(a[1], b[1], c[1], d[1])
    store_four(products, at, step, (left[0], right[0], left[1], right[1]))
    return (left[0] + right[0]) + (left[1] + right[1])


@jd.numba_helper(borrows=True)
def _direct_sum(x: np.ndarray, shape: Triple, corner: Triple, packed: np.ndarray, lane: int) -> Any:
    never_inline()
    (height, width, channels), (image, top, left) = shape, corner
    total = splat(x, 0)
    for tap in range(9):
        row, column = top + tap // 3, left + tap % 3
        if 0 <= row < height and 0 <= column < width:
            at = ((image * height + row) * width + column) * channels
            for k in range(channels):
                total = fma(x[at + k], load(packed, (tap * channels + k) * PANEL + lane), total)
    return total


@jd.numba_helper(borrows=True)
def _multiply_all(products: Any, mixed: Any, factors: Any, shape: Shape, ahead: Any) -> None:
    """The first three each end with the distance between their 16 matrices."""
    never_inline()
    fetched = ZERO
    for k in range(16):
        fetched = multiply(
            (products[0], k * products[1]), (mixed[0], k * mixed[1], 1),
            (factors[0], factors[1] + k * factors[2], PANEL, 0), None, None, shape, False, None,
            (ahead[0], ahead[1], ahead[2], ahead[3], ahead[4], fetched),
        )  # fmt: skip


@jd.numba_helper
def convolve(
    task: int, n_tasks: int, x: np.ndarray, weights: np.ndarray, out: np.ndarray, shapes: Any,
    settings: Settings, layout: tuple[int, bool, bool], ending: Any,
) -> None:  # fmt: skip
    """Takes the arguments of `cpu_direct`'s functions."""
    shape, (images, planes, height, width, filters) = shapes[0][2:], shapes[1]
    channels, above, before, filters_first = shape[2], settings[2][2], settings[2][4], layout[2]
    total = images * planes * ((height + 1) // 2) * ((width + 1) // 2)
    parts = row_parts(n_tasks, total, BLOCKS)
    begin, end = share(task % (n_tasks // parts), n_tasks // parts, -(-filters // PANEL))
    start, stop = share(task // (n_tasks // parts), parts, total)

    # Each array holds 16 matrices. An extra vector keeps them out of each other's cache sets.
    size = channels * PANEL + LANES
    room = 16 * size + 4 * PANEL
    keeps = (end - begin) * channels * PANEL * 16 <= KEPT
    runs = max((stop - start) // (max(RUN // (16 * channels), 2 * ROWS) if keeps else BLOCKS), 1)
    most = max(-(-(stop - start) // (runs * ROWS)), 1) * ROWS
    pitch = -(-channels // LANES) * LANES
    pitch += LANES * (pitch % 256 == 0)
    mixed_step, product_step = most * pitch + LANES, most * PANEL + LANES
    mixed, products = aligned_empty(16 * mixed_step, x), aligned_empty(16 * product_step, x)
    packed = aligned_empty(9 * channels * PANEL, x)
    scratch = aligned_empty(9 * CHANNELS_AT_ONCE * PANEL, x)
    kept = aligned_empty(room * (end - begin if keeps else 1), x)
    corners, held = np.empty((most, 3), np.int64), -1
    for run in range(start, stop if begin < end else start, most):
        blocks = min(most, stop - run)
        for block in range(blocks):
            image, top, left = corner_of(run + block, height, width)
            corners[block, 0], corners[block, 1], corners[block, 2] = image, top, left
            transform_block(
                mixed, block * pitch, mixed_step, x, shape, (image, top - above, left - before)
            )
        for panel in range(begin, end):
            first, origin = panel * PANEL, keeps * (panel - begin) * room
            count, sizes = min(PANEL, filters - first), (9, channels, filters)
            if run == start or not keeps:
                pack(packed, 0, weights, sizes, filters_first, first, count, scratch)
                _transform_weights(kept, origin, size, packed, channels)
                held = panel
                if ending is not None:
                    pack_cyclic(
                        kept, origin + 16 * size, ending[0], 4, (filters, 1), (0, filters, first)
                    )
            lines = (not keeps) * 9 * channels * PANEL // LANES
            ahead = weights, first + PANEL, filters, 9 * channels, lines
            if filters_first:
                ahead = weights, (first + PANEL) * 9 * channels, LANES, lines, lines
            _multiply_all(
                (products, product_step), (mixed, mixed_step), (kept, origin, size),
                Shape(blocks, count, 1, channels, LONGEST, (pitch, PANEL)), ahead,
            )  # fmt: skip
            for lane in range(0, count, LANES):
                maps = load_four(kept, origin + 16 * size + lane, PANEL)
                for block in range(blocks):
                    image, top, left = corners[block, 0], corners[block, 1], corners[block, 2]
                    own = block * PANEL + lane
                    has_flaw = is_flawed(_make_pixels(products, own, product_step), count - lane)
                    for pixel in range(4):
                        row, column = top + pixel // 2, left + pixel % 2
                        if row >= height or column >= width:
                            continue
                        y = load(products, own + pixel * product_step)
                        if has_flaw and is_flawed(y, count - lane):
                            if held != panel:
                                pack(
                                    packed, 0, weights, sizes, filters_first, first, count, scratch
                                )
                                held = panel
                            corner = image, row - above, column - before
                            y = _direct_sum(x, shape, corner, packed, lane)
                        at = ((image * height + row) * width + column) * filters + first + lane
                        if ending is None:
                            store_first(out, at, count - lane, y)
                        else:
                            finish_into(out, at, count - lane, y, maps, ending[1], ending[2])
