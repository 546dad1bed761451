"""Rewrites a program so that each complex array is two real ones."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jdispatch.compiler.graph import BOOL, Block, Op, Program, Unsupported, Value

# These treat the two halves alike. Each has the number of leading operands that hold data.
_BY_HALVES = {
    "add": 2, "subtract": 2, "negate": 1, "view": 1, "reshape": 1, "assemble": None, "empty": 0,
    "gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2,
}  # fmt: skip


def split(program: Program) -> Program:
    """Also says where each parameter and result lies among the call's."""
    splitter = _Splitter()
    tables: dict[Value, np.ndarray] = {}
    for value, array in program.tables.items():
        halves = (array.real, array.imag) if _is_complex(value) else (array,)
        tables.update(zip(splitter.halves([value]), halves))
    main = splitter.block(program.main)
    parts = dict(zip(main.parameters, _parts(program.main.parameters)))
    return Program(main, tables, parts, _parts(program.main.results))


def _is_complex(value: Value) -> bool:
    return value.dtype.kind == "c"


def _parts(values: Sequence[Value]) -> list[tuple[int, int | None]]:
    return [
        (i, half) for i, x in enumerate(values) for half in ((0, 1) if _is_complex(x) else (None,))
    ]


class _Splitter:
    def __init__(self) -> None:
        self.known: dict[Value, list[Value]] = {}

    def halves(self, values: Sequence[Value]) -> list[Value]:
        found = []
        for value in values:
            if _is_complex(value) and value not in self.known:
                self.known[value] = [Value(value.shape, np.finfo(value.dtype).dtype) for _ in "ri"]
            found += self.known.get(value, [value])
        return found

    def block(self, source: Block) -> Block:
        block = Block(self.halves(source.parameters))
        for op in source.ops:
            is_real = not any(map(_is_complex, op.operands + op.results))
            if not is_real and op.attributes.get("is_sum"):
                parts = self.halves(op.operands[:1])
                self.known[op.result] = [block.sum(x, op.attributes["axes"]) for x in parts]
            elif is_real or op.name in ("while", "case", "reduce"):
                blocks = list(map(self.block, op.blocks))
                block.ops.append(
                    Op(
                        op.name,
                        self.halves(op.operands),
                        self.halves(op.results),
                        op.attributes,
                        blocks,
                    )
                )
            elif op.name == "scatter":
                self._scatter(block, op)
            elif op.name in _BY_HALVES:
                data = op.operands[: _BY_HALVES[op.name]]
                for half, result in enumerate(self.halves(op.results)):
                    operands = [*self.halves(data)[half::2], *self.halves(op.operands[len(data) :])]
                    block.ops.append(Op(op.name, operands, [result], op.attributes))
            else:
                self.known[op.result] = [x.value for x in self._formula(block, op)]
        block.results = self.halves(source.results)
        return block

    def _scatter(self, block: Block, op: Op) -> None:
        (operand, indices, updates), combine = op.operands, self.block(op.blocks[0])
        if [step.name for step in op.blocks[0].ops] not in ([], ["add"]):
            raise Unsupported("it scatters complex numbers other than by setting or adding them")
        for half, result in enumerate(self.halves(op.results)):
            part = Block(combine.parameters[half::2], combine.ops[half::2], [combine.results[half]])
            operands = [
                self.known[operand][half],
                *self.halves([indices]),
                self.known[updates][half],
            ]
            block.ops.append(Op("scatter", operands, [result], op.attributes, [part]))

    def _formula(self, block: Block, op: Op) -> Sequence["_Real"]:
        operands = [_Real(block, value) for value in self.halves(op.operands)]
        half = np.finfo(op.result.dtype).dtype if _is_complex(op.result) else op.result.dtype
        if op.name == "constant":
            number = complex(op.attributes["number"])
            return [_Real(block, block.full((), half, x)) for x in (number.real, number.imag)]
        if op.name == "convert":
            cast = [x.apply("convert", dtype=half) for x in operands]
            if _is_complex(op.result):
                return cast if len(cast) == 2 else [cast[0], cast[0].like(0)]
            return [cast[0] | cast[1] if half == BOOL else cast[0]]
        if op.name not in _FORMULAS:
            raise Unsupported(f"the compiler has no `{op.name}` of complex numbers")
        return _FORMULAS[op.name](*operands)


