"""The innermost loop of every product in `nn`: six rows by a few vectors of columns, in registers.

Both the rows and the terms of the sums are offsets into flat arrays. The one loop is thus a matrix
product, a convolution or a convolution's weight gradient, with nothing copied.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    fma,
    load,
    load_first,
    prefetch_far,
    register_bytes,
    splat,
    store,
    store_first,
)

from .epilogue import activate_six, fma_six

# A short tile has fewer rows, but still enough sums to hide the time that each step takes.
ROWS, SHORT = 6, 4
# The widths of tiles. In float32 the widest fills 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
PANEL, HALF, NARROW = (64, 32, 16) if register_bytes() == 64 else (16, 8, 8)
# So many terms are summed for each cache line that is fetched ahead.
TERMS_A_LINE = 8


def tile_of(width: int, lanewise: bool, is_flat: bool) -> Callable[..., None]:
    """The tile of `width` columns. The narrowest takes fewer too. If `is_flat`, `depth` is 1."""
    is_ragged = width == NARROW

    @jd.numba_helper(inline=True, borrows=True)
    def row(array: np.ndarray, at: int, count: int) -> Any:
        return load_first(array, at, count, 0, width) if is_ragged else load(array, at, width)

    @jd.numba_helper(inline=True, borrows=True)
    def number(array: np.ndarray, at: int, count: int) -> Any:
        return array[np.uint64(at)]

    @jd.numba_helper(inline=True, borrows=True)
    def write(array: np.ndarray, at: int, count: int, value: Any) -> None:
        if is_ragged:
            store_first(array, at, count, value)
        else:
            store(array, at, value)

    @jd.numba_helper(inline=True, borrows=True)
    def plus(s: Any, array: np.ndarray, at: Any, count: int) -> Any:
        return (
            s[0] + row(array, at[0], count), s[1] + row(array, at[1], count),
            s[2] + row(array, at[2], count), s[3] + row(array, at[3], count),
            s[4] + row(array, at[4], count), s[5] + row(array, at[5], count),
        )  # fmt: skip

    @jd.numba_helper(inline=True, borrows=True)
    def mapped(sums: Any, maps: np.ndarray, at: int) -> Any:
        return fma_six(sums, load(maps, at, width), load(maps, at + PANEL, width))

    factor = row if lanewise else number

    @jd.numba_helper(inline=True, borrows=True)
    def add_up(
        arrays: Any, rows: Any, runs: np.ndarray | None, terms: Any, count: int, ahead: Any,
        line: tuple[int, int], is_short: bool,
    ) -> Any:  # fmt: skip
        (a0, _), (a1, _), (a2, _), (a3, _), (a4, _), (a5, _) = rows
        out, a, b = arrays
        x, position = a[0], line[0]
        s0 = s1 = s2 = s3 = s4 = s5 = splat(out[0], 0, width)
        for run in range(terms[0], terms[1]):
            left, right = a[1], b[1]
            if runs is not None:
                left, right = left + runs[np.uint64(run), 0], right + runs[np.uint64(run), 1]
            for k in range(1 if is_flat else terms[2]):
                if ahead is not None and not k % TERMS_A_LINE:
                    prefetch_far(ahead[0], position)
                    position += line[1]
                w = row(b[0], right, count) if lanewise else load(b[0], right, width)
                s0 = fma(factor(x, a0 + left, count), w, s0)
                s1 = fma(factor(x, a1 + left, count), w, s1)
                s2 = fma(factor(x, a2 + left, count), w, s2)
                s3 = fma(factor(x, a3 + left, count), w, s3)
                s4 = s3 if is_short else fma(factor(x, a4 + left, count), w, s4)
                s5 = s3 if is_short else fma(factor(x, a5 + left, count), w, s5)
                left, right = left + a[2], right + b[2]
        return s0, s1, s2, s3, s4, s5

    @jd.numba_helper(inline=True, borrows=True)
    def tile(
        arrays: Any, rows: Any, runs: np.ndarray | None, terms: Any, options: Any, ending: Any,
        ahead: Any, line: tuple[int, int],
    ) -> None:  # fmt: skip
        """Sets `count` columns of six rows of `out` to sums of products, or adds those to them.

        `arrays` is (out, a, b), and `options` is (count, is_short, add, maps_at). In a short tile
        the last two rows repeat the one before them.

        `out` is (array, origin), and `a` and `b` are (array, origin, step). `rows` has each row's
        offsets in `a` and in `out`; a row may stand there twice. A term is a row of `b` times a
        number of `a`, and `b` must then have room for the whole width. If `lanewise`, it is a row
        of `b` times a row of `a`.

        `terms` is (first, stop, depth). Each of `runs[first:stop]` has the offsets in `a` and in
        `b` of `depth` terms, a step apart. With no `runs`, they start at the origins.
        `ahead` is `None`, or starts with an array to fetch for later, from the position `line[0]`
        on in steps of `line[1]`. `ending` is `None` or (affine, residual, activation). It is
        applied unless `maps_at` is negative, with the four rows of `b` from there on as its maps.
        """
        (_, t0), (_, t1), (_, t2), (_, t3), (_, t4), (_, t5) = rows
        ((target, origin), _, b), (count, is_short, add, maps_at) = arrays, options
        # Each call becomes a loop of its own, in which `is_short` is a constant.
        if is_short and width == PANEL:
            sums = add_up(arrays, rows, runs, terms, count, ahead, line, is_short)
        else:
            sums = add_up(arrays, rows, runs, terms, count, ahead, line, np.bool_(False))
        at = origin + t0, origin + t1, origin + t2, origin + t3, origin + t4, origin + t5
        if add:
            sums = plus(sums, target, at, count)
        if ending is not None and maps_at >= 0:
            _, residual, activation = ending
            sums = mapped(sums, b[0], maps_at)
            if residual.size:
                sums = plus(sums, residual, at, count)
            sums = mapped(activate_six(sums, activation), b[0], maps_at + 2 * PANEL)
        write(target, at[0], count, sums[0])
        write(target, at[1], count, sums[1])
        write(target, at[2], count, sums[2])
        write(target, at[3], count, sums[3])
        write(target, at[4], count, sums[4])
        write(target, at[5], count, sums[5])

    return tile
