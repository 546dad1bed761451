"""What the Numba kernels over a last axis share."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    exp,
    load_first,
    max_lane,
    prefetch,
    splat,
    store,
    sum_lanes,
    where,
)

# Sums of sums stay accurate: so many elements of a row are added up apart.
RUN = 1024


@jd.numba_helper
def exponentiate(logits: np.ndarray, start: int, n: int, out: np.ndarray | None) -> tuple[Any, Any]:
    """A row's peak and the sum of `exp(row - peak)`, whose terms go into `out`, if any.

    `out` must have room for a vector more than the row.
    """
    a = b = splat(logits, -np.inf)
    for j in range(0, n, 2 * LANES):
        u = load_first(logits, start + j, n - j, -np.inf)
        v = load_first(logits, start + j + LANES, n - j - LANES, -np.inf)
        a, b = where(u > a, u, a), where(v > b, v, b)
    peak = max_lane(where(a > b, a, b))
    total = 0.0
    for run in range(0, n, RUN):
        part = splat(logits, 0)
        for j in range(run, min(run + RUN, n), LANES):
            prefetch(logits, start + n + j)  # The next row arrives while this one is worked on.
            term = exp(load_first(logits, start + j, n - j, -np.inf) - peak)
            part += term
            if out is not None:
                store(out, j, term)
        total += sum_lanes(part)
    return peak, np.float32(total)
