"""Each elementwise operation as LLVM instructions, with XLA's answers in the corners."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jdispatch.compiler.analysis.costs import COSTLY
from jdispatch.compiler.codegen.code import Code, constant, scalar_type
from jdispatch.compiler.graph import Block, Op, Unsupported
from jdispatch.foreign.llvm import math as elementary
from jdispatch.foreign.llvm.math import xla
from jdispatch.foreign.llvm.math.values import Value, suffix, where

Columns = Sequence[Sequence[Any]]
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONTRACT = ("contract",)


def apply(code: Code, op: Op, columns: Columns) -> list[Any]:
    """An elementwise operation on a list of elements for each operand."""
    formula = _formula(op.name, op.operands[-1].dtype, op.result.dtype)

    def emit(*operands: Any) -> Any:
        return formula(*(Value(code, operand) for operand in operands)).ir

    return code.map(emit, *columns, costly=op.name in COSTLY)


def run(code: Code, block: Block, columns: Columns, outside: dict[Any, Any]) -> list[Sequence[Any]]:
    """A block of scalar operations on lists of elements. `outside` has what it captures."""
    count = len(columns[0])
    known = {value: [element] * count for value, element in outside.items()}
    lists: dict[Any, Sequence[Any]] = {**known, **dict(zip(block.parameters, columns))}
    for op in block.ops:
        if op.name == "constant":
            lists[op.result] = [constant(op.result.dtype, op.attributes["number"])] * count
        else:
            lists[op.result] = apply(code, op, [lists[value] for value in op.operands])
    return [lists[value] for value in block.results]


def converter(code: Code, source: np.dtype, target: np.dtype) -> Callable[[Any], Any]:
    return lambda element: _convert(source, target, Value(code, element)).ir


@functools.cache
def _formula(name: str, source: np.dtype, target: np.dtype) -> Callable[..., Value]:
    if name == "convert":
        return functools.partial(_convert, source, target)
    if name in _RELATIONS:
        return functools.partial(_compare, _RELATIONS[name], source.kind)
    if name == "bitcast_convert":
        return lambda x: x.cast("bitcast", scalar_type(target))
    if name == "select":
        return where
    formula = _BY_KIND[source.kind].get(name)
    if formula is None:
        raise Unsupported(f"the compiler has no `{name}` of {source}")
    return formula


def _instruction(name: str, **options: Any) -> Callable[..., Value]:
    return lambda x, *rest: x.new(getattr(x.builder, name)(x.ir, *(y.ir for y in rest), **options))


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *rest: x.intrinsic(name, *rest)


def _elementary(function: Callable[..., Any]) -> Callable[..., Value]:
    return lambda x, *rest: x.new(function(x.builder, x.ir, *(y.ir for y in rest)))


def _logarithm(name: str, x: Value) -> Value:
    formula = xla.formula() if x.info.bits == 32 else None
    return _elementary(getattr(xla, name)(formula) if formula else getattr(elementary, name))(x)


def _compare(relation: str, kind: str, x: Value, y: Value) -> Value:
    if kind == "f":
        name = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
    else:
        name = "icmp_signed" if kind == "i" else "icmp_unsigned"
    return x.new(getattr(x.builder, name)(relation, x.ir, y.ir))


def _convert(source: np.dtype, target: np.dtype, x: Value) -> Value:
    lane = scalar_type(target)
    if target.kind == "b":
        return _compare("!=", source.kind, x, x.like(0))
    if x.lane == lane:
        return x
    if source.kind == "f" and target.kind == "f":
        return x.cast("fpext" if target.itemsize > source.itemsize else "fptrunc", lane)
    if target.kind == "f":
        return x.cast("sitofp" if source.kind == "i" else "uitofp", lane)
    if source.kind != "f":
        is_narrower = lane.width < x.lane.width
        return x.cast("trunc" if is_narrower else "sext" if source.kind == "i" else "zext", lane)
    # Floats out of range saturate, and NaN is zero.
    info, cast = np.iinfo(target), x.cast("fptosi" if target.kind == "i" else "fptoui", lane)
    cast = where(x >= info.max + 1.0, constant(target, info.max).constant, cast)
    return where(x.equals(x), where(x <= info.min, info.min, cast), 0)


def _divide(x: Value, y: Value) -> Value:
    # XLA too multiplies by the reciprocal of a constant.
    return _instruction("fdiv", flags=("arcp",) * isinstance(y.ir, ir.Constant))(x, y)


def _divide_integers(instruction: str, x: Value, y: Value) -> Value:
    """Division by zero gives -1 and leaves `x`. The quotient that overflows wraps around."""
    is_unsafe = y.equals(0)
    if instruction[0] == "s":
        is_unsafe |= x.equals(-(1 << (x.lane.width - 1))) & y.equals(-1)
    result = _instruction(instruction)(x, where(is_unsafe, 1, y))
    return where(y.equals(0), -1 if instruction.endswith("div") else x, result)


def _shift(instruction: str, x: Value, count: Value) -> Value:
    """Shifts every bit out if `count`, read as unsigned, is the width or more."""
    fits = _compare("<", "u", count, count.like(x.lane.width))
    emptied = x >> (x.lane.width - 1) if instruction == "ashr" else 0
    return where(fits, _instruction(instruction)(x, count), emptied)


def _leading_zeros(x: Value) -> Value:
    kind, flag = x.ir.type, ir.IntType(1)
    name, module = f"llvm.ctlz.{suffix(kind)}", x.builder.module
    function = module.globals.get(name) or ir.Function(
        module, ir.FunctionType(kind, [kind, flag]), name
    )
    return x.new(x.builder.call(function, [x.ir, flag(0)]))


def _cube_root(x: Value) -> Value:
    # One third is not a float, which one step of Newton's method makes up for.
    root = _FLOATS["power"](abs(x), x.like(1 / 3)).intrinsic("copysign", x)
    step = (x / (root * root) - root) * (1 / 3)
    return where(abs(step) < math.inf, root + step, root)


def _binary_logarithm(x: Value) -> Value:
    """Exact for a power of two, whose exponent is taken out first."""
    is_normal, fraction_bits = (x >= x.info.tiny) & (x < math.inf), x.info.nmant
    exponent = where(is_normal, x.bits - x.like(math.sqrt(0.5)).bits >> fraction_bits, 0)
    rest = x.with_bits(x.bits - (exponent << fraction_bits))
    return exponent.cast("sitofp", x.lane) + _FLOATS["log"](rest) * (1 / math.log(2))


_FLOATS: dict[str, Callable[..., Value]] = {
    "add": _instruction("fadd", flags=_CONTRACT),
    "subtract": _instruction("fsub", flags=_CONTRACT),
    "multiply": _instruction("fmul", flags=_CONTRACT),
    "divide": _divide,
    "remainder": _instruction("frem"),
    "negate": _instruction("fneg"),
    "abs": abs,
    "sign": lambda x: where(abs(x) > 0, x.like(1).intrinsic("copysign", x), x),
    "is_finite": lambda x: abs(x) < math.inf,
    "rsqrt": lambda x: x.like(1) / x.intrinsic("sqrt"),
    "cbrt": _cube_root,
    "exp2": lambda x: _FLOATS["power"](x.like(2), x),
    "log2": _binary_logarithm,
    "tan": lambda x: _FLOATS["sine"](x) / _FLOATS["cosine"](x),
    "round_nearest_afz": _intrinsic("round"),
    "round_nearest_even": _intrinsic("rint"),
    **{
        n: _intrinsic(n) for n in ("ceil", "copysign", "floor", "fma", "maximum", "minimum", "sqrt")
    },
    "atan2": _elementary(elementary.atan2),
    "cosine": _elementary(elementary.cos),
    "exponential": _elementary(elementary.exp),
    "exponential_minus_one": _elementary(elementary.expm1),
    "log": functools.partial(_logarithm, "log"),
    "log_plus_one": functools.partial(_logarithm, "log1p"),
    "power": _elementary(elementary.pow),
    "sine": _elementary(elementary.sin),
    "tanh": _elementary(elementary.tanh),
    "real": lambda x: x,
    "imag": lambda x: x.like(0),
}
_BITS: dict[str, Callable[..., Value]] = {
    "and": _instruction("and_"),
    "or": _instruction("or_"),
    "xor": _instruction("xor"),
    "not": lambda x: ~x,
}


def _integers(sign: str) -> dict[str, Callable[..., Value]]:
    return {
        **_BITS,
        "add": _instruction("add"),
        "subtract": _instruction("sub"),
        "multiply": _instruction("mul"),
        "divide": functools.partial(_divide_integers, f"{sign}div"),
        "remainder": functools.partial(_divide_integers, f"{sign}rem"),
        "negate": lambda x: x.like(0) - x,
        "abs": lambda x: where(x < 0, x.like(0) - x, x) if sign == "s" else x,
        "sign": lambda x: where(x.equals(0), x, x >> (x.lane.width - 1) | 1 if sign == "s" else 1),
        "maximum": _intrinsic(f"{sign}max"),
        "minimum": _intrinsic(f"{sign}min"),
        "popcnt": _intrinsic("ctpop"),
        "count_leading_zeros": _leading_zeros,
        "shift_left": functools.partial(_shift, "shl"),
        "shift_right_arithmetic": functools.partial(_shift, "ashr"),
        "shift_right_logical": functools.partial(_shift, "lshr"),
    }


_BOOLEANS = {
    **_BITS,
    **dict.fromkeys(("add", "maximum"), _BITS["or"]),
    **dict.fromkeys(("multiply", "minimum"), _BITS["and"]),
}
_BY_KIND = {"f": _FLOATS, "i": _integers("s"), "u": _integers("u"), "b": _BOOLEANS}
