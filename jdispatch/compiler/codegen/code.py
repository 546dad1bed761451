"""Emits instructions for lists of elements, packing them into vectors where that pays.

An element is a scalar, one `Lane` of a vector, or, where the lanes share out a batch, a whole
vector. Moving elements about costs nothing until an instruction needs them in a certain order.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jdispatch.compiler.analysis.costs import FEW
from jdispatch.foreign.llvm.builder import WORD, Builder, word

INT32 = ir.IntType(32)


class Lane:
    __slots__ = ("index", "vector")

    def __init__(self, vector: Any, index: int) -> None:
        self.vector, self.index = vector, index


def lanes_of(vector: Any) -> list[Lane]:
    return [Lane(vector, index) for index in range(vector.type.count)]


def is_vector(element: Any) -> bool:
    return type(element) is not Lane and isinstance(element.type, ir.VectorType)


@functools.cache
def scalar_type(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def constant(dtype: np.dtype, number: Any) -> Any:
    if dtype.kind == "f":
        return scalar_type(dtype)(float(number))
    bits = 8 * dtype.itemsize
    return scalar_type(dtype)(int(number) - (int(number) >> (bits - 1) == 1) * 2**bits)


class Code(Builder):
    """Builds a function. `lanes` items run side by side; if that is 1, `width` elements do."""

    def __init__(
        self, module: Any, name: str, parameters: list[Any], lanes: int, width: int
    ) -> None:
        super().__init__(module, name, parameters)
        self.lanes, self.width = lanes, width if lanes == 1 else 1
        self.small = 8 * width if lanes == 1 else 16
        """Arrays of at most so many elements live in registers."""
        self.entry = ir.IRBuilder(self.block)
        self.branch(start := self.append_basic_block())
        self.entry.position_at_start(self.block)
        self.position_at_end(start)
        self._made: dict[Any, tuple[Any, Any]] = {}
        self._made_in: Any = None

    def remembered(self, key: Any, make: Callable[[], Any], keep: Any) -> Any:
        """`make()`, once in a basic block. `keep` holds the objects whose `id`s are in `key`."""
        if self._made_in is not self.block:
            self._made, self._made_in = {}, self.block
        if key not in self._made:
            made = make()
            self._made[key] = made, keep
        return self._made[key][0]

    def unpacked(self, element: Any) -> Any:
        if type(element) is not Lane:
            return element
        vector, index = element.vector, element.index
        make = functools.partial(self.extract_element, vector, INT32(index))
        return self.remembered(("lane", id(vector), index), make, vector)

    def splat(self, scalar: Any, count: int) -> Any:
        kind = ir.VectorType(scalar.type, count)
        if isinstance(scalar, ir.Constant):
            return kind([scalar] * count)

        def make() -> Any:
            first = self.insert_element(kind(ir.Undefined), scalar, INT32(0))
            return self.shuffle_vector(first, kind(ir.Undefined), ir.VectorType(INT32, count)(None))

        return self.remembered(("splat", id(scalar), count), make, scalar)

    def spread(self, element: Any) -> Any:
        """An element as a vector over the batch."""
        return element if is_vector(element) else self.splat(element, self.lanes)

    def pack(self, elements: Sequence[Any]) -> Any:
        first, count = elements[0], len(elements)
        if type(first) is Lane:
            vector = first.vector
            if vector.type.count == count and all(
                type(x) is Lane and x.vector is vector and x.index == i
                for i, x in enumerate(elements)
            ):
                return vector
        elif all(x is first for x in elements):
            return self.splat(first, count)
        key = tuple((id(x.vector), x.index) if type(x) is Lane else id(x) for x in elements)
        return self.remembered(key, lambda: self._gather(elements), elements)

    def _gather(self, elements: Sequence[Any]) -> Any:
        count, sources = len(elements), {}
        for element in elements:
            if type(element) is Lane:
                sources[id(element.vector)] = element.vector
        lane = next(iter(sources.values())).type.element if sources else elements[0].type
        fixed = [x if isinstance(x, ir.Constant) else lane(ir.Undefined) for x in elements]
        has_constant = any(isinstance(x, ir.Constant) for x in elements)
        packed = ir.VectorType(lane, count)(fixed) if has_constant or not sources else None
        for vector in sources.values():
            own = [type(x) is Lane and x.vector is vector for x in elements]
            picks = [x.index if flag else None for x, flag in zip(elements, own)]
            placed = self._shuffle(vector, vector.type(ir.Undefined), picks)
            blend = [i + count * flag for i, flag in enumerate(own)]
            packed = placed if packed is None else self._shuffle(packed, placed, blend)
        for position, element in enumerate(elements):
            if not isinstance(element, Lane | ir.Constant):
                packed = self.insert_element(packed, element, INT32(position))
        return packed

    def _shuffle(self, a: Any, b: Any, picks: Sequence[int | None]) -> Any:
        # llvmlite takes no undefined pick, and any lane will do for one.
        mask = [INT32(pick or 0) for pick in picks]
        return self.shuffle_vector(a, b, ir.VectorType(INT32, len(mask))(mask))

    def map(
        self, fn: Callable[..., Any], *columns: Sequence[Any], costly: bool = False
    ) -> list[Any]:
        """`fn`, which takes scalars or vectors, over lists of elements of one length."""
        count = len(columns[0])
        if count > 1 and all(x is column[0] for column in columns for x in column):
            return self.map(fn, *(column[:1] for column in columns)) * count
        if self.width == 1 or count == 1 or not (count > FEW or costly or _are_packed(columns)):
            return [self._apply(fn, operands) for operands in zip(*columns)]
        results: list[Any] = []
        for start in range(0, count, self.width):
            parts = [column[start : start + self.width] for column in columns]
            if len(parts[0]) == 1:
                results += self.map(fn, *parts)
            else:
                results += lanes_of(fn(*map(self.pack, parts)))
        return results

    def _apply(self, fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if self.lanes > 1 and any(map(is_vector, operands)):
            return fn(*map(self.spread, operands))
        return fn(*map(self.unpacked, operands))

    def plus(self, a: Any, b: Any) -> Any:
        """The sum of two positions, each a word, a vector of words, or `None` for zero."""
        return b if a is None else a if b is None else self._apply(self.add, (a, b))

    def times(self, position: Any, factor: int) -> Any:
        if position is None or factor in (0, 1):
            return position if factor else None
        make = functools.partial(self._apply, self.mul, (position, WORD(factor)))
        return self.remembered(("times", id(position), factor), make, position)

    def lesser(self, a: Any, b: Any) -> Any:
        return self.select(self.test(a, "<", b), word(a), word(b))

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        """Gives the counter of a loop that runs at least once."""
        before, body, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        counter = self.phi(WORD)
        counter.add_incoming(word(start), before)
        yield counter
        following = self.add(counter, WORD(step), flags=("nsw",))
        counter.add_incoming(following, self.block)
        self.cbranch(self.test(following, "<", stop), body, after)
        self.position_at_end(after)


def _are_packed(columns: Sequence[Sequence[Any]]) -> bool:
    """Whether each column is in vectors already, or is one scalar, or constants."""
    kinds = [
        {Lane if type(x) is Lane else None if isinstance(x, ir.Constant) else id(x) for x in column}
        for column in columns
    ]
    return all(len(kind) == 1 for kind in kinds) and any(Lane in kind for kind in kinds)


class Variable:
    """Elements that a loop or a branch assigns to. LLVM keeps them in registers."""

    def __init__(self, code: Code, dtype: np.dtype, count: int, varies: bool) -> None:
        self.code, self.varies, lane = code, varies, scalar_type(dtype)
        step = code.width if count > FEW else 1
        self.counts = [min(step, count - start) for start in range(0, count, step)]
        lanes = [code.lanes if varies else n for n in self.counts]
        self.slots = [code.entry.alloca(lane if n == 1 else ir.VectorType(lane, n)) for n in lanes]

    def load(self) -> list[Any]:
        elements: list[Any] = []
        for slot, count in zip(self.slots, self.counts):
            value = self.code.load(slot)
            elements += [value] if count == 1 else lanes_of(value)
        return elements

    def store(self, elements: Sequence[Any]) -> None:
        code, start = self.code, 0
        for slot, count in zip(self.slots, self.counts):
            if count > 1:
                code.store(code.pack(elements[start : start + count]), slot)
            else:
                code.store((code.spread if self.varies else code.unpacked)(elements[start]), slot)
            start += count
