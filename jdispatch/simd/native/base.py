"""Numba's type for a vector, and the steps that many compiled forms share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import TypingError, types
from numba.extending import models, register_model

from jdispatch.foreign.llvm.math.values import Value, suffix, where
from jdispatch.foreign.numba.internals import cgutils
from jdispatch.simd.vectors import VECTOR_BYTES, complaint, width_complaint

INT32, INT64 = ir.IntType(32), ir.IntType(64)
SCALARS = (types.Integer, types.Float, types.Boolean)


class Vector(types.Type):
    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or VECTOR_BYTES // numpy_dtype(dtype).itemsize
        super().__init__(f"Vector({dtype}, {self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


def refuse(why: str | None) -> None:
    if why:
        raise TypingError(why)


def lane_type(like: Any) -> Any:
    lane = types.unliteral(getattr(like, "dtype", like))
    if not isinstance(lane, SCALARS):
        refuse(f"a vector holds booleans, integers or floats, not {lane}")
    return lane


def numpy_dtype(like: Any) -> np.dtype:
    return np.dtype(lane_type(like).name)


def constant(kind: Any, name: str) -> int:
    """Numba tries a call with plain types first, and after this error with its constants."""
    if not isinstance(kind, types.IntegerLiteral):
        refuse(f"`{name}` must be a constant: a literal, a global or a captured variable")
    return int(kind.literal_value)


def vector_like(like: Any, width: Any = None) -> Vector:
    if width is None or width == types.none:
        return like if isinstance(like, Vector) else Vector(lane_type(like))
    refuse(width_complaint(constant(width, "width")))
    return Vector(lane_type(like), width.literal_value)


def optional(kind: Any) -> Any:
    return types.none if kind is None else kind


def common(name: str, kinds: str, *operands: Any) -> Any:
    """The type that the operands are brought to: their vectors', if they have any."""
    vectors = [x for x in operands if isinstance(x, Vector)]
    if not all(isinstance(x, (Vector, *SCALARS)) for x in operands):
        refuse(f"`{name}` takes vectors and numbers, not {', '.join(map(str, operands))}")
    if len(set(vectors)) > 1:
        refuse(
            f"`{name}` takes vectors of one dtype and width, not {' and '.join(map(str, vectors))}"
        )
    scalars = [numpy_dtype(x) for x in operands if not isinstance(x, Vector)]
    result = vectors[0] if vectors else getattr(types, np.result_type(*scalars).name)
    refuse(complaint(name, kinds, numpy_dtype(result), scalars))
    return result


def vector_of(name: str, kinds: str, *operands: Any) -> Vector:
    result = common(name, kinds, *operands)
    if not isinstance(result, Vector):
        refuse(f"`{name}` needs a vector, not {result}")
    return result


def mask_for(name: str, mask: Any, vector: Vector) -> None:
    if mask != Vector(types.boolean, vector.count):
        refuse(f"`{name}` needs a mask of {vector.count} lanes, not {mask}")


def over(result: Any, kind: Any, operands: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """The compiled form that brings every operand to `kind` and calls `emit(*values)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cast = (brought(context, builder, *pair, kind) for pair in zip(values, signature.args))
        return emit(*cast).ir

    return result(*operands), generate


def brought(context: Any, builder: Any, value: Any, kind: Any, to: Any) -> Value:
    """`value` in the dtype of `to`, and in every lane if only `to` is a vector."""
    source, target = lane_type(kind), lane_type(to)
    x = _converted(Value(builder, value), source, target, context.get_value_type(target))
    return broadcast(x, to.count) if isinstance(to, Vector) and not x.is_vector else x


def _converted(x: Value, source: Any, target: Any, lane: Any) -> Value:
    old, new = numpy_dtype(source), numpy_dtype(target)
    sign = "s" if old.kind == "i" else "u"
    if new.kind == "b":
        return x if old == new else ~x.equals(0)
    if old.kind == new.kind == "f":
        return (
            x.cast("fpext" if new.itemsize > old.itemsize else "fptrunc", lane) if old != new else x
        )
    if new.kind == "f":
        return x.cast(f"{sign}itofp", lane)
    if old.kind == "f":
        info, result = np.iinfo(new), x.cast("fptosi" if new.kind == "i" else "fptoui", lane)
        result = where(x >= info.max + 1, info.max, where(x <= info.min, info.min, result))
        return where(x.equals(x), result, 0)
    if lane.width == x.lane.width:
        return x
    return x.cast("trunc" if lane.width < x.lane.width else "sext" if sign == "s" else "zext", lane)


def indices(values: Iterable[int]) -> Any:
    constants = [INT32(value) for value in values]
    return ir.VectorType(INT32, len(constants))(constants)


def shuffled(a: Value, b: Value, picks: Iterable[int]) -> Value:
    return a.new(a.builder.shuffle_vector(a.ir, b.ir, indices(picks)))


def packed(lanes: Sequence[Value]) -> Value:
    first = lanes[0]
    vector = ir.VectorType(first.ir.type, len(lanes))(ir.Undefined)
    for index, lane in enumerate(lanes):
        vector = first.builder.insert_element(vector, lane.ir, INT32(index))
    return first.new(vector)


def broadcast(x: Value, count: int) -> Value:
    one = packed([x])
    return shuffled(one, one, [0] * count)


def lane_of(x: Value, index: int | Value) -> Value:
    return x.new(
        x.builder.extract_element(x.ir, INT32(index) if isinstance(index, int) else index.ir)
    )


def as_integer(mask: Value) -> Value:
    """A bit for each lane."""
    return mask.new(mask.builder.bitcast(mask.ir, ir.IntType(mask.ir.type.count)))


def as_word(x: Value) -> Value:
    """An unsigned integer of any size in 64 bits."""
    return x.cast("zext" if x.lane.width < 64 else "trunc", INT64)


def count_of(mask: Value) -> Value:
    return as_word(as_integer(mask).intrinsic("ctpop"))


def first_lanes_mask(count: Value, width: int) -> Value:
    clamped = count.intrinsic("smax", 0).intrinsic("smin", width)
    return count.new(indices(range(width))) < broadcast(clamped.cast("trunc", INT32), width)


def compare(kind: str, symbol: str, a: Value, b: Value) -> Value:
    """As in Python, NaN is unequal to everything and fails every other comparison."""
    of_floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    instruction = {"f": of_floats, "i": "icmp_signed"}.get(kind, "icmp_unsigned")
    return a.new(getattr(a.builder, instruction)(symbol, a.ir, b.ir))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def zeros_count(x: Value, name: str) -> Value:
    """LLVM's `ctlz` or `cttz`."""
    name = f"llvm.{name}.{suffix(x.ir.type)}"
    return as_word(x.new(call(x.builder, name, x.ir.type, x.ir, cgutils.false_bit)))
