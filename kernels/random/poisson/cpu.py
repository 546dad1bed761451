"""Knuth's product for rates below 10, and Hörmann's transformed rejection (1993) for the others.

The keys and roundings are those of `jax.random.poisson`, where each round has keys of its own and
an element's place says which of their numbers it gets. So a round can run on a list of just the
elements that are not done, which keeps every lane busy.
"""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch import simd
from jdispatch.simd import LANES, load, splat, store_selected

from ..threefry.cpu import WIDE, hashed
from .steps import GREATEST_RATE, LEAST_REJECTED

Array = np.ndarray
_FORMULA: Any = simd.xla_log_formula()
_BLOCK = 1024
# The chance that an element needs more rounds is below 1e-40.
_ROUNDS = 80
# The lists lie this far apart in one array. The first six hold the terms of the rejection.
_ROW = _BLOCK + WIDE + LANES
_RATE, _LOG_RATE, _A, _B, _INVERSE_ALPHA, _SQUEEZE, _PLACE, _U, _V = range(0, 9 * _ROW, _ROW)
_TOTAL = _LOG_RATE


@jd.numba_helper
def _round_keys(key: Array, words: Array) -> None:
    """For each round, the first words of its keys and then the second ones, eight of each.

    Lane 1 has the product's key, and lanes 3 and 4 the rejection's. 0 and 2 are split next.
    """
    a, b, lane = splat(key, key[0], 8), splat(key, key[1], 8), simd.lane_numbers(key, 8)
    for round in range(_ROUNDS):
        a, b = hashed(a, b, simd.where(lane < 2, lane, lane - 2))
        simd.store(words, 16 * round, a)
        simd.store(words, 16 * round + 8, b)
        parents = 0, 0, 2, 2, 2, 2, 2, 2
        a, b = simd.shuffle(a, a, parents), simd.shuffle(b, b, parents)


@jd.numba_helper(borrows=True)
def _draw(words: Array, at: int, digits: int, lists: Array, to: int, count: int) -> None:
    """The uniform number of each listed element, for the key `at`."""
    simd.never_inline()
    a, b = splat(words, words[at], WIDE), splat(words, words[at + 8], WIDE)
    for i in range(0, count, WIDE):
        x, y = hashed(a, b, simd.bitcast(load(lists, _PLACE + i, WIDE), words))
        whole = simd.convert(simd.bitcast((x ^ y) >> 32 - digits, np.int32), lists)
        simd.store(lists, to + i, whole * (1 / (1 << digits)))


@jd.numba_helper(inline=True)
def _list_places(lists: Array, at: int, start: int, mask: Any) -> Any:
    places = simd.bitcast(simd.lane_numbers(np.int32) + start, lists)
    return store_selected(lists, _PLACE + at, places, mask)


@jd.numba_helper(borrows=True)
def _product(
    words: Array, digits: int, rate: Array, start: int, stop: int, lists: Array, out: Array
) -> None:
    count = 0
    for i in range(start, stop, LANES):
        some = simd.load_first(rate, i, stop - i, 0)
        simd.store_first(out, i, stop - i, simd.where(some == 0, splat(out, 0), -1))
        is_listed = (some > 0) & (some < LEAST_REJECTED)
        store_selected(lists, _RATE + count, -some, is_listed)
        simd.store(lists, _TOTAL + count, splat(lists, 0))
        count += _list_places(lists, count, i, is_listed)
    for round in range(_ROUNDS):
        if not count:
            break
        _draw(words, 16 * round + 1, digits, lists, np.int64(_U), count)
        for i in range(0, count, LANES):
            total = load(lists, _TOTAL + i) + simd.xla_log(load(lists, _U + i), _FORMULA)
            simd.store(lists, _U + i, total)
        left = done = 0
        for i in range(0, count, LANES):
            limit, total, places = (
                load(lists, _RATE + i),
                load(lists, _U + i),
                load(lists, _PLACE + i),
            )
            is_listed = simd.first_lanes(lists, count - i)
            goes_on = is_listed & (total > limit)
            done += store_selected(lists, _V + done, places, is_listed ^ goes_on)
            store_selected(lists, _RATE + left, limit, goes_on)
            store_selected(lists, _TOTAL + left, total, goes_on)
            left += store_selected(lists, _PLACE + left, places, goes_on)
        for i in range(done):
            out[_place(lists, _V + i)] = round
        count = left


