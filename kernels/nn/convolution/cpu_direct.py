"""Convolution in Numba, tile by tile.

Where a filter reads several channels, a tile's lanes are filters. Where each channel has its own
filter the tile is lanewise: its lanes are channels, or neighbouring pixels if channels are few.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import aligned_empty, lanes, never_inline, share

from ..shared.products import (
    CHANNELS_AT_ONCE,
    LONGEST,
    ZERO,
    Shape,
    multiply,
    multiply_lanes,
    pack,
    pack_cyclic,
    row_parts,
)
from ..shared.regions import (
    FOLDED,
    TAP_SOURCE_STEP,
    TAP_STEP,
    TAPS,
    Regions,
    Settings,
    cut,
    for_images,
    list_positions,
    list_taps,
    own,
    select,
)
from ..shared.tile import PANEL, ROWS
from .choices import CORES

Kernel = Callable[..., None]
# Panels with this many numbers in all stay in the second-level cache.
GROUP = 1 << 15
# A long sum over rows of weights is cut into slices of about so many, so that panels are short and
# many of them are read side by side.
SLICE = 512
# Packing a weight costs what several pixels do, so a task should have many more.
LEAST_PIXELS = 256
# Positions are listed so many at a time.
CHUNK = 240
# With fewer channels than this, whole vectors are made of several pixels.
FEW_CHANNELS = 32


class Plan(NamedTuple):
    """How a convolution's arrays are laid out, and how its filters fall into panels."""

    regions: Regions
    region: np.ndarray
    pixels: int
    """Of the whole batch's result."""
    taps: int
    depth: int
    """The channels that a filter reads."""
    filters: int
    groups: int
    inner: int
    """The filters of a group, whose results lie side by side."""
    width: int
    """The lanes of a group: `inner`, or a multiple where pixels are folded."""
    panels: int
    """Of one group."""
    source_group: int
    target_group: int
    """These two lie between one group and the next."""


@jd.numba_helper
def _axes(shape: Any, channels_first: bool) -> tuple[int, Any]:
    return (shape[1], shape[2:]) if channels_first else (shape[4], shape[1:4])


