"""The three forms that an array takes: in registers, in memory, or computed where it is read."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from jdispatch.compiler.analysis.costs import FEW
from jdispatch.compiler.codegen import transposes
from jdispatch.compiler.codegen.code import Code, is_vector, lanes_of, scalar_type
from jdispatch.compiler.graph import Along
from jdispatch.foreign.llvm import pages
from jdispatch.foreign.llvm.builder import WORD

Shape = tuple[int, ...]
Point = tuple[int, ...]
BYTE = ir.IntType(8)
_LINE_BYTES = 64


class Index(NamedTuple):
    """Some elements of an array: known `points`, shifted by a `base` that is known at run time."""

    base: tuple[Any, ...]
    """For each axis a word, a vector of words, or `None` for zero."""
    points: tuple[Point, ...]


@functools.lru_cache(4096)
def grid(extents: Shape, starts: Point | None = None) -> tuple[Point, ...]:
    ranges = (range(a, a + n) for a, n in zip(starts or itertools.repeat(0), extents))
    return tuple(itertools.product(*ranges))


def dense_strides(shape: Shape, unit: int = 1) -> Shape:
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def stored_type(dtype: np.dtype) -> Any:
    return BYTE if dtype.kind == "b" else scalar_type(dtype)


class Buffer:
    """Stands for a piece of memory, which is in use for as long as this object lives."""


class Array:
    code: Code
    shape: Shape
    dtype: np.dtype
    reads: frozenset[Buffer] = frozenset()
    """The memory that `at` reads."""
    scrambles: frozenset[Buffer] = frozenset()
    """The part of it that is read at other places than the element's own."""
    seams: frozenset[tuple[int, int]] = frozenset()
    """Axes and positions where one of the pieces that it is made of begins.

    A loop may not run across one, since the points of an `Index` alone say which piece is meant.
    """
    depth = 0
    """How deeply calls of `at` nest."""
    is_cheap = True
    """Whether reading it twice costs no more than storing it would."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, index: Index) -> Sequence[Any]:
        raise NotImplementedError

    def gaps(self, axis: int) -> int:
        """How many of the arrays behind this one can't load a vector along `axis`."""
        return 0

    def elements(self) -> Sequence[Any]:
        return self.at(Index((None,) * len(self.shape), grid(self.shape)))

    def view(
        self, shape: Shape, axes: Sequence[Along], shifts: Sequence[Any] | None = None
    ) -> "Array":
        """The array whose element `i` is at `axes` of `i`, plus `shifts`, in this one."""
        code, offsets = self.code, shifts or [None] * len(axes)

        def at(index: Index) -> Sequence[Any]:
            base = tuple(
                shift if axis is None else code.plus(code.times(index.base[axis], step), shift)
                for (axis, _, step), shift in zip(axes, offsets)
            )
            points = _moved(index.points, tuple(axes))
            distinct = tuple(dict.fromkeys(points))
            found = dict(zip(distinct, self.at(Index(base, distinct))))
            return [found[point] for point in points]

        def gaps(axis: int) -> int:
            return sum(self.gaps(own) for own, along in enumerate(axes) if along.axis == axis)

        result = Computed(shape, self.dtype, at, [self], gaps, self.is_cheap)
        result.seams = _seams(shape, (_seam_along(axes[own], seam) for own, seam in self.seams))
        return result


