"""Unrolled Numba code for strips: one vector of channels in each of some neighbouring pixels.

A strip is addressed by `place`, a tuple of the flat position of its row's column 0, the distance
between columns, its first column and the row's width. Columns outside the row are not touched.
Importing this module imports Numba.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jdispatch.simd import Vector, emit_fma, load_masked, store_masked

_PLACE = types.UniTuple(types.intp, 4)


def _emit_call(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> Any:
    kind = context.typing_context.resolve_value_type(function)
    signature = kind.get_call_type(context.typing_context, tuple(kinds), {})
    return context.get_function(kind, signature)(builder, values)


def _columns(
    builder: Any, place: Any, mask: Any, offsets: Sequence[int], usual: Any = cgutils.true_bit
) -> Iterator[tuple[int, Any, Any, bool]]:
    """Emits the caller's loop body for each of the strip's columns at `offsets` that exists.

    It yields the offset, the position, the mask, and whether this is the version for the usual
    strip: inside the row, with every lane and `usual` true. That one has no further branches.
    """
    origin, step, first, width = cgutils.unpack_tuple(builder, place)
    columns = [builder.add(first, first.type(offset)) for offset in offsets]

    def is_inside(column: Any) -> Any:
        return builder.icmp_unsigned("<", column, width)

    bits = builder.bitcast(mask, ir.IntType(mask.type.count))
    is_full = builder.icmp_signed("==", bits, bits.type(-1))
    checks = is_full, is_inside(columns[0]), is_inside(columns[-1])
    with builder.if_else(functools.reduce(builder.and_, checks, usual), True) as (whole, part):
        with whole:
            for offset, column in zip(offsets, columns):
                yield (
                    offset,
                    builder.add(origin, builder.mul(column, step)),
                    mask.type([1] * mask.type.count),
                    True,
                )
        with part:
            for offset, column in zip(offsets, columns):
                with builder.if_then(is_inside(column), likely=True):
                    yield offset, builder.add(origin, builder.mul(column, step)), mask, False


def strip_loader(count: int) -> Any:
    """`load(array, place, mask)`: a tuple of `count` vectors, which are zero outside the row."""

    @intrinsic
    def load(typing: Any, array: Any, place: Any, mask: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            zero = context.get_value_type(Vector(array.dtype))(None)
            slots = [cgutils.alloca_once_value(builder, zero) for _ in range(count)]
            for offset, at, active, _ in _columns(builder, values[1], values[2], range(count)):
                call = (array, types.intp, mask), (values[0], at, active)
                builder.store(_emit_call(context, builder, load_masked, *call), slots[offset])
            return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

        return types.UniTuple(Vector(array.dtype), count)(array, _PLACE, mask), generate

    return load


@intrinsic
def store_strip(typing: Any, array: Any, place: Any, mask: Any, vectors: Any) -> Any:
    """Writes where a loader reads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kinds = array, types.intp, vectors.dtype, mask
        strip = cgutils.unpack_tuple(builder, values[3])
        for offset, at, active, _ in _columns(builder, values[1], values[2], range(len(strip))):
            _emit_call(
                context, builder, store_masked, kinds, (values[0], at, strip[offset], active)
            )

    return types.none(array, _PLACE, mask, vectors), generate


def strip_multiplier(terms: Mapping[int, Sequence[tuple[int, int]]]) -> Any:
    """`add_products(array, place, mask, factors, n_factors, sums)`, which returns the new sums.

    For each `(s, f)` in `terms[offset]` it adds the strip's column `offset` times `factors[f]` to
    `sums[s]`, loading each column once. Columns outside the row and factors from `n_factors` on
    are skipped, not taken for zero: that would turn an infinity into NaN.
    """

    @intrinsic
    def add_products(
        typing: Any, array: Any, place: Any, mask: Any, factors: Any, n_factors: Any, sums: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data, where, active, by, limit, start = values
            by, start = (cgutils.unpack_tuple(builder, group) for group in (by, start))
            slots = [cgutils.alloca_once_value(builder, value) for value in start]
            has_all = builder.icmp_signed(">=", limit, limit.type(len(by)))
            for offset, at, on, is_usual in _columns(
                builder, where, active, sorted(terms), has_all
            ):
                call = (array, types.intp, mask), (data, at, on)
                column = _emit_call(context, builder, load_masked, *call)
                for s, f in terms[offset]:
                    is_used = builder.icmp_signed(">", limit, limit.type(f))
                    with builder.if_then(cgutils.true_bit if is_usual else is_used, True):
                        total = emit_fma(builder, column, by[f], builder.load(slots[s]))
                        builder.store(total, slots[s])
            return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

        return sums(array, _PLACE, mask, factors, types.intp, sums), generate

    return add_products
