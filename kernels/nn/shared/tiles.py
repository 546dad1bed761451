"""Products and transposes of small float32 matrices, a tile of registers at a time.

A matrix here is a flat array and the distance between its rows. Importing this imports Numba.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

import jdispatch as jd
from jdispatch.simd import HAS_AVX512, LANES, emit_fma, emit_indices

# A tile's sums fill half of the registers: 16 of AVX-512's or Arm's 32, and 8 of AVX2's 16.
TILE_ROWS, TILE_COLUMNS = (8, 2 * LANES) if HAS_AVX512 else (4, LANES)
# This many terms are summed in registers. Their operands stay in the first-level cache.
DEPTH = 64
SQUARE = LANES if HAS_AVX512 else LANES // 2

Matrix = tuple[np.ndarray, int, int]
"""An array, the position of the first element, and the distance between rows."""


@intrinsic
def never_inline(typing: Any) -> Any:
    """Keeps LLVM from copying the calling function into its callers, which is slow to compile."""

    def generate(context: Any, builder: Any, *_: Any) -> None:
        builder.function.attributes.add("noinline")

    return types.none(), generate


def _addresser(context: Any, builder: Any, kind: Any, matrix: Any) -> Any:
    """A function that emits the address of `count` elements from `matrix[row, column]` on."""
    array, *numbers = cgutils.unpack_tuple(builder, matrix)
    start, step = (context.cast(builder, n, k, types.intp) for n, k in zip(numbers, kind[1:]))
    data = builder.gep(context.make_array(kind[0])(context, builder, array).data, [start])

    def address(row: Any, column: Any, count: int) -> Any:
        row, column = (step.type(i) if isinstance(i, int) else i for i in (row, column))
        first = builder.gep(data, [builder.add(builder.mul(row, step), column)])
        return builder.bitcast(first, ir.VectorType(data.type.pointee, count).as_pointer())

    return address


def _emit_tile(builder: Any, out: Any, a: Any, b: Any, depth: Any, add: Any, columns: int) -> None:
    zero = ir.VectorType(ir.FloatType(), columns)(None)
    sums = [cgutils.alloca_once_value(builder, zero) for _ in range(TILE_ROWS)]
    with cgutils.for_range(builder, depth) as loop:
        right = builder.load(b(loop.index, 0, columns), align=4)
        for row, total in enumerate(sums):
            one = builder.load(a(row, loop.index, 1), align=4)
            left = builder.shuffle_vector(one, one, emit_indices([0] * columns))
            builder.store(emit_fma(builder, left, right, builder.load(total)), total)
    with builder.if_then(add):
        for row, total in enumerate(sums):
            before = builder.load(out(row, 0, columns), align=4)
            builder.store(builder.fadd(before, builder.load(total)), total)
    for row, total in enumerate(sums):
        builder.store(builder.load(total), out(row, 0, columns), align=4)


@intrinsic
def _multiply_tile(
    typing: Any, out: Any, a: Any, b: Any, depth: Any, is_narrow: Any, flip: Any, add: Any
) -> Any:
    """Sets or adds to a tile of `out` the product of `a`, or its transpose, and `b`.

    A narrow tile is one vector wide.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, a, b = (_addresser(context, builder, *x) for x in zip(signature.args, arguments[:3]))
        depth, is_narrow, flip, add = arguments[3:]
        with builder.if_else(flip) as orders:
            for order, left in zip(orders, (lambda i, j, count: a(j, i, count), a)):
                with order, builder.if_else(is_narrow) as widths:
                    for width, columns in zip(widths, (LANES, TILE_COLUMNS)):
                        with width:
                            _emit_tile(builder, out, left, b, depth, add, columns)

    return types.none(out, a, b, types.intp, *[types.boolean] * 3), generate


@intrinsic
def _transpose_square(typing: Any, out: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        write, read = (_addresser(context, builder, *x) for x in zip(signature.args, arguments))
        rows = [builder.load(read(row, 0, SQUARE), align=1) for row in range(SQUARE)]
        if source[0].dtype == types.boolean:
            rows = [builder.uitofp(row, ir.VectorType(ir.FloatType(), SQUARE)) for row in rows]
        # Interleaving the upper rows with the lower ones, log2(SQUARE) times over, transposes.
        half = SQUARE // 2
        zips = [
            emit_indices(at + i // 2 + i % 2 * SQUARE for i in range(SQUARE)) for at in (0, half)
        ]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:])
            rows = [builder.shuffle_vector(*pair, picks) for pair in pairs for picks in zips]
        for row, vector in enumerate(rows):
            builder.store(vector, write(row, 0, SQUARE), align=4)

    return types.none(out, source), generate


@jd.numba_helper
def multiply(
    out: Matrix, a: Matrix, b: Matrix, shape: tuple[int, int, int], flip: bool, add: bool
) -> None:
    """Sets `out` to `a @ b`, or to `a.T @ b` if `flip`, or adds that to it.

    `shape` gives the rows, the columns and the length of the sums. Rows and columns are rounded up
    to `TILE_ROWS` and `LANES`, for which the arrays must have room.
    """
    never_inline()
    rows, columns, depth = shape
    for start in range(0, depth, DEPTH):
        for row in range(0, rows, TILE_ROWS):
            left = start * a[2] + row if flip else row * a[2] + start
            for column in range(0, columns, TILE_COLUMNS):
                _multiply_tile(
                    (out[0], out[1] + row * out[2] + column, out[2]),
                    (a[0], a[1] + left, a[2]),
                    (b[0], b[1] + start * b[2] + column, b[2]),
                    min(DEPTH, depth - start), columns - column <= LANES, flip, add or start > 0,
                )  # fmt: skip


@jd.numba_helper
def transpose(out: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Copies `source[:rows, :columns]`, float32 or boolean, transposed into float32 `out`."""
    never_inline()
    if min(rows, columns) < SQUARE:
        for i in range(rows):
            for j in range(columns):
                out[0][out[1] + j * out[2] + i] = source[0][source[1] + i * source[2] + j]
        return
    for next_i in range(0, rows, SQUARE):
        for next_j in range(0, columns, SQUARE):
            # The last squares overlap their neighbours, to stay inside the matrix.
            i, j = min(next_i, rows - SQUARE), min(next_j, columns - SQUARE)
            _transpose_square(
                (out[0], out[1] + j * out[2] + i, out[2]),
                (source[0], source[1] + i * source[2] + j, source[2]),
            )
