"""Compares a pattern's jaxpr with a part of a program, in index notation.

`unify` pairs their equations, and `arrangements` then finds which axes of the program play the
pattern's. The program's other axes are mapped: the pattern holds for each index along them.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jdispatch.rewriting import indexing
from jdispatch.rewriting.graph import Graph, Site, Value
from jdispatch.rewriting.indexing import Label, Labels, Term

_MOST_STEPS = 20_000
"""How many pairs of values one comparison may look at."""
_MOST_ARRANGEMENTS = 2_000


class Pairing:
    """How far a comparison has come. A strict one also compares constants, sizes and dtypes."""

    def __init__(self, pattern: Graph, result: Value, root: Value, strict: bool) -> None:
        self.strict, self.early = strict, pattern.scope.early
        self.on_cpu = pattern.scope.target.platform == "cpu"
        self.inputs = {var: index for index, var in enumerate(pattern.jaxpr.jaxpr.invars)}
        self.root = root
        self.roots = indexing.fresh(result.shape), indexing.fresh(root.shape)
        self.pending: list[tuple[Term, Term]] = [((result, self.roots[0]), (root, self.roots[1]))]
        self.seen: dict[Any, Any] = {}
        self.arguments: dict[int, Value] = {}
        self.uses: list[tuple[int, Labels, Labels]] = []
        """For each use of an argument: its index, the pattern's labels and the program's."""
        self.forced: list[tuple[Label, tuple[Label, ...]]] = []
        self.numbers: list[tuple[Value, Value]] = []
        self.sites: list[Site] = []
        self.is_aligned = True
        """False if an equation with no index notation has another rank in the program."""

    def branch(self) -> "Pairing":
        other = copy.copy(self)
        vars(other).update({k: v.copy() for k, v in vars(self).items() if type(v) in (list, dict)})
        return other


def unify(pattern: Graph, result: Value, root: Value, strict: bool) -> Iterator[Pairing]:
    """Each way in which `root` is computed as the pattern's `result` is."""
    branches, steps = [Pairing(pattern, result, root, strict)], 0
    while branches and steps < _MOST_STEPS:
        state = branches.pop()
        while state.pending:
            steps += 1
            if not _step(state, *state.pending.pop(), branches):
                break
        else:
            yield state


def _step(state: Pairing, ours: Term, theirs: Term, branches: list[Pairing]) -> bool:
    if ours[0].number is not None:
        state.numbers.append((ours[0], theirs[0]))
        return theirs[0].number is not None and (
            not state.strict or _same(ours[0].constant.ravel(), theirs[0].constant.ravel())
        )
    (own, own_labels), (value, labels) = (indexing.base(*t, state.early) for t in (ours, theirs))
    if state.strict and own.dtype != value.dtype:
        return False
    if own.atom in state.inputs:
        index = state.inputs[own.atom]
        state.uses.append((index, own_labels, labels))
        return state.arguments.setdefault(index, value).atom is value.atom
    site, other = own.producer, value.producer
    if site is None:
        is_equal = not state.strict or _same(own.constant, value.constant)
        return is_equal and _align(state, own_labels, labels)
    if other is None or indexing.kind(site) != indexing.kind(other) or other.eqn.effects:
        return False
    if site.results.index(own) != other.results.index(value):
        return False
    if (own, own_labels, value, labels) in state.seen:
        return True
    state.seen[own, own_labels, value, labels] = True
    if (own, value) in state.seen:  # Its operands have been paired, under other labels.
        return _align(state, own_labels, labels)
    node, found = indexing.node(site, own_labels), indexing.node(other, labels)
    if len(node.operands) != len(found.operands) or not _is_alike(state, site, node, other, found):
        return False
    if node.is_rigid:
        state.seen[own, value] = True
    state.sites.append(other)
    if indexing.kind(site) in indexing.COMMUTATIVE and node.operands[0] != node.operands[1]:
        branches.append(swapped := state.branch())
        swapped.pending += zip(node.operands, found.operands[::-1])
    state.pending += zip(node.operands, found.operands)
    return True


def _is_alike(
    state: Pairing, site: Site, node: indexing.Node, other: Site, found: indexing.Node
) -> bool:
    if node.is_rigid != found.is_rigid or not _align(state, node.fixed, found.fixed):
        return False
    if len(node.summed) == 1 and found.summed:
        sizes = node.summed[0].size, math.prod(label.size for label in found.summed)
        state.forced.append((node.summed[0], found.summed))
        if state.strict and sizes[0] != sizes[1]:
            return False
    elif len(node.summed) != len(found.summed) or not _align(state, node.summed, found.summed):
        return False
    if not state.strict:
        return True
    if node.is_rigid:
        shapes = ([x.shape for x in (*s.operands, *s.results)] for s in (site, other))
        if not _same(*shapes):
            return False
    if state.on_cpu and all(indexing.is_plain(n.params.get("precision", 0)) for n in (node, found)):
        return _same({**node.params, "precision": None}, {**found.params, "precision": None})
    return _same(dict(node.params), dict(found.params))


