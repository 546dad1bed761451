"""The weight gradient by the transpose of Winograd's method, which `cpu_blocks` explains.

For each term, a matrix adds up the mixed pixels times the gradient of the term's sum over all
blocks. At the end each tap gets its share of these matrices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    aligned_empty,
    any_lane,
    fma,
    load,
    load_first,
    never_inline,
    share,
    splat,
    store,
    store_first,
)

from ..shared.products import LONGEST, ZERO, Shape, multiply
from ..shared.tile import PANEL
from .cpu_blocks import (
    MIXED,
    MOST_TAPS,
    SIDE,
    SUMS,
    TARGET_STEP,
    Phase,
    count_phases,
    list_terms,
    mix_pixels,
    phase_of,
    results_at,
    scratch_size,
    stretch_at,
)
from .cpu_winograd import held_filters, plan_runs

# A run has so many blocks at least, for each time that the terms' matrices are read and written.
LEAST_RUN = np.int64(64)


@jd.numba_helper(inline=True, borrows=True)
def _store_both(sums: np.ndarray, at: int, step: int, count: int, first: Any, second: Any) -> None:
    """Writes the gradients of those of `count` sums that go into both results."""
    if count > 2:
        store(sums, at + 2 * step, first + second)
    if count > 3:
        store(sums, at + 3 * step, first - second)


@jd.numba_helper(borrows=True)
def _unfold(sums: np.ndarray, origin: int, step: int, count: int) -> None:
    never_inline()
    for at in range(origin, origin + step * (count > 2), LANES):
        _store_both(sums, at, step, count, load(sums, at), load(sums, at + step))


@jd.numba_helper(borrows=True)
def _spread(axes: np.ndarray, out: Any, grad: np.ndarray, blocks: Any, filters: Any) -> None:
    """Writes the gradients of the sums. `out` has the steps between them, and between panels."""
    never_inline()
    (sums, step, panel_step), (block, stop), (first, width) = out, blocks, filters
    across, side, source_step = axes[2, SUMS], axes[2, SIDE], axes[2, TARGET_STEP]
    row_step = across * step
    plane_step = axes[1, SUMS] * row_step
    while block < stop:
        stretch = stretch_at(axes, block, stop)
        for corner in range(axes[0, SIDE] * axes[1, SIDE]):
            plane, row = divmod(corner, axes[1, SIDE])
            at, left = results_at(axes, stretch, plane, row)
            to = plane * plane_step + row * row_step + (block - blocks[0]) * PANEL
            at, end, lane = at + first, to + stretch[4] * PANEL, 0
            while to < end:
                lanes, place = width - lane, to + lane // PANEL * panel_step + lane % PANEL
                a = load_first(grad, at + lane, lanes * (left > 0), 0)
                store(sums, place, a)
                if side == 2:
                    b = load_first(grad, at + source_step + lane, lanes * (left > 1), 0)
                    store(sums, place + step, b)
                    _store_both(sums, place, step, across, a, b)
                lane += LANES
                if lane >= width:
                    at, to, left, lane = at + side * source_step, to + PANEL, left - side, 0
        block += stretch[4]
    for plane in range(axes[0, SIDE]):
        _unfold(sums, plane * plane_step, row_step, axes[1, SUMS])
    _unfold(sums, ZERO, plane_step, axes[0, SUMS])


@jd.numba_helper
def _by_tap(listed: Any, n_taps: int) -> tuple[np.ndarray, np.ndarray]:
    """For each tap the terms that it has a share in, and then their number; and those shares."""
    terms, taps, shares = listed
    own, parts = np.empty((n_taps, MIXED + 1), np.int64), np.empty((n_taps, MIXED), np.float32)
    for tap in range(n_taps):
        own[tap, MIXED] = 0
    term = i = 0
    while term < len(terms):
        tap = taps[term, i]
        found = own[tap, MIXED]
        own[tap, found], parts[tap, found], own[tap, MIXED] = term, shares[term, i], found + 1
        term, i = (term + 1, 0) if i + 1 == terms[term, 1] else (term, i + 1)
    return own, parts


@jd.numba_helper(borrows=True)
def _add_to_taps(dweight: np.ndarray, sizes: Any, source: Any, filters: Any, by_tap: Any) -> bool:
    """Whether all is finite. `source` has the matrices, and the steps between them and rows."""
    never_inline()
    (n_taps, channels, total), (matrices, step, pitch), (first, width) = sizes[:3], source, filters
    (terms, shares), flaw = by_tap, splat(dweight, 0)
    for channel in range(channels):
        for tap in range(n_taps):
            to, lane = (tap * channels + channel) * total + first, ZERO
            while lane < width and terms[tap, MIXED]:
                y, count, i = splat(dweight, 0), width - lane, 0
                while i < terms[tap, MIXED]:
                    at = terms[tap, i] * step + channel * pitch + lane
                    y, i = fma(load_first(matrices, at, count, 0), shares[tap, i], y), i + 1
                store_first(dweight, to + lane, count, y + load_first(dweight, to + lane, count, 0))
                flaw, lane = fma(y, 0, flaw), lane + LANES
    return not any_lane(flaw != 0)


@jd.numba_helper
def _sum_phase(p: Phase, arrays: Any, sizes: Any, blocks: Any, panels: Any) -> bool:
    """Adds the part of a range of `blocks` to a range of `panels`. Says whether it is finite."""
    never_inline()
    (grad, x, out), (taps, depth, _, inner), (start, stop) = arrays, sizes, blocks
    listed, most_panels = list_terms(p), min(-(-inner // PANEL), panels[1] - panels[0])
    held, most = plan_runs(p, depth, stop - start, most_panels, LEAST_RUN)
    # An extra vector keeps rows and matrices out of each other's cache sets.
    pitch, wide = depth + LANES * (depth % 64 == 0), held * PANEL
    steps = most * pitch | LANES, most * wide | LANES, depth * wide | LANES
    mixed, sums = aligned_empty(p.terms * steps[0], out), aligned_empty(p.sums * steps[1], out)
    matrices = aligned_empty(p.terms * steps[2], out)
    scratch, by_tap = aligned_empty(scratch_size(p, most, depth), out), _by_tap(listed, taps)
    unit, is_finite, mixed_group = panels[0], True, -1
    while unit < panels[1]:
        group, count, own = held_filters(unit, panels[1], held, inner)
        for first in range(start, stop, most):
            run = first, min(first + most, stop)
            if mixed_group != group or stop - start > most:
                mix_pixels(p, (mixed, steps[0], pitch), (x, group * depth), run, depth, scratch)
                mixed_group = group
            _spread(p.axes, (sums, steps[1], most * PANEL), grad, run, own)
            shape = Shape(depth, own[1], 1, run[1] - first, LONGEST, (1, wide))
            for term in range(p.terms):
                multiply(
                    (matrices, term * steps[2]), (mixed, term * steps[0], pitch),
                    (sums, listed[0][term, 0] * steps[1], PANEL, most * PANEL), None, None, shape,
                    first > start, None, None,
                )  # fmt: skip
        is_finite &= _add_to_taps(out, sizes, (matrices, steps[2], wide), own, by_tap)
        unit += count
    return is_finite


@jd.numba_helper(borrows=True)
def _clear(dweight: np.ndarray, sizes: Any, panels: Any) -> None:
    never_inline()
    filters, inner = sizes[2:]
    in_group = -(-inner // PANEL)
    first = panels[0] // in_group * inner + panels[0] % in_group * PANEL
    last = panels[1] // in_group * inner + panels[1] % in_group * PANEL
    for row in range(0, len(dweight), filters):
        for at in range(first, last, LANES):
            store_first(dweight, row + at, last - at, splat(dweight, 0))


def weight_gradient(by_pixels: bool) -> Callable[..., None]:
    """Tasks share the blocks and have a result each, or share the filters of one result."""

    def kernel(
        task: int, n_tasks: int, grad: np.ndarray, input: np.ndarray, kernel_size: Any, stride: Any,
        padding: Any, dilation: Any, input_dilation: Any, groups: int, channels_first: bool,
        dweight: np.ndarray,
    ) -> None:  # fmt: skip
        settings, filters = (kernel_size, stride, padding, dilation, input_dilation), grad.shape[4]
        arrays, depth = (grad.reshape(-1), input.reshape(-1), dweight.reshape(-1)), dweight.shape[3]
        sizes = dweight.size // (depth * filters), depth, filters, filters // groups
        part, parts = (task, n_tasks) if by_pixels else (ZERO, ZERO + 1)
        panels = share(task - part, n_tasks // parts, groups * -(-sizes[3] // PANEL))
        number, longest = ZERO, MOST_TAPS
        while number < count_phases(settings) and panels[0] < panels[1]:
            if not number:
                _clear(arrays[2], sizes, panels)
            p = phase_of(number, (input.shape, grad.shape), settings, longest)
            blocks, number = share(part, parts, p.blocks), number + 1
            is_finite = blocks[0] == blocks[1] or _sum_phase(p, arrays, sizes, blocks, panels)
            if not is_finite and longest > 1:
                number, longest = ZERO, ZERO + 1

    return kernel