def _seam_along(along: Along, seam: int) -> tuple[int | None, int]:
    axis, start, step = along
    return axis, -((start - seam) // step) if step > 0 else (start - seam) // -step + 1


def _seams(shape: Shape, found: Iterable[tuple[int | None, int]]) -> frozenset[tuple[int, int]]:
    return frozenset((a, at) for a, at in found if a is not None and 0 < at < shape[a])


def assembled(shape: Shape, pieces: Sequence[Array], starts: Sequence[Point]) -> Array:
    """The array in which each piece lies at its start, over those before it."""
    boxes = [[range(a, a + n) for a, n in zip(start, x.shape)] for start, x in zip(starts, pieces)]

    def at(index: Index) -> Sequence[Any]:
        found: dict[Point, Any] = {}
        for piece, start, box in reversed(list(zip(pieces, starts, boxes))):
            own = [
                p for p in index.points if p not in found and all(map(operator.contains, box, p))
            ]
            if own:
                points = tuple(tuple(map(operator.sub, point, start)) for point in own)
                found.update(zip(own, piece.at(Index(index.base, points))))
        return [found[point] for point in index.points]

    result = Computed(shape, pieces[0].dtype, at, pieces, lambda a: max(x.gaps(a) for x in pieces))
    edges = [(a, at) for box in boxes for a, r in enumerate(box) for at in (r.start, r.stop)]
    inner = [(a, start[a] + at) for start, x in zip(starts, pieces) for a, at in x.seams]
    result.seams = _seams(shape, edges + inner)
    return result


@functools.lru_cache(4096)
def _moved(points: tuple[Point, ...], axes: tuple[Along, ...]) -> tuple[Point, ...]:
    return tuple(
        tuple(start if axis is None else start + step * point[axis] for axis, start, step in axes)
        for point in points
    )


@functools.lru_cache(4096)
def _offsets(points: tuple[Point, ...], strides: Shape) -> tuple[int, ...]:
    return tuple(sum(a * b for a, b in zip(point, strides)) for point in points)


class Computed(Array):
    """An array that is never stored. `gaps` is given unless it is elementwise in its `sources`."""

    def __init__(
        self, shape: Shape, dtype: np.dtype, at: Callable[[Index], Sequence[Any]],
        sources: Sequence[Array], gaps: Callable[[int], int] | None = None, is_cheap: bool = False,
    ) -> None:  # fmt: skip
        self.code, self.shape, self.dtype, self._at = sources[0].code, shape, dtype, at
        self.is_cheap, self.depth = is_cheap, 1 + max(source.depth for source in sources)
        self.reads = frozenset().union(*(source.reads for source in sources))
        scrambled = frozenset().union(*(source.scrambles for source in sources))
        self.seams = frozenset().union(*(source.seams for source in sources))
        self.scrambles = self.reads if gaps else scrambled
        gaps = gaps or (lambda axis: sum(source.gaps(axis) for source in sources))
        self._gaps = functools.cache(gaps)

    def at(self, index: Index) -> Sequence[Any]:
        key = id(self), tuple(map(id, index.base)), index.points
        return self.code.remembered(key, lambda: self._at(index), (self, index))

    def gaps(self, axis: int) -> int:
        return self._gaps(axis)


class Registers(Array):
    def __init__(
        self,
        code: Code,
        shape: Shape,
        dtype: np.dtype,
        items: Sequence[Any],
        copy: "Memory | None" = None,
    ) -> None:
        self.code, self.shape, self.dtype, self._items = code, shape, dtype, items
        self._block, self._copy = code.block, copy

    def elements(self) -> Sequence[Any]:
        return self._items

    def at(self, index: Index) -> Sequence[Any]:
        is_unknown = any(x is not None and size > 1 for x, size in zip(index.base, self.shape))
        if is_unknown and any(item is not self._items[0] for item in self._items):
            return self.in_memory().at(index)
        return [self._items[offset] for offset in _offsets(index.points, dense_strides(self.shape))]

    def in_memory(self) -> "Memory":
        """A copy that can be indexed at run time. It is made where the elements were."""
        if self._copy is None:
            code, varies = self.code, any(map(is_vector, self._items))
            self._copy = Memory.on_stack(code, self.shape, self.dtype, varies)
            with code.goto_block(self._block):
                self._copy.put(Index((None,) * len(self.shape), grid(self.shape)), self._items)
        return self._copy


@dataclasses.dataclass(eq=False)
class Memory(Array):
    code: Code
    shape: Shape
    dtype: np.dtype
    pointer: Any
    strides: Shape
    """In elements of `dtype`, as `offset`, `shift` and `lane_stride` are."""
    lane_stride: int = 0
    """How far apart the lanes' items lie. It is 0 if they share the array."""
    buffer: Buffer | None = None
    """`None` for memory that is never written."""
    offset: int = 0
    shift: Any = None
    is_whole: bool = True
    """Whether it is all of its buffer, in order."""
    ahead: int = 0
    """How far on the next item lies, if it is to be fetched while this one is worked on."""

    def __post_init__(self) -> None:
        self.reads = frozenset([self.buffer] if self.buffer else [])
        self.scrambles = frozenset() if self.is_whole else self.reads

    @classmethod
    def dense(
        cls, code: Code, shape: Shape, dtype: np.dtype, varies: bool, pointer: Any, buffer: Buffer
    ) -> "Memory":
        """An array of vectors if it `varies`."""
        strides = dense_strides(shape, code.lanes if varies else 1)
        return cls(code, shape, dtype, pointer, strides, int(varies), buffer)

    @classmethod
    def on_stack(cls, code: Code, shape: Shape, dtype: np.dtype, varies: bool) -> "Memory":
        kind = stored_type(dtype)
        slot = code.entry.alloca(
            ir.ArrayType(kind, math.prod(shape) * (code.lanes if varies else 1))
        )
        slot.align = 32
        return cls.dense(
            code, shape, dtype, varies, code.entry.bitcast(slot, kind.as_pointer()), Buffer()
        )

    def gaps(self, axis: int) -> int:
        return int(self.strides[axis] not in (0, 1))

    def view(
        self, shape: Shape, axes: Sequence[Along], shifts: Sequence[Any] | None = None
    ) -> "Memory":
        strides, offset, shift = [0] * len(shape), self.offset, self.shift
        for stride, (axis, start, step) in zip(self.strides, axes):
            offset += stride * start
            if axis is not None:
                strides[axis] += stride * step
        for stride, position in zip(self.strides, shifts or ()):
            shift = self.code.plus(shift, self.code.times(position, stride))
        keeps_order = [s for s, n in zip(strides, shape) if n > 1] == self._long_strides
        is_whole = self.is_whole and keeps_order and math.prod(shape) == self.size
        return dataclasses.replace(
            self, shape=shape, strides=tuple(strides), offset=offset, shift=shift, is_whole=is_whole
        )

    @property
    def _long_strides(self) -> list[int]:
        return [stride for stride, size in zip(self.strides, self.shape) if size > 1]

    def reshaped(self, shape: Shape) -> "Memory | None":
        """The same memory in another shape, if its elements lie evenly."""
        strides, sizes = self._long_strides, tuple(size for size in self.shape if size > 1)
        if strides != list(dense_strides(sizes, strides[-1] if strides else 1)):
            return None
        return dataclasses.replace(
            self, shape=shape, strides=dense_strides(shape, strides[-1] if strides else 1)
        )

    def at(self, index: Index) -> Sequence[Any]:
        code, offsets = self.code, _offsets(index.points, self.strides)
        start, lanes = self._start(index)
        found: dict[int, Any] = {}
        for run in self._squares(offsets, lanes):
            address = code.gep(start, [WORD(self.offset + run[0])])
            found.update(zip(run, transposes.load(code, address, self.lane_stride, len(run))))
        for run in self._runs([offset for offset in dict.fromkeys(offsets) if offset not in found]):
            address = code.gep(start, [WORD(self.offset + run[0])])
            self._prefetch(address, run)
            if lanes is not None:
                loaded = transposes.each_lane(code, address, lanes)
            else:
                loaded = code.load(self._typed(address, len(run)), align=self.dtype.itemsize)
            if self.dtype.kind == "b":
                loaded = code.icmp_unsigned("!=", loaded, loaded.type(None))
            found.update(zip(run, lanes_of(loaded) if len(run) > 1 else [loaded]))
        return [found[offset] for offset in offsets]

    def put(self, index: Index, elements: Sequence[Any]) -> None:
        code, offsets = self.code, _offsets(index.points, self.strides)
        start, lanes = self._start(index)
        given = dict(zip(offsets, elements))
        squares = self._squares(offsets, lanes)
        for run in squares:
            address = code.gep(start, [WORD(self.offset + run[0])])
            transposes.store(code, address, self.lane_stride, [code.spread(given[x]) for x in run])
        done = set().union(*squares)
        for run in self._runs([offset for offset in offsets if offset not in done]):
            address = code.gep(start, [WORD(self.offset + run[0])])
            self._prefetch(address, run)
            if len(run) > 1:
                value = code.pack([given[offset] for offset in run])
            else:
                value = (code.spread if self.lane_stride else code.unpacked)(given[run[0]])
            if self.dtype.kind == "b":
                wide = ir.VectorType(BYTE, value.type.count) if is_vector(value) else BYTE
                value = code.zext(value, wide)
            if lanes is not None:
                transposes.each_lane(code, address, lanes, value)
            else:
                code.store(value, self._typed(address, len(run)), align=self.dtype.itemsize)

    def _prefetch(self, address: Any, run: Sequence[int]) -> None:
        if self.ahead and len(run) > 1 and run[0] * self.dtype.itemsize % _LINE_BYTES == 0:
            pages.prefetch(self.code, self.code.gep(address, [WORD(self.ahead)]), locality=2)

    def _start(self, index: Index) -> tuple[Any, Any]:
        """Where the points count from and, unless the lanes are side by side, each one's offset."""
        code, shift = self.code, self.shift
        for stride, size, base in zip(self.strides, self.shape, index.base):
            shift = code.plus(shift, code.times(base, stride * (size > 1)))
        is_scattered = shift is not None and is_vector(shift)
        start = self.pointer if shift is None or is_scattered else code.gep(self.pointer, [shift])
        if not is_scattered and self.lane_stride in (0, 1):
            return start, None
        apart = [WORD(lane * self.lane_stride) for lane in range(code.lanes)]
        return start, code.plus(
            ir.VectorType(WORD, code.lanes)(apart), shift if is_scattered else None
        )

    def _squares(self, offsets: Sequence[int], lanes: Any) -> list[list[int]]:
        """Runs of offsets that reach the lanes through a transpose. The last ones may overlap."""
        side, count = transposes.SQUARE_BYTES // self.dtype.itemsize, self.code.lanes
        if not isinstance(lanes, ir.Constant) or side > min(4, count) or count.bit_count() > 1:
            return []
        squares = []
        for _, pairs in itertools.groupby(enumerate(sorted(set(offsets))), lambda x: x[1] - x[0]):
            run = [offset for _, offset in pairs]
            # One that is left over is moved faster on its own.
            firsts = range(run[0], run[-1], side) if len(run) >= side else ()
            squares += [min(first, run[-1] + 1 - side) for first in firsts]
        return [[*range(first, first + side)] for first in squares]

    def _runs(self, offsets: list[int]) -> list[list[int]]:
        """The offsets in groups that one instruction can load."""
        runs: list[list[int]] = []
        longest = self.code.width if len(offsets) > FEW or self.size > FEW else 1
        for offset in offsets:
            if runs and runs[-1][-1] + 1 == offset and len(runs[-1]) < longest:
                runs[-1].append(offset)
            else:
                runs.append([offset])
        return runs

    def _typed(self, address: Any, count: int) -> Any:
        count = self.code.lanes if self.lane_stride else count
        kind = ir.VectorType(stored_type(self.dtype), count)
        return address if count == 1 else self.code.bitcast(address, kind.as_pointer())
