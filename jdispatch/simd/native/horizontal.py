"""Functions that work across the lanes of a vector."""

import math
import operator
from collections.abc import Callable
from typing import Any

from numba import types

from jdispatch.foreign.llvm.math.values import Value, where
from jdispatch.foreign.numba.internals import cgutils
from jdispatch.simd.horizontal import halvings
from jdispatch.simd.native.base import (
    Vector,
    as_integer,
    as_word,
    brought,
    compare,
    constant,
    count_of,
    lane_of,
    numpy_dtype,
    over,
    packed,
    refuse,
    shuffled,
    vector_of,
)
from jdispatch.simd.vectors import width_complaint


def _of_mask(name: str, result: Any, mask: Any, emit: Callable[[Value], Value]) -> Any:
    return over(result, vector_of(name, "b", mask), [mask], emit)


def any_lane(typing: Any, mask: Any) -> Any:
    return _of_mask("any_lane", types.boolean, mask, lambda x: ~as_integer(x).equals(0))


def all_lanes(typing: Any, mask: Any) -> Any:
    return _of_mask("all_lanes", types.boolean, mask, lambda x: as_integer(x).equals(-1))


def count_lanes(typing: Any, mask: Any) -> Any:
    return _of_mask("count_lanes", types.int64, mask, count_of)


def mask_bits(typing: Any, mask: Any) -> Any:
    if vector_of("mask_bits", "b", mask).count > 64:
        refuse(f"`mask_bits` takes up to 64 lanes, not {mask.count}")
    return _of_mask("mask_bits", types.int64, mask, lambda x: as_word(as_integer(x)))


def _folded(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for half in halvings(x.ir.type.count):
        x = combine(*(shuffled(x, x, range(at, at + half)) for at in (0, half)))
    return lane_of(x, 0)


def sum_lanes(typing: Any, vector: Any) -> Any:
    vector_of("sum_lanes", "iuf", vector)
    return over(vector.dtype, vector, [vector], lambda x: _folded(x, operator.add))


def _extreme_lane(name: str, symbol: str, vector: Any) -> Any:
    kind = numpy_dtype(vector_of(name, "iuf", vector)).kind

    def emit(x: Value) -> Value:
        best = _folded(x, lambda a, b: where(compare(kind, symbol, a, b), a, b))
        return where(as_integer(x.equals(x)).equals(-1), best, math.nan) if x.is_float else best

    return over(vector.dtype, vector, [vector], emit)


def max_lane(typing: Any, vector: Any) -> Any:
    return _extreme_lane("max_lane", ">", vector)


def min_lane(typing: Any, vector: Any) -> Any:
    return _extreme_lane("min_lane", "<", vector)


def _shifted(x: Value, by: int, fill: Value) -> Value:
    count = x.ir.type.count
    return shuffled(x, fill, ((lane - by) % (2 * count) for lane in range(count)))


def running_sum(typing: Any, vector: Any) -> Any:
    def emit(x: Value) -> Value:
        for by in halvings(vector.count):
            x += _shifted(x, by, x.like(0))
        return x

    return over(vector, vector_of("running_sum", "iuf", vector), [vector], emit)


def reverse_lanes(typing: Any, vector: Any) -> Any:
    picks = range(vector_of("reverse_lanes", "biuf", vector).count)[::-1]
    return over(vector, vector, [vector], lambda x: shuffled(x, x, picks))


def shift_lanes(typing: Any, vector: Any, by: Any, fill: Any) -> Any:
    result, distance = vector_of("shift_lanes", "biuf", vector, fill), constant(by, "by")
    if abs(distance) > result.count:
        refuse(f"`shift_lanes` can't move {result.count} lanes by {distance}")
    return over(result, result, (vector, by, fill), lambda x, _, fill: _shifted(x, distance, fill))


def shuffle(typing: Any, a: Any, b: Any, picks: Any) -> Any:
    source = vector_of("shuffle", "biuf", a, b)
    if not isinstance(picks, types.BaseTuple) or not all(
        isinstance(p, types.Integer) for p in picks
    ):
        refuse(f"`picks` must be a tuple of integers, not {picks}")
    refuse(width_complaint(len(picks)))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = [brought(context, builder, *pair, source) for pair in zip(values, (a, b))]
        both = shuffled(halves[0], halves[1], range(2 * source.count))
        # LLVM joins these steps into one shuffle if the picks are constant.
        numbers = zip(cgutils.unpack_tuple(builder, values[2]), picks)
        places = [brought(context, builder, *pair, types.intp) for pair in numbers]
        return packed([lane_of(both, at & (2 * source.count - 1)) for at in places]).ir

    return Vector(source.dtype, len(picks))(a, b, picks), generate
