"""The weight gradient of a dense 3x3 convolution, by the transpose of Winograd's F(2x2, 3x3).

For each of the 16 products, a matrix sums the transformed pixels times the transformed gradients
over all blocks. At the end the 16 matrices are mixed into the nine taps.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    aligned_empty,
    fma,
    load_first,
    never_inline,
    share,
    splat,
    store_first,
)

from ..shared.products import LONGEST, Shape, multiply
from ..shared.tile import PANEL
from .cpu_winograd import Triple, corner_of, is_flawed, load_four, store_four, transform_block

# The transformed pixels of a run have about this many numbers, and stay in the second-level cache.
RUN = 1 << 16
# But a run has so many blocks at least, for each time that the sums are read and written.
LEAST_BLOCKS = 64


@jd.numba_helper(inline=True)
def _spread(a: Any, b: Any) -> tuple[Any, Any, Any, Any]:
    return a, a + b, a - b, -b


@jd.numba_helper(inline=True)
def _gather(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any]:
    mean = (b + c) * 0.5
    return a + mean, (b - c) * 0.5, mean + d


@jd.numba_helper(inline=True, borrows=True)
def _sum_row(sums: np.ndarray, at: int, step: int) -> tuple[Any, Any, Any]:
    return _gather(*load_four(sums, at, step))


@jd.numba_helper(borrows=True)
def _transform_gradients(
    spread: np.ndarray, step: int, grad: np.ndarray, shape: Triple, corners: np.ndarray,
    blocks: int, first: int,
) -> None:  # fmt: skip
    """Writes 16 matrices, `step` apart, with a panel's filters for each block."""
    never_inline()
    height, width, filters = shape
    for block in range(blocks):
        image, top, left = corners[block, 0], corners[block, 1], corners[block, 2]
        for lane in range(0, min(PANEL, filters - first), LANES):
            at, count = (
                ((image * height + top) * width + left) * filters + first + lane,
                filters - first - lane,
            )
            right, below = count * (left + 1 < width), at + width * filters
            upper = _spread(
                load_first(grad, at, count, 0), load_first(grad, at + filters, right, 0)
            )
            is_inside = top + 1 < height
            lower = _spread(
                load_first(grad, below, count * is_inside, 0),
                load_first(grad, below + filters, right * is_inside, 0),
            )
            for j in range(4):
                store_four(
                    spread, j * step + block * PANEL + lane, 4 * step, _spread(upper[j], lower[j])
                )


@jd.numba_helper(borrows=True)
def _direct_sum(
    grad: np.ndarray,
    x: np.ndarray,
    shapes: Any,
    blocks: tuple[int, int],
    offset: Triple,
    first: int,
) -> Any:
    """One tap's sums over `blocks`. `offset` leads from a result to the number that it read."""
    never_inline()
    (rows, columns, channels), (height, width, filters) = shapes
    total = splat(x, 0)
    for block in range(*blocks):
        image, top, left = corner_of(block, height, width)
        for i in range(top, min(top + 2, height)):
            for j in range(left, min(left + 2, width)):
                row, column = i + offset[0], j + offset[1]
                if 0 <= row < rows and 0 <= column < columns:
                    at = ((image * height + i) * width + j) * filters + first
                    value = x[((image * rows + row) * columns + column) * channels + offset[2]]
                    total = fma(value, load_first(grad, at, filters - first, 0), total)
    return total


def weight_gradient(by_pixels: bool) -> Callable[..., None]:
    """Tasks share the blocks and have a result each, or share the filters of one result."""

    def kernel(
        task: int, n_tasks: int, grad: np.ndarray, input: np.ndarray, kernel_size: Any, stride: Any,
        padding: Any, dilation: Any, input_dilation: Any, groups: int, channels_first: bool,
        dweight: np.ndarray,
    ) -> None:  # fmt: skip
        x, g, shapes = input.reshape(-1), grad.reshape(-1), (input.shape[2:], grad.shape[2:])
        channels, (height, width, filters) = shapes[0][2], shapes[1]
        total = grad.shape[0] * grad.shape[1] * ((height + 1) // 2) * ((width + 1) // 2)
        start, stop, begin, end = 0, total, 0, -(-filters // PANEL)
        if by_pixels:
            start, stop = share(task, n_tasks, total)
        else:
            begin, end = share(task, n_tasks, end)
        # An extra vector keeps rows, and matrices, out of each other's cache sets.
        pitch = -(-channels // LANES) * LANES | LANES
        most = max(RUN // (16 * pitch), LEAST_BLOCKS)
        mixed_step, spread_step = most * pitch + LANES, most * PANEL + LANES
        mixed, spread = aligned_empty(16 * mixed_step, x), aligned_empty(16 * spread_step, x)
        size = channels * PANEL + LANES
        sums, corners = aligned_empty((end - begin) * 16 * size, x), np.empty((most, 3), np.int64)
        for run in range(start, stop, most):
            blocks = min(most, stop - run)
            for block in range(blocks):
                image, top, left = corner_of(run + block, height, width)
                corners[block, 0], corners[block, 1], corners[block, 2] = image, top, left
                corner = image, top - padding[2], left - padding[4]
                transform_block(mixed, block * pitch, mixed_step, x, shapes[0], corner)
            for panel in range(begin, end):
                _transform_gradients(
                    spread, spread_step, g, shapes[1], corners, blocks, panel * PANEL
                )
                count = min(PANEL, filters - panel * PANEL)
                for k in range(16):
                    multiply(
                        (sums, ((panel - begin) * 16 + k) * size), (mixed, k * mixed_step, pitch),
                        (spread, k * spread_step, PANEL, 0), None, None,
                        Shape(channels, count, 1, blocks, LONGEST, (1, PANEL)), run > start, None,
                        None,
                    )  # fmt: skip
        for first in range(begin * PANEL, min(end * PANEL, filters) * (start < stop), LANES):
            origin = (first // PANEL - begin) * 16 * size + first % PANEL
            for channel in range(channels):
                at = origin + channel * PANEL
                a, b = _sum_row(sums, at, size), _sum_row(sums, at + 4 * size, size)
                c, d = _sum_row(sums, at + 8 * size, size), _sum_row(sums, at + 12 * size, size)
                for j in range(3):
                    taps = _gather(a[j], b[j], c[j], d[j])
                    for i in range(3):
                        y = taps[i]
                        if is_flawed(y, filters - first):
                            offset = i - padding[2], j - padding[4], channel
                            y = _direct_sum(g, x, shapes, (start, stop), offset, first)
                        place = ((3 * i + j) * channels + channel) * filters + first
                        store_first(dweight, place, filters - first, y)

    return kernel
