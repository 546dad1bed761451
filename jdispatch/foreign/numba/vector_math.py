"""Replaces calls to the C library's math, which stop a loop from being vectorized."""

import re
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from jdispatch.foreign.llvm import math
from jdispatch.foreign.llvm.math.values import Value
from jdispatch.foreign.numba.internals import CFGraph

# LLVM makes these of a power with a constant base.
_BASES = {"exp2": 2, "exp10": 10}
_NAMES = "|".join([*math.__all__, *_BASES])
_SYMBOL = re.compile(rf"llvm\.({_NAMES})\.(?:v(\d+))?f(32|64)|(?:numba_)?({_NAMES})(f?)")

FORMULA = "formula_with_math"
"""Part of the name of any other function that `interleave_math_loops` should count as math."""


def interleave_math_loops(module: ir.Module) -> None:
    """Asks for two vectors a step in loops that call math. One long chain leaves units idle."""
    for function in (function for function in module.functions if function.blocks):
        if with_math := {
            block for block in function.blocks if any(map(_is_math, block.instructions))
        }:
            for latch in (latch for latch, body in _loops(function) if body & with_math):
                hint = module.add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(2)])
                # LLVM knows a loop's metadata by its reference to itself.
                loop = ir.MDValue(module, [], str(len(module.metadata)))
                loop.operands = (loop, hint)
                latch.terminator.set_metadata("llvm.loop", loop)


def _is_math(instruction: Any) -> bool:
    name = getattr(instruction.callee, "name", "") if isinstance(instruction, ir.CallInstr) else ""
    return bool(_SYMBOL.fullmatch(name)) or FORMULA in name or name.startswith("jdispatch.simd.")


def _loops(function: Any) -> Iterator[tuple[Any, set[Any]]]:
    """For each loop, the block that jumps back to its start, and all of its blocks."""
    graph = CFGraph()
    for block in function.blocks:
        graph.add_node(block)
    for block in function.blocks:
        for target in block.terminator.operands:
            if isinstance(target, ir.Block):
                graph.add_edge(block, target)
    graph.set_entry_point(function.blocks[0])
    graph.process()
    for loop in graph.loops().values():
        for block, _ in graph.predecessors(loop.header):
            if block in loop.body:
                yield block, loop.body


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
