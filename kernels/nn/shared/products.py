"""Products of any size, made of tiles, and the packing of weights into panels for them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    bitcast,
    convert,
    lanes,
    load,
    load_first,
    never_inline,
    prefetch,
    splat,
    store,
    store_first,
    transpose,
)

from .epilogue import finish_vector
from .tile import HALF, NARROW, PANEL, ROWS, SHORT, TERMS_A_LINE, tile_of

# A sum of more terms is made of parts of this many, so that it keeps its digits.
LONGEST = 512
# `pack` transposes the weights of so many input channels at a time.
CHANNELS_AT_ONCE = 16
# A variable that starts from a literal 0 has Numba compile each helper that it is passed to twice.
ZERO: Any = np.int64(0)


class Shape(NamedTuple):
    """The size of a product."""

    rows: int
    columns: int
    runs: int
    depth: int
    """The terms of one run."""
    longest: int
    """The most terms that are summed one after another."""
    steps: tuple[int, int]
    """The distance between rows in `a` and in `out`, unless they are listed."""


@jd.numba_helper(inline=True, borrows=True)
def finish_into(
    out: np.ndarray, at: int, count: int, y: Any, maps: Any, residual: np.ndarray, activation: Any
) -> None:
    """Writes `count` lanes of `y` after the epilogue. `residual` is like `out`, or empty."""
    a, b, c, d = maps
    if residual.size:
        b = b + load_first(residual, at, count, splat(y, 0))
    store_first(out, at, count, finish_vector(y, (a, b, c, d), activation))


@jd.numba_helper(inline=True, borrows=True)
def finish_at(out: np.ndarray, at: int, count: int, y: Any, ending: Any, first: int) -> None:
    """As `finish_into`, for the filters from `first` on. `ending` is as for `multiply`."""
    if not len(ending[0]):
        store_first(out, at, count, y)
    else:
        affine, step, zero = ending[0], len(ending[0]) // 4, splat(y, 0)
        maps = (
            load_first(affine, first, count, zero), load_first(affine, first + step, count, zero),
            load_first(affine, first + 2 * step, count, zero),
            load_first(affine, first + 3 * step, count, zero),
        )  # fmt: skip
        finish_into(out, at, count, y, maps, ending[1], ending[2])


@jd.numba_helper(inline=True, borrows=True)
def _offsets(places: np.ndarray | None, steps: tuple[int, int], row: int) -> tuple[int, int]:
    if places is None:
        return row * steps[0], row * steps[1]
    return places[np.uint64(row), 0], places[np.uint64(row), 1]


@jd.numba_helper(inline=True, borrows=True)
def _tile_rows(places: np.ndarray | None, steps: tuple[int, int], i: int, last: int) -> Any:
    """The `last` row stands in for those after it, which spares the tile a branch for each."""
    return (
        _offsets(places, steps, i),
        _offsets(places, steps, min(i + 1, last)),
        _offsets(places, steps, min(i + 2, last)),
        _offsets(places, steps, min(i + 3, last)),
        _offsets(places, steps, min(i + 4, last)),
        _offsets(places, steps, min(i + 5, last)),
    )


@jd.numba_helper(inline=True, borrows=True)
def _lines(ahead: Any, done: int, terms: tuple[int, int, int]) -> tuple[Any, int]:
    """The cache lines that the next tile fetches, and how many are done after it."""
    if ahead is None:
        return (0, 0), done
    if done >= ahead[4]:
        return (0, 0), done
    array, origin, step, run, _, _ = ahead
    position = origin + done // run * lanes(array) + done % run * step
    return (position, step), done + (terms[1] - terms[0]) * -(-terms[2] // TERMS_A_LINE)


@jd.numba_helper(inline=True, borrows=True)
def _fetch_next(out: Any, a: Any, rows: Any, offset: int) -> None:
    """Fetches what the next tile adds to a lanewise one, if its rows go on as these do."""
    further, later = ROWS * (rows[1][0] - rows[0][0]), ROWS * (rows[1][1] - rows[0][1])
    for source, target in rows:
        prefetch(a[0], a[1] + source + offset + further)
        prefetch(out[0], out[1] + target + later)


@jd.numba_helper(inline=True, borrows=True)
def _is_due(ending: Any) -> bool:
    if ending is None:
        return False
    return len(ending[0]) > 0


@jd.numba_helper(inline=True, borrows=True)
def _fetch_rows(out: Any, residual: np.ndarray, rows: Any) -> None:
    """Fetches what a tile needs after its sums."""
    for _, target in rows:
        prefetch(out[0], out[1] + target)
        if len(residual):
            prefetch(residual, out[1] + target)


def _multiplier(lanewise: bool, is_flat: bool) -> Callable[..., int]:
    kind = lanewise, is_flat
    wide, narrow = tile_of(PANEL, *kind), tile_of(NARROW, *kind)
    half, has_half = (tile_of(HALF, *kind), True) if HALF > NARROW else (narrow, False)

    @jd.numba_helper(borrows=True)
    def multiply(
        out: Any, a: Any, b: Any, places: np.ndarray | None, runs: np.ndarray | None,
        shape: Shape, add: bool, ending: Any, ahead: Any,
    ) -> int:  # fmt: skip
        """Sets `out` to a product of any size, or adds that to it. See `tile` for the arguments.

        `b` ends with the distance between its panels. `places` has each row's offsets in `a` and
        in `out`; with none, the rows are `shape.steps` apart.
        `ending` is `None` or (affine, residual, activation); each panel then ends with its maps.
        It is left out if `affine` is empty.
        `ahead` is `None` or (array, origin, step, run, total, done): `total` cache lines to fetch,
        in neighbouring runs of `run` lines that are `step` apart. The new `done` is returned.
        """
        never_inline()
        n_rows, width, n_runs, depth, longest, steps = shape
        batch, is_single = max(longest // depth, 1), lanes(out[0]) == LANES
        done = ZERO if ahead is None else ahead[5]
        first = start = ZERO
        while first < max(n_runs, 1):
            terms = first, min(first + batch, n_runs), min(longest, depth - start)
            adds, is_last = (
                add or first + start > 0,
                terms[1] == n_runs and start + longest >= depth,
            )
            is_due, i = is_last and _is_due(ending), ZERO
            while i < n_rows:
                # Two short tiles take less time than two whole ones.
                stop = i + SHORT if ROWS < n_rows - i <= 2 * SHORT else min(i + ROWS, n_rows)
                rows, column = _tile_rows(places, steps, i, stop - 1), ZERO
                while column < width:
                    count, at = width - column, b[1] + column // PANEL * b[3] + column % PANEL
                    left = a[0], a[1] + start * a[2] + lanewise * column, a[2]
                    arrays = (out[0], out[1] + column), left, (b[0], at + start * b[2], b[2])
                    own = count, stop - i <= SHORT, adds, at + b[3] - 4 * PANEL if is_due else -1
                    if lanewise and not add and runs is not None and n_runs:
                        _fetch_next(arrays[0], left, rows, runs[np.uint64(n_runs - 1), 0])
                    if not lanewise and ending is not None:
                        _fetch_rows(arrays[0], ending[1], rows)
                    if is_single and count >= PANEL:
                        line, done = _lines(ahead, done, terms)
                        wide(arrays, rows, runs, terms, own, ending, ahead, line)
                        column += PANEL
                    elif has_half and count >= HALF:
                        half(arrays, rows, runs, terms, own, ending, None, (0, 0))
                        column += HALF
                    else:
                        narrow(arrays, rows, runs, terms, own, ending, None, (0, 0))
                        column += NARROW
                i = stop
            start += longest
            if start >= depth:
                first, start = first + batch, 0
        return done

    return multiply


multiply = _multiplier(lanewise=False, is_flat=False)
multiply_listed = _multiplier(lanewise=False, is_flat=True)
multiply_lanes = _multiplier(lanewise=True, is_flat=True)


@jd.numba_helper
def row_parts(n_tasks: int, rows: int, least: int) -> int:
    """Into how many shares of `least` rows or more to cut. Further tasks divide the panels."""
    parts = n_tasks
    while parts % 2 == 0 and parts * least > rows:
        parts //= 2
    return parts


@jd.numba_helper(inline=True, borrows=True)
def copy_row(packed: np.ndarray, at: int, source: np.ndarray, start: int, width: int) -> None:
    """Fills a row of a panel with `width` numbers, and zeros after them."""
    for lane in range(0, PANEL, LANES):
        values = load_first(source, start + lane, width - lane, 0, LANES)
        store(packed, at + lane, convert(values, packed))


@jd.numba_helper(inline=True, borrows=True)
def copy_numbers(out: np.ndarray, to: int, source: np.ndarray, at: int, count: int) -> None:
    """Avoids a masked store where it can, which is slow on some processors."""
    done = 0
    while done + NARROW < count:
        store(out, to + done, load(source, at + done, NARROW))
        done += NARROW
    done = max(count - NARROW, 0)
    store_first(out, to + done, count, load_first(source, at + done, count, 0, NARROW))


@jd.numba_helper(inline=True)
def from_bits(bits: Any) -> Any:
    """The bfloat16 numbers whose bits are the values of these lanes, in float32."""
    return bitcast(convert(bits, np.int32) << 16, np.float32)


@jd.numba_helper(borrows=True)
def pack(
    packed: np.ndarray, at: int, weights: np.ndarray, shape: tuple[int, int, int],
    filters_first: bool, first: int, width: int, scratch: np.ndarray,
) -> None:  # fmt: skip
    """Makes a panel of `width` filters from number `first` on: a row for each tap and channel.

    `shape` is (taps, channels, filters). The flat `weights` have their axes in that order, or in
    the opposite one if `filters_first`. `scratch` has `CHANNELS_AT_ONCE` rows for each tap.
    Weights of two bytes are the bits of bfloat16 numbers.
    """
    never_inline()
    taps, channels, filters = shape
    terms = taps * channels
    if not filters_first:
        for term in range(terms):
            copy_row(packed, at + term * PANEL, weights, term * filters + first, width)
    elif taps == 1 and width == PANEL:
        for start in range(0, terms, 64):  # Rows that are half written stay in the cache.
            source = weights, first * terms + start, terms
            transpose((packed, at + start * PANEL, PANEL), source, width, min(terms - start, 64))
    else:
        for start in range(0, channels, CHANNELS_AT_ONCE):
            count = min(CHANNELS_AT_ONCE, channels - start)
            source = weights, first * terms + start * taps, terms
            transpose((scratch, ZERO, PANEL), source, width, count * taps)
            for tap in range(taps):
                for i in range(count):
                    row = at + (tap * channels + start + i) * PANEL
                    copy_row(packed, row, scratch, (i * taps + tap) * PANEL, width)
    if weights.itemsize == 2:
        for place in range(at, at + terms * PANEL, lanes(packed)):
            store(packed, place, convert(from_bits(load(packed, place)), packed))


@jd.numba_helper(borrows=True)
def pack_cyclic(
    packed: np.ndarray, at: int, source: np.ndarray, rows: int, steps: tuple[int, int],
    channels: tuple[int, int, int],
) -> None:  # fmt: skip
    """Fills `rows` rows of a panel with a number for each channel, going round if they run out.

    `steps` lie between the rows and between the channels of `source`. `channels` is the lowest
    channel, their number, and which of them comes first.
    """
    never_inline()
    lowest, count, channel = channels
    channel %= count
    start, goes_round = (lowest + channel) * steps[1], channel + PANEL > count
    if steps[1] == 1 and not goes_round:
        for row in range(rows):
            copy_row(packed, at + row * PANEL, source, start + row * steps[0], PANEL)
    elif steps[0] == 1 and not goes_round:
        transpose((packed, at, PANEL), (source, start, steps[1]), PANEL, rows)
    else:
        for lane in range(PANEL):
            for row in range(rows):
                packed[at + row * PANEL + lane] = source[start + row * steps[0]]
            channel = 0 if channel + 1 == count else channel + 1
            start = (lowest + channel) * steps[1]
