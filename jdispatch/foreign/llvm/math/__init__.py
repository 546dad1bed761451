"""Elementary functions as LLVM instructions, for floats, doubles and vectors of either.

Each is `fn(builder, x)` or `fn(builder, x, y)`. A scalar form has no call, loop or table in it, so
LLVM can vectorize a loop around it. None relies on fused multiply-adds. As on XLA's threads, a
denormal argument or result may count as zero.
"""

from typing import Any

from llvmlite import ir

from jdispatch.foreign.llvm.math.exponential import (
    erf,
    exp,
    exp_nonpositive,
    expm1,
    log,
    log1p,
    pow,
    tanh,
)
from jdispatch.foreign.llvm.math.trigonometric import atan2, cos, sin

__all__ = [
    "atan2",
    "cos",
    "erf",
    "exp",
    "exp_nonpositive",
    "expm1",
    "log",
    "log1p",
    "pow",
    "sin",
    "tanh",
]


def define(module: Any, name: str, kind: Any, symbol: str) -> Any:
    """Defines `symbol` as the function `name` on the type `kind`, for other modules to call."""
    arguments = [kind] * (2 if name in ("pow", "atan2") else 1)
    function = ir.Function(module, ir.FunctionType(kind, arguments), symbol)
    function.attributes.add("alwaysinline")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(globals()[name](builder, *function.args))
    return function
