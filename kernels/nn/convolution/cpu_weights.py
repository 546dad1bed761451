"""The Numba kernels of `nn::conv3d_weight_backward`.

They are the forward pass with rows and terms exchanged: a tile's rows are taps and channels, and
its terms are pixels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import aligned_empty, share

from ..shared.products import Shape, copy_row, multiply_lanes, multiply_listed
from ..shared.regions import FOLDED, list_positions, list_taps, own, select
from ..shared.tile import PANEL
from .cpu_direct import Plan, plan

# A panel of so many pixels' gradients stays in the first-level cache.
DENSE_PIXELS = 128
# So do the rows of the image under so many gradients, of so many pixels at most.
LANEWISE_NUMBERS, LANEWISE_PIXELS = 1536, 64
# Running sums move to float64 after so many additions, so that long sums stay accurate.
ADDITIONS = 32


@jd.numba_helper
def sum_dense(
    p: Plan, pixels: tuple[int, int], panels: tuple[int, int], grad: np.ndarray, x: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Adds to `out`, for a share of the `pixels` and of the `panels`. Each is (number, count)."""
    region = p.region
    begin, end = share(panels[0], panels[1], p.groups * p.panels)
    packed = aligned_empty(DENSE_PIXELS * PANEL, out)
    rows = np.empty((p.taps * p.depth, 2), np.int64)
    listed, terms = np.empty((DENSE_PIXELS, 2), np.int64), np.empty((DENSE_PIXELS, 2), np.int64)
    for number in range(p.regions.total):
        start, stop = own(pixels[0], pixels[1], number, select(region, p.regions, number), 32)
        if start >= stop:
            continue
        n_rows = list_taps(rows, region, p.depth, p.depth * p.filters, p.filters)
        for chunk in range(start, stop, DENSE_PIXELS):
            count = min(DENSE_PIXELS, stop - chunk)
            list_positions(listed, region, chunk, count)
            for unit in range(begin, end):
                group, lane = unit // p.panels, unit % p.panels * PANEL
                first, width = group * p.inner + lane, min(PANEL, p.inner - lane)
                for i in range(count):
                    terms[i, 0], terms[i, 1] = listed[i, 0], i * PANEL
                    copy_row(packed, i * PANEL, grad, listed[i, 1] + first, width)
                multiply_listed(
                    (out, first), (x, group * p.depth, 0), (packed, 0, 0, 0), rows, terms,
                    Shape(n_rows, width, count, 1, DENSE_PIXELS, (0, 0)), True, None, None,
                )  # fmt: skip


@jd.numba_helper(borrows=True)
def _flush(totals: np.ndarray, recent: np.ndarray) -> None:
    for i in range(len(recent)):
        totals[i] += recent[i]
        recent[i] = 0


@jd.numba_helper
def sum_lanewise(
    p: Plan, pixels: tuple[int, int], panels: tuple[int, int], grad: np.ndarray, x: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    """As `sum_dense`. Lanes that stand for the same channel are added up at the end."""
    size = p.taps * p.width
    recent, totals = np.zeros(size, out.dtype), np.zeros(size)
    rows, terms = np.empty((p.taps, 2), np.int64), np.empty((LANEWISE_PIXELS, 2), np.int64)
    _sum_groups(p, pixels, panels, (grad, x, out), (recent, totals, rows, terms))


@jd.numba_helper(borrows=True)
def _sum_groups(
    p: Plan, pixels: tuple[int, int], panels: tuple[int, int], arrays: Any, scratch: Any
) -> None:
    (grad, x, out), (recent, totals, rows, terms), region = arrays, scratch, p.region
    most = min(max(LANEWISE_NUMBERS // p.width, 16), LANEWISE_PIXELS)
    for group in range(*share(panels[0], panels[1], p.groups)):
        additions = 0
        for number in range(p.regions.total):
            start, stop = own(pixels[0], pixels[1], number, select(region, p.regions, number), 8)
            n_rows = list_taps(rows, region, 1, p.width, 0)
            for chunk in range(start, stop, most):
                count = min(most, stop - chunk)
                list_positions(terms, region, chunk, count)
                multiply_lanes(
                    (recent, 0), (x, group * p.source_group, 0),
                    (grad, group * p.target_group, 0, PANEL), rows, terms,
                    Shape(n_rows, region[3, FOLDED] * p.inner, count, 1, count, (0, 0)), True,
                    None, None,
                )  # fmt: skip
                additions += 1
                if not additions % ADDITIONS:
                    _flush(totals, recent)
        _flush(totals, recent)
        for tap in range(p.taps):
            for channel in range(p.inner):
                total = 0.0
                for at in range(tap * p.width + channel, (tap + 1) * p.width, p.inner):
                    total, totals[at] = total + totals[at], 0
                out[tap * p.filters + group * p.inner + channel] = total


def weight_gradient(lanewise: bool, by_pixels: bool) -> Callable[..., None]:
    """Tasks share the pixels and have a result each, or share the filters of one result."""
    add_up = sum_lanewise if lanewise else sum_dense

    def kernel(
        task: int, n_tasks: int, grad: np.ndarray, input: np.ndarray, kernel_size: Any, stride: Any,
        padding: Any, dilation: Any, input_dilation: Any, groups: int, channels_first: bool,
        dweight: np.ndarray,
    ) -> None:  # fmt: skip
        settings = kernel_size, stride, padding, dilation, input_dilation
        p = plan(grad, (input.shape, grad.shape), settings, groups, channels_first, lanewise)
        pixels, panels = ((task, n_tasks), (0, 1)) if by_pixels else ((0, 1), (task, n_tasks))
        add_up(p, pixels, panels, grad.reshape(-1), input.reshape(-1), dweight.reshape(-1))

    return kernel
