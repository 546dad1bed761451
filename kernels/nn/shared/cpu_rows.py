"""What the Numba kernels over a last axis share. Importing this imports Numba."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    VECTOR_BYTES,
    Vector,
    emit_fma,
    emit_indices,
    load_first,
    max_lane,
    prefetch,
    splat,
    store,
    store_first,
    stream,
    sum_lanes,
    where,
)

# Sums of sums stay accurate: so many elements of a row are added up apart.
RUN = 1024
# Data beyond this many bytes pushes its own start out of a last-level cache.
CACHE_BYTES = 24 << 20


@intrinsic
def exp_nonpositive(typing: Any, x: Any) -> Any:
    """`exp` of float32 lanes that are at most 0, or NaN, to a relative error of 3e-7.

    Results too small for a normal number are 0, as XLA's are.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,) = arguments

        def constant(value: float) -> Any:
            return x.type([value] * LANES)

        # exp(x) = 2**n * exp(r) with |r| <= log(2) / 2. Adding `rounder` rounds to an integer
        # and leaves the exponent field of 2**n in the low bits.
        rounder = constant(1.5 * 2**23 + 127)
        rounded = emit_fma(builder, x, constant(1 / math.log(2)), rounder)
        n = builder.fsub(rounded, rounder)
        shift = emit_indices([23] * LANES)
        power = builder.bitcast(builder.shl(builder.bitcast(rounded, shift.type), shift), x.type)
        # log(2) in two parts, the first so short that its product with n is exact.
        short = round(math.log(2) * 512) / 512
        r = emit_fma(builder, n, constant(-short), x)
        r = emit_fma(builder, n, constant(short - math.log(2)), r)
        series = constant(1 / math.factorial(6))
        for degree in reversed(range(6)):
            series = emit_fma(builder, series, r, constant(1 / math.factorial(degree)))
        underflows = builder.fcmp_ordered("<", x, constant(-126 * math.log(2)))
        return builder.select(underflows, constant(0.0), builder.fmul(series, power))

    return (x(x), generate) if x == Vector(types.float32) else None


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
            term = exp_nonpositive(load_first(logits, start + j, n - j, -np.inf) - peak)
            part += term
            if out is not None:
                store(out, j, term)
        total += sum_lanes(part)
    return peak, np.float32(total)


@jd.numba_helper
def should_stream(out: np.ndarray, arrays: int) -> bool:
    """Whether rows should go to `out` past the caches, in a pass over `arrays` arrays like it."""
    is_aligned = (np.intp(out.ctypes.data) | out.shape[-1] * out.itemsize) % VECTOR_BYTES == 0
    return is_aligned and arrays * out.nbytes >= CACHE_BYTES


@jd.numba_helper(inline=True)
def write(out: np.ndarray, position: int, count: int, value: Any, streams: bool) -> None:
    """As `store_first`. Streaming spares the read that a cache makes before each write."""
    if streams:
        stream(out, position, value)
    else:
        store_first(out, position, count, value)
