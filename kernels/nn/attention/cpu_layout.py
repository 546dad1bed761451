"""Where a strip of queries finds its rows, for the Numba kernels of `nn::attention`."""

from typing import NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import LANES

# The processor does not foresee reads that skip the other heads, so rows are asked for early.
ROWS_AHEAD = 8

Matrix = tuple[np.ndarray, int, int]
"""A flat array, the position of the first element, and the distance between rows."""


class Problem(NamedTuple):
    """A call's sizes, named as in the schema, and its attributes."""

    t: int
    n: int
    h: int
    s: int
    k: int
    width: int
    """`h`, rounded up to whole vectors."""
    scale: float
    is_causal: bool


class Strip(NamedTuple):
    """`size` queries of one head, from number `first` on."""

    batch: int
    head: int
    first: int
    size: int


@jd.numba_helper
def describe(query: np.ndarray, key: np.ndarray, scale: float | None, is_causal: bool) -> Problem:
    t, n, h = query.shape[-3:]
    s, k, _ = key.shape[-3:]
    factor = 1 / np.sqrt(h) if scale is None else scale
    return Problem(t, n, h, s, k, -(-h // LANES) * LANES, factor, is_causal)


@jd.numba_helper
def query_rows(array: np.ndarray, p: Problem, strip: Strip) -> Matrix:
    """The strip's part of an array that is shaped like the queries."""
    return array.ravel(), ((strip.batch * p.t + strip.first) * p.n + strip.head) * p.h, p.n * p.h


@jd.numba_helper
def key_rows(array: np.ndarray, p: Problem, strip: Strip) -> Matrix:
    """The part that the strip reads of an array that is shaped like the keys."""
    heads = array.shape[-2]
    head = strip.head // (p.n // heads)
    return array.ravel(), (strip.batch * p.s * heads + head) * p.h, heads * p.h


@jd.numba_helper
def find_plane(array: np.ndarray, shape: tuple[int, ...], strip: Strip) -> int:
    """Which `[t, s]` matrix of a bias or a mask serves the strip, for queries of `shape`."""
    heads = array.shape[-3]
    plane, step, batch = strip.head % heads, heads, strip.batch
    for axis in range(4, array.ndim + 1):
        plane += batch % shape[-axis] % array.shape[-axis] * step
        batch, step = batch // shape[-axis], step * array.shape[-axis]
    return plane
