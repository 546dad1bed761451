"""CPU kernels that look values up and count them."""

import numpy as np

import jdispatch as jd
from jdispatch.simd import lanes, load, share, splat, store

from ._keys_numba import read_keys, scratch
from ._lanes import add_atomically, count_lanes, key_dtype, last_key
from .searching import KEYS_A_SEARCH

Array = np.ndarray
# Searches that advance together, so that their cache misses overlap.
_BATCH = 128


def searchsorted(
    task: int, n_tasks: int, sorted: Array, values: Array, right: bool, out: Array
) -> None:
    n, width = sorted.size, lanes(sorted)
    first, stop = share(task, n_tasks, values.size)
    queries, nodes = scratch(_BATCH, key_dtype(sorted)), np.empty(_BATCH, np.int64)
    use_tree = KEYS_A_SEARCH * values.size >= n
    tree = scratch(n + n // 2 + 64 * width if use_tree else 0, key_dtype(sorted))
    levels = np.empty(64, np.int64)
    height = _build_tree(sorted, tree, levels) if use_tree else 0
    for start in range(first, stop, _BATCH):
        count = min(_BATCH, stop - start)
        read_keys(values, start, count, queries)
        for i in range(count):
            nodes[i] = 0
            # To the right of a key is to the left of the next one, or at the end if there is none.
            out.flat[start + i] = n if right and queries[i] == last_key(sorted) else 0
            queries[i] += right and queries[i] != last_key(sorted)
        if use_tree:
            for level in range(height - 1, -1, -1):
                offset = levels[level]
                for i in range(count):
                    node = nodes[i] * width
                    below = load(tree, offset + node) < splat(tree, queries[i])
                    nodes[i] = node + count_lanes(below)
        else:
            _bisect(sorted, queries, count, nodes)
        for i in range(count):
            out.flat[start + i] = max(out.flat[start + i], nodes[i])


@jd.numba_helper
def _build_tree(sorted: Array, tree: Array, levels: Array) -> int:
    """Lays out a tree whose nodes are vectors, and returns its height.

    Level 0 holds every key, and each further one the greatest key of every full node below it.
    The last node of each level ends in padding, which no query exceeds: even unsorted keys can't
    lead a search out of the level.
    """
    width, count = lanes(sorted), sorted.size
    read_keys(sorted, 0, count, tree)
    height = offset = 0
    while True:
        store(tree, offset + count, splat(tree, last_key(tree)))
        levels[height] = offset
        height += 1
        count //= width
        if not count:
            return height
        above = offset + (count + 2) * width
        for i in range(count):
            tree[above + i] = tree[offset + (i + 1) * width - 1]
        offset = above


@jd.numba_helper
def _bisect(sorted: Array, queries: Array, count: int, starts: Array) -> None:
    probes, keys = np.empty(_BATCH, sorted.dtype), scratch(_BATCH, queries.dtype)
    span = sorted.size + 1
    while span > 1:
        half = span // 2
        for i in range(count):
            probes[i] = sorted.flat[starts[i] + half - 1]
        read_keys(probes, 0, count, keys)
        for i in range(count):
            starts[i] += half * (keys[i] < queries[i])
        span -= half


def count_bins(task: int, n_tasks: int, x: Array, length: int, weights: None, out: Array) -> None:
    """Tasks share the elements evenly, so a row may be counted by several."""
    n = x.shape[-1]
    first, stop = share(task, n_tasks, x.size)
    elements, totals = x.ravel(), out.ravel()
    while first < stop:
        row = first // n
        part = elements[first : min(stop, (row + 1) * n)]
        if part.size == n:
            _tally(part, totals[row * length : (row + 1) * length])
        else:
            counts = np.zeros(length, out.dtype)
            _tally(part, counts)
            for i in range(length):
                add_atomically(out, row * length + i, counts[i])
        first += part.size


@jd.numba_helper
def _tally(x: Array, counts: Array) -> None:
    for i in range(x.size):
        bin = np.uint64(max(x[i], x.dtype.type(0)))
        if bin < np.uint64(counts.size):
            counts[bin] += 1


def weigh_bins(task: int, n_tasks: int, x: Array, length: int, weights: Array, out: Array) -> None:
    n = x.shape[-1]
    first, stop = share(task, n_tasks, len(x))
    for row in range(first, stop):
        for i in range(row * n, (row + 1) * n):
            bin = np.uint64(max(x.flat[i], x.dtype.type(0)))
            if bin < np.uint64(length):
                out.flat[row * length + np.int64(bin)] += weights.flat[i]
