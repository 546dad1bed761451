"""The vector steps of sorting, searching and scanning that are written as LLVM instructions.

A key is a signed integer as wide as the value that it stands for, and ordered as that value is.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jdispatch.simd import Vector, emit_indices

BLOCK_VECTORS = 4


def _every(like: Any, value: int) -> Any:
    return like.type([like.type.element(int(value))] * like.type.count)


def _shuffle(builder: Any, first: Any, second: Any, picks: Iterable[int]) -> Any:
    return builder.shuffle_vector(first, second, emit_indices(picks))


def _key_type(dtype: Any) -> Any:
    return types.Integer.from_bitwidth(dtype.bitwidth)


@intrinsic
def key_dtype(typing: Any, array: Any) -> Any:
    """The dtype of an array's keys, for `np.empty`."""
    return types.DType(_key_type(array.dtype))(array), lambda context, *_: context.get_dummy_value()


@intrinsic
def last_key(typing: Any, array: Any) -> Any:
    """The greatest key, which pads a row."""
    key = _key_type(array.dtype)
    return key(array), lambda context, *_: context.get_constant(key, key.maxval)


def _to_keys(values: Any, of_floats: Callable[[Any, Any, Any], Any]) -> Any:
    keys = Vector(_key_type(values.dtype))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], context.get_value_type(keys))
        if isinstance(values.dtype, types.Float):
            return of_floats(builder, bits, np.finfo(values.dtype.name))
        return bits

    return keys(values), generate


def _sign_and_magnitude(builder: Any, bits: Any) -> tuple[Any, Any]:
    top = bits.type.element.width - 1
    return builder.ashr(bits, _every(bits, top)), builder.and_(bits, _every(bits, 2**top - 1))


def _negated_where(builder: Any, sign: Any, value: Any) -> Any:
    return builder.sub(builder.xor(value, sign), sign)


@intrinsic
def total_keys(typing: Any, values: Any) -> Any:
    """Keys in the order of `lax.top_k`, where all bit patterns differ and -NaN is the least."""

    def of_floats(builder: Any, bits: Any, _: Any) -> Any:
        return builder.xor(*_sign_and_magnitude(builder, bits))

    return _to_keys(values, of_floats)


@intrinsic
def sort_keys(typing: Any, values: Any) -> Any:
    """Keys in the order of `jnp.sort` on a CPU: 0 for zeros and denormals, the last for NaNs."""

    def of_floats(builder: Any, bits: Any, info: Any) -> Any:
        sign, magnitude = _sign_and_magnitude(builder, bits)
        smallest_normal, last = 1 << info.nmant, 2 ** (info.bits - 1) - 1
        infinity = last + 1 - smallest_normal
        keys = _negated_where(builder, sign, magnitude)
        for test, bound, key in (("<", smallest_normal, 0), (">", infinity, last)):
            applies = builder.icmp_signed(test, magnitude, _every(bits, bound))
            keys = builder.select(applies, _every(bits, key), keys)
        return keys

    return _to_keys(values, of_floats)


@intrinsic
def values_of(typing: Any, like: Any, keys: Any) -> Any:
    """Undoes `sort_keys` for the dtype of `like`, giving one zero and one NaN for all of them."""
    values = Vector(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = arguments[1]
        if isinstance(like.dtype, types.Float):
            sign_bit = _every(bits, keys.dtype.minval)
            sign, _ = _sign_and_magnitude(builder, bits)
            bits = builder.or_(_negated_where(builder, sign, bits), builder.and_(sign, sign_bit))
        return builder.bitcast(bits, context.get_value_type(values))

    return values(like, keys), generate


@intrinsic
def differing(typing: Any, a: Any, b: Any) -> Any:
    """The lanes where two vectors differ in some bit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = context.get_value_type(Vector(_key_type(a.dtype)))
        return builder.icmp_signed("!=", *(builder.bitcast(vector, bits) for vector in arguments))

    return Vector(types.boolean, a.count)(a, a), generate


def _bits_of(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


@intrinsic
def mask_bits(typing: Any, mask: Any) -> Any:
    """A mask as an integer, with lane 0 in the lowest bit."""
    return types.int64(mask), lambda context, builder, _, masks: _bits_of(builder, *masks)


@intrinsic
def count_lanes(typing: Any, mask: Any) -> Any:
    """In how many lanes `mask` holds."""
    return types.int64(mask), lambda _, builder, __, masks: builder.ctpop(_bits_of(builder, *masks))


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    """One element of a vector."""
    signature = vector.dtype(vector, types.intp)
    return signature, lambda _, builder, __, values: builder.extract_element(*values)


@intrinsic
def least_lane(typing: Any, keys: Any) -> Any:
    """The least of a vector of keys."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        least = arguments[0]
        for step in _halvings(keys.count):
            partners = _shuffle(builder, least, least, (i ^ step for i in range(keys.count)))
            least = builder.select(builder.icmp_signed("<", least, partners), least, partners)
        return builder.extract_element(least, ir.IntType(32)(0))

    return keys.dtype(keys), generate


@intrinsic
def reverse_lanes(typing: Any, vector: Any) -> Any:
    """The lanes from last to first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _shuffle(builder, arguments[0], arguments[0], reversed(range(vector.count)))

    return vector(vector), generate


@intrinsic
def running_sum(typing: Any, vector: Any) -> Any:
    """Each lane plus all those before it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        add = builder.fadd if isinstance(vector.dtype, types.Float) else builder.add
        sums, count = arguments[0], vector.count
        for shift in _halvings(count):
            picks = range(count - shift, 2 * count - shift)
            sums = add(sums, _shuffle(builder, sums.type(None), sums, picks))
        return sums

    return vector(vector), generate


def _halvings(size: int) -> Iterator[int]:
    while size := size // 2:
        yield size


def _bitonic_sort(size: int) -> Iterator[int]:
    """The steps of a sorting network. In step `s`, element `i` meets element `i ^ s`."""
    if size > 1:
        yield from _bitonic_sort(size // 2)
        yield size - 1
        yield from _halvings(size // 2)


def _network(steps: Callable[[int], Iterator[int]], vectors: int) -> Any:
    """An intrinsic that runs `steps` in registers, on `vectors` vectors of keys from a position."""

    @intrinsic
    def run(typing: Any, keys: Any, position: Any) -> Any:
        count = vectors * Vector(keys.dtype).count

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            data = context.make_array(keys)(context, builder, arguments[0]).data
            wide = context.get_value_type(Vector(keys.dtype, count))
            address = builder.bitcast(builder.gep(data, [arguments[1]]), wide.as_pointer())
            block = builder.load(address, align=1)
            for step in steps(count):
                partners = _shuffle(builder, block, block, (i ^ step for i in range(count)))
                low, high = (
                    builder.select(builder.icmp_signed(test, block, partners), block, partners)
                    for test in "<>"
                )
                picks = (i if i < i ^ step else count + i for i in range(count))
                block = _shuffle(builder, low, high, picks)
            builder.store(block, address, align=1)

        return types.none(keys, types.intp), generate

    return run


sort_vector = _network(_bitonic_sort, 1)
sort_two_vectors = _network(_bitonic_sort, 2)
sort_block = _network(_bitonic_sort, BLOCK_VECTORS)
sort_bitonic_block = _network(_halvings, BLOCK_VECTORS)


@intrinsic
def add_atomically(typing: Any, array: Any, position: Any, value: Any) -> Any:
    """Adds an integer to an element that other tasks add to as well."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        builder.atomic_rmw("add", builder.gep(data, [arguments[1]]), arguments[2], "monotonic")

    return types.none(array, types.intp, array.dtype), generate
