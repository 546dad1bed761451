"""Convolution by Winograd's method, which `cpu_blocks` explains.

A task mixes the taps of as many filters as it can hold. Then, for each run of blocks, it mixes the
pixels, multiplies a matrix for each sum, and folds the sums into results.
"""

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
    transpose,
)

from ..shared.products import (
    LONGEST,
    ZERO,
    Shape,
    copy_row,
    finish_at,
    multiply,
    row_parts,
)
from ..shared.regions import Settings
from ..shared.tile import PANEL, ROWS
from .cpu_blocks import (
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

# Mixing a panel's taps costs what ten blocks do, so a task should have many more.
LEAST_BLOCKS = 96
# A task holds up to this many mixed taps.
HELD = 1 << 19
# The mixed pixels and the sums of a run have about this many numbers, to stay in the cache.
RUN = 1 << 16
# But a run has so many blocks at least, for each time that the mixed taps are read.
LEAST_RUN = np.int64(24)


@jd.numba_helper(borrows=True)
def _mix_taps(
    out: Any, source: Any, sizes: Any, filters: Any, listed: Any, scratch: np.ndarray
) -> None:
    """Makes the panels of each term, for `filters`, which is the first one and their number.

    `out` is an array and the step between terms, and `source` the weights and whether their filters
    come first. `sizes` starts with the numbers of taps, of a filter's channels and of all filters.
    """
    never_inline()
    (factors, step), (weights, filters_first), (terms, taps, shares) = out, source, listed
    (n_taps, channels, total), panel, start = sizes[:3], 0, 0
    pitch = n_taps * PANEL
    while panel < filters[1]:
        first, width = filters[0] + panel, min(filters[1] - panel, PANEL)
        if filters_first:
            matrix = weights, (first * channels + start) * n_taps, channels * n_taps
            transpose((scratch, ZERO, PANEL), matrix, width, LANES * n_taps)
        else:
            for row in range(LANES * n_taps):
                tap, i = row // LANES, row % LANES
                at = (tap * channels + start + i) * total + first
                copy_row(scratch, i * pitch + tap * PANEL, weights, at, width)
        for number in range(len(terms) * PANEL // 4):  # Four channels and a vector at a time.
            term, place = number // (PANEL // 4), number % (PANEL // 4) * LANES
            channel, lane, i = place // PANEL * 4, place % PANEL, 0
            a = b = c = d = splat(factors, 0)
            while i < terms[term, 1]:
                at, part = channel * pitch + taps[term, i] * PANEL + lane, shares[term, i]
                a = fma(load(scratch, at), part, a)
                b = fma(load(scratch, at + pitch), part, b)
                c = fma(load(scratch, at + 2 * pitch), part, c)
                d = fma(load(scratch, at + 3 * pitch), part, d)
                i += 1
            at = term * step + panel * channels + (start + channel) * PANEL + lane
            store(factors, at, a)
            store(factors, at + PANEL, b)
            store(factors, at + 2 * PANEL, c)
            store(factors, at + 3 * PANEL, d)
        if start == channels - LANES:
            panel, start = panel + PANEL, 0
        else:
            start = min(start + LANES, channels - LANES)


@jd.numba_helper(inline=True, borrows=True)
def _results(sums: np.ndarray, at: int, step: int, count: int, lanes: int) -> tuple[Any, Any]:
    """The two results of `count` sums. With one sum, the second is not to be used."""
    first = load_first(sums, at, lanes, 0)
    if count == 1:
        return first, first
    second = load_first(sums, at + step, lanes, 0)
    if count > 2:
        both = load_first(sums, at + 2 * step, lanes, 0)
        first, second = first + both, second + both
    if count > 3:
        apart = load_first(sums, at + 3 * step, lanes, 0)
        first, second = first + apart, second - apart
    return first, second


@jd.numba_helper(borrows=True)
def _fold(sums: np.ndarray, origin: int, step: int, count: int) -> None:
    """Puts the results in place of the first two of `count` sums, which have `step` numbers."""
    never_inline()
    for at in range(origin, origin + step * (count > 2), LANES):
        first, second = _results(sums, at, step, count, ZERO + LANES)
        store(sums, at, first)
        store(sums, at + step, second)


@jd.numba_helper(borrows=True)
def _write_results(
    axes: np.ndarray, out: np.ndarray, source: Any, blocks: Any, filters: Any, ending: Any
) -> bool:
    """Whether all are finite. `source` has the sums, and the steps between them and their rows."""
    never_inline()
    (sums, step, pitch), (block, stop), (first, width) = source, blocks, filters
    across, target_step, flaw = axes[2, SUMS], axes[2, TARGET_STEP], splat(sums, 0)
    row_step, side = across * step, axes[2, SIDE]
    plane_step = axes[1, SUMS] * row_step
    _fold(sums, ZERO, plane_step, axes[0, SUMS])
    for plane in range(axes[0, SIDE]):
        _fold(sums, plane * plane_step, row_step, axes[1, SUMS])
    while block < stop:
        stretch = stretch_at(axes, block, stop)
        for corner in range(axes[0, SIDE] * axes[1, SIDE]):
            plane, row = divmod(corner, axes[1, SIDE])
            to, left = results_at(axes, stretch, plane, row)
            at, to, lane = (
                plane * plane_step + row * row_step + (block - blocks[0]) * pitch,
                to + first,
                0,
            )
            while left > 0:
                lanes = width - lane
                a, b = _results(sums, at + lane, step, across, lanes)
                flaw = fma(a + b, 0, flaw)
                finish_at(out, to + lane, lanes, a, ending, first + lane)
                if min(left, side) == 2:
                    finish_at(out, to + target_step + lane, lanes, b, ending, first + lane)
                lane += LANES
                if lane >= width:
                    at, to, left, lane = at + pitch, to + side * target_step, left - side, 0
        block += stretch[4]
    return not any_lane(flaw != 0)


@jd.numba_helper
def _runs_by_sum(terms: np.ndarray, steps: Any) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of each term's two matrices, ordered by sum, and where each sum's start."""
    runs, starts = np.empty((len(terms), 2), np.int64), np.empty((len(terms) + 1, 1), np.int64)
    found = each = 0
    while found < len(terms):
        starts[each, 0], term = found, 0
        while term < len(terms):
            if terms[term, 0] == each:
                runs[found, 0], runs[found, 1], found = term * steps[0], term * steps[1], found + 1
            term += 1
        each += 1
    starts[each, 0] = found
    return runs, starts


@jd.numba_helper(borrows=True)
def plan_runs(p: Phase, depth: int, blocks: int, panels: int, least: int) -> tuple[int, int]:
    """How many of the `panels` to hold at a time, and how many of the `blocks` make a run."""
    held = min(max(HELD // (p.terms * depth * PANEL), 1), panels)
    wanted = max(RUN // (p.terms * depth + p.sums * held * PANEL), least)
    if blocks < LEAST_BLOCKS and p.terms * depth * PANEL * held > RUN:
        # The pixels are mixed once. With as many filters as blocks, the least is read again.
        held, wanted = min(-(-blocks // PANEL), held), blocks
    return held, -(-blocks // (max(blocks // wanted, 1) * ROWS)) * ROWS


@jd.numba_helper(inline=True, borrows=True)
def held_filters(unit: int, stop: int, held: int, inner: int) -> tuple[int, int, tuple[int, int]]:
    """For up to `held` panels from number `unit` on: their group, their number, their filters."""
    in_group = -(-inner // PANEL)
    group, panel = divmod(unit, in_group)
    count = min(held, in_group - panel, stop - unit)
    return group, count, (group * inner + panel * PANEL, min(count * PANEL, inner - panel * PANEL))


@jd.numba_helper
def _convolve_phase(
    p: Phase, arrays: Any, sizes: Any, blocks: Any, panels: Any, filters_first: bool, ending: Any
) -> bool:
    """Computes a range of `blocks` and one of `panels`, and says whether all came out finite."""
    never_inline()
    (x, weights, out), (taps, depth, filters, inner), (start, stop) = arrays, sizes, blocks
    listed, size, most_panels = list_terms(p), depth * PANEL, -(-inner // PANEL)
    most_panels = min(most_panels, panels[1] - panels[0])
    held, most = plan_runs(p, depth, stop - start, most_panels, LEAST_RUN)
    # An extra vector keeps rows and matrices out of each other's cache sets.
    pitches = depth + LANES * (depth % 256 == 0), -(-min(held * PANEL, inner) // LANES) * LANES
    steps = most * pitches[0] | LANES, held * size | LANES, most * pitches[1] | LANES
    mixed, factors = aligned_empty(p.terms * steps[0], out), aligned_empty(p.terms * steps[1], out)
    sums = aligned_empty(p.sums * steps[2], out)
    scratch = aligned_empty(max(scratch_size(p, most, depth), LANES * taps * PANEL), out)
    runs, starts = _runs_by_sum(listed[0], steps)
    unit, is_finite, mixed_group = panels[0], True, -1
    while unit < panels[1]:
        group, count, own = held_filters(unit, panels[1], held, inner)
        _mix_taps((factors, steps[1]), (weights, filters_first), sizes, own, listed, scratch)
        unit += count
        # The next weights are fetched during the products.
        lines, later = (unit < panels[1]) * count * taps * size // LANES, own[0] + own[1]
        ahead = later, filters, taps * depth
        ahead, fetched = (later * taps * depth, LANES, lines) if filters_first else ahead, ZERO
        for first in range(start, stop, most):
            run = first, min(first + most, stop)
            if mixed_group != group or stop - start > most:
                source, mixed_group = (x, group * depth), group
                mix_pixels(p, (mixed, steps[0], pitches[0]), source, run, depth, scratch)
            for each in range(p.sums):
                low, high = starts[each, 0], starts[each + 1, 0]
                fetched = multiply(
                    (sums, each * steps[2]), (mixed, ZERO, 1), (factors, ZERO, PANEL, size), None,
                    runs[low:], Shape(run[1] - first, own[1], high - low, depth, LONGEST, pitches),
                    False, None, (weights, ahead[0], ahead[1], ahead[2], lines, fetched),
                )  # fmt: skip
            is_finite &= _write_results(p.axes, out, (sums, steps[2], pitches[1]), run, own, ending)
    return is_finite


@jd.numba_helper
def convolve(
    task: int, n_tasks: int, x: np.ndarray, weights: np.ndarray, out: np.ndarray, shapes: Any,
    settings: Settings, layout: tuple[int, bool, bool], ending: Any,
) -> None:  # fmt: skip
    """Takes the arguments of `cpu_direct`'s functions."""
    (groups, _, filters_first), size, filters = layout, settings[0], shapes[1][4]
    sizes = size[0] * size[1] * size[2], shapes[0][4] // groups, filters, filters // groups
    number, longest, arrays = ZERO, MOST_TAPS, (x, weights, out)
    while number < count_phases(settings):
        p = phase_of(number, shapes, settings, longest)
        parts = row_parts(n_tasks, p.blocks, LEAST_BLOCKS)
        shares = n_tasks // parts
        blocks = share(task // shares, parts, p.blocks)
        panels = share(task % shares, shares, groups * -(-sizes[3] // PANEL))
        is_done = blocks[0] == blocks[1] or panels[0] == panels[1]
        is_done = is_done or _convolve_phase(
            p, arrays, sizes, blocks, panels, filters_first, ending
        )
        if is_done or longest == 1:
            number, longest = number + 1, MOST_TAPS
        else:
            longest = ZERO + 1
