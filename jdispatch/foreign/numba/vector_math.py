"""Replaces calls to the C library's math, which stop a loop from being vectorized."""

import re
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from jdispatch.foreign.llvm import math
from jdispatch.foreign.llvm.math.values import Value

# LLVM makes these of a power with a constant base.
_BASES = {"exp2": 2, "exp10": 10}
_NAMES = "|".join([*math.__all__, *_BASES])
_SYMBOL = re.compile(rf"llvm\.({_NAMES})\.(?:v(\d+))?f(32|64)|(?:numba_)?({_NAMES})(f?)")


def link_vector_math(module: Any) -> None:
    """Call it once LLVM has folded constants and simple powers, and before it vectorizes."""
    definitions = ir.Module()
    definitions.triple, definitions.data_layout = module.triple, module.data_layout
    symbols = []
    for function in module.functions:
        if function.is_declaration and (match := _SYMBOL.fullmatch(function.name)):
            kind = ir.FloatType() if match[3] == "32" or match[5] else ir.DoubleType()
            kind = ir.VectorType(kind, int(match[2])) if match[2] else kind
            function.name = f"jdispatch.replaces.{function.name}"
            symbols.append(function.name)
            _define(definitions, match[1] or match[4], kind, function.name)
    if symbols:
        module.link_in(llvm.parse_assembly(str(definitions)))
    for symbol in symbols:
        module.get_function(symbol).linkage = "internal"


def _define(module: Any, name: str, kind: Any, symbol: str) -> None:
    if name not in _BASES:
        math.define(module, name, kind, symbol)
        return
    function = ir.Function(module, ir.FunctionType(kind, [kind]), symbol)
    function.attributes.add("alwaysinline")
    builder, [x] = ir.IRBuilder(function.append_basic_block()), function.args
    builder.ret(math.pow(builder, Value(builder, x).like(_BASES[name]).ir, x))
