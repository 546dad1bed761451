"""Unrolled Numba code for strips: one vector of channels in each of some neighbouring pixels.

A strip is addressed by `place`, a tuple of the flat position of its row's column 0, the distance
between columns, its first column and the row's width. Columns outside the row are not touched.
Importing this module imports Numba.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .._simd import Vector, emit_fma, load_masked, store_masked

_PLACE = types.UniTuple(types.intp, 4)


def _emit_call(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> Any:
    kind = context.typing_context.resolve_value_type(function)
    signature = kind.get_call_type(context.typing_context, tuple(kinds), {})
    return context.get_function(kind, signature)(builder, values)


@contextlib.contextmanager
def _if_inside(builder: Any, place: Any, offset: int) -> Iterator[Any]:
    """What is emitted within runs if the strip's column `offset` exists. Yields its position."""
    origin, step, first, width = cgutils.unpack_tuple(builder, place)
    column = builder.add(first, first.type(offset))
    with builder.if_then(builder.icmp_unsigned("<", column, width), likely=True):
        yield builder.add(origin, builder.mul(column, step))


def strip_loader(count: int) -> Any:
    """`load(array, place, mask)`: a tuple of `count` vectors, which are zero outside the row."""

    @intrinsic
    def load(typing: Any, array: Any, place: Any, mask: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            zero = context.get_value_type(Vector(array.dtype))(None)
            slots = [cgutils.alloca_once_value(builder, zero) for _ in range(count)]
            for offset, slot in enumerate(slots):
                with _if_inside(builder, values[1], offset) as at:
                    call = (array, types.intp, mask), (values[0], at, values[2])
                    builder.store(_emit_call(context, builder, load_masked, *call), slot)
            return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

        return types.UniTuple(Vector(array.dtype), count)(array, _PLACE, mask), generate

    return load


@intrinsic
def store_strip(typing: Any, array: Any, place: Any, mask: Any, vectors: Any) -> Any:
    """Writes where a loader reads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kinds = array, types.intp, vectors.dtype, mask
        for offset, vector in enumerate(cgutils.unpack_tuple(builder, values[3])):
            with _if_inside(builder, values[1], offset) as at:
                _emit_call(
                    context, builder, store_masked, kinds, (values[0], at, vector, values[2])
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
            for offset, uses in sorted(terms.items()):
                with _if_inside(builder, where, offset) as at:
                    call = (array, types.intp, mask), (data, at, active)
                    column = _emit_call(context, builder, load_masked, *call)
                    for s, f in uses:
                        with builder.if_then(builder.icmp_signed(">", limit, limit.type(f)), True):
                            total = emit_fma(builder, column, by[f], builder.load(slots[s]))
                            builder.store(total, slots[s])
            return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

        return sums(array, _PLACE, mask, factors, types.intp, sums), generate

    return add_products
