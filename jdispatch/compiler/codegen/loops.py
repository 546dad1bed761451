"""Loops over an array, a piece at a time: to store it, and to reduce it."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jdispatch.compiler.analysis.costs import FEW
from jdispatch.compiler.codegen.arrays import Array, Index, Memory, Point, Shape, grid
from jdispatch.compiler.codegen.code import Code, Variable, constant
from jdispatch.compiler.graph import Along
from jdispatch.foreign.llvm.builder import WORD

Columns = Sequence[Sequence[Any]]
Repeat = Callable[[int, int, Callable[[Any], None]], None]
"""Takes a number of turns and a step, and emits a loop whose body gets the counter."""
# A sum adds at most about so many terms one after another. XLA's is as deep.
_TERMS = 32


def piece(shape: Shape, budget: int, multiple: int = 1) -> Shape:
    """The extents of at most `budget` neighbouring elements; if it can be, a `multiple` of them."""
    extents, inner = [], 1
    for size in reversed(shape):
        extent = max(1, min(size, budget // inner))
        unit = multiple // math.gcd(multiple, inner)
        extents.append(extent if extent == size or extent < unit else extent - extent % unit)
        inner = inner * size if extent == size else budget + 1
    return tuple(reversed(extents))


def for_pieces(
    code: Code,
    shape: Shape,
    extents: Shape,
    body: Callable[[Index], None],
    repeat: Repeat | None = None,
) -> None:
    """Emits `body` inside loops over `shape`, and again for what a last step leaves."""

    def plainly(turns: int, step: int, inside: Callable[[Any], None]) -> None:
        with code.loop(0, turns * step, step) as counter:
            inside(counter)

    def visit(base: tuple[Any, ...], starts: Point, sizes: Shape) -> None:
        if len(base) == len(shape):
            return body(Index(base, grid(sizes, starts)))
        step = extents[len(base)]
        turns, rest = divmod(shape[len(base)], step)

        def inside(counter: Any) -> None:
            visit((*base, counter), (*starts, 0), (*sizes, step))

        if turns > 1:
            (repeat or plainly)(turns, step, inside)
        else:
            inside(None)
        if rest:
            visit((*base, None), (*starts, turns * step), (*sizes, rest))

    if all(shape):
        visit((), (), ())


def fill(target: Memory, source: Array) -> None:
    code = target.code
    budget = code.small if source.size <= code.small else (4 if source.is_cheap else 2) * code.width
    if any(isinstance(x, Memory) and x.lane_stride > 1 for x in (target, source)):
        # Long runs of neighbours make whole squares to transpose.
        budget, size = code.small, (source.size,)
        flat = target.reshaped(size), isinstance(source, Memory) and source.reshaped(size)
        if flat[0] and flat[1]:
            target, source = flat[0], flat[1]
    usual = piece(target.shape, budget, code.width)
    seams = [(axis, at) for axis, at in source.seams if usual[axis] < target.shape[axis]]
    edges = [
        sorted({0, n, *(at for a, at in seams if a == axis)}) for axis, n in enumerate(target.shape)
    ]
    for box in itertools.product(*map(itertools.pairwise, edges)):
        shape, axes = tuple(b - a for a, b in box), [Along(n, a) for n, (a, _) in enumerate(box)]
        place, part = (x.view(shape, axes) if seams else x for x in (target, source))
        for_pieces(
            code, shape, piece(shape, budget, code.width), functools.partial(_copy, place, part)
        )


def _copy(target: Any, source: Array, index: Index) -> None:
    target.put(index, source.at(index))


def boxes(arrays: Iterable[Array]) -> int:
    """Into how many loops the arrays' seams cut one that reads them all."""
    seams = {seam for array in arrays for seam in array.seams}
    return math.prod(count + 1 for count in collections.Counter(a for a, _ in seams).values())