def _operator(name: str, dtype: Any = None) -> Any:
    return lambda self, *others: self.apply(name, *others, dtype=dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class _Real:
    """A value whose operators add operations to a block."""

    block: Block
    value: Value

    __add__, __sub__, __mul__ = map(_operator, ("add", "subtract", "multiply"))
    __truediv__, __neg__, __abs__ = map(_operator, ("divide", "negate", "abs"))
    __and__, __or__, __invert__ = map(_operator, ("and", "or", "not"))
    __lt__, equals, differs, is_finite = (
        _operator(n, BOOL) for n in ("lt", "eq", "ne", "is_finite")
    )

    def like(self, other: Any) -> "_Real":
        if isinstance(other, _Real):
            return other
        return _Real(self.block, self.block.full(self.value.shape, self.value.dtype, other))

    def apply(self, name: str, *others: Any, dtype: Any = None) -> "_Real":
        operands = [self.value, *(self.like(other).value for other in others)]
        result = Value(self.value.shape, self.value.dtype if dtype is None else dtype)
        return _Real(self.block, self.block.add(name, operands, result))

    def where(self, a: "_Real", b: Any) -> "_Real":
        return self.apply("select", a, a.like(b), dtype=a.value.dtype)

    @property
    def is_infinite(self) -> "_Real":
        return abs(self).equals(math.inf)


def _divide(a: _Real, b: _Real, c: _Real, d: _Real) -> list[_Real]:
    """Smith's method, with C99's answers where it gives two NaNs."""
    is_steep = abs(c) < abs(d)
    large, small = is_steep.where(d, c), is_steep.where(c, d)
    ratio = small / large
    scale = large + small * ratio
    real = is_steep.where(a * ratio + b, a + b * ratio) / scale
    imag = is_steep.where(b * ratio - a, b - a * ratio) / scale

    def unit(x: _Real) -> _Real:
        return x.is_infinite.where(x.like(1), 0).apply("copysign", x)

    infinity = c.like(math.inf).apply("copysign", c)
    cases = [
        (c.equals(0) & d.equals(0) & (a.equals(a) | b.equals(b)), a * infinity, b * infinity),
        (
            (a.is_infinite | b.is_infinite) & c.is_finite() & d.is_finite(),
            (unit(a) * c + unit(b) * d) * math.inf,
            (unit(b) * c - unit(a) * d) * math.inf,
        ),
        (
            (c.is_infinite | d.is_infinite) & a.is_finite() & b.is_finite(),
            (a * unit(c) + b * unit(d)) * 0,
            (b * unit(c) - a * unit(d)) * 0,
        ),
    ]
    failed = real.differs(real) & imag.differs(imag)
    for applies, *answers in reversed(cases):
        real, imag = ((failed & applies).where(*pair) for pair in zip(answers, (real, imag)))
    return [real, imag]


def _magnitude(a: _Real, b: _Real) -> _Real:
    large, small = abs(a).apply("maximum", abs(b)), abs(a).apply("minimum", abs(b))
    ratio = small / large
    result = large * (ratio * ratio + 1).apply("sqrt")
    return result.differs(result).where(small, result)


def _sign(a: _Real, b: _Real) -> list[_Real]:
    size = _magnitude(a, b)
    return [size.differs(0).where(x / size, 0) for x in (a, b)]


# StableHLO's own expansion has dealt with `exp`, `log`, `log1p` and `sqrt`.
_FORMULAS: dict[str, Callable[..., Sequence[_Real]]] = {
    "complex": lambda a, b: [a, b],
    "real": lambda a, b: [a],
    "imag": lambda a, b: [b],
    "multiply": lambda a, b, c, d: [a * c - b * d, a * d + b * c],
    "divide": _divide,
    "abs": lambda a, b: [_magnitude(a, b)],
    "sign": _sign,
    "eq": lambda a, b, c, d: [a.equals(c) & b.equals(d)],
    "ne": lambda a, b, c, d: [a.differs(c) | b.differs(d)],
    "select": lambda flag, a, b, c, d: [flag.where(a, c), flag.where(b, d)],
}
