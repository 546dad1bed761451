"""Finds the batch axes of a program: those along which its items never read each other.

Nothing has to declare them, so this serves a `vmap`, a `Batched` operator and plain array code
alike. Each operation ties some axes of its operands to axes of its results. A set of tied axes is a
batch axis unless an operation does something else along one of them. Sums are allowed for now;
`sums` decides on them.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jdispatch.compiler.graph import Along, Op, Program, Value
from jdispatch.compiler.groups import Groups

Slot = tuple[Value, int]
Tie = list[tuple[int, int]]
"""Pairs of a place among an operation's operands and then its results, and an axis of it."""


@dataclasses.dataclass(eq=False)
class BatchAxis:
    size: int
    positions: dict[Value, int]
    """Which of its axes this is, for each value that has it."""


def find(program: Program) -> list[BatchAxis]:
    """The longest first."""
    groups: Groups[Slot] = Groups()
    broken: list[Slot] = []

    def tie(slots: Sequence[Slot]) -> None:
        for slot in slots:
            groups.join(slot, slots[0])

    for op in program.main.walk():
        if op.name in ("while", "case"):
            for alike in carried(op):
                for axis in range(len(alike[0].shape)):
                    tie([(value, axis) for value in alike])
        elif any(value.shape for value in (*op.operands, *op.results)):
            values, ties = op.operands + op.results, list(_ties(op))
            tied = {pair for pairs in ties for pair in pairs}
            for pairs in ties:
                tie([(values[place], axis) for place, axis in pairs])
            for place, value in enumerate(values):
                broken += [(value, a) for a in range(len(value.shape)) if (place, a) not in tied]

    ruined = set(map(groups.root, broken))
    found: dict[Slot, BatchAxis] = {}
    for value, axis in groups.members():
        key = groups.root((value, axis))
        positions = found.setdefault(key, BatchAxis(value.shape[axis], {})).positions
        if positions.setdefault(value, axis) != axis:
            ruined.add(key)
    axes = [axis for key, axis in found.items() if key not in ruined and axis.size > 1]
    return sorted(axes, key=lambda axis: -axis.size)


def carried(op: Op) -> Iterator[tuple[Value, ...]]:
    """For each result of a loop or a branch, the values that are or become it. It comes first."""
    if op.name == "case":
        return zip(op.results, *(block.results for block in op.blocks))
    body = op.blocks[1]
    return zip(op.results, op.operands, body.results, body.parameters)


def _ties(op: Op) -> Iterable[Tie]:
    count, shape, attributes = len(op.operands), op.result.shape, op.attributes
    shapes = [value.shape for value in op.operands]
    axes = range(len(shape))
    match op.name:
        case "view":
            spans = _whole(attributes["axes"], shapes[0], shape)
            read = {along.axis for along in attributes["axes"]}
            added = [[(1, axis)] for axis in axes if axis not in read]
            return [*([(0, own), (1, axis)] for own, axis in spans.items()), *added]
        case "assemble":
            places = [_whole(p, own, shape) for p, own in zip(attributes["places"], shapes)]
            return [_across(count + 1, a) for a in axes if all(a in place for place in places)]
        case "reshape":
            before = {extent: axis for axis, extent in enumerate(_extents(shapes[0]))}
            after = enumerate(_extents(shape))
            return [[(0, before[e]), (1, a)] for a, e in after if e in before and shape[a] > 1]
        case "dynamic_slice":
            return [[(0, a), (count, a)] for a in axes if shapes[0][a] == shape[a]]
        case "dynamic_update_slice":
            return [[(0, a), (1, a), (count, a)] for a in axes if shapes[1][a] == shape[a]]
        case "reduce":
            inputs, reduced = len(op.results), attributes["axes"]
            kept = [axis for axis in range(len(shapes[0])) if axis not in reduced]
            ties = [
                [*_across(inputs, own), *((count + i, axis) for i in range(inputs))]
                for axis, own in enumerate(kept)
            ]
            return ties + [_across(inputs, axis) for axis in reduced if attributes["is_sum"]]
        case "any":
            return [[(0, axis)] for axis in range(len(shapes[0]))]
        case "gather" | "scatter":
            return _indexing_ties(op)
        case _:
            return [_across(count + 1, axis) for axis in axes]


def _indexing_ties(op: Op) -> Iterator[Tie]:
    """Places 0, 1 and 2 are the operand, the indices and the slices. Place 3 is like place 0."""
    attributes, operand = op.attributes, op.operands[0]
    is_scatter, slices = op.name == "scatter", (op.operands + op.results)[2]
    targets = (0, 3) if is_scatter else (0,)
    for axis, own in attributes["window"].items():
        if axis not in attributes["indexed"] and operand.shape[axis] == slices.shape[own]:
            yield [*((place, axis) for place in targets), (2, own)]
    pairs = {index_axis: axis for axis, index_axis in attributes["paired"].items()}
    for index_axis, own in attributes["batch"].items():
        tie = [(1, index_axis), (2, own)]
        if index_axis in pairs:
            yield tie + [(place, pairs[index_axis]) for place in targets]
        elif not is_scatter:
            yield tie


def _across(count: int, axis: int) -> Tie:
    return [(place, axis) for place in range(count)]


def _whole(places: Sequence[Along], own: Sequence[int], other: Sequence[int]) -> dict[int, int]:
    """The axes that match another array's from end to end, and the axes that they match."""
    return {
        axis: along.axis
        for axis, along in enumerate(places)
        if along.axis is not None and along[1:] == (0, 1) and own[axis] == other[along.axis]
    }


def _extents(shape: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The product of the sizes before each axis, and its own. A reshape must keep both."""
    before = 1
    for size in shape:
        yield before, size
        before *= size
