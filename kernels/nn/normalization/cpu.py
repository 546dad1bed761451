"""Numba kernels of `nn::rms_norm` and `nn::layer_norm`. Tasks share the rows.

A row is summed up before the one in front of it is written, so nothing waits for its square root.
The last vector of a row may spill into the task's next row, which is written later.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    aligned_empty,
    fma,
    lanes,
    load,
    load_first,
    prefetch,
    share,
    should_stream,
    splat,
    store,
    sum_lanes,
    write,
)

from ..shared.cpu_rows import RUN

# The weight gradients of so many rows are added up apart, for accuracy.
ROWS_A_RUN = 128
# At least so many elements ahead are prefetched.
AHEAD = 512

Scaling = tuple[Any, Any, Any]
"""A row is normalized as `(x - center - residue) * factor`."""
Slopes = tuple[np.ndarray, np.ndarray] | None
"""The result's gradient and the weight, whose product is the gradient of the normalized rows."""


@jd.numba_helper(inline=True, borrows=True)
def _means(x: np.ndarray, start: int, center: Any, slopes: Slopes) -> tuple[Any, Any, Any, Any]:
    """The means of `u = row - center`, of its square, of the slopes, and of those times `u`."""
    n, real = x.shape[1], x.dtype.type
    total = squares = plain = along = 0.0
    for run in range(0, n, RUN):
        a = aa = b = ab = splat(x, 0)
        for j in range(run, min(run + RUN, n), lanes(x)):
            u = load_first(x, start + j, n - j, center) - center
            a, aa = a + u, fma(u, u, aa)
            if slopes is not None:
                g, weight = load_first(slopes[0], start + j, n - j, 0), slopes[1]
                slope = g * load_first(weight, j, n - j, 0)
                b, ab = b + slope, fma(slope, u, ab)
        total, squares = total + sum_lanes(a), squares + sum_lanes(aa)
        if slopes is not None:
            plain, along = plain + sum_lanes(b), along + sum_lanes(ab)
    part = 1 / n
    return real(total * part), real(squares * part), real(plain * part), real(along * part)


@jd.numba_helper(inline=True, borrows=True)
def _summary(
    x: np.ndarray, row: int, eps: float, centered: bool, slopes: Slopes
) -> tuple[Scaling, Any, Any]:
    """How a row is normalized, and the means of its slopes and of those times the normal row."""
    real, start = x.dtype.type, row * x.shape[1]
    center = real(0)
    mean, spread, plain, along = _means(x, start, center, slopes)
    if not centered:
        factor = real(1) / np.sqrt(spread + real(eps))
        return (center, real(0), factor), real(0), along * factor
    # One pass is enough unless the mean is so large that subtracting its square loses digits.
    if not 2 * mean * mean <= spread < np.inf:
        center = mean
        mean, spread, plain, along = _means(x, start, center, slopes)
    if spread < np.inf:
        spread = max(spread - mean * mean, real(0))
    factor = real(1) / np.sqrt(spread + real(eps))
    along = (along - mean * plain) * factor
    # As in the catch-all, centering spreads an infinite gradient over the row as NaN.
    return (center, mean, factor), plain + real(0) * along, along


@jd.numba_helper(inline=True, borrows=True)
def _normalized(x: np.ndarray, position: int, count: int, scaling: Scaling) -> Any:
    center, residue, factor = scaling
    return (load_first(x, position, count, center) - center - residue) * factor


@jd.numba_helper(borrows=True)
def _forward(
    task: int,
    n_tasks: int,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    eps: float,
    out: np.ndarray,
) -> None:
    n, streams, zero = weight.size, should_stream(out, 2), x.dtype.type(0)
    first, last = share(task, n_tasks, len(x))
    ahead, following = max(2 * n, AHEAD), (zero, zero, zero)
    for row in range(first - 1, last):
        scaling, start, room = following, row * n, (last - row) * n
        if row + 1 < last:
            following = _summary(x, row + 1, eps, bias is not None, None)[0]
        for j in range(0, n if row >= first else 0, lanes(x)):
            prefetch(x, start + ahead + j)
            y, scale = _normalized(x, start + j, n - j, scaling), load_first(weight, j, n - j, 0)
            y = y * scale if bias is None else fma(y, scale, load_first(bias, j, n - j, 0))
            write(out, start + j, room - j, y, streams)


@jd.numba_helper
def _backward(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    eps: float,
    dx: np.ndarray,
    dweight: np.ndarray,
    dbias: np.ndarray | None,
) -> None:
    n, streams, zero = weight.size, should_stream(dx, 3), x.dtype.type(0)
    first, last = share(task, n_tasks, len(x))
    width = -(-n // lanes(x)) * lanes(x)
    sums = aligned_empty(2 * width, x)
    sums[:] = 0
    ahead, following = max(2 * n, AHEAD), ((zero, zero, zero), zero, zero)
    for row in range(first - 1, last):
        (scaling, mean, overlap), start, room = following, row * n, (last - row) * n
        if row + 1 < last:
            following = _summary(x, row + 1, eps, dbias is not None, (grad, weight))
        if row < first:
            continue
        for j in range(0, n, lanes(x)):
            prefetch(x, start + ahead + j)
            prefetch(grad, start + ahead + j)
            g, unit = (
                load_first(grad, start + j, n - j, 0),
                _normalized(x, start + j, n - j, scaling),
            )
            slope = fma(unit, -overlap, g * load_first(weight, j, n - j, 0) - mean)
            write(dx, start + j, room - j, slope * scaling[2], streams)
            store(sums, j, fma(g, unit, load(sums, j)))
            if dbias is not None:
                store(sums, width + j, load(sums, width + j) + g)
        if row + 1 == last or (row - first + 1) % ROWS_A_RUN == 0:
            for j in range(n):
                dweight[j] += sums[j]
                if dbias is not None:
                    dbias[j] += sums[np.uint64(width + j)]
            sums[:] = 0


def rms_norm(
    task: int, n_tasks: int, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray
) -> None:
    _forward(task, n_tasks, x, weight, None, eps, out)


def layer_norm(
    task: int,
    n_tasks: int,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    eps: float,
    out: np.ndarray,
) -> None:
    _forward(task, n_tasks, x, weight, bias, eps, out)


def rms_norm_backward(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    eps: float,
    dx: np.ndarray,
    dweight: np.ndarray,
) -> None:
    _backward(task, n_tasks, grad, x, weight, eps, dx, dweight, None)


def layer_norm_backward(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    eps: float,
    dx: np.ndarray,
    dweight: np.ndarray,
    dbias: np.ndarray,
) -> None:
    _backward(task, n_tasks, grad, x, weight, eps, dx, dweight, dbias)
