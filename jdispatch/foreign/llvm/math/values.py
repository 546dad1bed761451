"""LLVM values with Python's operators, so that a formula reads as one."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir


def _operator(of_floats: str, of_integers: str, reflected: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        operands = [self.ir, self.like(other).ir]
        emit = getattr(self.builder, of_floats if self.is_float else of_integers)
        return self.new(emit(*operands[:: -1 if reflected else 1]))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.new(compare(symbol, self.ir, self.like(other).ir))

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Integers are signed, and NaN fails every comparison."""

    builder: Any
    ir: Any

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__ = _operator("fdiv", "sdiv")
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    unsigned_shift = _operator("", "lshr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ["<", "<=", ">", ">=", "=="])

    def __neg__(self) -> "Value":
        return self.new((self.builder.fneg if self.is_float else self.builder.neg)(self.ir))

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    @property
    def is_vector(self) -> bool:
        return isinstance(self.ir.type, ir.VectorType)

    @property
    def lane(self) -> Any:
        return self.ir.type.element if self.is_vector else self.ir.type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.lane, ir.IntType)

    @property
    def info(self) -> Any:
        return np.finfo(np.float32 if isinstance(self.lane, ir.FloatType) else np.float64)

    def new(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def like(self, other: Any) -> "Value":
        """`other` if it is a value, or else a constant of this value's type."""
        if isinstance(other, Value):
            return other
        lane = self.lane(float(other) if self.is_float else int(other))
        return self.new(self.ir.type([lane] * self.ir.type.count) if self.is_vector else lane)

    def cast(self, instruction: str, lane: Any) -> "Value":
        kind = ir.VectorType(lane, self.ir.type.count) if self.is_vector else lane
        return self.new(getattr(self.builder, instruction)(self.ir, kind))

    @property
    def bits(self) -> "Value":
        return self.cast("bitcast", ir.IntType(self.info.bits))

    def with_bits(self, bits: "Value") -> "Value":
        return bits.cast("bitcast", self.lane)

    def intrinsic(self, name: str, *others: Any) -> "Value":
        operands = [self.ir, *(self.like(other).ir for other in others)]
        kind, module = self.ir.type, self.builder.module
        name = f"llvm.{name}.{suffix(kind)}"
        signature = ir.FunctionType(kind, [kind] * len(operands))
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.new(self.builder.call(function, operands))


def suffix(kind: Any) -> str:
    """How LLVM spells a type in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def _alike(*operands: Any) -> list[Value]:
    first = next(operand for operand in operands if isinstance(operand, Value))
    return [first.like(operand) for operand in operands]


def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c`, rounded once or twice, whichever is faster."""
    a, b, c = _alike(a, b, c)
    return a.intrinsic("fmuladd", b, c)


def where(condition: Value, a: Any, b: Any) -> Value:
    a, b = _alike(a, b)
    return a.new(a.builder.select(condition.ir, a.ir, b.ir))


def at_most(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return where(x < limit, limit, x)


def polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """Lowest degree first. Pairs of terms are added side by side, which keeps the latency short."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = [fma(x, high, low) for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return x.like(terms[0])


def horner(x: Value, coefficients: Sequence[Any]) -> Value:
    """As `polynomial`, in the fewest steps, each of which waits for the one before."""
    return functools.reduce(lambda total, term: fma(x, total, term), reversed(coefficients))


def rounded(x: Value, factor: Any, bias: int = 0) -> tuple[Value, Value]:
    """The integer nearest to `x * factor`: as a float, and plus `bias` in an integer's low bits."""
    # Floats of this size have no bits left for a fraction.
    shifter = 1.5 * 2.0**x.info.nmant + bias
    shifted = fma(x, factor, shifter)
    return shifted - shifter, shifted.bits


def _call(formula: Callable[..., Any], operands: Sequence[Value], attribute: str) -> list[Value]:
    """Calls a function that holds `formula`, which is defined once for each module and type."""
    first = operands[0]
    module, kind = first.builder.module, first.ir.type
    name = f"jdispatch.{formula.__name__}.{suffix(kind)}"
    has_pair = inspect.signature(formula).return_annotation is not Value
    if name not in module.globals:
        result = ir.LiteralStructType([kind, kind]) if has_pair else kind
        function = ir.Function(module, ir.FunctionType(result, [kind] * len(operands)), name)
        function.linkage = "internal"
        function.attributes.add(attribute)
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        values = formula(*(Value(builder, argument) for argument in function.args))
        returned = result(ir.Undefined) if has_pair else values.ir
        for index, value in enumerate(values if has_pair else ()):
            returned = builder.insert_value(returned, value.ir, index)
        builder.ret(returned)
    called = first.builder.call(module.globals[name], [operand.ir for operand in operands])
    parts = [first.builder.extract_value(called, i) for i in (0, 1)] if has_pair else [called]
    return [first.new(part) for part in parts]


def inlined(formula: Callable[..., Value]) -> Callable[..., Any]:
    """Turns a formula over `Value`s into `fn(builder, *llvm_values)`."""

    @functools.wraps(formula)
    def emit(builder: Any, *operands: Any) -> Any:
        return _call(formula, [Value(builder, x) for x in operands], "alwaysinline")[0].ir

    return emit


def rarely(
    condition: Value, formula: Callable[..., tuple[Value, Value]], x: Value, usual: Sequence[Value]
) -> list[Value]:
    """The two results of `formula(x)` where `condition` holds, and `usual` elsewhere."""
    builder, some = x.builder, condition.ir
    if x.is_vector:
        lanes = builder.bitcast(some, ir.IntType(some.type.count))
        some = builder.icmp_unsigned("!=", lanes, lanes.type(0))
    before = builder.block
    with builder.if_then(some):
        rare = _call(formula, [x], "noinline" if x.is_vector else "alwaysinline")
        rare, inside = [where(condition, *pair) for pair in zip(rare, usual)], builder.block
    merged = [builder.phi(x.ir.type) for _ in usual]
    for phi, one, other in zip(merged, rare, usual):
        phi.add_incoming(one.ir, inside)
        phi.add_incoming(other.ir, before)
    return [x.new(phi) for phi in merged]
