"""Emits the loops of `fusion`.

A formula is Numba's tree for an array expression: a variable, a constant, or a pair of a function
and its operands' formulas.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba import types

from jdispatch.foreign.llvm.builder import WORD
from jdispatch.foreign.llvm.math.values import Value, where
from jdispatch.foreign.numba.internals import arrayobj, cgutils, ir, targetconfig, utils
from jdispatch.foreign.numba.vector_math import FORMULA

REDUCTIONS = ("sum", "mean", "var", "std", "max", "min")
# So many elements are added in their own precision, before their sum joins a float64 total.
_RUN = 1024
Shape = Sequence[Value]


def lower(lowerer: Any, loop: Any) -> Any:
    context, builder = lowerer.context, lowerer.builder
    source = _compiled(lowerer, loop.formula, getattr(loop.kind, "dtype", loop.kind))
    if loop.what == "new":
        return source.evaluated(loop.kind).value
    if loop.what == "assign":
        name = loop.target.name
        source.assign(_Array(context, builder, lowerer.typeof(name), lowerer.loadvar(name)))
        return context.get_dummy_value()
    return context.cast(builder, _reduced(source, loop.what).ir, types.float64, loop.result)


class _Array:
    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.context, self.builder, self.kind, self.value = context, builder, kind, value
        self.fields = context.make_array(kind)(context, builder, value)
        self.shape, self.strides = (
            [Value(builder, number) for number in cgutils.unpack_tuple(builder, numbers, kind.ndim)]
            for numbers in (self.fields.shape, self.fields.strides)
        )

    def pointer(self, index: Shape, is_full: bool = True) -> Any:
        """An axis of size 1 is broadcast. `is_full` promises that the last one need not be."""
        index = index[len(index) - self.kind.ndim :]
        own = [where(size.equals(1), 0, at) for size, at in zip(self.shape, index)]
        places = [x.ir for x in ([*own[:-1], *index[-1:]] if is_full else own)]
        return cgutils.get_item_pointer(self.context, self.builder, self.kind, self.fields, places)

    def clashes_with(self, other: "_Array") -> Value:
        """Whether writing an element here can change some other element there."""
        extents = [
            bound
            for x in (self, other)
            for bound in arrayobj.get_array_memory_extents(
                self.context, self.builder, x.kind, x.fields,
                [n.ir for n in x.shape], [n.ir for n in x.strides], x.fields.data,
            )
        ]  # fmt: skip
        start, stop, other_start, other_stop = (Value(self.builder, bound) for bound in extents)
        overlaps = (start < other_stop) & (other_start < stop)
        if (self.kind.ndim, self.kind.dtype) != (other.kind.ndim, other.kind.dtype):
            return overlaps
        mine, theirs = (
            [start, *self.shape, *self.strides],
            [other_start, *other.shape, *other.strides],
        )
        return overlaps & ~functools.reduce(operator.and_, map(Value.equals, mine, theirs))


class _Source:
    """Arrays and numbers, and the function that makes an element of theirs."""

    def __init__(
        self, context: Any, builder: Any, operands: list[Any], function: Any, dtype: Any
    ) -> None:
        self.context, self.builder = context, builder
        self.operands, self.function, self.dtype = operands, function, dtype
        self.arrays = [operand for operand in operands if isinstance(operand, _Array)]
        self.one = Value(builder, WORD(1))
        self.shape = [self.one] * max((array.kind.ndim for array in self.arrays), default=0)
        for array in self.arrays:
            for axis in range(-array.kind.ndim, 0):
                self.shape[axis] = where(
                    self.shape[axis].equals(1), array.shape[axis], self.shape[axis]
                )
        for array in self.arrays:
            self._require_fit(
                array.shape, self.shape, "the operands' shapes can't be broadcast together"
            )

    def require(self, holds: Value, text: str) -> None:
        with self.builder.if_then((~holds).ir, likely=False):
            self.context.call_conv.return_user_exc(self.builder, ValueError, (text,))

    def _require_fit(self, shape: Shape, whole: Shape, text: str) -> None:
        for size, full in zip(reversed(shape), reversed(whole)):
            self.require(size.equals(1) | size.equals(full), text)

    def element(self, index: Shape, is_full: bool) -> Any:
        return self.function([
            arrayobj.load_item(self.context, self.builder, x.kind, x.pointer(index, is_full))
            if isinstance(x, _Array) else x
            for x in self.operands
        ])  # fmt: skip

    def rows(self, shape: Shape) -> Iterator[tuple[list[Value], bool]]:
        """Emits the caller's loop body in a loop over all axes but the last, in two versions.

        It yields the index, and whether no operand is broadcast along the last axis.
        """
        tests = (array.shape[-1].equals(shape[-1]) for array in self.arrays if array.shape)
        is_full = functools.reduce(operator.and_, tests, self.one.equals(1))
        with self.builder.if_else(is_full.ir) as branches:
            for branch, version in zip(branches, (True, False)):
                with branch, self.nest(shape[:-1]) as index:
                    yield index, version

    @contextlib.contextmanager
    def nest(self, shape: Shape) -> Iterator[list[Value]]:
        with cgutils.loop_nest(self.builder, [size.ir for size in shape], WORD) as index:
            yield [self.one.new(at) for at in index]

    def _write(self, target: _Array, index: Shape, is_full: bool) -> None:
        element = self.element(index, is_full)
        element = self.context.cast(self.builder, element, self.dtype, target.kind.dtype)
        arrayobj.store_item(self.context, self.builder, target.kind, element, target.pointer(index))

    def _fill(self, target: _Array, is_common: bool) -> None:
        if not (is_common and target.shape):
            with self.nest(target.shape) as index:
                return self._write(target, index, False)
        for row, is_full in self.rows(target.shape):
            with self.nest(target.shape[-1:]) as column:
                self._write(target, [*row, *column], is_full)

    def evaluated(self, kind: Any, is_common: bool = True) -> _Array:
        new = arrayobj._empty_nd_impl(self.context, self.builder, kind, [n.ir for n in self.shape])
        result = _Array(self.context, self.builder, kind, new._getvalue())
        self._fill(result, is_common)
        return result

    def assign(self, target: _Array) -> None:
        self._require_fit(self.shape, target.shape, "the value's shape does not fit the slice")
        clashes = [target.clashes_with(array) for array in self.arrays]
        if not clashes:
            return self._fill(target, True)
        any_clash = functools.reduce(operator.or_, clashes)
        with self.builder.if_else(any_clash.ir, False) as (some, none):
            with none:
                self._fill(target, True)
            with some:
                copy = self.evaluated(types.Array(self.dtype, len(self.shape), "C"), False)
                _Source(self.context, self.builder, [copy], _first, self.dtype)._fill(target, False)
                self.context.nrt.decref(self.builder, copy.kind, copy.value)


def _first(operands: list[Any]) -> Any:
    return operands[0]


def _compiled(lowerer: Any, formula: Any, dtype: Any) -> _Source:
    context, builder, dtype = lowerer.context, lowerer.builder, types.unliteral(dtype)
    names: dict[str, str] = {}
    scope: dict[str, Any] = {"__name__": __name__}

    def spelled(node: Any) -> str:
        if isinstance(node, ir.Var):
            return names.setdefault(node.name, f"x{len(names)}")
        if isinstance(node, ir.Const) and type(node.value) is int:
            return f"({node.value})"  # Numba turns a literal power into products.
        name = f"g{len(scope)}"
        scope[name] = node.value if isinstance(node, ir.Const) else node[0]
        if isinstance(node, ir.Const):
            return name
        operands, symbol = list(map(spelled, node[1])), utils.OPERATORS_TO_BUILTINS.get(node[0])
        if symbol is None:
            return f"{name}({', '.join(operands)})"
        return f"({' '.join([*operands[:-1], symbol, operands[-1]])})"

    text = spelled(formula)
    kinds = [lowerer.typeof(name) for name in names]
    operands = [
        _Array(context, builder, kind, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(kinds, map(lowerer.loadvar, names))
    ]
    if isinstance(formula, ir.Var):
        return _Source(context, builder, operands, _first, dtype)
    flags = targetconfig.ConfigStack().top().copy()
    flags.error_model, flags.forceinline = "numpy", True
    signature = dtype(*(types.unliteral(getattr(kind, "dtype", kind)) for kind in kinds))
    function = eval(f"lambda {', '.join(names.values())}: {text}", scope)
    if any(isinstance(value, np.ufunc) or value is operator.pow for value in scope.values()):
        function.__name__ = function.__qualname__ = FORMULA
    element = context.compile_subroutine(builder, function, signature, flags=flags, caching=False)
    call = functools.partial(context.call_internal, builder, element.fndesc, signature)
    return _Source(context, builder, operands, call, dtype)


def _reduced(source: _Source, what: str) -> Value:
    """The result in float64."""
    count = functools.reduce(operator.mul, source.shape)
    if what in ("max", "min"):
        source.require(count > 0, f"an empty array has no {what}imum")
        start = float("-inf" if what == "max" else "inf")
        return _folded(source, lambda x: x, lambda a, b: a.intrinsic(f"{what}imum", b), start)
    total = _folded(source, lambda x: x, _add_in_any_order, 0)
    if what == "sum":
        return total
    mean = total / count.cast("sitofp", total.lane)
    if what == "mean":
        return mean
    centre = mean.new(source.context.cast(source.builder, mean.ir, types.float64, source.dtype))
    squares = _folded(source, lambda x: (x - centre) * (x - centre), _add_in_any_order, 0)
    variance = squares / count.cast("sitofp", total.lane)
    return variance if what == "var" else variance.intrinsic("sqrt")


def _add_in_any_order(a: Value, b: Value) -> Value:
    return a.new(a.builder.fadd(a.ir, b.ir, flags=["reassoc"]))


def _folded(
    source: _Source, term: Callable[[Value], Value], join: Callable[..., Value], start: float
) -> Value:
    context, builder, length = source.context, source.builder, source.shape[-1]

    def variable(kind: Any) -> Any:
        return cgutils.alloca_once_value(builder, context.get_constant(kind, start))

    def update(pointer: Any, value: Value) -> None:
        builder.store(join(value.new(builder.load(pointer)), value).ir, pointer)

    total = variable(types.float64)
    for row, is_full in source.rows(source.shape):
        with cgutils.for_range_slice(builder, WORD(0), length.ir, WORD(_RUN)) as (first, _):
            part, stop = variable(source.dtype), length.intrinsic("smin", length.new(first) + _RUN)
            with cgutils.for_range(builder, stop.ir, start=first) as loop:
                element = source.element([*row, length.new(loop.index)], is_full)
                update(part, term(length.new(element)))
            widened = context.cast(builder, builder.load(part), source.dtype, types.float64)
            update(total, length.new(widened))
    return length.new(builder.load(total))
