"""CPU kernels that work along the edges of a graph."""

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import lanes, load, load_first, share

Array = np.ndarray
_BLOCK = 1024
# Rows are fetched this many edges before they are needed, unless they are few enough to be near.
_AHEAD = 8
_CACHED = 1 << 19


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
    mine = np.zeros(_BLOCK + _AHEAD, np.uint64)
    for graph in range(first, stop):
        end = (graph * size + high) * d
        for at in range((graph * size + low) * d, end, lanes(out)):
            simd.store_first(out, at, end - at, simd.splat(out, 0))
        if d == 1:
            for i in range(graph * e, (graph + 1) * e):
                source, target = np.int64(sources.flat[i]), np.int64(targets.flat[i])
                if low <= target < high:
                    term = x.flat[graph * n + source] if 0 <= source < n else x.dtype.type(0)
                    out.flat[graph * size + target] += (
                        term if weights is None else weights.flat[i] * term
                    )
            continue
        for block in range(graph * e, (graph + 1) * e, _BLOCK):
            count = 0
            for i in range(block, min(block + _BLOCK, (graph + 1) * e)):
                mine[np.uint64(count)] = i
                count += (low <= targets.flat[i]) & (targets.flat[i] < high)
            for j in range(count):
                if (n + size) * d > _CACHED:
                    _fetch(x, graph * n + np.int64(sources.flat[mine[j + _AHEAD]]))
                    _fetch(out, graph * size + np.int64(targets.flat[mine[j + _AHEAD]]))
                source = np.int64(sources.flat[mine[j]])
                start = (graph * n + source) * d
                to = (graph * size + np.int64(targets.flat[mine[j]])) * d
                readable = d if 0 <= source < n else 0
                weight = x.dtype.type(1) if weights is None else weights.flat[mine[j]]
                whole = readable & -lanes(x)
                for at in range(0, whole, lanes(x)):
                    simd.store(out, to + at, load(out, to + at) + weight * load(x, start + at))
                for at in range(whole, d, lanes(x)):
                    term = weight * load_first(x, start + at, readable - at, 0)
                    term = load_first(out, to + at, d - at, 0) + term
                    simd.store_first(out, to + at, d - at, term)


@jd.numba_helper(inline=True)
def _fetch(x: Array, row: int) -> None:
    d = x.shape[-1]
    for at in range(0, min(d, 4 * lanes(x)), lanes(x)):
        simd.prefetch(x, row * d + at)


def gather_dot(
    task: int, n_tasks: int, x: Array, y: Array, sources: Array, targets: Array, out: Array
) -> None:
    (n, d), m, e = x.shape[1:], y.shape[1], sources.shape[-1]
    first, stop = share(task, n_tasks, sources.size)
    for graph in range(first // e, (stop - 1) // e + 1):
        for i in range(max(first, graph * e), min(stop, (graph + 1) * e)):
            _fetch(x, graph * n + np.int64(sources.flat[min(i + _AHEAD, stop - 1)]))
            _fetch(y, graph * m + np.int64(targets.flat[min(i + _AHEAD, stop - 1)]))
            source, target = np.int64(sources.flat[i]), np.int64(targets.flat[i])
            total = simd.splat(x, 0)
            if 0 <= source < n and 0 <= target < m:
                left, right = (graph * n + source) * d, (graph * m + target) * d
                for at in range(0, d, lanes(x)):
                    a, b = load_first(x, left + at, d - at, 0), load_first(y, right + at, d - at, 0)
                    total = simd.fma(a, b, total)
            out.flat[i] = simd.sum_lanes(total)