@jd.numba_helper(inline=True)
def _place(lists: Array, at: int) -> Any:
    return simd.bitcast(load(lists, at, 1), np.uint32)[0]


@jd.numba_helper(inline=True)
def _attempt(lists: Array, i: int, log_factorials: Array) -> tuple[Any, Any]:
    rate, a, b = load(lists, _RATE + i), load(lists, _A + i), load(lists, _B + i)
    u, v = load(lists, _U + i) - 0.5, load(lists, _V + i)
    edge, last = 0.5 - simd.absolute(u), len(log_factorials) - 1
    k = simd.floor(simd.fma(2 * a / edge + b, u, rate) + 0.43)
    entry = simd.convert(simd.where(k > 0, simd.where(k < last, k, last), 0), np.int32)
    bound = simd.fma(k, load(lists, _LOG_RATE + i), -rate) - simd.gather(log_factorials, entry)
    height = v * load(lists, _INVERSE_ALPHA + i) / (a / (edge * edge) + b)
    is_below = simd.xla_log(height, _FORMULA) <= simd.where(k <= last, bound, -GREATEST_RATE)
    is_outside = (k < 0) | ((edge < 0.013) & (v > edge))
    return k, ((edge >= 0.07) & (v <= load(lists, _SQUEEZE + i))) | (is_below & ~is_outside)


@jd.numba_helper(borrows=True)
def _list_rejected(terms: Any, row: int, start: int, stop: int, every: bool, lists: Array) -> int:
    count, offset = 0, row * terms[0].shape[1]
    for i in range(start, stop, LANES):
        rate = simd.load_first(terms[0], offset + i, stop - i, 0)
        is_large = rate >= LEAST_REJECTED
        is_listed = simd.first_lanes(rate, stop - i) if every else is_large
        if simd.any_lane(is_listed):
            store_selected(lists, count, simd.where(is_large, rate, GREATEST_RATE), is_listed)
            for term in range(1, len(terms)):
                some = simd.load_first(terms[term], offset + i, stop - i, 0)
                store_selected(lists, term * _ROW + count, some, is_listed)
            count += _list_places(lists, count, i, is_listed)
    return count


@jd.numba_helper(borrows=True)
def _reject(
    words: Array,
    digits: int,
    table: Array,
    round: int,
    step: int,
    lists: Array,
    count: int,
    out: Array,
) -> int:
    """Goes from `round` by `step` until each listed element has a count. Returns the last round."""
    while count and 0 <= round < _ROUNDS:
        for which in range(2):
            _draw(words, 16 * round + 3 + which, digits, lists, _U + which * _ROW, count)
        for i in range(0, count, LANES):
            k, is_accepted = _attempt(lists, i, table)
            simd.store(lists, _U + i, simd.where(is_accepted, k, -1))
        for i in range(count):
            out[_place(lists, _PLACE + i)] = lists[np.uint32(_U + i)]
        left = 0
        for i in range(0, count, LANES):
            goes_on = simd.first_lanes(lists, count - i) & (load(lists, _U + i) < 0)
            for to in range(0, _PLACE + 1, _ROW):
                store_selected(lists, to + left, load(lists, to + i), goes_on)
            left += simd.count_lanes(goes_on)
        round, count = round + step, left
    return round - step


def poisson(
    task: int, n_tasks: int, key: Array, terms: Any, table: Array, first: Array, step: int,
    digits: int, only_rounds: bool, out: Array, rounds: Array,
) -> None:  # fmt: skip
    n, parts = out.shape[1], rounds.shape[1]
    words, lists = np.empty(16 * _ROUNDS, np.uint32), np.zeros(_V + _ROW, np.float32)
    for piece in range(*simd.share(task, n_tasks, rounds.size)):
        row, part = divmod(piece, parts)
        _round_keys(key[row], words)
        begin, end = simd.share(part, parts, n)
        last = 0
        for start in range(begin, end, _BLOCK):
            stop = min(start + _BLOCK, end)
            if not only_rounds:
                _product(words, digits, terms[0][row], start, stop, lists, out[row])
            count = _list_rejected(terms, row, start, stop, only_rounds, lists)
            last = max(
                last, _reject(words, digits, table, first[row], step, lists, count, out[row])
            )
        rounds[row, part] = last
