"""The CPU kernel of `searchsorted`."""

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import count_lanes, first_lanes, lanes, load, share, splat, store, where

from ..shared.cpu_keys import ZERO, last_key, read_keys, room_for_keys
from .definition import KEYS_A_SEARCH

Array = np.ndarray
# Searches that advance together, so that their cache misses overlap.
_BATCH = 128
# Values that rise are merged with the table, if at most this many of its keys lie between two.
_MOST_MERGED = 8


def searchsorted(
    task: int, n_tasks: int, sorted: Array, values: Array, right: bool, out: Array
) -> None:
    n, width = sorted.size, lanes(sorted)
    first, stop = share(task, n_tasks, values.size)
    queries, nodes = room_for_keys(_BATCH, sorted), np.empty(_BATCH, np.int64)
    use_tree = KEYS_A_SEARCH * values.size >= n
    tree = simd.aligned_empty(n + n // 2 + 64 * width if use_tree else 0, queries)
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
        if not use_tree:
            _bisect(sorted, queries, count, nodes)
        elif not (count == _BATCH and _merge(tree, levels, height, queries, nodes)):
            for level in range(height - 1, -1, -1):
                offset = levels[level]
                for i in range(count):
                    nodes[i] = _descend(tree, offset, nodes[i], queries[i])
        for i in range(count):
            out.flat[start + i] = max(out.flat[start + i], nodes[i])


@jd.numba_helper(inline=True)
def _descend(tree: Array, offset: int, node: int, query: int) -> int:
    first = node * lanes(tree)
    return first + count_lanes(load(tree, offset + first) < splat(tree, query))


@jd.numba_helper(inline=True)
def _merge(tree: Array, levels: Array, height: int, queries: Array, places: Array) -> bool:
    """If a batch rises and is dense, a vector of it meets each key that lies among its lanes."""
    for at in range(0, _BATCH, lanes(tree)):
        descents = load(queries, at) > load(queries, at + 1)
        if simd.any_lane(descents & first_lanes(tree, _BATCH - 1 - at)):
            return False
    place = stop = ZERO
    for level in range(height - 1, -1, -1):
        place = _descend(tree, levels[level], place, queries[0])
        stop = _descend(tree, levels[level], stop, queries[_BATCH - 1])
    if stop - place > _MOST_MERGED * _BATCH:
        return False
    for at in range(0, _BATCH, lanes(tree)):
        these, counts = load(queries, at), splat(tree, place)
        greatest = queries[at + lanes(tree) - 1]
        while place < stop and tree[np.uint64(place)] < greatest:
            counts -= where(these > tree[np.uint64(place)], splat(tree, -1), 0)
            place += 1
        store(places, at, simd.convert(counts, places))
    return True


@jd.numba_helper
def _build_tree(sorted: Array, tree: Array, levels: Array) -> int:
    """Lays out a tree whose nodes are vectors, and returns its height.

    Level 0 holds every key, and each further one the greatest key of every full node below it.
    The last node of each level ends in padding, which no query exceeds: even unsorted keys can't
    lead a search out of the level.
    """
    width, count = lanes(sorted), sorted.size
    read_keys(sorted, ZERO, count, tree)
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
    probes, keys = np.empty(_BATCH, sorted.dtype), room_for_keys(_BATCH, sorted)
    span = sorted.size + 1
    while span > 1:
        half = span // 2
        for i in range(count):
            probes[i] = sorted.flat[starts[i] + half - 1]
        read_keys(probes, ZERO, count, keys)
        for i in range(count):
            starts[i] += half * (keys[i] < queries[i])
        span -= half
