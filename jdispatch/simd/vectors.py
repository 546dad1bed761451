"""Explicit vectors for Numba kernels, which can't otherwise keep sums in vector registers.

A vector is 64 bytes of one dtype; LLVM splits it where registers are narrower. Positions count
elements from the start of a C-contiguous array of any rank, and nothing checks them. In
arithmetic and comparisons, a scalar beside a vector is converted to its dtype and fills every lane.
Importing this module imports Numba.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model

from jdispatch.simd.tasks import VECTOR_BYTES

LANES = VECTOR_BYTES // 4
"""How many float32 values a vector holds."""
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES.split(",")
"""Whether there are 32 registers of a whole vector each, and masks that cost nothing."""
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


def emit_indices(values: Iterable[int]) -> Any:
    """A constant vector of int32, as shuffles take."""
    constants = [_INT32(value) for value in values]
    return ir.VectorType(_INT32, len(constants))(constants)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call_llvm(builder, "llvm.fmuladd.{}", a.type, a.type, [a, b, c])


def _broadcast(builder: Any, value: Any, count: int) -> Any:
    empty = ir.VectorType(value.type, count)(ir.Undefined)
    first = builder.insert_element(empty, value, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, count)(None))


def _first_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """The values, each scalar among them made like the first vector."""
    like = _first_vector(*kinds)
    return [
        value
        if isinstance(kind, Vector)
        else _broadcast(builder, context.cast(builder, value, kind, like.dtype), like.count)
        for kind, value in zip(kinds, values)
    ]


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
def lane_numbers(typing: Any, like: Any) -> Any:
    """0, 1, 2, ... in the dtype of `like`."""
    vector = Vector(like.dtype)

    def generate(context: Any, *_: Any) -> Any:
        numbers = [context.get_constant(like.dtype, i) for i in range(vector.count)]
        return context.get_value_type(vector)(numbers)

    return vector(like), generate


def _first_lanes(builder: Any, count: Any, width: int) -> Any:
    for comparison, bound in (("<", count.type(0)), (">", count.type(width))):
        count = builder.select(builder.icmp_signed(comparison, count, bound), bound, count)
    limit = _broadcast(builder, builder.trunc(count, _INT32), width)
    return builder.icmp_signed("<", emit_indices(range(width)), limit)


@intrinsic
def first_lanes(typing: Any, like: Any, count: Any) -> Any:
    """A mask of the first `count` lanes: none if it is negative, all if it is too large."""
    width = Vector(like.dtype).count
    signature = Vector(types.boolean, width)(like, types.intp)
    return signature, lambda context, builder, _, values: _first_lanes(builder, values[1], width)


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


def _is_full(builder: Any, mask: Any) -> Any:
    """Whether a plain access can stand in for a masked one, where those are slow."""
    if HAS_AVX512:
        return cgutils.false_bit
    bits = builder.bitcast(mask, ir.IntType(mask.type.count))
    return builder.icmp_signed("==", bits, bits.type(-1))


def _load_part(builder: Any, address: Any, is_full: Any, mask: Callable[[], Any], rest: Any) -> Any:
    result = cgutils.alloca_once(builder, rest.type)
    with builder.if_else(is_full) as (whole, part):
        with whole:
            builder.store(builder.load(address, align=1), result)
        with part:
            operands = [address, _INT32(1), mask(), rest]
            value = _call_llvm(builder, "llvm.masked.load.{}.p0", rest.type, rest.type, operands)
            builder.store(value, result)
    return builder.load(result)


def _store_part(
    builder: Any, address: Any, is_full: Any, mask: Callable[[], Any], value: Any
) -> None:
    with builder.if_else(is_full) as (whole, part):
        with whole:
            builder.store(value, address, align=1)
        with part:
            operands = [value, address, _INT32(1), mask()]
            _call_llvm(builder, "llvm.masked.store.{}.p0", value.type, ir.VoidType(), operands)


@intrinsic
def load_masked(typing: Any, array: Any, position: Any, mask: Any) -> Any:
    """As `load`, but lanes outside `mask` are zero and their memory is not touched."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, mask = context.get_value_type(signature.return_type), arguments[2]
        address = _address(context, builder, signature, arguments, vector)
        return _load_part(builder, address, _is_full(builder, mask), lambda: mask, vector(None))

    return Vector(array.dtype)(array, types.intp, mask), generate