def _align(state: Pairing, ours: Labels, theirs: Labels) -> bool:
    """Makes the labels correspond one to one."""
    own, other = list(filter(None, ours)), list(filter(None, theirs))
    if len(own) != len(other):
        state.is_aligned = False
        return not state.strict
    state.forced += [(a, (b,)) for a, b in zip(own, other)]
    return not state.strict or all(a.size == b.size for a, b in zip(own, other))


def _same(a: Any, b: Any) -> bool:
    """Whether two parameters or constants are equal, to the bit."""
    if isinstance(a, Jaxpr | ClosedJaxpr):
        return isinstance(b, type(a)) and (a is b or _same(_listing(a), _listing(b)))
    if isinstance(a, dict):
        return isinstance(b, dict) and a.keys() == b.keys() and all(_same(a[k], b[k]) for k in a)
    if isinstance(a, list | tuple):
        return isinstance(b, list | tuple) and len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        x, y = np.asarray(a), np.asarray(b)
        return (x.shape, x.dtype) == (y.shape, y.dtype) and x.tobytes() == y.tobytes()
    return a is b or bool(a == b)


def _listing(closed: Any) -> list[Any]:
    """A jaxpr as plain data, with numbers for its variables."""
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def named(atoms: Sequence[Any]) -> list[Any]:
        return [
            (np.asarray(atom.val), atom.aval.str_short())
            if type(atom) is Literal
            else (numbers.setdefault(atom, len(numbers)), atom.aval.str_short())
            for atom in atoms
        ]

    head = (
        named([*jaxpr.constvars, *jaxpr.invars]),
        [*map(np.asarray, getattr(closed, "consts", ()))],
    )
    body = [(e.primitive, named(e.invars), dict(e.params), named(e.outvars)) for e in jaxpr.eqns]
    return [head, body, named(jaxpr.outvars)]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the axes of a value in the program make up an array of the pattern."""

    value: Value
    mapped: tuple[int | None, ...]
    """For each mapped label, its axis, if the value has one."""
    core: tuple[tuple[int, ...], ...]
    """For each of the pattern's axes, those that are merged into it."""

    @property
    def order(self) -> list[int]:
        return [axis for axis in self.mapped if axis is not None] + [*itertools.chain(*self.core)]

    @property
    def is_transposed(self) -> bool:
        return self.order != sorted(self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.value.shape[axis] for axis in axes) for axes in self.core)

    @property
    def whole(self) -> "Layout":
        """The same for a pattern that has the mapped axes as its first."""
        leading = tuple((axis,) for axis in self.mapped if axis is not None)
        return Layout(self.value, (), leading + self.core)

    @property
    def key(self) -> tuple[Any, ...]:
        return id(self.value.atom), self.mapped, self.core

    @property
    def array(self) -> Any:
        return self.arranged(self.value.array)

    def arranged(self, array: Any) -> Any:
        """The value's `array`, with the mapped axes and then the pattern's."""
        units = [axis for axis in range(array.ndim) if axis not in self.order]
        return (array.transpose(self.order + units) if self.is_transposed else array).reshape(
            self.whole.shape
        )

    def restored(self, array: Any) -> Any:
        """The inverse of `arranged`."""
        array = array.reshape([self.value.shape[axis] for axis in self.order])
        return array.transpose(np.argsort(self.order).tolist()).reshape(self.value.shape)


@dataclasses.dataclass(frozen=True)
class Arrangement:
    arguments: Mapping[int, Layout]
    result: Layout
    cost: int = 0
    """About how many elements have to be repeated or moved."""

    @property
    def sizes(self) -> list[int]:
        """Those of the mapped axes."""
        return [self.result.value.shape[axis] for axis in self.result.mapped if axis is not None]


def as_they_are(state: Pairing) -> Arrangement:
    """The arrangement in which no axis is mapped, moved or merged."""

    def layout(value: Value) -> Layout:
        return Layout(value, (), tuple(() if n == 1 else (a,) for a, n in enumerate(value.shape)))

    return Arrangement({i: layout(x) for i, x in state.arguments.items()}, layout(state.root))


