"""Replaces calls to the C library's math, which stop a loop from being vectorized."""

import re
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from jdispatch.foreign.llvm import cpu, math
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
    inlined, called = [], []
    for function in module.functions:
        if function.is_declaration and (match := _SYMBOL.fullmatch(function.name)):
            name = match[1] or match[4]
            kind = ir.FloatType() if match[3] == "32" or match[5] else ir.DoubleType()
            kind = ir.VectorType(kind, int(match[2])) if match[2] else kind
            function.name = f"jdispatch.replaces.{function.name}"
            if name in ("sin", "cos") and not match[2]:
                called.append(_with_vector_variants(definitions, name, kind, function.name))
            else:
                _define(definitions, name, kind, function.name)
                inlined.append(function.name)
    if inlined or called:
        module.link_in(llvm.parse_assembly("\n".join([str(definitions), *called])))
    for symbol in inlined:
        module.get_function(symbol).linkage = "internal"


def _with_vector_variants(module: Any, name: str, kind: Any, symbol: str) -> str:
    """The text of a function that a vectorized loop swaps for a vector form of it.

    Inlined into such a loop, the branch for huge angles would be taken by every vector.
    """
    lanes = cpu.vector_bytes() // (4 if kind == ir.FloatType() else 8)
    # A loop that also has wider numbers in it has fewer lanes.
    widths = [width for width in (lanes, lanes // 2) if width > 1]
    math.define(module, name, kind, f"{symbol}.1").linkage = "internal"
    for width in widths:
        math.define(module, name, ir.VectorType(kind, width), f"{symbol}.{width}")
    variants = ",".join(f"_ZGV_LLVM_N{width}v_{symbol}({symbol}.{width})" for width in widths)
    return f"""
        define {kind} @{symbol}({kind} %x) noinline nounwind willreturn speculatable memory(none)
            "vector-function-abi-variant"="{variants}" {{
          %y = call {kind} @{symbol}.1({kind} %x)
          ret {kind} %y
        }}"""


def _define(module: Any, name: str, kind: Any, symbol: str) -> None:
    if name not in _BASES:
        math.define(module, name, kind, symbol)
        return
    function = ir.Function(module, ir.FunctionType(kind, [kind]), symbol)
    function.attributes.add("alwaysinline")
    builder, [x] = ir.IRBuilder(function.append_basic_block()), function.args
    builder.ret(math.pow(builder, Value(builder, x).like(_BASES[name]).ir, x))
