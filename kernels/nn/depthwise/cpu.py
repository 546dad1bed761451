"""Numba kernels of `nn::depthwise_conv2d`, made for a window's width, stride and dilation.

With those three known, a strip of results stays in registers and each pixel is loaded once for
all the taps in a row of the window. Lanes are channels. Tasks share the rows of the whole batch,
so one image is enough for several threads.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import HAS_AVX512, first_lanes, lanes, share, splat

from ..shared.memory import read_ahead, use_huge_pages
from ..shared.strips import store_strip, strip_loader, strip_multiplier
from ..shared.window import Ints, axis_setting

Kernel = Callable[..., None]
STRIP = 8
# A convolution keeps a sum for each pixel of its strip, and AVX2's registers hold only eight.
SUMS = STRIP if HAS_AVX512 else STRIP // 2
# The weight gradient moves its running sums to float64 this often, so long sums stay accurate.
PIXELS_A_FLUSH = 1024


@jd.numba_helper
def _find_rows(
    found: np.ndarray,
    row: int,
    height: int,
    source_height: int,
    setting: tuple[int, int, int],
    transposed: bool,
) -> int:
    """Lists (row of the window, row of the source) for a target row, and returns their number.

    Rows count through the whole batch. The target is the result, or the input if `transposed`.
    """
    stride, padding, dilation = setting
    image, row = divmod(row, height)
    count = 0
    source: Any
    for tap in range(len(found)):
        source, is_hit = row * stride - padding + tap * dilation, True
        if transposed:
            # Unsigned, it compiles much faster; a negative reach still lands outside the image.
            reach = row + padding - tap * dilation
            source = np.int64(np.uint64(reach) // np.uint64(stride))
            is_hit = source * stride == reach
        if is_hit and 0 <= source < source_height:
            found[count, 0], found[count, 1] = tap, image * source_height + source
            count += 1
    return count


def _convolver(taps: int, stride: int, dilation: int, transposed: bool) -> Kernel:
    # Transposed, every strip has to meet the stride in the same phase.
    strip = -(-SUMS // stride) * stride if transposed else SUMS
    terms = collections.defaultdict(list)
    for pixel, tap in itertools.product(range(strip), range(taps)):
        if not transposed:
            terms[pixel * stride + tap * dilation].append((pixel, tap))
        elif (pixel - tap * dilation) % stride == 0:
            terms[(pixel - tap * dilation) // stride].append((pixel, tap))
    add_products = strip_multiplier(dict(terms))
    load_sums, load_weights = strip_loader(strip), strip_loader(taps)
    source_strip = strip // stride if transposed else strip * stride

    @jd.numba_helper(inline=True)
    def convolve(
        task: int,
        n_tasks: int,
        source: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray,
        down: tuple[int, int, int],
        left: int,
        target: np.ndarray,
    ) -> None:
        use_huge_pages(target)
        height, width, channels = target.shape[-3:]
        source_height, source_width = source.shape[-3:-1]
        source_row = source_width * channels
        rows = np.zeros((len(weight), 2), np.int64)
        new_rows = 1 if transposed else min(down[0], len(weight))
        first, last = share(task, n_tasks, target.size // max(width * channels, 1))
        for row in range(first, last):
            n_rows = _find_rows(rows, row, height, source_height, down, transposed)
            next_read = (rows[0 if transposed else n_rows - 1, 1] + 1) * source_row
            next_write = (row + 1) * width * channels
            source_column = left // stride if transposed else -left
            for column in range(-(left % stride) if transposed else 0, width, strip):
                for channel in range(0, channels, lanes(source)):
                    next_read = read_ahead(source, next_read, new_rows * source_strip)
                    next_write = read_ahead(target, next_write, strip)
                    mask = first_lanes(source, channels - channel)
                    sums = load_sums(bias, (channel, 0, 0, strip if bias.size else 0), mask)
                    for i in range(n_rows):
                        place = rows[i, 0] * taps * channels + channel, channels, 0, taps
                        weights = load_weights(weight, place, mask)
                        origin = rows[i, 1] * source_row + channel
                        place = origin, channels, source_column, source_width
                        sums = add_products(source, place, mask, weights, taps, sums)
                    place = row * width * channels + channel, channels, column, width
                    store_strip(target, place, mask, sums)
                source_column += source_strip

    return convolve


def forward(taps: int, column_stride: int, column_dilation: int) -> Kernel:
    convolve = _convolver(taps, column_stride, column_dilation, transposed=False)

    def kernel(
        task: int,
        n_tasks: int,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        out: np.ndarray,
    ) -> None:
        down, left = axis_setting(0, stride, padding, dilation), padding[len(padding) // 2]
        if bias is None:
            convolve(task, n_tasks, input, weight, np.empty(0, out.dtype), down, left, out)
        else:
            convolve(task, n_tasks, input, weight, bias, down, left, out)

    return kernel


def input_gradient(taps: int, column_stride: int, column_dilation: int) -> Kernel:
    convolve = _convolver(taps, column_stride, column_dilation, transposed=True)

    def kernel(
        task: int,
        n_tasks: int,
        grad: np.ndarray,
        weight: np.ndarray,
        input_size: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        out: np.ndarray,
    ) -> None:
        down, left = axis_setting(0, stride, padding, dilation), padding[len(padding) // 2]
        convolve(task, n_tasks, grad, weight, np.empty(0, out.dtype), down, left, out)

    return kernel


def weight_gradient(taps: int, column_stride: int, column_dilation: int) -> Kernel:
    terms = collections.defaultdict(list)
    for pixel, tap in itertools.product(range(STRIP), range(taps)):
        terms[pixel * column_stride + tap * column_dilation].append((tap, pixel))
    add_products = strip_multiplier(dict(terms))
    load_sums, load_grads, load_one = strip_loader(taps), strip_loader(STRIP), strip_loader(1)

    def kernel(
        task: int,
        n_tasks: int,
        grad: np.ndarray,
        input: np.ndarray,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        dweight: np.ndarray,
        dbias: np.ndarray,
    ) -> None:
        """Writes this task's part of the two sums."""
        height, width, channels = grad.shape[-3:]
        input_height, input_width = input.shape[-3:-1]
        input_row = input_width * channels
        down, left = axis_setting(0, stride, padding, dilation), padding[len(padding) // 2]
        rows = np.zeros((len(dweight), 2), np.int64)
        new_rows = min(down[0], len(dweight))
        # Both are `dweight` and then `dbias`.
        recent = np.zeros(dweight.size + channels, grad.dtype)
        totals = np.zeros(recent.size, np.float64)
        first, last = share(task, n_tasks, grad.size // max(width * channels, 1))
        pixels = 0
        for row in range(first, last):
            n_rows = _find_rows(rows, row, height, input_height, down, False)
            next_input = (rows[n_rows - 1, 1] + 1) * input_row
            next_grad = (row + 1) * width * channels
            for column in range(0, width, STRIP):
                for channel in range(0, channels, lanes(grad)):
                    next_input = read_ahead(input, next_input, new_rows * STRIP * column_stride)
                    next_grad = read_ahead(grad, next_grad, STRIP)
                    mask = first_lanes(grad, channels - channel)
                    place = row * width * channels + channel, channels, column, width
                    grads = load_grads(grad, place, mask)
                    total = splat(grad, 0)
                    for vector in grads:
                        total += vector
                    place = dweight.size + channel, 0, 0, 1
                    store_strip(recent, place, mask, (load_one(recent, place, mask)[0] + total,))
                    for i in range(n_rows):
                        own = rows[i, 0] * taps * channels + channel, channels, 0, taps
                        origin = rows[i, 1] * input_row + channel
                        place = origin, channels, column * column_stride - left, input_width
                        sums = load_sums(recent, own, mask)
                        sums = add_products(input, place, mask, grads, width - column, sums)
                        store_strip(recent, own, mask, sums)
                pixels += STRIP
                if pixels >= PIXELS_A_FLUSH:
                    pixels = 0
                    for at in range(recent.size):
                        totals[at] += recent[at]
                        recent[at] = 0
        flat = dweight.reshape(dweight.size)
        for at in range(flat.size):
            flat[at] = totals[at] + recent[at]
        for channel in range(channels):
            dbias[channel] = totals[flat.size + channel] + recent[flat.size + channel]

    return kernel
