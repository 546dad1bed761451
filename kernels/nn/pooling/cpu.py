"""Numba kernels of `nn::max_pool2d`. Lanes are channels; tasks share the rows of a whole batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

import jdispatch as jd
from jdispatch.simd import first_lanes, lanes, load_masked, share, splat, store, store_masked, where

from ..shared.memory import read_ahead, use_huge_pages
from ..shared.window import Ints, axis_setting

# Up to here, adding a whole vector to every pixel of a window beats adding each lane to its winner.
FEW_TAPS = 12


@intrinsic
def _common_bits(typing: Any, a: Any, b: Any) -> Any:
    """The bitwise and of two floating-point vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.VectorType(ir.IntType(a.dtype.bitwidth), a.count)
        common = builder.and_(*(builder.bitcast(value, bits) for value in values))
        return builder.bitcast(common, values[0].type)

    return a(a, a), generate


@jd.numba_helper
def _covered(positions: int, taps: int, size: int, setting: tuple[int, int, int]) -> np.ndarray:
    """For each position of the window along an axis: the first pixel it covers, and how many."""
    stride, padding, dilation = setting
    covered = np.empty((positions, 2), np.int64)
    for position in range(positions):
        start = position * stride - padding
        skipped = max(0, -(start // dilation))
        covered[position, 0] = start + skipped * dilation
        covered[position, 1] = max(0, min(taps, -((start - size) // dilation)) - skipped)
    return covered


@jd.numba_helper
def _geometry(
    image: Ints, pooled: Ints, size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> tuple[np.ndarray, np.ndarray]:
    rows = _covered(pooled[-3], size[0], image[-3], axis_setting(0, stride, padding, dilation))
    columns = _covered(pooled[-2], size[-1], image[-2], axis_setting(1, stride, padding, dilation))
    return rows, columns


def forward(block_rows: int, block_columns: int, is_narrow: bool) -> Callable[..., None]:
    """The kernel that takes a window in unrolled blocks of so many pixels.

    Seeing a value twice does not change a maximum. So a block that hangs over the window's edge
    repeats its last pixels, and the last vector of channels overlaps the one before it. Only a
    pixel that is narrower than a vector needs a mask.
    """

    @jd.numba_helper(inline=True)
    def window_maximum(input: np.ndarray, corner: int, counts: Ints, steps: Ints, mask: Any) -> Any:
        # As `jnp.maximum`, but three times as fast: the processor's maximum, with NaN and the sign
        # of zero followed on the side.
        best = nan = splat(input, -np.inf)
        zero = splat(input, -0.0)
        row = column = 0
        # One loop, since LLVM would unroll an inner one for counts that it never has.
        while row < counts[0] and column < counts[1]:
            for i in range(block_rows):
                line = corner + min(row + i, counts[0] - 1) * steps[0]
                for j in range(block_columns):
                    value = load_masked(
                        input, line + min(column + j, counts[1] - 1) * steps[1], mask
                    )
                    best, zero = where(value > best, value, best), _common_bits(zero, value)
                    nan = where(value != value, value, nan)
            column += block_columns
            if column >= counts[1]:
                row, column = row + block_rows, 0
        return where(nan != nan, nan, where(best == 0, zero, best))

    def kernel(
        task: int,
        n_tasks: int,
        input: np.ndarray,
        kernel_size: Ints,
        stride: Ints | None,
        padding: Ints,
        dilation: Ints,
        ceil_mode: bool,
        out: np.ndarray,
    ) -> None:
        steps = kernel_size if stride is None else stride
        use_huge_pages(out)
        rows, columns = _geometry(input.shape, out.shape, kernel_size, steps, padding, dilation)
        height, width, channels = input.shape[-3:]
        spacing = dilation[0] * width * channels, dilation[-1] * channels
        fresh = min(steps[0], kernel_size[0]) * min(steps[-1], kernel_size[-1])
        mask = first_lanes(input, channels if is_narrow else lanes(input))
        last_vector = max(channels - lanes(input), 0)
        first, last = share(task, n_tasks, out.size // max(len(columns) * channels, 1))
        for pooled_row in range(first, last):
            image, row = divmod(pooled_row, len(rows))
            top, n_rows = image * height + rows[row, 0], rows[row, 1]
            next_read = (top + n_rows) * width * channels
            for column in range(len(columns)):
                corner = (top * width + columns[column, 0]) * channels
                counts = n_rows, columns[column, 1]
                pixel = (pooled_row * len(columns) + column) * channels
                for start in range(0, channels, lanes(input)):
                    next_read = read_ahead(input, next_read, fresh)
                    channel = min(start, last_vector)
                    best = window_maximum(input, corner + channel, counts, spacing, mask)
                    store_masked(out, pixel + channel, best, mask)

    return kernel


def backward(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    input: np.ndarray,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    out: np.ndarray,
) -> None:
    """Windows overlap, so a task owns rows of `out`, and visits every window that touches them."""
    use_huge_pages(out)
    rows, columns = _geometry(input.shape, grad.shape, kernel_size, stride, padding, dilation)
    height, width, channels = input.shape[-3:]
    line, flat = width * channels, out.reshape(out.size)
    fresh = min(stride[0], kernel_size[0]) * min(stride[-1], kernel_size[-1])
    taps = np.empty(min(kernel_size[0], height) * min(kernel_size[-1], width), np.int64)
    first, last = share(task, n_tasks, out.size // max(line, 1))
    if first == last:
        return
    zeroed, winners = first, np.empty(lanes(input), input.dtype)
    for pooled_row in range(first // height * len(rows), ((last - 1) // height + 1) * len(rows)):
        image, row = divmod(pooled_row, len(rows))
        top, n_rows = image * height + rows[row, 0], rows[row, 1]
        bottom = top + (n_rows - 1) * dilation[0] + 1
        if not n_rows or bottom <= first or top >= last:
            continue
        # Rows are zeroed just before their first use, so that they are still in cache.
        if zeroed < min(bottom, last):
            flat[zeroed * line : min(bottom, last) * line] = 0
            zeroed = min(bottom, last)
        next_read, listed = bottom * line, -1
        for column in range(len(columns)):
            corner, n_columns = top * line + columns[column, 0] * channels, columns[column, 1]
            if not n_columns:
                continue
            if n_columns != listed:
                listed = n_columns
                for i in range(n_rows):
                    for j in range(n_columns):
                        taps[i * listed + j] = i * dilation[0] * line + j * dilation[-1] * channels
            pixel = (pooled_row * len(columns) + column) * channels
            for channel in range(0, channels, lanes(input)):
                read_ahead(out, next_read, fresh)
                next_read = read_ahead(input, next_read, fresh)
                mask = first_lanes(input, channels - channel)
                zero = splat(input, 0)
                best, winner, last_nan, number = splat(input, -np.inf), zero, zero - 1, zero
                for tap in range(n_rows * n_columns):
                    value = load_masked(input, corner + channel + taps[tap], mask)
                    winner = where(value > best, number, winner)
                    best = where(best < value, value, best)
                    last_nan = where(value != value, number, last_nan)
                    number += 1
                winner = where(last_nan >= 0, last_nan, winner)
                if n_rows * n_columns > FEW_TAPS or channels < lanes(input):
                    store(winners, 0, winner)
                    for lane in range(min(lanes(input), channels - channel)):
                        at = corner + channel + lane + taps[np.uint32(winners[lane])]
                        if first * line <= at < last * line:
                            out.flat[at] += grad.flat[pixel + channel + lane]
                    continue
                cotangent, number = load_masked(grad, pixel + channel, mask), zero
                for tap in range(n_rows * n_columns):
                    at = corner + channel + taps[tap]
                    if first * line <= at < last * line:
                        part = where(winner == number, cotangent, zero)
                        store_masked(out, at, load_masked(out, at, mask) + part, mask)
                    number += 1
    flat[zeroed * line : last * line] = 0
