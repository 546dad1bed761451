"""Explicit vectors for Numba kernels, which can't otherwise keep sums in vector registers.

A vector is 64 bytes of one dtype; LLVM splits it where registers are narrower. Positions count
elements from the start of a C-contiguous array of any rank, and nothing checks them.
Importing this module imports Numba.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

VECTOR_BYTES = 64
_INT32 = ir.IntType(32)


class Vector(types.Type):
    """Numba's type for `count` lanes of `dtype`. Comparisons give lanes of `boolean`."""

    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


def _call_llvm(builder: Any, name: str, vector: Any, result: Any, arguments: list[Any]) -> Any:
    """Calls the LLVM intrinsic whose name is `name` with the vector type in place of `{}`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    name = name.format(f"v{vector.count}{vector.element.intrinsic_name}")
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _broadcast(builder: Any, value: Any, count: int) -> Any:
    empty = ir.VectorType(value.type, count)(ir.Undefined)
    first = builder.insert_element(empty, value, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, count)(None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """The address that the first two arguments, an array and a position, stand for."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


@intrinsic
def lanes(typing: Any, like: Any) -> Any:
    """How many elements of an array's or a vector's dtype one vector holds."""
    return types.intp(like), lambda context, *_: context.get_constant(
        types.intp, Vector(like.dtype).count
    )


@intrinsic
def splat(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, converted to the dtype of the array or vector `like`."""
    vector = Vector(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lane = context.cast(builder, arguments[1], value, like.dtype)
        return _broadcast(builder, lane, vector.count)

    return vector(like, value), generate


@intrinsic
def first_lanes(typing: Any, like: Any, count: Any) -> Any:
    """A mask of the first `count` lanes: none if it is negative, all if it is too large."""
    width = Vector(like.dtype).count

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = arguments[1]
        for comparison, bound in (("<", count.type(0)), (">", count.type(width))):
            count = builder.select(builder.icmp_signed(comparison, count, bound), bound, count)
        limit = _broadcast(builder, builder.trunc(count, _INT32), width)
        return builder.icmp_signed("<", limit.type([_INT32(i) for i in range(width)]), limit)

    return Vector(types.boolean, width)(like, types.intp), generate


@intrinsic
def load(typing: Any, array: Any, position: Any) -> Any:
    """The vector that starts at `position`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, signature, arguments, vector), align=1)

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, position: Any, value: Any) -> Any:
    """Writes a vector from `position` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, arguments[2].type)
        builder.store(arguments[2], address, align=1)

    return types.none(array, types.intp, Vector(array.dtype)), generate


@intrinsic
def load_masked(typing: Any, array: Any, position: Any, mask: Any) -> Any:
    """As `load`, but lanes outside `mask` are zero and their memory is not touched."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        address = _address(context, builder, signature, arguments, vector)
        operands = [address, _INT32(1), arguments[2], vector(None)]
        return _call_llvm(builder, "llvm.masked.load.{}.p0", vector, vector, operands)

    return Vector(array.dtype)(array, types.intp, mask), generate


@intrinsic
def store_masked(typing: Any, array: Any, position: Any, value: Any, mask: Any) -> Any:
    """As `store`, for the lanes of `mask` alone."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = arguments[2].type
        address = _address(context, builder, signature, arguments, vector)
        operands = [arguments[2], address, _INT32(1), arguments[3]]
        _call_llvm(builder, "llvm.masked.store.{}.p0", vector, ir.VoidType(), operands)

    return types.none(array, types.intp, Vector(array.dtype), mask), generate


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Any:
    """Starts to fetch the cache line at `position`. Harmless outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_every_cache, as_data = _INT32(0), _INT32(3), _INT32(1)
        builder.call(function, [address, for_reading, into_every_cache, as_data])

    return types.none(array, types.intp), generate


def _lanewise(builder: Any, name: str, arguments: Any) -> Any:
    vector = arguments[0].type
    return _call_llvm(builder, f"llvm.{name}.{{}}", vector, vector, list(arguments))


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where there is one."""
    return a(a, a, a), lambda context, builder, _, values: _lanewise(builder, "fmuladd", values)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """As `jnp.maximum`: NaN wins, and 0.0 is above -0.0. `where(a > b, a, b)` is faster."""
    return a(a, a), lambda context, builder, _, values: _lanewise(builder, "maximum", values)


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes of `mask`, `b` in the others."""
    return a(mask, a, a), lambda context, builder, _, values: builder.select(*values)


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    """Whether `mask` holds in some lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(mask.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """The sum of a floating-point vector's lanes, added pairwise."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        while half := value.type.count // 2:
            picks = ir.VectorType(_INT32, half)
            low, high = (picks([_INT32(at + i) for i in range(half)]) for at in (0, half))
            value = builder.fadd(*(builder.shuffle_vector(value, value, p) for p in (low, high)))
        return builder.extract_element(value, _INT32(0))

    return vector.dtype(vector), generate


def _define_operator(function: Any, emit: Callable[..., Any], gives_mask: bool = False) -> None:
    """Makes `function` work on two vectors of one type, as `emit(builder, a, b)`."""

    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        result = Vector(types.boolean, a.count) if gives_mask else a
        return result(a, b), lambda context, builder, _, values: emit(builder, *values)

    @overload(function)
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba wants the lambda's very signature.
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) and a == b else None


def _by_kind(of_floats: Callable[..., Any], of_integers: Callable[..., Any]) -> Callable[..., Any]:
    """Picks an instruction by its last operand. Integers compare as signed, and wrap around."""

    def emit(*arguments: Any) -> Any:
        integers = isinstance(arguments[-1].type.element, ir.IntType)
        return (of_integers if integers else of_floats)(*arguments)

    return emit


def _define_comparison(function: Any, symbol: str) -> None:
    # As in Python, NaN is unequal to everything and fails every other comparison.
    compare = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    emit = _by_kind(compare, ir.IRBuilder.icmp_signed)
    _define_operator(function, lambda builder, a, b: emit(builder, symbol, a, b), True)


for _function in (operator.add, operator.iadd):
    _define_operator(_function, _by_kind(ir.IRBuilder.fadd, ir.IRBuilder.add))
_define_operator(operator.sub, _by_kind(ir.IRBuilder.fsub, ir.IRBuilder.sub))
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.and_, ir.IRBuilder.and_)
_define_operator(operator.or_, ir.IRBuilder.or_)
_define_comparison(operator.gt, ">")
_define_comparison(operator.lt, "<")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")
