"""Numba kernels of `nn::cross_entropy`. Tasks share the rows."""

from typing import Any

import numpy as np

import jdispatch as jd

from .._simd import (
    LANES,
    exp_nonpositive,
    load_first,
    max_lane,
    prefetch,
    splat,
    store_first,
    sum_lanes,
    where,
)
from .._tuning import share

# Sums of sums stay accurate: so many elements of a row are added up apart.
RUN = 1024


@jd.numba_helper
def _exponentiate(
    logits: np.ndarray, start: int, n: int, out: np.ndarray | None
) -> tuple[Any, Any]:
    """A row's peak and the sum of `exp(row - peak)`, whose terms go into `out`, if any."""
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
                store_first(out, start + j, n - j, term)
        total += sum_lanes(part)
    return peak, np.float32(total)


def forward(
    task: int, n_tasks: int, logits: np.ndarray, labels: np.ndarray, loss: np.ndarray
) -> None:
    n = logits.shape[-1]
    first, last = share(task, n_tasks, labels.size)
    for row in range(first, last):
        label = np.int64(labels.flat[row])
        if 0 <= label < n:
            peak, total = _exponentiate(logits, row * n, n, None)
            loss.flat[row] = np.log(total) - (logits.flat[row * n + label] - peak)
        else:
            loss.flat[row] = np.nan


def backward(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    logits: np.ndarray,
    labels: np.ndarray,
    dlogits: np.ndarray,
) -> None:
    n = logits.shape[-1]
    first, last = share(task, n_tasks, labels.size)
    for row in range(first, last):
        start, label = row * n, np.int64(labels.flat[row])
        is_class = 0 <= label < n
        g = grad.flat[row] if is_class else np.float32(0)
        factor = g / _exponentiate(logits, start, n, dlogits)[1]
        for j in range(0, n, LANES):
            store_first(
                dlogits, start + j, n - j, load_first(dlogits, start + j, n - j, 0) * factor
            )
        if is_class:
            dlogits.flat[start + label] -= g
