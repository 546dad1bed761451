"""Making and converting vectors."""

from typing import Any

from numba import types

from jdispatch.foreign.llvm.math.values import Value
from jdispatch.simd.native.base import (
    Vector,
    brought,
    common,
    first_lanes_mask,
    indices,
    lane_type,
    numpy_dtype,
    optional,
    refuse,
    vector_like,
    vector_of,
)
from jdispatch.simd.vectors import limits


def _integer(like: Any) -> Any:
    return types.Integer.from_bitwidth(8 * numpy_dtype(like).itemsize)


def dtype_of(typing: Any, like: Any) -> Any:
    return types.DType(lane_type(like))(like), lambda context, *_: context.get_dummy_value()


def integer_dtype(typing: Any, like: Any) -> Any:
    return types.DType(_integer(like))(like), lambda context, *_: context.get_dummy_value()


def _limit(like: Any, which: int) -> Any:
    lane, value = lane_type(like), limits(numpy_dtype(like))[which]
    return lane(like), lambda context, *_: context.get_constant(lane, value)


def lowest(typing: Any, like: Any) -> Any:
    return _limit(like, 0)


def highest(typing: Any, like: Any) -> Any:
    return _limit(like, 1)


def lanes(typing: Any, like: Any) -> Any:
    count = vector_like(like).count
    return types.literal(count)(like), lambda context, *_: context.get_constant(types.intp, count)


def splat(typing: Any, like: Any, value: Any, width: Any = None) -> Any:
    vector, number = vector_like(like, width), lane_type(common("splat", "biuf", value))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return brought(context, builder, values[1], number, vector).ir

    return vector(like, number, optional(width)), generate


def lane_numbers(typing: Any, like: Any, width: Any = None) -> Any:
    vector = vector_like(like, width)

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return brought(context, builder, indices(range(vector.count)), types.int32, vector).ir

    return vector(like, optional(width)), generate


def first_lanes(typing: Any, like: Any, count: Any, width: Any = None) -> Any:
    mask = Vector(types.boolean, vector_like(like, width).count)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return first_lanes_mask(Value(builder, values[1]), mask.count).ir

    return mask(like, types.intp, optional(width)), generate


def convert(typing: Any, vector: Any, like: Any) -> Any:
    result = Vector(lane_type(like), vector_of("convert", "biuf", vector).count)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return brought(context, builder, values[0], vector, result).ir

    return result(vector, like), generate


def _bitcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.bitcast(values[0], context.get_value_type(signature.return_type))


def bitcast(typing: Any, vector: Any, like: Any) -> Any:
    size = vector_of("bitcast", "iuf", vector).count * numpy_dtype(vector).itemsize
    count = size // numpy_dtype(like).itemsize
    if not count or lane_type(like) == types.boolean:
        refuse(f"`bitcast` can't read {vector} as {lane_type(like)}")
    return Vector(lane_type(like), count)(vector, like), _bitcast


def as_bits(typing: Any, vector: Any) -> Any:
    return Vector(_integer(vector), vector_of("as_bits", "iuf", vector).count)(vector), _bitcast
