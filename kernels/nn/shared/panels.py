"""Lays weights out as `tile` reads them, and shares out work. Importing this imports Numba."""

import numpy as np

import jdispatch as jd
from jdispatch.simd import LANES, load_first, splat, store

from .fused_tile import PANEL, RUN
from .tiles import never_inline, transpose

# A group of panels with this many numbers stays in the second-level cache.
GROUP = 1 << 15


@jd.numba_helper
def aligned(size: int) -> np.ndarray:
    memory = np.empty(size + LANES, np.float32)
    skip = -np.intp(memory.ctypes.data) // 4 % LANES
    return memory[skip : skip + size]


@jd.numba_helper
def multiples(count: int, step: int) -> np.ndarray:
    result = np.empty(count, np.intp)
    for i in range(count):
        result[i] = i * step
    return result


@jd.numba_helper
def row_parts(n_tasks: int, rows: int, least: int) -> int:
    """Into how many shares of `least` rows or more to cut. Further tasks divide the panels."""
    parts = n_tasks
    while parts > 1 and parts * least > rows:
        parts //= 2
    return parts


@jd.numba_helper(inline=True)
def zero(array: np.ndarray, start: int, stop: int) -> None:
    """May also zero the rest of the last vector."""
    for position in range(start, stop, LANES):
        store(array, position, splat(array, 0))


@jd.numba_helper
def pack(
    panel: np.ndarray, weights: np.ndarray, transposed: bool, affine: np.ndarray, first: int
) -> None:
    """A row of `panel` for each term, then for each row of `affine`, from channel `first` on.

    `weights` is flat, with a channel's terms side by side if `transposed`.
    """
    never_inline()
    channels = affine.shape[1]
    terms, width = weights.size // channels, min(PANEL, channels - first)
    if transposed:
        if width < PANEL:
            zero(panel, 0, terms * PANEL)
        transpose((panel, 0, PANEL), (weights, first * terms, terms), width, terms)
    for row in range(terms * transposed, terms + 4):
        at = (row if row < terms else row - terms) * channels + first
        for lane in range(0, PANEL, LANES):
            if row < terms:
                value = load_first(weights, at + lane, width - lane, 0)
            else:
                value = load_first(affine, at + lane, width - lane, 0)
            store(panel, row * PANEL + lane, value)


@jd.numba_helper(inline=True)
def upcoming(
    weights: np.ndarray, transposed: bool, channels: int, first: int, turn: int
) -> tuple[np.ndarray, int, int]:
    """The part of the panel from channel `first` on that the tile number `turn` fetches."""
    if turn >= RUN * PANEL // LANES:
        return weights, 0, 0
    if transposed:
        terms = weights.size // channels
        return weights, first * terms + turn * terms * LANES // RUN, LANES
    return weights, turn % RUN * channels + first + turn // RUN * LANES, RUN * channels
