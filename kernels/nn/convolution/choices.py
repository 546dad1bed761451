"""Which CPU kernel suits a convolution, and into how many tasks its work is cut."""

import math
import os

from jdispatch.simd import LANES, task_count

from ...windows import Window
from ..shared.tile import PANEL
from .traced import Convolution

# With fewer multiplications XLA is as fast, and can fuse.
_LEAST_PRODUCTS = 1 << 10
# The CPU kernels multiply these settings with sizes, which must not overflow.
_MOST_SETTING = 1 << 20
# Channels-first images with shorter rows are transposed, so that channels can fill the lanes.
LONG_ROW = 48
STRIP_WIDTHS = range(2, 8)
CORES = os.cpu_count() or 1


def fits_tiles(c: Convolution) -> bool:
    """Whether the CPU kernels can take these sizes as they are laid out."""
    w = c.window
    settings = (*w.stride, *w.dilation, *w.input_dilation, *map(abs, w.flat_padding))
    long_rows = w.output[2] >= LONG_ROW and w.stride[2] == 1 == w.input_dilation[2]
    return bool(
        max(settings) <= _MOST_SETTING
        and 0 not in w.image
        and c.pixels * c.weights > 0
        and (not c.channels_first or (c.is_lanewise and long_rows))
    )


def suits_tiles(c: Convolution) -> bool:
    return fits_tiles(c) and bool(c.products >= _LEAST_PRODUCTS // (8 if c.is_lanewise else 1))


def has_few_filters(c: Convolution) -> bool:
    """Whether the channels fill a vector far better than the filters do."""
    return bool(c.groups == 1 and c.filters <= 4 and c.channels >= LANES)


def suits_strips(c: Convolution) -> bool:
    w = c.window
    is_dense = {w.stride[2], w.dilation[2], *w.input_dilation} == {1} and w.size[2] in STRIP_WIDTHS
    is_depthwise = c.is_lanewise and not c.channels_first and c.channels >= LANES
    # The channels are added up one vector after the other, so they must not be too many.
    is_summed = has_few_filters(c) and c.channels % LANES == 0 and c.channels <= 1024
    return bool(is_dense and (is_depthwise or is_summed) and suits_tiles(c))


def suits_planes(c: Convolution) -> bool:
    w = c.window
    is_flat = (w.size[0], w.padding[0]) == (1, (0, 0)) and {*w.stride, *w.input_dilation} == {1}
    # A patch is several times as large as the window.
    is_roomy = w.output[2] >= LANES and math.prod(w.extent) <= 1 << 16
    # It multiplies the padding too, which `depthwise_conv2d` promises not to do.
    is_bare = c.channels == 1 and max(w.flat_padding) <= 0
    lies_in_planes = c.is_lanewise and (c.channels_first or is_bare)
    return bool(lies_in_planes and is_flat and is_roomy and suits_tiles(c))


def _winograd_terms(w: Window) -> tuple[int, int]:
    """The terms of all blocks of one image, and those of one block of each phase."""
    work = terms = 1
    axes = zip(w.size, w.stride, w.dilation, w.input_dilation, w.output)
    for size, stride, dilation, apart, output in axes:
        results, all_blocks, one_block = -(-output // (dilation * apart)), 0, 0
        for reach in (len(range(phase, size, apart)) for phase in range(apart)):
            side = 1 + (results > 1 and reach > stride)
            taps = (len(range(start, reach, stride)) for start in range(min(stride, reach)))
            count = sum(n + (side - 1) * -(-n // 3) for n in taps)
            all_blocks, one_block = all_blocks + count * -(-results // side), one_block + count
        work, terms = work * dilation * all_blocks, terms * dilation * one_block
    return work, terms


def suits_winograd(c: Convolution) -> bool:
    """Whether `cpu_blocks` can cut it up, and that saves a tenth of the time."""
    w, inner = c.window, c.filters // c.groups
    is_plain = all(sorted(three)[1] == 1 for three in zip(w.stride, w.dilation, w.input_dilation))
    has_taps = all(size >= apart for size, apart in zip(w.size, w.input_dilation))
    is_wide = c.depth >= LANES and inner > 4 and w.taps <= 256 and w.stride[2] <= w.size[2]
    if not (is_plain and has_taps and is_wide and suits_tiles(c)):
        return False
    # Costs count in multiplications. Each number that is mixed or folded costs a few.
    work, terms = _winograd_terms(w)
    cost = math.prod(c.batch) * work * (1 + 5 / max(inner, 8) + 5 / c.depth) + 8 * terms
    phases = math.prod((*w.dilation, *w.input_dilation))
    return bool(cost * c.depth * c.filters + ((3 + phases) << 18) < 0.9 * c.products)


def is_repeated(c: Convolution) -> bool:
    """Whether each channel has a few filters, too few to fill a tile."""
    return bool(c.depth == 1 and 1 < c.groups < c.filters < 8 * c.groups)


def method_of(kernel: str, c: Convolution) -> str:
    """The one of `cpu.METHODS` that a forward kernel is compiled with."""
    if kernel == "tiles":
        return "lanewise" if c.is_lanewise else "dense"
    if kernel == "strips":
        return f"{'' if c.is_lanewise else 'summed '}strips of {c.window.size[2]}"
    return kernel


def _power_of_two(count: int) -> int:
    """It divides evenly among the usual numbers of cores."""
    return 1 << count.bit_length() - 1


def forward_tasks(kernel: str, c: Convolution, for_each_core: int = 1) -> int:
    """There are few, and only long calls are cut finer.

    Each packs weights of its own, and with one for each core, a core finds the pixels that it wrote
    in the layer before in its own cache.
    """
    work = 2 * c.products + 32 * c.pixels * (c.channels + c.filters)
    work, grain = (16 * c.products, 1 << 20) if c.is_lanewise else (work, 1 << 21)
    most = (4 if work >= 1 << 28 else for_each_core) * CORES
    if kernel == "winograd":
        most = min(most, max(c.pixels // 8192, CORES))
    return _power_of_two(task_count(work, most, grain=grain))


def pixel_tasks(c: Convolution) -> int:
    """For a weight gradient whose tasks share the pixels."""
    # Each task has its own sums to clear and to add up, which takes as long as many pixels do.
    pieces = max(c.pixels // 4096, min(c.pixels // 1024, 4), 2)
    pieces = min(c.pixels // 128, 4 * pieces) if c.is_lanewise else pieces
    return _power_of_two(task_count(c.products // (2 if c.is_lanewise else 16), pieces))


def filter_tasks(c: Convolution, is_winograd: bool = False) -> int:
    """For a weight gradient whose tasks share the filters."""
    if c.is_lanewise:
        return task_count(c.products // 2, c.filters if c.channels_first else 1)
    count = task_count(c.products // 16, c.groups * -(-c.filters // c.groups // PANEL) // 2)
    # Each of Winograd's tasks mixes all the pixels, however few its filters are.
    return _power_of_two(min(count, CORES) if is_winograd else count)


def suits_filter_tasks(c: Convolution) -> bool:
    """Whether the weights are too many for each task to have its own, or lie in planes."""
    has_many = c.channels_first or (not c.is_lanewise and c.weights >= 1 << 17)
    return has_many and filter_tasks(c) >= min(pixel_tasks(c), 4)
