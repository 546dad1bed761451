"""Python's operators on vectors. `overload` would be shorter, and far slower to compile."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import lower_builtin

from jdispatch.foreign.llvm.math.values import Value, where
from jdispatch.foreign.numba.internals import templates
from jdispatch.simd.native.base import (
    SCALARS,
    Vector,
    brought,
    compare,
    lane_of,
    numpy_dtype,
    over,
    vector_of,
)
from jdispatch.simd.vectors import BINARY, COMPARISONS, UNARY


def _instruction(name: str, a: Value, b: Value) -> Value:
    return a.new(getattr(a.builder, name)(a.ir, b.ir))


def _divmod(kind: str, a: Value, b: Value) -> tuple[Value, Value]:
    """As NumPy's: the quotient is rounded down, and integers divided by zero give zero."""
    is_zero = b.equals(0)
    if kind == "f":
        rest = _instruction("frem", a, b)
        quotient = ((a - rest) / b).intrinsic("rint")
    else:
        # The processor traps on these divisors.
        is_minus_one = b.equals(-1) & int(kind == "i")
        divisor = where(is_zero | is_minus_one, 1, b)
        quotient = _instruction("sdiv" if kind == "i" else "udiv", a, divisor)
        rest = a - quotient * divisor
        quotient = where(is_zero, 0, where(is_minus_one, -a, quotient))
    if kind != "u":
        is_off = ~rest.equals(0) & ((rest < 0) ^ (b < 0))
        quotient, rest = where(is_off, quotient - 1, quotient), where(is_off, rest + b, rest)
    if kind != "f":
        return quotient, rest
    return where(is_zero, a / b, quotient.intrinsic("copysign", a / b)), rest.intrinsic(
        "copysign", b
    )


def _shift(name: str, a: Value, count: Value) -> Value:
    """As in NumPy, a count beyond the lane's size shifts every bit out."""
    last = a.like(a.lane.width - 1)
    shifted = _instruction(name, a, count.intrinsic("umin", last))
    return shifted if name == "ashr" else where(compare("u", ">", count, last), 0, shifted)


def _comparison(symbol: str) -> Callable[..., Value]:
    return lambda kind, a, b: compare(kind, symbol, a, b)


# Each takes the kind of dtype, then the operands. The other operators are `Value`'s own.
_EMITTERS: dict[str, Callable[..., Value]] = {
    "floordiv": lambda kind, a, b: _divmod(kind, a, b)[0],
    "mod": lambda kind, a, b: _divmod(kind, a, b)[1],
    # LLVM simplifies powers such as 2 and 0.5. A kernel's compiler supplies the others.
    "pow": lambda kind, a, b: a.intrinsic("pow", b),
    "lshift": lambda kind, a, b: _shift("shl", a, b),
    "rshift": lambda kind, a, b: _shift("ashr" if kind == "i" else "lshr", a, b),
    "pos": lambda kind, a: a,
    **dict(zip(COMPARISONS, map(_comparison, ["<", "<=", ">", ">=", "==", "!="]))),
}


def _operator(name: str, *operands: Any) -> Any:
    vector = vector_of(name, (BINARY | COMPARISONS | UNARY)[name], *operands)
    result = Vector(types.boolean, vector.count) if name in COMPARISONS else vector
    emit = getattr(operator, f"__{name}__")
    if name in _EMITTERS:
        emit = functools.partial(_EMITTERS[name], numpy_dtype(vector).kind)
    return over(result, vector, operands, emit)


def _item(vector: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        at = brought(context, builder, values[1], index, types.intp)
        return lane_of(Value(builder, values[0]), at & (vector.count - 1)).ir

    return vector.dtype(vector, index), generate


def _define(function: Any, form: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    class Typing(templates.AbstractTemplate):
        key = function

        def generic(self, kinds: Any, keywords: Any) -> Any:
            fits = any(all(map(isinstance, kinds, pattern)) for pattern in patterns)
            return form(*map(types.unliteral, kinds))[0] if fits else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return form(*signature.args)[1](context, builder, signature, values)

    templates.infer_global(function, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def register() -> None:
    pairs = [(Vector, Vector), *((Vector, s) for s in SCALARS), *((s, Vector) for s in SCALARS)]
    for name in BINARY | COMPARISONS:
        for spelling in (name, f"i{name}") if name in BINARY else (name,):
            function = getattr(operator, f"__{spelling}__")
            _define(function, functools.partial(_operator, name), *pairs)
    for name in UNARY:
        _define(getattr(operator, name), functools.partial(_operator, name), (Vector,))
    _define(operator.getitem, _item, (Vector, types.Integer))