class Reduction:
    """Reduces arrays of one shape together. `combine` works on lists of elements."""

    def __init__(
        self, inputs: Sequence[Array], starts: Sequence[Any], axes: Sequence[int],
        combine: Callable[[Columns, Columns], Columns], is_sum: bool, varies: bool,
    ) -> None:  # fmt: skip
        self.inputs, self.starts, self.combine = inputs, starts, combine
        self.is_sum, self.varies = is_sum, varies
        self.code, shape = inputs[0].code, inputs[0].shape
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        self.shape, self.reduced = (tuple(shape[a] for a in group) for group in (kept, axes))
        self._order = [[*kept, *axes].index(axis) for axis in range(len(shape))]
        self._sums: list[list[Variable]] = []

        code, count = self.code, math.prod(self.shape)
        last = [max((a for a in group if shape[a] > 1), default=None) for group in (kept, axes)]
        gaps = [math.inf if a is None else sum(x.gaps(a) for x in inputs) for a in last]
        is_long = code.width > 1 and math.prod(self.reduced) >= code.width
        self.runs_along = is_long and (gaps[1] < gaps[0] or count <= FEW)
        """Whether a vector holds terms of one result, and not one term each of several."""
        # Eight vectors of partial results keep the adders busy, and fit in registers.
        room = max(1, 8 // len(inputs)) * code.width // (1 if code.lanes <= 8 else 2)
        if inputs[0].size <= 4 * code.small and count <= code.small:
            self.extents, self.steps = self.shape, self.reduced
        else:
            self.extents = piece(self.shape, 4 if self.runs_along else room, code.width)
            terms = max(room // 2 // math.prod(self.extents), code.width if self.runs_along else 1)
            self.steps = piece(self.reduced, terms, code.width)

    @classmethod
    def of(
        cls, array: Array, axes: Sequence[int], add: Callable[..., Any], varies: bool
    ) -> "Reduction":
        """By one instruction, for which zero is neutral."""

        def combine(a: Columns, b: Columns) -> Columns:
            return [array.code.map(add, *a, *b)]

        return cls([array], [constant(array.dtype, 0)], axes, combine, True, varies)

    def store(self, targets: Sequence[Memory]) -> None:
        def body(index: Index) -> None:
            for target, column in zip(targets, self.at(index)):
                target.put(index, column)

        for_pieces(self.code, self.shape, self.extents, body)

    def at(self, index: Index) -> Columns:
        count, width = len(index.points), math.prod(self.steps)
        if not width:
            return self._neutral(count)
        if self.steps == self.reduced:
            everything = Index((None,) * len(self.steps), grid(self.steps))
            total = self._fold(self._terms(index, everything), count)
            return total if self.is_sum else self.combine(self._neutral(count), total)

        def add(terms: Index) -> None:
            self._add(self._terms(index, terms), self._places(count, width, len(terms.points)))

        with self._level(count * width) as sums:
            for_pieces(
                self.code,
                self.reduced,
                self.steps,
                add,
                functools.partial(self._repeat, count * width),
            )
        return self._fold([variable.load() for variable in sums], count)

    def _neutral(self, count: int) -> Columns:
        return [[start] * count for start in self.starts]

    def _terms(self, results: Index, terms: Index) -> Columns:
        both = (*results.base, *terms.base)
        points = _product(results.points, terms.points, self.runs_along, tuple(self._order))
        index = Index(tuple(both[place] for place in self._order), points)
        return [array.at(index) for array in self.inputs]

    def _places(self, count: int, width: int, terms: int, first: int = 0) -> list[int]:
        """Where `terms` partial results for each of `count` results lie, if each has `width`."""
        if self.runs_along:
            return [i * width + j for i in range(count) for j in range(first, first + terms)]
        return list(range(first * count, (first + terms) * count))

    def _fold(self, columns: Columns, count: int) -> Columns:
        """Combines each result's partial results, pairwise."""
        width = len(columns[0]) // count
        if width == 1:
            return columns

        def part(first: int, terms: int) -> Columns:
            places = self._places(count, width, terms, first)
            return [[column[place] for place in places] for column in columns]

        # Whole vectors first: what is left over would shift every lane.
        half = 1 << (width.bit_length() - 2)
        if (
            not self.runs_along
            and count % self.code.width
            and (count > FEW or self.code.width == 1)
        ):
            return self.combine(
                self._fold(part(0, half), count), self._fold(part(half, width - half), count)
            )
        total = self._fold(self.combine(part(0, half), part(half, half)), count)
        if width > 2 * half:
            total = self.combine(total, self._fold(part(2 * half, width - 2 * half), count))
        return total

    @contextlib.contextmanager
    def _level(self, count: int) -> Iterator[list[Variable]]:
        """Opens a fresh set of partial results, which `_add` then adds to."""
        sums = [Variable(self.code, x.dtype, count, self.varies) for x in self.inputs]
        for variable, column in zip(sums, self._neutral(count)):
            variable.store(column)
        self._sums.append(sums)
        yield sums
        self._sums.pop()

    def _add(self, terms: Columns, places: Sequence[int]) -> None:
        columns = [variable.load() for variable in self._sums[-1]]
        totals = self.combine([[column[place] for place in places] for column in columns], terms)
        for variable, column, total in zip(self._sums[-1], columns, totals):
            for place, element in zip(places, total):
                column[place] = element
            variable.store(column)

    def _repeat(self, count: int, turns: int, step: int, body: Callable[[Any], None]) -> None:
        """A loop of a long sum is a nest of short ones, each with its own partial results."""
        code, stop = self.code, turns * step
        is_deep = self.is_sum and self.inputs[0].dtype.kind == "f"
        is_deep &= math.prod(self.reduced) > 2 * _TERMS * math.prod(self.steps)

        def nest(start: Any, end: Any, stride: int) -> None:
            level: Any = self._level(count) if is_deep else contextlib.nullcontext([])
            with level as sums, code.loop(start, end, stride) as counter:
                if stride == step:
                    body(counter)
                else:
                    inner_end = code.lesser(code.add(counter, WORD(stride)), stop)
                    nest(counter, inner_end, stride // _TERMS)
            if sums:
                self._add([variable.load() for variable in sums], range(count))

        stride = step
        while is_deep and stop > 2 * _TERMS * stride:
            stride *= _TERMS
        nest(0, stop, stride)


@functools.lru_cache(4096)
def _product(
    results: tuple[Point, ...], terms: tuple[Point, ...], by_result: bool, order: Point
) -> tuple[Point, ...]:
    pairs = (
        [a + b for a in results for b in terms]
        if by_result
        else [a + b for b in terms for a in results]
    )
    return tuple(tuple(pair[place] for place in order) for pair in pairs)
