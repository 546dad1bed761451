"""The Numba kernel of `nn::fused_linear` for a few rows, as in decoding. It is bound by memory.

Each weight is read once, where it lies: lanes are the terms of a sum, and nothing is packed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import LANES, fma, load_first, prefetch, share, splat, sum_lanes

from ..shared.products import finish_into, from_bits

# So many terms are added up apart, for accuracy.
RUN = 4096
# So many channels' weights stay in the first-level cache while the rows pass over them.
CHANNELS = 4


def linear(is_bfloat16: bool) -> Callable[..., None]:
    @jd.numba_helper(inline=True, borrows=True)
    def read(weight: np.ndarray, at: int, count: int, ahead: int) -> Any:
        prefetch(weight, at + ahead)
        values = load_first(weight, at, count, 0, LANES)
        if is_bfloat16:
            return from_bits(values)
        return values

    def kernel(
        task: int, n_tasks: int, x: np.ndarray, weight: np.ndarray, affine: np.ndarray,
        residual: np.ndarray | None, transposed: bool, clip: Sequence[float], gated: bool,
        out: np.ndarray,
    ) -> None:  # fmt: skip
        (rows, terms), channels = x.shape, out.shape[1]
        first, last = share(task, n_tasks, -(-channels // LANES))
        first, last, ahead = first * LANES, min(last * LANES, channels), CHANNELS * terms
        for channel in range(first, last, CHANNELS):
            # The last channel stands in for those after it.
            c1, c2, c3 = (
                min(channel + 1, last - 1),
                min(channel + 2, last - 1),
                min(channel + 3, last - 1),
            )
            for row in range(rows):
                t0 = t1 = t2 = t3 = 0.0
                for run in range(0, terms, RUN):
                    s0 = s1 = s2 = s3 = splat(x, 0)
                    for k in range(run, min(run + RUN, terms), LANES):
                        left = terms - k
                        values = load_first(x, row * terms + k, left, 0)
                        s0 = fma(read(weight, channel * terms + k, left, ahead), values, s0)
                        s1 = fma(read(weight, c1 * terms + k, left, ahead), values, s1)
                        s2 = fma(read(weight, c2 * terms + k, left, ahead), values, s2)
                        s3 = fma(read(weight, c3 * terms + k, left, ahead), values, s3)
                    t0, t1 = t0 + sum_lanes(s0), t1 + sum_lanes(s1)
                    t2, t3 = t2 + sum_lanes(s2), t3 + sum_lanes(s3)
                out[row, channel], out[row, c1], out[row, c2], out[row, c3] = t0, t1, t2, t3
        addend = x.reshape(-1)[:0] if residual is None else residual.reshape(-1)
        activation = np.float32(clip[0]), np.float32(clip[1]), gated
        for channel in range(first, last, LANES):
            left = last - channel
            maps = (
                load_first(affine, channel, left, 0),
                load_first(affine, channels + channel, left, 0),
                load_first(affine, 2 * channels + channel, left, 0),
                load_first(affine, 3 * channels + channel, left, 0),
            )
            for at in range(channel, out.size, channels):
                finish_into(out, at, left, load_first(out, at, left, 0), maps, addend, activation)

    return kernel
