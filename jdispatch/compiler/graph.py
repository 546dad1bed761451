"""The compiler's form of a program: blocks of operations on arrays of known shape.

Most operations are StableHLO's, under the same names. These are the others:

- `view` stands for broadcasts, transposes, slices and reversals. Its attribute `axes` has an
  `Along` for each axis of the operand.
- `assemble` stands for concatenation and padding. It writes each operand in turn into the result,
  at the window that `places` has for it.
- `empty` is an array that is written before it is read.
- `any` says whether a mapped `while` has an item left to run.
- `once` is its operand for the first item of a batch, and zero for the others.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

BOOL = np.dtype(bool)
STRUCTURAL = frozenset({
    "any", "assemble", "case", "constant", "dynamic_slice", "dynamic_update_slice", "empty",
    "gather", "iota", "once", "reduce", "reshape", "scatter", "view", "while",
})  # fmt: skip
"""Every other operation works element by element, on operands of its result's shape."""
UPDATES = frozenset({"dynamic_update_slice", "scatter"})
"""Those whose result can take over the memory of their first operand."""


class Unsupported(Exception):
    """Says which operation or size keeps a program from being compiled."""


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: np.dtype
    varies: bool = False
    """Whether it differs between the vector lanes that share out a batch."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self) -> "Value":
        return Value(self.shape, self.dtype, self.varies)


class Along(NamedTuple):
    """Position `start + step * i`, where `i` runs along `axis`. With no axis, just `start`."""

    axis: int | None
    start: int = 0
    step: int = 1


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    blocks: list["Block"] = dataclasses.field(default_factory=list)
    """For a `while`, the condition and the body, which share their parameters."""

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def is_elementwise(self) -> bool:
        return self.name not in STRUCTURAL

    @functools.cached_property
    def captured(self) -> list[Value]:
        """What its blocks read from outside them."""
        return list(dict.fromkeys(value for block in self.blocks for value in block.captured()))

    @property
    def uses(self) -> list[Value]:
        return self.operands + self.captured if self.blocks else self.operands


@dataclasses.dataclass(eq=False)
class Block:
    parameters: list[Value] = dataclasses.field(default_factory=list)
    ops: list[Op] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)

    def add(self, name: str, operands: Iterable[Value], result: Value, **attributes: Any) -> Value:
        self.ops.append(Op(name, list(operands), [result], attributes))
        return result

    def full(self, shape: tuple[int, ...], dtype: Any, number: Any) -> Value:
        scalar = self.add("constant", [], Value((), np.dtype(dtype)), number=number)
        return self.spread(scalar, shape)

    def spread(self, value: Value, shape: tuple[int, ...]) -> Value:
        """A scalar broadcast to `shape`, or an array of that shape as it is."""
        return value if value.shape == shape else self.view(value, shape, ())

    def view(
        self, value: Value, shape: Sequence[int], axes: Iterable[Along], **attributes: Any
    ) -> Value:
        result = Value(tuple(shape), value.dtype)
        return self.add("view", [value], result, axes=tuple(axes), **attributes)

    def sum(self, value: Value, axes: Iterable[int]) -> Value:
        axes, (a, b) = tuple(axes), (Value((), value.dtype) for _ in range(2))
        combine = Block([a, b])
        combine.results = [combine.add("or" if a.dtype == BOOL else "add", [a, b], a.like())]
        result = Value(tuple(n for i, n in enumerate(value.shape) if i not in axes), value.dtype)
        attributes = {"axes": axes, "is_sum": a.dtype != BOOL}
        zero = self.full((), value.dtype, 0)
        self.ops.append(Op("reduce", [value, zero], [result], attributes, [combine]))
        return result

    def captured(self) -> list[Value]:
        own = {*self.parameters, *(value for op in self.ops for value in op.results)}
        used = [*(value for op in self.ops for value in op.uses), *self.results]
        return [value for value in dict.fromkeys(used) if value not in own]

    def walk(self) -> Iterator[Op]:
        """Its operations, and those of its loops and branches."""
        for op in self.ops:
            yield op
            if op.name in ("while", "case"):
                for block in op.blocks:
                    yield from block.walk()


@dataclasses.dataclass(eq=False)
class Program:
    main: Block
    tables: dict[Value, np.ndarray]
    """Its constant arrays."""
    parts: dict[Value, tuple[int, int | None]] = dataclasses.field(default_factory=dict)
    """For each parameter, which operand holds it and, if that is complex, which half."""
    result_parts: list[tuple[int, int | None]] = dataclasses.field(default_factory=list)
    """The same for each result."""


def needed(ops: Sequence[Op], results: Iterable[Value]) -> list[Op]:
    """Those of `ops` that `results` depend on."""
    live, kept = set(results), []
    for op in reversed(ops):
        if not live.isdisjoint(op.results):
            kept.append(op)
            live.update(op.uses)
    return kept[::-1]


def whole(rank: int) -> list[Along]:
    return [Along(axis) for axis in range(rank)]
