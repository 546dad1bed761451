"""Reads and writes at positions that are known only at run time, with XLA's out-of-range rules."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jdispatch.compiler.codegen import arithmetic, loops
from jdispatch.compiler.codegen.arrays import Array, Computed, Index, Memory, Point, Shape
from jdispatch.compiler.codegen.code import Code
from jdispatch.compiler.graph import Along, Op
from jdispatch.foreign.llvm.math.values import Value

_INT64 = np.dtype(np.int64)


def clamped(code: Code, element: Any, dtype: np.dtype, last: int) -> tuple[Any, Any]:
    """An index as a position from 0 to `last`, and whether it was one already."""
    wide = Value(code, arithmetic.converter(code, dtype, _INT64)(code.unpacked(element)))
    position = (wide if dtype.kind == "u" else wide.intrinsic("smax", 0)).intrinsic("umin", last)
    return position.ir, position.equals(wide).ir


def window(array: Array, shape: Shape, starts: Sequence[Array]) -> Any:
    """The part of `array` that a dynamic slice names."""
    shifts = [
        clamped(array.code, start.elements()[0], start.dtype, size - extent)[0]
        if size > extent
        else None
        for start, size, extent in zip(starts, array.shape, shape)
    ]
    return array.view(shape, [Along(axis) for axis in range(len(shape))], shifts)


def gather(op: Op, operand: Array, indices: Array) -> Array:
    """Each slice is moved inside the operand."""
    batch, shape = op.attributes["batch"], op.result.shape

    def at(index: Index) -> Sequence[Any]:
        slices: dict[Point, list[Point]] = {}
        for point in index.points:
            slices.setdefault(tuple(point[axis] for axis in batch.values()), []).append(point)
        found: dict[Point, Any] = {}
        for points in slices.values():
            part, _ = _slice(op, operand, indices, shape, index.base, points[0])
            found.update(zip(points, part.at(Index(index.base, tuple(points)))))
        return [found[point] for point in index.points]

    def gaps(axis: int) -> int:
        own = [a for a, other in op.attributes["window"].items() if other == axis]
        return operand.gaps(own[0]) if own else 1

    return Computed(shape, operand.dtype, at, [operand, indices], gaps)


def scatter(
    op: Op, target: Memory, indices: Array, updates: Array, combine: Callable[..., Sequence[Any]]
) -> None:
    """Updates are made in order. A slice that does not lie wholly inside is dropped."""
    code, batch = target.code, set(op.attributes["batch"].values())
    extents = tuple(1 if axis in batch else size for axis, size in enumerate(updates.shape))
    counts = tuple(size if axis in batch else 1 for axis, size in enumerate(updates.shape))

    def update(base: tuple[Any, ...], point: Point) -> None:
        part, fits = _slice(op, target, indices, extents, base, point)
        axes = [Along(None, point[a]) if a in batch else Along(a) for a in range(len(extents))]
        new = updates.view(extents, axes, base)

        def at(index: Index) -> Sequence[Any]:
            old = part.at(index)
            [combined] = combine([old], [new.at(index)])
            return code.map(code.select, [fits] * len(old), combined, old)

        loops.fill(part, Computed(extents, target.dtype, at, [part, new]))

    def body(index: Index) -> None:
        for point in index.points:
            update(index.base, point)

    # A few updates are spelled out, so that LLVM can fold their indices if they are constants.
    loops.for_pieces(code, counts, counts if updates.size <= 8 else (1,) * len(counts), body)


def _slice(
    op: Op, operand: Array, indices: Array, shape: Shape, base: Sequence[Any], point: Point
) -> tuple[Any, Any]:
    """The slice that holds one place among the slices, and whether its index was in range."""
    code, attributes = operand.code, op.attributes
    batch, windows, indexed = attributes["batch"], attributes["window"], attributes["indexed"]
    where = range(len(indices.shape))
    entries = Index(
        tuple(base[batch[axis]] if axis in batch else None for axis in where),
        tuple(
            tuple(point[batch[a]] if a in batch else k for a in where) for k in range(len(indexed))
        ),
    )
    axes = [Along(windows.get(axis)) for axis in range(len(operand.shape))]
    shifts: list[Any] = [None] * len(axes)
    for axis, index_axis in attributes["paired"].items():
        axes[axis], shifts[axis] = Along(None, point[batch[index_axis]]), base[batch[index_axis]]
    fits = [arithmetic.constant(np.dtype(bool), True)]
    for axis, element in zip(indexed, indices.at(entries)):
        last = operand.shape[axis] - (shape[windows[axis]] if axis in windows else 1)
        shifts[axis], inside = clamped(code, element, indices.dtype, last)
        fits = code.map(code.and_, fits, [inside])
    return operand.view(shape, axes, shifts), fits[0]