def arrangements(state: Pairing, known: Mapping[int, Layout] | None = None) -> list[Arrangement]:
    """The ways to give the pattern's axes to the program's, cheapest first."""
    roles = _implied(state, known or {})
    if roles is None or not state.is_aligned:
        return []
    taken = {label for labels in roles.values() for label in labels}
    open_roles = [label for label in state.roots[0] if label and label not in roles]
    free = [(label,) for label in state.roots[1] if label and label not in taken]
    choices = (
        choice
        for choice in itertools.product([*free, ()], repeat=len(open_roles))
        if len(picked := [*filter(None, choice)]) == len(set(picked))
    )
    found = (
        arrange(state, {**roles, **dict(zip(open_roles, choice))})
        for choice in itertools.islice(choices, _MOST_ARRANGEMENTS)
    )
    return sorted(filter(None, found), key=lambda each: (each.cost, len(each.result.mapped)))


def _implied(state: Pairing, known: Mapping[int, Layout]) -> dict[Label, tuple[Label, ...]] | None:
    """The roles that sums settle: an argument's axis is the same one at each of its uses."""
    roles: dict[Label, tuple[Label, ...]] = {}
    if any(roles.setdefault(label, labels) != labels for label, labels in state.forced):
        return None
    axes: dict[tuple[int, int], Sequence[int]] = {
        (index, position): own for index, x in known.items() for position, own in enumerate(x.core)
    }
    for index, ours, theirs in state.uses * 2:
        for position, label in enumerate(ours):
            if label in roles and all(each in theirs for each in roles[label]):
                axes.setdefault((index, position), [theirs.index(x) for x in roles[label]])
            elif label and label not in roles and (index, position) in axes:
                roles[label] = tuple(filter(None, (theirs[a] for a in axes[index, position])))
    return roles


def arrange(
    state: Pairing, roles: Mapping[Label, tuple[Label, ...]], order: Sequence[int] | None = None
) -> Arrangement | None:
    """The arrangement in which each of the pattern's labels stands for those in `roles`.

    `None` unless the two sides then compute the same. `order` gives the result's mapped axes.
    """
    taken = [label for labels in roles.values() for label in labels]
    mapped = [label for label in state.roots[1] if label and label not in taken]
    if order is not None:
        if set(mapped) != {state.roots[1][axis] for axis in order}:
            return None
        mapped = [label for axis in order if (label := state.roots[1][axis])]
    if len(set(taken)) != len(taken):
        return None

    def layout(value: Value, ours: Labels, theirs: Labels) -> tuple[Layout | None, int]:
        wanted = [roles.get(label, ()) if label else () for label in ours]
        core = tuple(tuple(theirs.index(x) for x in labels if x in theirs) for labels in wanted)
        found = Layout(value, tuple(theirs.index(x) if x in theirs else None for x in mapped), core)
        is_whole = all(len(axes) in (0, len(labels)) for axes, labels in zip(core, wanted))
        if not is_whole or len(found.order) != len([*filter(None, theirs)]):
            return None, 0
        lacking = (x.size for x in itertools.chain(mapped, *wanted) if x not in theirs)
        return found, math.prod(value.shape) * (math.prod(lacking) + found.is_transposed)

    result, _ = layout(state.root, *state.roots)
    layouts: dict[int, Layout] = {}
    costs = {}
    for index, ours, theirs in state.uses:
        found, costs[index] = layout(state.arguments[index], ours, theirs)
        if found is None or layouts.setdefault(index, found).key != found.key:
            return None
    return Arrangement(layouts, result, sum(costs.values())) if result else None


def confirms(state: Pairing, wanted: Arrangement) -> bool:
    """Whether a strict pairing has the arguments and the result laid out as in `wanted`."""
    roles: dict[Label, tuple[Label, ...]] = {}
    axes = (tuple(filter(None, (state.roots[1][a] for a in axes))) for axes in wanted.result.core)
    pairs = [(label, labels) for label, labels in zip(state.roots[0], axes) if label]
    if any(roles.setdefault(label, labels) != labels for label, labels in (*pairs, *state.forced)):
        return False
    found = arrange(state, roles, [axis for axis in wanted.result.mapped if axis is not None])
    return (
        found is not None
        and found.result.key == wanted.result.key
        and all(layout.key == wanted.arguments[i].key for i, layout in found.arguments.items())
    )


def like(state: Pairing, known: Mapping[int, Layout]) -> Arrangement | None:
    """An arrangement with no mapped axes, in which the arguments in `known` keep their layouts."""
    if any(index in known and known[index].value is not x for index, x in state.arguments.items()):
        return None
    for found in arrangements(state, known):
        is_kept = all(known.get(index, x).key == x.key for index, x in found.arguments.items())
        if is_kept and not found.result.mapped:
            return found
    return None
