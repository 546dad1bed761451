"""CPU kernels that work along the edges of a graph."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import (
    LANES,
    convert,
    lanes,
    load,
    load_first,
    maximum,
    share,
    splat,
    store,
    where,
)

from ..shared.cpu_keys import ZERO

Array = np.ndarray
_BLOCK = 512
# Rows are fetched this many edges before they are needed, unless they are few enough to be near.
_AHEAD = 8
_CACHED = 1 << 17


def gather_scatter(
    task: int,
    n_tasks: int,
    x: Array,
    sources: Array,
    targets: Array,
    size: int,
    weights: Array | None,
    out: Array,
) -> None:
    """With more tasks than graphs, each takes the edges that end in its own rows of the result."""
    (n, d), e = x.shape[1:], sources.shape[-1]
    parts = max(n_tasks // len(x), 1)
    low, high = share(task % parts, parts, size)
    first, stop = share(task // parts, n_tasks // parts, len(x))
    room = _BLOCK + _AHEAD + LANES
    rows, ends, factors = np.zeros(room, np.int32), np.zeros(room, np.int32), np.ones(room, x.dtype)
    for graph in range(first, stop):
        for i in range((graph * size + low) * d, (graph * size + high) * d):
            out.flat[i] = 0
        for block in range(graph * e, (graph + 1) * e, _BLOCK):
            count, end = ZERO, min(block + _BLOCK, (graph + 1) * e)
            for at in range(block, end, LANES):
                target = load_first(targets, at, end - at, -1, LANES)
                is_mine = (target >= low) & (target < high)
                if simd.any_lane(is_mine):
                    source = load_first(sources, at, end - at, -1, LANES)
                    source = where(source < n, source, -1)
                    simd.store_selected(rows, count, convert(maximum(source, -1), rows), is_mine)
                    if weights is not None:
                        weight = load_first(weights, at, end - at, 0, LANES)
                        simd.store_selected(factors, count, weight, is_mine)
                    count += simd.store_selected(ends, count, convert(target, ends), is_mine)
            if count:
                _add_rows(x, graph * n * d, rows, ends, factors, count, out, graph * size * d)


@jd.numba_helper(borrows=True)
def _add_rows(
    x: Array, start: int, rows: Array, ends: Array, factors: Array, count: int, out: Array, to: int
) -> None:
    """It takes as many columns at a time as fit the registers, and never part of a vector."""
    d, at, edges = x.shape[-1], 0, (rows, ends, factors, count)
    while at + 64 <= d:
        at += _add_columns(splat(x, 0, 64), x, start + at, edges, out, to + at)
    if d & 32:
        at += _add_columns(splat(x, 0, 32), x, start + at, edges, out, to + at)
    if d & 16:
        at += _add_columns(splat(x, 0, 16), x, start + at, edges, out, to + at)
    while at + 4 <= d:
        at += _add_columns(splat(x, 0, 4), x, start + at, edges, out, to + at)
    while at < d:
        at += _add_columns(splat(x, 0, 1), x, start + at, edges, out, to + at)


@jd.numba_helper(inline=True, borrows=True)
def _add_columns(zeros: Any, x: Array, start: int, edges: Any, out: Array, to: int) -> int:
    """A sum stays in registers for as long as the edges end in the same row."""
    rows, ends, factors, count = edges
    d, is_far = x.shape[-1], x.size + out.size > _CACHED
    end = ends[0]
    total = load(out, to + end * d, lanes(zeros))
    for i in range(count):
        if is_far:
            _fetch(zeros, x, start + rows[i + _AHEAD] * d)
        if ends[i] != end:
            if is_far:
                _fetch(zeros, out, to + ends[i + _AHEAD] * d)
            store(out, to + end * d, total)
            end = ends[i]
            total = load(out, to + end * d, lanes(zeros))
        if rows[i] >= 0:
            total = simd.fma(load(x, start + rows[i] * d, lanes(zeros)), factors[i], total)
        else:
            total += zeros * factors[i]
    store(out, to + end * d, total)
    return lanes(zeros)


@jd.numba_helper(inline=True)
def _fetch(like: Any, x: Array, at: int) -> None:
    for i in range(0, lanes(like), lanes(x)):
        simd.prefetch(x, at + i)


def gather_dot(
    task: int, n_tasks: int, x: Array, y: Array, sources: Array, targets: Array, out: Array
) -> None:
    (n, d), m, e = x.shape[1:], y.shape[1], sources.shape[-1]
    first, stop = share(task, n_tasks, sources.size)
    is_far, whole = x.size + y.size > _CACHED, d & -lanes(x)
    for graph in range(first // e, (stop - 1) // e + 1):
        for i in range(max(first, graph * e), min(stop, (graph + 1) * e)):
            if is_far and i + _AHEAD < stop:
                left = (graph * n + np.int64(sources.flat[i + _AHEAD])) * d
                right = (graph * m + np.int64(targets.flat[i + _AHEAD])) * d
                for at in range(0, min(d, 4 * lanes(x)), lanes(x)):
                    simd.prefetch(x, left + at)
                    simd.prefetch(y, right + at)
            source, target = np.int64(sources.flat[i]), np.int64(targets.flat[i])
            left, right = (graph * n + source) * d, (graph * m + target) * d
            in_x, in_y = d * (0 <= source < n), d * (0 <= target < m)
            total, at = splat(x, 0), 0
            while at < (whole if in_x and in_y else 0):
                total = simd.fma(load(x, left + at), load(y, right + at), total)
                at += lanes(x)
            while at < d:
                a = load_first(x, left + at, in_x - at, 0)
                total = simd.fma(a, load_first(y, right + at, in_y - at, 0), total)
                at += lanes(x)
            out.flat[i] = simd.sum_lanes(total)
