"""Functions that work on each lane apart."""

from collections.abc import Callable
from typing import Any

from numba import types

from jdispatch.foreign.llvm import math
from jdispatch.foreign.llvm.math import xla
from jdispatch.foreign.llvm.math.values import Value, suffix
from jdispatch.simd.native.base import (
    Vector,
    brought,
    call,
    common,
    constant,
    mask_for,
    numpy_dtype,
    over,
    refuse,
    vector_of,
    zeros_count,
)


def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    result = common("where", "biuf", a, b)
    if vector_of("where", "b", mask) and not isinstance(result, Vector):
        result = Vector(result, mask.count)
    mask_for("where", mask, result)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        both = (brought(context, builder, *pair, result).ir for pair in zip(values[1:], (a, b)))
        return builder.select(values[0], *both)

    return result(mask, a, b), generate


def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(a: Value, b: Value, c: Value) -> Value:
        return a.intrinsic("fmuladd", b, c) if a.is_float else a * b + c

    result = common("fma", "iuf", a, b, c)
    return over(result, result, (a, b, c), emit)


def _extreme(name: str, a: Any, b: Any) -> Any:
    result = common(name, "iuf", a, b)
    instruction = {"f": name, "i": f"s{name[:3]}", "u": f"u{name[:3]}"}[numpy_dtype(result).kind]
    return over(result, result, (a, b), lambda a, b: a.intrinsic(instruction, b))


def maximum(typing: Any, a: Any, b: Any) -> Any:
    return _extreme("maximum", a, b)


def minimum(typing: Any, a: Any, b: Any) -> Any:
    return _extreme("minimum", a, b)


def absolute(typing: Any, x: Any) -> Any:
    result = common("absolute", "iuf", x)
    by_kind = {"f": abs, "i": lambda x: x.intrinsic("smax", -x), "u": lambda x: x}
    return over(result, result, [x], by_kind[numpy_dtype(result).kind])


def _of_floats(name: str, *operands: Any) -> Any:
    floats = (types.float64 if isinstance(x, types.Integer) else x for x in operands)
    result = common(name, "f", *floats)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, *others = (brought(context, builder, *x, result) for x in zip(values, operands))
        if name not in math.__all__:
            return first.intrinsic(name, *others).ir
        symbol = f"jdispatch.simd.{name}.{suffix(first.ir.type)}"
        if symbol not in builder.module.globals:
            # `fastmath` rewrites the whole of the caller's module, and would ruin the formula.
            module = context.create_module(symbol)
            math.define(module, name, first.ir.type, symbol).linkage = "weak_odr"
            context.active_code_library.add_ir_module(module)
        return call(builder, symbol, first.ir.type, first.ir, *(x.ir for x in others))

    return result(*operands), generate


def _unary(name: str) -> Callable[..., Any]:
    return _named(name, lambda typing, x: _of_floats(name, x))


def _binary(name: str) -> Callable[..., Any]:
    return _named(name, lambda typing, x, y: _of_floats(name, x, y))


def _named(name: str, function: Any) -> Any:
    function.__name__ = function.__qualname__ = name
    return function


sqrt, floor, ceil, rint = map(_unary, ["sqrt", "floor", "ceil", "rint"])
exp, expm1, log, log1p = map(_unary, ["exp", "expm1", "log", "log1p"])
tanh, sin, cos, erf = map(_unary, ["tanh", "sin", "cos", "erf"])
exp_nonpositive = _unary("exp_nonpositive")
copysign, pow, atan2 = map(_binary, ["copysign", "pow", "atan2"])


def xla_log(typing: Any, x: Any, formula: Any) -> Any:
    if numpy_dtype(vector_of("xla_log", "f", x)) != "float32":
        refuse(f"`xla_log` takes float32, not {x}")
    emit = xla.log(constant(formula, "formula"))
    return x(x, formula), lambda _, builder, __, values: emit(builder, values[0])


def leading_zeros(typing: Any, integer: Any) -> Any:
    common("leading_zeros", "iu", integer)
    return over(types.int64, types.int64, [integer], lambda x: zeros_count(x, "ctlz"))


def trailing_zeros(typing: Any, integer: Any) -> Any:
    common("trailing_zeros", "iu", integer)
    return over(types.int64, types.int64, [integer], lambda x: zeros_count(x, "cttz"))