@jd.numba_helper
def plan(
    like: np.ndarray, shapes: Any, settings: Settings, groups: int, channels_first: bool,
    lanewise: bool,
) -> Plan:  # fmt: skip
    """`shapes` are those of the input and of the result, with five axes each."""
    never_inline()
    channels, image = _axes(shapes[0], channels_first)
    filters, output = _axes(shapes[1], channels_first)
    size, stride, _, _, spacing = settings
    area, positions = image[0] * image[1] * image[2], output[0] * output[1] * output[2]
    depth = channels // groups
    groups = 1 if lanewise and not channels_first else groups
    inner, fold = filters // groups, 1
    if lanewise and inner < FEW_CHANNELS and stride[2] == 1 == spacing[2]:
        fold = lanes(like) // math.gcd(lanes(like), inner)
    pitches, steps = (channels, filters), (depth, inner)
    if channels_first:
        pitches, steps = (1, 1), (area, positions)
    return Plan(
        cut(image, output, settings, pitches, fold),
        for_images(0, shapes[0][0], area * channels, positions * filters),
        shapes[0][0] * positions, size[0] * size[1] * size[2], depth, filters, groups, inner,
        inner * fold, -(-inner * fold // PANEL), steps[0], steps[1],
    )  # fmt: skip


@jd.numba_helper(inline=True)
def _next_weights(weights: np.ndarray, upcoming: Any, lines: int, fetched: int) -> Any:
    return weights, upcoming[0], upcoming[1], upcoming[2], lines, fetched


@jd.numba_helper(inline=True)
def _nothing(weights: np.ndarray, upcoming: Any, lines: int, fetched: int) -> None:
    return None


def _convolver(lanewise: bool) -> Kernel:
    product, ahead = (multiply_lanes, _nothing) if lanewise else (multiply, _next_weights)

    @jd.numba_helper
    def convolve(
        task: int, n_tasks: int, x: np.ndarray, weights: np.ndarray, out: np.ndarray, shapes: Any,
        settings: Settings, layout: tuple[int, bool, bool], ending: Any,
    ) -> None:  # fmt: skip
        """Takes flat arrays. `ending` is the affine maps, a residual and an activation, or empty.

        A task has a share of the panels and of the pixels. It packs as many panels as stay in the
        cache and passes its pixels over them, while it fetches the weights of the next ones.
        """
        groups, channels_first, filters_first = layout
        p = plan(out, shapes, settings, groups, channels_first, lanewise)
        region, total = p.region, p.groups * p.panels
        parts = row_parts(n_tasks, p.pixels, ROWS if lanewise else LEAST_PIXELS)
        if channels_first and total >= 4 * n_tasks:
            parts = 1
        shares = n_tasks // parts
        begin, end = share(task % shares, shares, total)
        is_sliced = p.taps == 1 and not filters_first and p.depth > 2 * SLICE and end > begin + 1
        slices = -(-p.depth // SLICE) if is_sliced else 1
        most = p.taps * -(-p.depth // slices)
        held = min(max(GROUP // (most * PANEL << is_sliced), 1), total)
        packed = aligned_empty(held * (most + 4) * PANEL, out)
        scratch = aligned_empty(CHANNELS_AT_ONCE * p.taps * PANEL, out)
        pixels, taps = np.empty((CHUNK, 2), np.int64), np.empty((p.taps, 2), np.int64)
        first, piece, by_filter = begin, ZERO, (p.filters, ZERO + 1)
        while first < end and piece < slices:
            low, high = share(piece, slices, p.depth)
            # Nothing has fetched the first weights, so those are few.
            last = first + (max(held // 4, 1) if first == begin and end - begin > held else held)
            last, terms = min(last, end), p.taps * (high - low)
            size, affine = (terms + 4) * PANEL, ending[0][: len(ending[0]) * (high == p.depth)]
            for unit in range(first, last):
                group, lane = unit // p.panels, unit % p.panels * PANEL
                at, channels = (unit - first) * size, (group * p.inner, p.inner, lane)
                if lanewise:
                    steps = (1, p.taps) if filters_first else by_filter
                    pack_cyclic(packed, at, weights, terms, steps, channels)
                else:
                    pack(
                        packed, at, weights, (p.taps, high - low, p.filters), filters_first,
                        low * p.filters + group * p.inner + lane, min(PANEL, p.inner - lane),
                        scratch,
                    )  # fmt: skip
                if len(affine):
                    pack_cyclic(packed, at + terms * PANEL, affine, ZERO + 4, by_filter, channels)
            later, row = (last, low) if last < end else (begin, high)
            if row == p.depth:  # Each core takes the next task that is free.
                later, row = share((task + CORES) % shares, shares, total)[0], 0
            later = later // p.panels * p.inner + later % p.panels * PANEL
            has_more = held < total or shares > 1 or slices > 1
            lines, fetched = has_more * held * terms * PANEL // lanes(out), ZERO
            upcoming = (row * p.filters + later, p.filters, terms)
            if filters_first:
                upcoming = (later * terms, lanes(out), lines)
            for number in range(p.regions.total):
                start, stop = own(
                    task // shares, parts, number, select(region, p.regions, number), ROWS
                )
                depth, width = high - low, region[3, FOLDED] * p.inner
                if (
                    not lanewise
                    and region[3, TAP_SOURCE_STEP] == depth * region[3, TAP_STEP] == depth
                ):
                    # The channels of a row of taps follow each other.
                    depth *= max(region[3, TAPS], 1)
                    region[3, TAPS] = min(region[3, TAPS], 1)
                n_taps = list_taps(taps, region, 1, p.depth * PANEL, 0)
                for chunk in range(start, stop, CHUNK):
                    count, unit = min(CHUNK, stop - chunk), first
                    list_positions(pixels, region, chunk, count)
                    while unit < last:
                        group, lane = unit // p.panels, unit % p.panels * PANEL
                        following = min(last, (group + 1) * p.panels)
                        columns = min((following - unit) * PANEL, width - lane)
                        fetched = product(
                            (out, group * p.target_group + lane),
                            (x, group * p.source_group + lanewise * lane + low, 1),
                            (packed, (unit - first) * size, PANEL, size), pixels, taps,
                            Shape(count, columns, n_taps, depth, LONGEST, (0, 0)), low > 0,
                            (affine, ending[1], ending[2]),
                            ahead(weights, upcoming, lines, fetched),
                        )  # fmt: skip
                        unit = following
            first, piece = (last, piece) if last < end else (begin, piece + 1)

    return convolve


convolve_dense, convolve_lanes = _convolver(False), _convolver(True)
