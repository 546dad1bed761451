"""Numba kernels of `nn::cross_entropy`. Tasks share the rows.

The exponentials of a row take longer than its way through memory. So the loop that works them out
also reads the next row, for its peak, and writes the gradient of the row before.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    aligned_empty,
    exp_nonpositive,
    load,
    load_first,
    max_lane,
    prefetch,
    share,
    should_stream,
    shuffle,
    splat,
    store,
    sum_lanes,
    where,
    write,
)

from ..shared.cpu_rows import RUN, peak_of

# So many elements ahead are prefetched.
AHEAD = 512
# The exponentials of two vectors are taken at once, since each step waits for the one before.
BOTH = 2 * LANES
LOW, HIGH = tuple(range(LANES)), tuple(range(LANES, BOTH))

Pending = tuple[np.ndarray, np.ndarray, int, int, Any, bool]
"""A row of gradients to write: its terms, `out`, the position and the room there, the terms'
factor, and whether to stream. The room may go past the row, since rows are written in order."""


@jd.numba_helper(inline=True, borrows=True)
def _write(pending: Pending, j: int) -> None:
    terms, out, start, room, factor, streams = pending
    if room:
        write(out, start + j, room - j, load(terms, j) * factor, streams)


@jd.numba_helper(inline=True, borrows=True)
def _alongside(later: Any, peaks: Any, j: int, terms: Any, pending: Pending | None) -> Any:
    """What is done for the rows before and after, at column `j`. It gives the new `peaks`."""
    if pending is not None:
        _write(pending, j)
        store(pending[0], j, terms)
    return where(later > peaks, later, peaks)


@jd.numba_helper(inline=True, borrows=True)
def _sweep(logits: np.ndarray, row: int, peak: Any, pending: Pending | None) -> tuple[Any, Any]:
    """The sum of `exp(row - peak)`, and the next row's peak. The terms replace those `pending`."""
    n = logits.shape[1]
    start, following = row * n, min(row + 1, len(logits) - 1) * n
    total, peaks = 0.0, splat(logits, -np.inf)
    for run in range(0, n, RUN):
        part, j, end = splat(logits, 0), run, min(run + RUN, n)
        while j + BOTH <= end:
            both = exp_nonpositive(load(logits, start + j, BOTH) - peak)
            for terms in (shuffle(both, both, LOW), shuffle(both, both, HIGH)):
                prefetch(logits, following + j + AHEAD)
                peaks = _alongside(load(logits, following + j), peaks, j, terms, pending)
                part, j = part + terms, j + LANES
        while j < end:
            terms = exp_nonpositive(load_first(logits, start + j, n - j, -np.inf) - peak)
            later = load_first(logits, following + j, n - j, -np.inf)
            peaks = _alongside(later, peaks, j, terms, pending)
            part, j = part + terms, j + LANES
        total += sum_lanes(part)
    return np.float32(total), max_lane(peaks)


def forward(
    task: int, n_tasks: int, logits: np.ndarray, labels: np.ndarray, loss: np.ndarray
) -> None:
    n = logits.shape[1]
    first, last = share(task, n_tasks, len(labels))
    totals, peak = (
        np.empty(last - first, np.float32),
        peak_of(logits, first * n, n * (first < last)),
    )
    for row in range(first, last):
        label = np.int64(labels[row])
        loss[row] = logits[row, label] - peak if 0 <= label < n else np.nan
        totals[row - first], peak = _sweep(logits, row, peak, None)
    own = loss[first:last]
    for i in range(len(own)):
        own[i] = np.log(totals[i]) - own[i]


def backward(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    logits: np.ndarray,
    labels: np.ndarray,
    dlogits: np.ndarray,
) -> None:
    n = logits.shape[1]
    first, last = share(task, n_tasks, len(labels))
    terms, streams = aligned_empty(n + LANES, logits), should_stream(dlogits, 2)
    peak, factor = peak_of(logits, first * n, n * (first < last)), np.float32(0)
    labelled, at_label = np.int64(-1), np.float32(0)
    for row in range(first, last + 1):
        room = (last - row + 1) * n if row > first else 0
        pending, total = (terms, dlogits, (row - 1) * n, room, factor, streams), np.float32(0)
        if row < last:
            total, peak = _sweep(logits, row, peak, pending)
        else:
            for j in range(0, n, LANES):
                _write(pending, j)
        if labelled >= 0:
            dlogits[row - 1, labelled] = at_label
        if row < last and 0 <= np.int64(labels[row]) < n:
            labelled, factor = np.int64(labels[row]), grad[row] / total
            at_label = terms[labelled] * factor - grad[row]
        else:
            labelled, factor = np.int64(-1), np.float32(0)
            terms[:] = 0