@intrinsic
def store_masked(typing: Any, array: Any, position: Any, value: Any, mask: Any) -> Any:
    """As `store`, for the lanes of `mask` alone."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value, mask = arguments[2:]
        address = _address(context, builder, signature, arguments, value.type)
        _store_part(builder, address, _is_full(builder, mask), lambda: mask, value)

    return types.none(array, types.intp, Vector(array.dtype), mask), generate


def _up_to(builder: Any, count: Any, width: int) -> tuple[Any, Callable[[], Any]]:
    is_full = builder.icmp_signed(">=", count, count.type(width))
    return is_full, lambda: _first_lanes(builder, count, width)


def emit_load_first(builder: Any, address: Any, count: Any, rest: Any) -> Any:
    return _load_part(builder, address, *_up_to(builder, count, rest.type.count), rest)


def emit_store_first(builder: Any, address: Any, count: Any, value: Any) -> None:
    _store_part(builder, address, *_up_to(builder, count, value.type.count), value)


@intrinsic
def load_first(typing: Any, array: Any, position: Any, count: Any, rest: Any) -> Any:
    """As `load`, for the first `count` lanes. The others are `rest`, a scalar or a vector.

    With the number of elements left as `count`, one loop serves a row and its last few elements.
    """
    vector = Vector(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, others = _as_vectors(context, builder, (vector, rest), (None, arguments[3]))
        address = _address(context, builder, signature, arguments, others.type)
        return emit_load_first(builder, address, arguments[2], others)

    return vector(array, types.intp, types.intp, rest), generate


@intrinsic
def store_first(typing: Any, array: Any, position: Any, count: Any, value: Any) -> Any:
    """As `store`, for the first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        count, value = arguments[2:]
        address = _address(context, builder, signature, arguments, value.type)
        emit_store_first(builder, address, count, value)

    return types.none(array, types.intp, types.intp, Vector(array.dtype)), generate


@intrinsic
def stream(typing: Any, array: Any, position: Any, value: Any) -> Any:
    """As `store`, past the caches, for results too large for them. The address must be aligned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, arguments[2].type)
        written = builder.store(arguments[2], address, align=VECTOR_BYTES)
        written.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.none(array, types.intp, Vector(array.dtype)), generate


def emit_prefetch(builder: Any, address: Any, into_first_cache: bool = True) -> None:
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading, locality, as_data = _INT32(0), _INT32(2 + into_first_cache), _INT32(1)
    builder.call(function, [address, for_reading, locality, as_data])


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Any:
    """Starts to fetch the cache line at `position`. Harmless outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, _address(context, builder, signature, arguments, ir.IntType(8)))

    return types.none(array, types.intp), generate


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where there is one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_fma(builder, *_as_vectors(context, builder, signature.args, arguments))

    return _first_vector(a, b, c)(a, b, c), generate


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """As `jnp.maximum`: NaN wins, and 0.0 is above -0.0. `where(a > b, a, b)` is faster."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0].type
        return _call_llvm(builder, "llvm.maximum.{}", vector, vector, list(arguments))

    return a(a, a), generate


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes of `mask`, `b` in the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(arguments[0], *_as_vectors(context, builder, (a, b), arguments[1:]))

    return _first_vector(a, b)(mask, a, b), generate


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    """Whether `mask` holds in some lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(mask.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate


def _reduction(vector: Any, combine: Callable[..., Any]) -> Any:
    """An intrinsic that combines a vector's halves until one lane is left."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        while half := value.type.count // 2:
            picks = (emit_indices(range(at, at + half)) for at in (0, half))
            value = combine(builder, *(builder.shuffle_vector(value, value, p) for p in picks))
        return builder.extract_element(value, _INT32(0))

    return vector.dtype(vector), generate


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """The sum of a floating-point vector's lanes, added pairwise."""
    return _reduction(vector, ir.IRBuilder.fadd)


@intrinsic
def max_lane(typing: Any, vector: Any) -> Any:
    """The largest lane of a floating-point vector that holds no NaN."""
    return _reduction(vector, lambda at, a, b: at.select(at.fcmp_ordered(">", a, b), a, b))


def _define_operator(function: Any, emit: Callable[..., Any], gives_mask: bool = False) -> None:
    """Makes `function` work on vectors, as `emit(builder, a, b)`. `overload` compiles slower."""

    @templates.infer_global(function)
    class _Typing(templates.AbstractTemplate):
        def generic(self, kinds: Any, keywords: Any) -> Any:
            vector = _first_vector(*kinds)
            if vector and all(kind == vector or isinstance(kind, types.Number) for kind in kinds):
                return (Vector(types.boolean, vector.count) if gives_mask else vector)(*kinds)
            return None

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def _(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature.args, arguments))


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
_define_comparison(operator.ge, ">=")
_define_comparison(operator.lt, "<")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")
