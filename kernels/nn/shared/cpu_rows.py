"""What the Numba kernels over a last axis share."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import LANES, load_first, max_lane, splat, where

# Sums of sums stay accurate: so many elements of a row are added up apart.
RUN = 1024


@jd.numba_helper(inline=True, borrows=True)
def peak_of(logits: np.ndarray, start: int, n: int) -> Any:
    """The greatest of `n` numbers, NaN aside."""
    peaks = splat(logits, -np.inf)
    for j in range(0, n, LANES):
        part = load_first(logits, start + j, n - j, -np.inf)
        peaks = where(part > peaks, part, peaks)
    return max_lane(peaks)
