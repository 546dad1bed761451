"""What the Numba kernels over a last axis share."""

import math
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import LANES, as_bits, bitcast, fma, load_first, max_lane, splat, where

# Sums of sums stay accurate: so many elements of a row are added up apart.
RUN = 1024
# Floats of this size have no fraction, and this one's low bits hold the bias of an exponent.
_SHIFTER = 1.5 * 2**23 + 127
_LN2 = math.log(2)


@jd.numba_helper(inline=True)
def decay(x: Any) -> Any:
    """`exp` of float32 lanes that are not above 0, as in a softmax, in half of `exp`'s time.

    Its relative error is below `2.4e-7 - 2e-9 * x`. Rounding `x` alone can cost `-6e-8 * x`.
    """
    x = where(x < -88, -88, x)  # There the exponent's bits are all zero, and so is the result.
    shifted = fma(x, 1 / _LN2, _SHIFTER)
    r = fma(shifted - _SHIFTER, -_LN2, x)
    tail = fma(fma(fma(r, 0.008333834, 0.041899145), r, 0.16666888), r, 0.49999138)
    return fma(fma(tail, r, 1), r, 1) * bitcast(as_bits(shifted) << 23, x)


@jd.numba_helper(inline=True, borrows=True)
def peak_of(logits: np.ndarray, start: int, n: int) -> Any:
    """The greatest of `n` numbers, NaN aside."""
    peaks = splat(logits, -np.inf)
    for j in range(0, n, LANES):
        part = load_first(logits, start + j, n - j, -np.inf)
        peaks = where(part > peaks, part, peaks)
    return max_lane(peaks)
