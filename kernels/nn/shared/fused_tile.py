"""The innermost loop of the fused operators: a few pixels by a panel of channels, in registers.

Importing this imports Numba.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jdispatch.simd import (
    HAS_AVX512,
    LANES,
    emit_fma,
    emit_indices,
    emit_load_first,
    emit_prefetch,
    emit_store_first,
)

HALF = LANES // 2
# The sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
PIXELS, PANEL = (8, 3 * LANES) if HAS_AVX512 else (6, LANES)
# The vectors that a pixel's sums are made of, for panels of every width, narrowest first.
_SHAPES = (
    [(HALF,), (LANES,), (HALF, HALF, HALF), (LANES, LANES), (LANES, LANES, LANES)]
    if HAS_AVX512
    else [(HALF,), (HALF, HALF)]
)
# So many terms are summed for each cache line that is fetched ahead.
RUN = 8


@intrinsic
def tile(
    typing: Any, source: Any, starts: Any, first: Any, offsets: Any, weights: Any, depthwise: Any,
    activation: Any, residual: Any, ahead: Any, out: Any, position: Any, step: Any, pixels: Any,
    width: Any, start: Any, stop: Any,
) -> Any:  # fmt: skip
    """Writes `width` channels of `pixels` pixels, `step` apart from `out[position]` on.

    Term `k` of pixel `p` is row `k` of `weights` times what `source` holds at
    `starts[first + p] + offsets[k]`: one number, or one for each channel if `depthwise`. The terms
    `start:stop` are summed. After a row for each offset, four rows of `weights` hold the affine
    maps. `activation` is (low, high, gated). `residual` is laid out like `out`, or is empty.
    `ahead` is an array, a position and a step: the lines to fetch for later, one in each `RUN`.
    A whole tile is always read, so `starts` must have `PIXELS` valid entries from `first` on.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, values)
        ]
        array, position, step = cgutils.unpack_tuple(builder, values[8])
        data = context.make_array(ahead[0])(context, builder, array).data
        arrays[8] = builder.gep(data, [position]), step
        _Tile(builder, *arrays).emit()

    kinds = source, starts, types.intp, offsets, weights, types.boolean, activation, residual
    ahead = types.Tuple((ahead[0], types.intp, types.intp))
    return types.none(*kinds, ahead, out, *[types.intp] * 6), generate


