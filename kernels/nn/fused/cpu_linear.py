"""The Numba kernel of `nn::fused_linear`.

A task packs a group of panels that stays in the second-level cache, and passes its rows over them.
Meanwhile it fetches the next group's weights, which in a large model come from main memory.
"""

import os
from collections.abc import Sequence

import numpy as np

from jdispatch.simd import share

from ..shared.fused_tile import PANEL, PIXELS, tile
from ..shared.memory import use_huge_pages
from ..shared.panels import GROUP, aligned, multiples, pack, row_parts, upcoming

# Packing a weight costs what several rows do, so each task should have many more.
LEAST_ROWS = 384
CORES = os.cpu_count() or 1


def multiply(
    task: int, n_tasks: int, x: np.ndarray, weight: np.ndarray, affine: np.ndarray,
    residual: np.ndarray | None, transposed: bool, clip: Sequence[float], gated: bool,
    out: np.ndarray,
) -> None:  # fmt: skip
    (rows, terms), channels = x.shape, out.shape[1]
    source, weights = x.reshape(-1), weight.reshape(-1)
    addend = source[:0] if residual is None else residual.reshape(-1)
    activation = np.float32(clip[0]), np.float32(clip[1]), gated
    if task == 0:
        use_huge_pages(out)
    parts = row_parts(n_tasks, rows, LEAST_ROWS)
    shares, panels, size = n_tasks // parts, -(-channels // PANEL), (terms + 4) * PANEL
    top, bottom = share(task // shares, parts, -(-rows // PIXELS))
    begin, end = share(task % shares, shares, panels)
    group = max(GROUP // size, 1)
    packed, offsets, starts = aligned(group * size), multiples(terms, 1), multiples(PIXELS, 1)
    for first in range(begin, end, group):
        last = min(first + group, end)
        for panel in range(first, last):
            pack(packed[(panel - first) * size :], weights, transposed, affine, panel * PANEL)
        # Each core takes the next task that is free.
        following = last if last < end else share((task + CORES) % shares, shares, panels)[0]
        for block in range(top, bottom):
            row = block * PIXELS
            for i in range(PIXELS):
                starts[i] = min(row + i, rows - 1) * terms
            for panel in range(first, last):
                later = (following + panel - first) * PANEL
                ahead = upcoming(weights, transposed, channels, later, block - top)
                tile(
                    source, starts, 0, offsets, packed[(panel - first) * size :], False,
                    activation, addend, ahead, out, row * channels + panel * PANEL, channels,
                    rows - row, min(PANEL, channels - panel * PANEL), 0, terms,
                )  # fmt: skip
