"""Numba kernels of `nn::rms_norm` and `nn::layer_norm`. Tasks share the rows."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    fma,
    lanes,
    load_first,
    prefetch,
    share,
    should_stream,
    splat,
    store_first,
    sum_lanes,
    write,
)

from ..shared.cpu_rows import RUN

# The weight gradients of so many rows are added up apart, for accuracy.
ROWS_A_RUN = 128

Scaling = tuple[Any, Any, Any]
"""A row is normalized as `(x - center - residue) * factor`."""


@jd.numba_helper(inline=True)
def _moments(x: np.ndarray, start: int, n: int, center: Any) -> tuple[Any, Any]:
    """The means of `row - center` and of its square."""
    width = lanes(x)
    total = squares = 0.0
    for run in range(0, n, RUN):
        a = b = aa = bb = splat(x, 0)
        for j in range(run, min(run + RUN, n), 2 * width):
            u = load_first(x, start + j, n - j, center) - center
            v = load_first(x, start + j + width, n - j - width, center) - center
            a, b, aa, bb = a + u, b + v, fma(u, u, aa), fma(v, v, bb)
        total += sum_lanes(a + b)
        squares += sum_lanes(aa + bb)
    real = x.dtype.type
    return real(total) / real(n), real(squares) / real(n)


@jd.numba_helper(inline=True)
def _scaling(x: np.ndarray, start: int, n: int, eps: float, centered: bool) -> Scaling:
    real = x.dtype.type
    center = residue = real(0)
    mean, spread = _moments(x, start, n, center)
    if centered:
        # One pass is enough unless the mean is so large that subtracting its square loses digits.
        if not 2 * mean * mean <= spread < np.inf:
            center = mean
            mean, spread = _moments(x, start, n, center)
        residue = mean
        if spread < np.inf:
            spread = max(spread - mean * mean, real(0))
    return center, residue, real(1) / np.sqrt(spread + real(eps))


@jd.numba_helper(inline=True)
def _normalized(x: np.ndarray, position: int, count: int, scaling: Scaling) -> Any:
    center, residue, factor = scaling
    return (load_first(x, position, count, center) - center - residue) * factor


@jd.numba_helper
def _forward(
    task: int,
    n_tasks: int,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    eps: float,
    out: np.ndarray,
) -> None:
    n, streams = weight.size, should_stream(out, 2)
    first, last = share(task, n_tasks, x.size // n)
    for start in range(first * n, last * n, n):
        scaling = _scaling(x, start, n, eps, bias is not None)
        for j in range(0, n, lanes(x)):
            prefetch(x, start + n + j)
            y = _normalized(x, start + j, n - j, scaling) * load_first(weight, j, n - j, 0)
            if bias is not None:
                y += load_first(bias, j, n - j, 0)
            write(out, start + j, n - j, y, streams)


@jd.numba_helper(inline=True)
def _add(array: np.ndarray, position: int, count: int, value: Any) -> None:
    store_first(array, position, count, load_first(array, position, count, 0) + value)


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
    n, real, streams = weight.size, x.dtype.type, should_stream(dx, 3)
    first, last = share(task, n_tasks, x.size // n)
    sums = np.zeros(2 * n, x.dtype)
    for row in range(first, last):
        start = row * n
        scaling = _scaling(x, start, n, eps, dbias is not None)
        total = projection = 0.0
        for run in range(0, n, RUN):
            plain = along = splat(x, 0)
            for j in range(run, min(run + RUN, n), lanes(x)):
                prefetch(x, start + n + j)
                g = load_first(grad, start + j, n - j, 0)
                unit = _normalized(x, start + j, n - j, scaling)
                slope = g * load_first(weight, j, n - j, 0)
                plain, along = plain + slope, fma(slope, unit, along)
                _add(sums, j, n - j, g * unit)
                if dbias is not None:
                    _add(sums, n + j, n - j, g)
            total += sum_lanes(plain)
            projection += sum_lanes(along)
        # As in the catch-all, centering spreads an infinite gradient over the row as NaN.
        mean = real(0 if dbias is None else total + 0 * projection) / real(n)
        overlap = real(projection) / real(n)
        for j in range(0, n, lanes(x)):
            prefetch(grad, start + n + j)
            slope = load_first(grad, start + j, n - j, 0) * load_first(weight, j, n - j, 0) - mean
            slope = fma(_normalized(x, start + j, n - j, scaling), -overlap, slope)
            write(dx, start + j, n - j, slope * scaling[2], streams)
        if row + 1 == last or (row - first + 1) % ROWS_A_RUN == 0:
            for j in range(n):
                dweight[j] += sums[j]
                if dbias is not None:
                    dbias[j] += sums[n + j]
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
