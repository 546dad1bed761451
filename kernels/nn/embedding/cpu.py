"""Numba kernels of `nn::embedding_bag`. Indices are checked before they become addresses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    first_lanes,
    fma,
    lanes,
    leading_zeros,
    load_first,
    load_masked,
    maximum,
    never_inline,
    prefetch,
    share,
    splat,
    store_first,
    sum_lanes,
    where,
)

# Rows are fetched this many entries before their turn, so that many are on their way at once.
AHEAD = 16
# Longer bags are summed in parts, and the parts with compensation for rounding.
PART = 64
# The gradient of a table is worked out in blocks of up to so many elements, for the cache.
BLOCK = 1 << 15


@jd.numba_helper
def _bounds(
    input: np.ndarray, offsets: np.ndarray | None, first: int, last: int, include_last_offset: bool
) -> np.ndarray:
    """The flat start and stop in `input` of bags `first` to `last`, counted through the batch."""
    length = input.shape[-1]
    bounds = np.empty((last - first, 2), np.int64)
    if offsets is None:
        for bag in range(first, last):
            bounds[bag - first, 0], bounds[bag - first, 1] = bag * length, (bag + 1) * length
    elif first < last:
        flat, n_offsets = offsets.reshape(offsets.size), offsets.shape[-1]
        n_bags = n_offsets - include_last_offset
        for row in range(first // n_bags, (last - 1) // n_bags + 1):
            start = min(max(flat[row * n_offsets], 0), length)
            for bag in range(min(n_bags, last - row * n_bags)):
                stop = flat[row * n_offsets + bag + 1] if bag + 1 < n_offsets else length
                stop = min(max(stop, start), length)
                at = row * n_bags + bag - first
                if at >= 0:
                    bounds[at, 0], bounds[at, 1] = row * length + start, row * length + stop
                start = stop
    return bounds


@jd.numba_helper(inline=True)
def _padding_row(padding_idx: int | None, rows: int) -> int:
    if padding_idx is None:
        return -1
    return padding_idx + rows if padding_idx < 0 else padding_idx


@jd.numba_helper(inline=True)
def _counts(index: int, rows: int, padding: int) -> Any:
    return (np.uint64(np.int64(index)) < np.uint64(rows)) & (index != padding)


@jd.numba_helper(inline=True)
def _count(indices: np.ndarray, start: int, stop: int, rows: int, padding: int) -> int:
    count = 0
    for entry in range(start, stop):
        count += _counts(indices[np.uint64(entry)], rows, padding)
    return count


@jd.numba_helper(inline=True)
def _scale(scales: np.ndarray | None, entry: int) -> Any:
    return 1 if scales is None else scales.flat[entry]


def forward(span: int, is_max: bool, is_mean: bool) -> Callable[..., None]:
    """A kernel that keeps `span` columns, at most the table's width, in registers for a bag."""
    padded = 1 << (span - 1).bit_length()
    identity = -np.inf if is_max else 0.0
    # Far enough ahead for many cache lines to be on their way at once.
    ahead = min(max(2048 // span, 6), 32)

    def kernel(
        task: int,
        n_tasks: int,
        input: np.ndarray,
        weight: np.ndarray,
        offsets: np.ndarray | None,
        mode: str,
        per_sample_weights: np.ndarray | None,
        include_last_offset: bool,
        padding_idx: int | None,
        out: np.ndarray,
    ) -> None:
        rows, width = weight.shape
        padding, indices = _padding_row(padding_idx, rows), input.reshape(input.size)
        first, last = share(task, n_tasks, out.size // width)
        bounds = _bounds(input, offsets, first, last, include_last_offset)
        for bag in range(first, last):
            for unaligned in range(0, width, span):
                column = min(unaligned, width - span)  # The last span overlaps the one before.
                zero, count = splat(out, 0, padded), 0
                part, total = splat(out, identity, padded), zero
                for entry in range(bounds[bag - first, 0], bounds[bag - first, 1]):
                    soon = indices[np.uint64(min(entry + ahead, indices.size - 1))] * width + column
                    for line in range(0, span, lanes(weight)):
                        prefetch(weight, soon + line)
                    if span % LANES:
                        prefetch(weight, soon + span - 1)
                    index = indices[np.uint64(entry)]
                    if not _counts(index, rows, padding):
                        continue
                    row, count = (
                        load_first(weight, index * width + column, span, 0, padded),
                        count + 1,
                    )
                    if is_max:
                        part = maximum(part, row)
                        continue
                    part = fma(row, _scale(per_sample_weights, entry), part)
                    if not count % PART:
                        # What rounding drops from the total starts the next part.
                        rounded = total + part
                        error = part - (rounded - total)
                        total, part = rounded, where(error - error == 0, error, zero)
                if count >= PART and not is_max:
                    part += total
                if is_mean:
                    part = part / max(count, 1)
                store_first(out, bag * width + column, span, part if count else zero)

    return kernel


@jd.numba_helper(inline=True, borrows=True)
def _add_row(out: np.ndarray, write: int, grad: np.ndarray, read: int, scale: Any) -> None:
    width, column = out.shape[1], 0
    while column < width:
        left = width - column
        total = load_first(out, write + column, left, 0)
        total = fma(load_first(grad, read + column, left, 0), scale, total)
        store_first(out, write + column, left, total)
        column += lanes(out)


class _Ledger(NamedTuple):
    """Keeps the sums of much-used rows accurate, by moving them to float64 now and then."""

    hits: np.ndarray
    """How often each row was used, modulo 256."""
    rows: np.ndarray
    """The rows that have a total, and last of all their number."""
    places: np.ndarray
    """For each of those rows, where it stands in `rows`. Other entries hold anything."""
    totals: np.ndarray


@jd.numba_helper
def _ledger(rows: int, columns: int, entries: int) -> _Ledger:
    most = min(rows, entries // 256)
    return _Ledger(
        np.zeros(rows, np.uint8), np.zeros(most + 1, np.int64), np.empty(rows, np.int64),
        np.empty((most, columns)),
    )  # fmt: skip


@jd.numba_helper
def _move(ledger: _Ledger, sums: np.ndarray, row: int) -> None:
    never_inline()
    place, count = ledger.places[row], ledger.rows[-1]
    is_new = not (0 <= place < count and ledger.rows[place] == row)
    if is_new:
        place = count
        ledger.places[row], ledger.rows[place], ledger.rows[-1] = place, row, count + 1
    for k in range(sums.shape[1]):
        ledger.totals[place, k] = sums[row, k] + (0.0 if is_new else ledger.totals[place, k])
        sums[row, k] = 0


@jd.numba_helper(inline=True)
def _is_due(hits: np.ndarray, row: int) -> bool:
    """Counts a use of a row, and tells whether to move it."""
    count = np.int64(hits[np.uint64(row)])
    hits[np.uint64(row)] = count + 1 & 255
    return bool(count == 255)


@jd.numba_helper
def _settle(ledger: _Ledger, sums: np.ndarray) -> None:
    for place in range(ledger.rows[-1]):
        for k in range(sums.shape[1]):
            sums[ledger.rows[place], k] += ledger.totals[place, k]


def weight_gradient(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray | None,
    mode: str,
    per_sample_weights: np.ndarray | None,
    include_last_offset: bool,
    padding_idx: int | None,
    out: np.ndarray,
) -> None:
    """For sums and means. A task owns rows of the table, and looks through every index for them.

    It sorts its entries by blocks of rows, and clears each block just before it adds to it.
    """
    rows, width = out.shape
    padding, indices = _padding_row(padding_idx, rows), input.reshape(input.size)
    first, last = share(task, n_tasks, rows)
    bounds = _bounds(input, offsets, 0, grad.size // width, include_last_offset)
    # Whether an entry is ours can't be predicted, so they are gathered without a branch.
    owned, found = np.empty((indices.size + 1, 2), np.uint32), 0
    factors, is_mean = np.empty(len(bounds), out.dtype), mode == "mean"
    for bag in range(len(bounds)):
        start, stop = bounds[bag, 0], bounds[bag, 1]
        factors[bag] = 1 / max(_count(indices, start, stop, rows, padding), 1) if is_mean else 1
        for entry in range(start, stop):
            owned[np.uint64(found), 0], owned[np.uint64(found), 1] = entry, bag
            found += _counts(indices[np.uint64(entry)] - first, last - first, padding - first)

    shift = 63 - leading_zeros(max(BLOCK // width, 1))
    ends = np.zeros((last - first >> shift) + 2, np.int64)
    for k in range(found):
        ends[np.uint64((indices[owned[k, 0]] - first >> shift) + 1)] += 1
    for block in range(1, len(ends)):
        ends[block] += ends[block - 1]
    ordered = np.empty((found, 3), np.uint32)
    for k in range(found):
        row = indices[owned[k, 0]] - first
        at = np.uint64(ends[np.uint64(row >> shift)])
        ends[np.uint64(row >> shift)] += 1
        ordered[at, 0], ordered[at, 1], ordered[at, 2] = owned[k, 0], owned[k, 1], row

    sums, ledger, done = out[first:last], _ledger(last - first, width, found), 0
    hits, flat = ledger.hits, sums.reshape(sums.size)
    for block in range(len(ends) - 1):
        flat[(block << shift) * width : (block + 1 << shift) * width] = 0
        for k in range(done, ends[block]):
            entry, bag, row = ordered[k, 0], ordered[k, 1], ordered[k, 2]
            scale = factors[bag] if per_sample_weights is None else per_sample_weights.flat[entry]
            _add_row(sums, row * width, grad, bag * width, scale)
            if _is_due(hits, row):
                _move(ledger, sums, row)
        done = ends[block]
    _settle(ledger, sums)


def max_gradient(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray | None,
    mode: str,
    per_sample_weights: None,
    include_last_offset: bool,
    padding_idx: int | None,
    out: np.ndarray,
) -> None:
    """Each column has its own winner, so a task owns columns of the table."""
    rows, width = out.shape
    padding, indices = _padding_row(padding_idx, rows), input.reshape(input.size)
    first, last = share(task, n_tasks, -(-width // lanes(out)))
    first, last = first * lanes(out), min(last * lanes(out), width)
    out[:, first:last] = 0
    flat = grad.reshape(grad.size)
    bounds = _bounds(input, offsets, 0, grad.size // max(width, 1), include_last_offset)
    best, winners = np.empty(last - first, out.dtype), np.empty(last - first, np.int64)
    sums, ledger = out[:, first:last], _ledger(rows, last - first, indices.size)
    hits = ledger.hits
    for bag in range(len(bounds)):
        is_first = True
        for entry in range(bounds[bag, 0], bounds[bag, 1]):
            prefetch(weight, indices[min(entry + AHEAD, indices.size - 1)] * width + first)
            index = indices[entry]
            if _counts(index, rows, padding):
                if _is_due(hits, index):
                    _move(ledger, sums, index)
                row = weight[index, first:last]
                for k in range(last - first):
                    value, old = row[k], best[k]
                    wins = is_first | (value > old) | ((value != value) & (old == old))
                    best[k], winners[k] = (value, np.int64(index)) if wins else (old, winners[k])
                is_first = False
        for k in range(0 if is_first else last - first):
            out[winners[k], first + k] += flat[bag * width + first + k]
    _settle(ledger, sums)


def sample_gradient(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray | None,
    include_last_offset: bool,
    padding_idx: int | None,
    out: np.ndarray,
) -> None:
    """`out` arrives zeroed."""
    rows, width = weight.shape
    padding = _padding_row(padding_idx, rows)
    indices, flat = input.reshape(input.size), out.reshape(out.size)
    first, last = share(task, n_tasks, grad.size // max(width, 1))
    bounds = _bounds(input, offsets, first, last, include_last_offset)
    for bag in range(first, last):
        for entry in range(bounds[bag - first, 0], bounds[bag - first, 1]):
            index, soon = indices[entry], indices[min(entry + AHEAD, indices.size - 1)]
            if _counts(index, rows, padding):
                total = splat(weight, 0)
                for column in range(0, width, lanes(weight)):
                    prefetch(weight, soon * width + column)
                    mask = first_lanes(weight, width - column)
                    row = load_masked(weight, index * width + column, mask)
                    total = fma(row, load_masked(grad, bag * width + column, mask), total)
                flat[entry] = sum_lanes(total)
