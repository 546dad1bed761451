"""A Numba pass that joins an array expression with the assignment or reduction that uses it.

Numba makes a temporary array of each expression, copies slices an element at a time and sums in
one chain. Here `out[:] = x * w` and `np.sum(x * x)` each become one loop that LLVM vectorizes.
"""

import collections
import operator
from typing import Any

import numpy as np
from numba import types

from jdispatch.foreign.numba import array_loops
from jdispatch.foreign.numba.internals import compiler, compiler_machinery, ir, typed_passes

_REDUCTIONS = {
    **{getattr(np, name): name for name in array_loops.REDUCTIONS},
    np.amax: "max",
    np.amin: "min",
}
_LOOP = "jdispatch_array_loop"
_NUMBERS = (types.Number, types.Boolean)


class Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_Fusion, typed_passes.NopythonRewrites)
        passes.finalize()
        return [passes]


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _Fusion(compiler_machinery.FunctionPass):
    _name = "jdispatch_fusion"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        state.targetctx.special_ops[_LOOP] = array_loops.lower
        blocks = state.func_ir.blocks.values()
        mentions = collections.Counter(
            var.name
            for block in blocks
            for statement in block.body
            for var in statement.list_vars()
        )
        for block in blocks:
            block.body = _Block(state, block, mentions).rewritten()
        return True


class _Block:
    def __init__(self, state: Any, block: Any, mentions: collections.Counter[str]) -> None:
        self.state, self.block, self.mentions = state, block, mentions
        self.body: list[Any] = []
        # The assignments of temporaries since the last statement that could change an array.
        self.movable: dict[str, Any] = {}

    def rewritten(self) -> list[Any]:
        for statement in self.block.body:
            if isinstance(statement, ir.SetItem | ir.StaticSetItem):
                statement = self._assignment(statement) or statement
            elif _operation(statement) == "call":
                statement.value = self._reduction(statement) or statement.value
            self.body.append(statement)
            if self._is_harmless(statement):
                self.movable[statement.target.name] = statement
            else:
                self.movable.clear()
        for statement in self.body:
            if _operation(statement) == "arrayexpr" and self._is_plain(statement.value):
                value = statement.value
                statement.value = _loop("new", value.expr, value.ty, statement.loc)
        return self.body

    def _type(self, var: Any) -> Any:
        return self.state.typemap[var.name]

    def _is_harmless(self, statement: Any) -> bool:
        if not isinstance(statement, ir.Assign) or not statement.target.is_temp:
            return False
        if _operation(statement) == "call":
            return isinstance(self._type(statement.target), types.SliceType)
        return _operation(statement) in (None, "arrayexpr", "getattr", "build_tuple")

    def _is_plain(self, expression: Any) -> bool:
        kinds = [expression.ty, *map(self._type, expression.list_vars())]
        return expression.ty.layout == "C" and all(map(_holds_numbers, kinds))

    def _absorbed(self, var: Any) -> Any:
        """The formula behind `var`, taken out of the block if nothing else needs its array."""
        source: Any = self.movable.get(var.name)
        is_single_use = self.mentions[var.name] == 2
        if is_single_use and _operation(source) == "arrayexpr" and self._is_plain(source.value):
            self._remove(source)
            return source.value.expr
        return var

    def _remove(self, statement: Any) -> None:
        self.body = [other for other in self.body if other is not statement]

    def _assignment(self, statement: Any) -> Any:
        index = statement.index_var if isinstance(statement, ir.StaticSetItem) else statement.index
        if index is None or not _is_array(self._type(statement.target)):
            return None
        array, key, value = map(self._type, (statement.target, index, statement.value))
        parts = key.types if isinstance(key, types.BaseTuple) else [key]
        gives_view = (types.Integer, types.SliceType, types.EllipsisType)
        if not (_holds_numbers(value) and all(isinstance(part, gives_view) for part in parts)):
            return None
        signature = self.state.typingctx.resolve_function_type(operator.getitem, (array, key), {})
        view = signature and signature.return_type
        if not _is_array(view) or view.ndim < max(1, getattr(value, "ndim", 0)):
            return None
        formula, target, place = self._absorbed(statement.value), statement.target, statement.loc
        if key != types.ellipsis:  # Numba types this look-up, but can't compile it.
            lookup = ir.Expr.getitem(target, index, place)
            self.state.calltypes[lookup] = signature
            self.body.append(self._temporary(lookup, view))
            target = self.body[-1].target
        return self._temporary(_loop("assign", formula, value, place, target), types.none)

    def _temporary(self, expression: Any, kind: Any) -> Any:
        var = self.block.scope.redefine("$fused", expression.loc)
        self.state.typemap[var.name] = kind
        return ir.Assign(expression, var, expression.loc)

    def _reduction(self, statement: Any) -> Any:
        call = statement.value
        method: Any = self.movable.get(call.func.name)
        function = self._type(call.func)
        if call.kws or call.vararg:
            return None
        if isinstance(function, types.Function) and len(call.args) == 1:
            name, operand, method = _REDUCTIONS.get(function.typing_key), call.args[0], None
        elif _operation(method) == "getattr" and not call.args:
            name, operand = method.value.attr, method.value.value
        else:
            return None
        array = self._type(operand)
        is_of_floats = _is_array(array) and array.ndim and isinstance(array.dtype, types.Float)
        if name not in array_loops.REDUCTIONS or not is_of_floats:
            return None
        result = self.state.calltypes[call].return_type
        if not isinstance(result, types.Float) or result != self._type(statement.target):
            return None
        self._remove(method)
        return _loop(name, self._absorbed(operand), array, statement.loc, result=result)


def _loop(what: str, formula: Any, kind: Any, place: Any, target: Any = None, **more: Any) -> Any:
    return ir.Expr(_LOOP, place, what=what, formula=formula, kind=kind, target=target, **more)


def _operation(statement: Any) -> str | None:
    is_expression = isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Expr)
    return statement.value.op if is_expression else None


def _is_array(kind: Any) -> bool:
    return type(kind) is types.Array and isinstance(kind.dtype, _NUMBERS)


def _holds_numbers(kind: Any) -> bool:
    return _is_array(kind) or isinstance(kind, _NUMBERS)
