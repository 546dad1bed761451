"""The Numba kernel of `nn::fused_linear` for a few rows, as in decoding. It is bound by memory.

Each weight is read once, where it lies: lanes are the terms of a sum, and nothing is packed. Two
rows pass over two channels at a time, and the last one stands in for a missing second.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    aligned_empty,
    bitcast,
    fma,
    load,
    load_first,
    prefetch,
    share,
    shuffle,
    splat,
    store,
    sum_lanes,
)

from ..shared.products import finish_into

# So many terms are added up apart, for accuracy.
RUN = 4096
STEP = 2 * LANES
# The processor's own prefetching stops at each page, and starts slowly.
BYTES_AHEAD = 4096
EVEN, ODD = tuple(range(0, STEP, 2)), tuple(range(1, STEP, 2))


def linear(is_bfloat16: bool) -> Callable[..., None]:
    per_line = STEP if is_bfloat16 else LANES
    ahead = BYTES_AHEAD // 64 * per_line

    @jd.numba_helper(inline=True, borrows=True)
    def read(weight: np.ndarray, at: int, count: int) -> tuple[Any, Any]:
        """`STEP` weights. In bfloat16 the even ones come first, which takes no shuffle."""
        if is_bfloat16:
            pairs = bitcast(load_first(weight, at, count, 0), np.int32)
            return bitcast(pairs << 16, np.float32), bitcast(pairs & -65536, np.float32)
        return load_first(weight, at, count, 0), load_first(weight, at + LANES, count - LANES, 0)

    def kernel(
        task: int, n_tasks: int, x: np.ndarray, weight: np.ndarray, affine: np.ndarray,
        residual: np.ndarray | None, transposed: bool, clip: Sequence[float], gated: bool,
        out: np.ndarray,
    ) -> None:  # fmt: skip
        (rows, terms), channels = x.shape, out.shape[1]
        first, last = share(task, n_tasks, -(-channels // LANES))
        first, last, width = first * LANES, min(last * LANES, channels), -(-terms // STEP) * STEP
        ordered = aligned_empty(rows * width, np.float32)  # As `read` gives the weights.
        for row in range(rows):
            for k in range(0, terms, STEP):
                a = load_first(x, row * terms + k, terms - k, 0)
                b = load_first(x, row * terms + k + LANES, terms - k - LANES, 0)
                store(ordered, row * width + k, shuffle(a, b, EVEN) if is_bfloat16 else a)
                store(ordered, row * width + k + LANES, shuffle(a, b, ODD) if is_bfloat16 else b)
        for c0 in range(first, last, 2):
            c1 = min(c0 + 1, last - 1)
            for r0 in range(0, rows, 2):
                r1 = min(r0 + 1, rows - 1)
                t00 = t01 = t10 = t11 = 0.0
                for run in range(0, terms, RUN):
                    s00 = s01 = s10 = s11 = splat(x, 0)
                    for k in range(run, min(run + RUN, terms), STEP):
                        for line in range(0, 2 * STEP, per_line):
                            prefetch(weight, c0 * terms + 2 * k + ahead + line)
                        u0, v0 = read(weight, c0 * terms + k, terms - k)
                        u1, v1 = read(weight, c1 * terms + k, terms - k)
                        a, b = load(ordered, r0 * width + k), load(ordered, r1 * width + k)
                        s00, s01 = fma(a, u0, s00), fma(a, u1, s01)
                        s10, s11 = fma(b, u0, s10), fma(b, u1, s11)
                        a = load(ordered, r0 * width + k + LANES)
                        b = load(ordered, r1 * width + k + LANES)
                        s00, s01 = fma(a, v0, s00), fma(a, v1, s01)
                        s10, s11 = fma(b, v0, s10), fma(b, v1, s11)
                    t00, t01 = t00 + sum_lanes(s00), t01 + sum_lanes(s01)
                    t10, t11 = t10 + sum_lanes(s10), t11 + sum_lanes(s11)
                out[r0, c0], out[r0, c1], out[r1, c0], out[r1, c1] = t00, t01, t10, t11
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