class _Tile:
    def __init__(self, builder: Any, *arguments: Any) -> None:
        source, starts, first, offsets, weights, self.depthwise, activation = arguments[:7]
        self.residual, self.ahead, out, self.position = arguments[7:11]
        self.step, self.pixels, self.width, self.start, self.stop = arguments[11:]
        self.builder, self.index = builder, first.type
        self.offsets, self.terms, self.weights = offsets.data, offsets.nitems, weights.data
        self.low, self.high, self.gated = cgutils.unpack_tuple(builder, activation)
        self.out = out.data
        starts = builder.gep(starts.data, [first])
        self.sources = [
            builder.gep(source.data, [builder.load(self._at(starts, p))]) for p in range(PIXELS)
        ]

    def emit(self) -> None:
        narrower = 0
        for shape in _SHAPES:
            excess = self.builder.sub(self.width, self.index(narrower + 1))
            fits = self.builder.icmp_unsigned("<", excess, self.index(sum(shape) - narrower))
            with self.builder.if_then(fits):
                self._emit_shape([(sum(shape[:i]), lanes) for i, lanes in enumerate(shape)])
            narrower = sum(shape)

    def _emit_shape(self, columns: list[tuple[int, int]]) -> None:
        builder = self.builder
        sums = {
            (pixel, column): cgutils.alloca_once_value(builder, _vector(column[1])(None))
            for pixel in range(PIXELS)
            for column in columns
        }

        def update(change: Callable[..., Any]) -> None:
            for (pixel, column), total in sums.items():
                builder.store(change(builder.load(total), pixel, column), total)

        def weight_row(row: Any) -> dict[tuple[int, int], Any]:
            start = builder.gep(self.weights, [builder.mul(row, self.index(PANEL))])
            return {column: self._load(start, *column) for column in columns}

        def affine(row: int) -> None:
            gain, shift = (weight_row(builder.add(self.terms, self.index(row + i))) for i in (0, 1))
            update(lambda total, _, column: emit_fma(builder, total, gain[column], shift[column]))

        def add_term(term: Any, read: Callable[..., Any]) -> None:
            offset, weights = builder.load(builder.gep(self.offsets, [term])), weight_row(term)
            for (pixel, column), total in sums.items():
                value = read(builder.gep(self.sources[pixel], [offset]), *column)
                builder.store(emit_fma(builder, value, weights[column], builder.load(total)), total)

        def places(array: Any, visit: Callable[[Any, Any, Any], None]) -> None:
            """Visits each sum that is wanted, with its address in `array` and its lanes' count."""
            for pixel in range(PIXELS):
                is_wanted = builder.icmp_signed("<", self.index(pixel), self.pixels)
                with builder.if_then(is_wanted, True):
                    at = builder.add(self.position, builder.mul(self.step, self.index(pixel)))
                    for column in columns:
                        address = self._address(builder.gep(array, [at]), *column)
                        left = builder.sub(self.width, self.index(column[0]))
                        visit(sums[pixel, column], address, left)

        def add_residual(total: Any, address: Any, left: Any) -> None:
            value = emit_load_first(builder, address, left, total.type.pointee(None))
            builder.store(builder.fadd(builder.load(total), value), total)

        with builder.if_else(self.depthwise) as (depthwise, dense):
            with depthwise, cgutils.for_range(builder, self.stop, self.start) as loop:
                add_term(loop.index, self._load)
            with dense:
                self._emit_runs(lambda term: add_term(term, self._load_one))
        affine(0)
        with builder.if_then(cgutils.is_not_null(builder, self.residual.nitems)):
            places(self.residual.data, add_residual)
        update(lambda total, *_: self._clip(total, self.low, self.high))
        with builder.if_then(self.gated):
            update(lambda total, *_: self._hardswish(total))
        affine(2)
        places(self.out, lambda total, at, n: emit_store_first(builder, at, n, builder.load(total)))

    def _emit_runs(self, add_term: Callable[[Any], None]) -> None:
        builder, (ahead, step) = self.builder, self.ahead
        runs = builder.udiv(builder.sub(self.stop, self.start), self.index(RUN))
        with cgutils.for_range(builder, runs) as run:
            emit_prefetch(builder, builder.gep(ahead, [builder.mul(run.index, step)]), False)
            first = builder.add(self.start, builder.mul(run.index, self.index(RUN)))
            with cgutils.for_range(builder, self.index(RUN)) as loop:
                add_term(builder.add(first, loop.index))
        rest = builder.add(self.start, builder.mul(runs, self.index(RUN)))
        with cgutils.for_range(builder, self.stop, rest) as loop:
            add_term(loop.index)

    def _clip(self, value: Any, low: Any, high: Any) -> Any:
        """Leaves NaN as it is."""
        for symbol, bound in ((">", low), ("<", high)):
            bound = self._splat(bound, value.type.count)
            beyond = self.builder.fcmp_ordered(symbol, bound, value)
            value = self.builder.select(beyond, bound, value)
        return value

    def _hardswish(self, value: Any) -> Any:
        number, lanes = value.type.element, value.type.count
        slope, offset = (self._splat(number(n), lanes) for n in (1 / 6, 0.5))
        gate = emit_fma(self.builder, value, slope, offset)
        return self.builder.fmul(value, self._clip(gate, number(0), number(1)))

    def _at(self, pointer: Any, offset: int) -> Any:
        return self.builder.gep(pointer, [self.index(offset)])

    def _address(self, pointer: Any, offset: int, lanes: int) -> Any:
        return self.builder.bitcast(self._at(pointer, offset), _vector(lanes).as_pointer())

    def _load(self, pointer: Any, offset: int, lanes: int) -> Any:
        return self.builder.load(self._address(pointer, offset, lanes), align=4)

    def _load_one(self, pointer: Any, offset: int, lanes: int) -> Any:
        return self._splat(self.builder.load(pointer), lanes)

    def _splat(self, number: Any, lanes: int) -> Any:
        one = self.builder.insert_element(_vector(1)(ir.Undefined), number, ir.IntType(32)(0))
        return self.builder.shuffle_vector(one, one, emit_indices([0] * lanes))


def _vector(lanes: int) -> Any:
    return ir.VectorType(ir.FloatType(), lanes)
