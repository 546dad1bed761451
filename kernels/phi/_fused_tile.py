"""The innermost loop of `phi::fused_conv2d`: a few pixels by a panel of channels, in registers.

Importing this imports Numba.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .._simd import HAS_AVX512, LANES, emit_fma, emit_indices, emit_store_first

HALF = LANES // 2
# The sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
PIXELS, PANEL = (8, 3 * LANES) if HAS_AVX512 else (4, 3 * HALF)
# The vectors that a pixel's sums are made of, for panels of every width, narrowest first.
_SHAPES = (
    [(HALF,), (LANES,), (HALF, HALF, HALF), (LANES, LANES), (LANES, LANES, LANES)]
    if HAS_AVX512
    else [(HALF,), (HALF, HALF), (HALF, HALF, HALF)]
)


@intrinsic
def tile(
    typing: Any, source: Any, starts: Any, first: Any, offsets: Any, weights: Any, depthwise: Any,
    activation: Any, out: Any, position: Any, step: Any, pixels: Any, width: Any, start: Any,
    stop: Any,
) -> Any:  # fmt: skip
    """Writes `width` channels of `pixels` pixels, `step` apart from `out[position]` on.

    Term `k` of pixel `p` is row `k` of `weights` times what `source` holds at
    `starts[first + p] + offsets[k]`: one number, or one for each channel if `depthwise`. The terms
    `start:stop` are summed. After a row for each offset, four rows of `weights` hold the affine
    maps. `activation` is (low, high, gated).
    A whole tile is always read, so `starts` must have `PIXELS` valid entries from `first` on.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, values)
        ]
        _Tile(builder, *arrays).emit()

    numbers = [types.intp] * 6
    kinds = source, starts, types.intp, offsets, weights, types.boolean, activation, out, *numbers
    return types.none(*kinds), generate


class _Tile:
    def __init__(self, builder: Any, *arguments: Any) -> None:
        source, starts, first, offsets, weights, self.depthwise, activation, out = arguments[:8]
        position, self.step, self.pixels, self.width, self.start, self.stop = arguments[8:]
        self.builder, self.index = builder, first.type
        self.offsets, self.terms, self.weights = offsets.data, offsets.nitems, weights.data
        self.low, self.high, self.gated = cgutils.unpack_tuple(builder, activation)
        self.out = builder.gep(out.data, [position])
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
            for column in columns
            for pixel in range(PIXELS)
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

        with builder.if_else(self.depthwise) as branches:
            for branch, read in zip(branches, (self._load, self._load_one)):
                with branch, cgutils.for_range(builder, self.stop, self.start) as loop:
                    offset = builder.load(builder.gep(self.offsets, [loop.index]))
                    weights = weight_row(loop.index)
                    for pixel, source in enumerate(self.sources):
                        for column in columns:
                            total = sums[pixel, column]
                            value = read(builder.gep(source, [offset]), *column)
                            added = emit_fma(builder, value, weights[column], builder.load(total))
                            builder.store(added, total)
        affine(0)
        update(lambda total, *_: self._clip(total, self.low, self.high))
        with builder.if_then(self.gated):
            update(lambda total, *_: self._hardswish(total))
        affine(2)
        for pixel in range(PIXELS):
            with builder.if_then(builder.icmp_signed("<", self.index(pixel), self.pixels), True):
                target = builder.gep(self.out, [builder.mul(self.step, self.index(pixel))])
                for column in columns:
                    address = self._address(target, *column)
                    left = builder.sub(self.width, self.index(column[0]))
                    emit_store_first(builder, address, left, builder.load(sums[pixel, column]))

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
