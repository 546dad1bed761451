"""Finds the registered patterns in one level of a program, and calls their operators instead.

A pattern is traced for its example, which shows where in the program to look and what the
arguments would be. It is then traced for those arguments, and must equal the program.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.errors import ArgumentError, ShapeError
from jdispatch.primitive import carrier
from jdispatch.primitive.call import OperatorPrimitive
from jdispatch.primitive.target import Target
from jdispatch.registry import routes
from jdispatch.registry.routes import Pattern
from jdispatch.registry.table import Rule
from jdispatch.rewriting import indexing, matching, sketches
from jdispatch.rewriting.graph import Site, Value
from jdispatch.rewriting.matching import Arrangement, Layout, Pairing
from jdispatch.rewriting.routing import Plan, tracing_for, verdict
from jdispatch.rewriting.scope import Scope
from jdispatch.rewriting.sketches import Sketch
from jdispatch.rewriting.splicing import either_p

EARLY = "jdispatch_pattern"
"""The named scope of the calls that stand for patterns in a program yet to be differentiated."""
_TRIES = 3
"""How many of the arrangements of one pairing are tried."""
_SHARED = (
    "other code reads values from inside it. If that is a derivative, put `accelerate` inside: "
    "`jax.grad(jd.accelerate(loss))`"
)


@dataclasses.dataclass(frozen=True)
class Match:
    """What a pattern's `replacement` may ask about the place where the pattern was found."""

    result: Value
    is_transposed: bool
    """Whether the program has the result's axes in another order, or before the mapped ones."""
    is_differentiated: bool
    """Whether derivatives of the replacement are going to be taken."""
    _layouts: Mapping[str, Layout]

    def value(self, name: str) -> Value:
        """The value in the program that an argument comes from."""
        return self._layouts[name].value

    def constant(self, name: str) -> np.ndarray | None:
        """An argument, if it is known before the program runs and no `vmap` changes it."""
        layout = self._layouts[name]
        known, mapped = layout.value.constant, [a for a in layout.mapped if a is not None]
        if known is None or (known.ndim and any(known.shape[axis] != 1 for axis in mapped)):
            return None
        return layout.arranged(np.broadcast_to(known, layout.value.shape))[(0,) * len(mapped)]


@dataclasses.dataclass(frozen=True)
class _Found:
    """A part of the program that is known to equal a pattern."""

    pattern: Pattern
    attributes: Mapping[str, Any]
    arrangement: Arrangement
    sites: Sequence[Site]

    @property
    def layouts(self) -> list[Layout]:
        return [self.arrangement.arguments[i] for i in range(len(self.pattern.tensors))]

    @property
    def maps(self) -> tuple[tuple[int, tuple[int | None, ...]], ...]:
        """The size and the `in_axes` of each `vmap` around the pattern, outermost first."""
        return tuple(
            (size, tuple(None if layout.mapped[position] is None else 0 for layout in self.layouts))
            for position, size in enumerate(self.arrangement.sizes)
        )

    def call(self, match: Match, *arrays: Any) -> Any:
        """The replacement, for one index along the mapped axes."""
        pattern = self.pattern
        keywords = {**dict(zip(pattern.tensors, arrays)), **self.attributes}
        if pattern.takes_match:
            keywords["match"] = match
        try:
            result = pattern.replacement(**keywords)
        except (ShapeError, ArgumentError) as error:  # JAX broadcasts more than a schema does.
            raise _Unfit from error
        if result is NotImplemented or result.dtype != match.result.dtype:
            raise _Unfit
        return result

    def match(self, is_differentiated: bool) -> Match:
        layouts = dict(zip(self.pattern.tensors, self.layouts))
        result = self.arrangement.result
        return Match(result.value, result.is_transposed, is_differentiated, layouts)


class _Unfit(Exception):
    """The operator can't take the arguments."""


class _Search:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.scope = plan, plan.graph.scope
        self.plain = Scope(Target(self.scope.target.platform), early=self.scope.early)
        self._reach: dict[tuple[str, int], set[Site]] = {}
        self._readers: dict[Site, set[Site]] = {}
        self._shared: set[Site] = set()
        self._reported: set[Site] = set()
        for site in plan.graph.sites:
            self._reach.setdefault((indexing.kind(site), 0), set()).add(site)

    def run(self, patterns: Sequence[Pattern]) -> None:
        tries: dict[Site, list[tuple[Pattern, Sketch]]] = {}
        for pattern in patterns:
            sketch = sketches.example(pattern, self.plain, jax.enable_x64.value)
            for site in self._candidates(sketch):
                tries.setdefault(site, []).append((pattern, sketch))
        # From the end and the largest first, so that no pattern takes a part of a larger one.
        for site in sorted(tries, key=lambda site: -site.index):
            for pattern, sketch in sorted(tries[site], key=lambda pair: -pair[1].size):
                if site not in self.plan.spent and site not in self._shared:
                    with tracing_for(site):
                        any(map(self._take, self._found(pattern, sketch, site)))

    def _candidates(self, sketch: Sketch) -> set[Site]:
        if not all((kind, 0) in self._reach for kind in sketch.kinds):
            return set()
        rarest = sorted(sketch.landmarks, key=lambda mark: (len(self._reach[mark[0], 0]), mark))
        found = [self._after(*mark) for mark in rarest if mark[1] == 0 or mark in rarest[:5]]
        return set.intersection(*found) if found else set()

    def _after(self, kind: str, distance: int) -> set[Site]:
        """The equations that are `distance` steps after one of `kind`."""
        if (kind, distance) not in self._reach:
            self._reach[kind, distance] = self._next(self._after(kind, distance - 1))
        return self._reach[kind, distance]

    def _next(self, sites: set[Site]) -> set[Site]:
        for site in sites - self._readers.keys():
            found, pending = set(), [site]
            while pending:
                for reader in (r for value in pending.pop().results for r in value.readers):
                    if indexing.viewed(reader, self.scope.early):
                        pending.append(reader)
                    else:
                        found.add(reader)
            self._readers[site] = found
        return set().union(*(self._readers[site] for site in sites))

    def _found(self, pattern: Pattern, sketch: Sketch, site: Site) -> Iterator[_Found]:
        for root in map(_outermost, site.results):
            for loose in itertools.islice(
                matching.unify(sketch.graph, sketch.result, root, strict=False), _TRIES
            ):
                numbers = _numbers(pattern, loose)
                if numbers is None or len(loose.arguments) != len(pattern.tensors):
                    continue
                values = root, *loose.arguments.values()
                if not all(isinstance(n, int) and n for value in values for n in value.shape):
                    continue
                offered = matching.arrangements(loose)[:_TRIES] or [matching.as_they_are(loose)]
                for arrangement in offered:
                    if found := self._confirmed(pattern, numbers, arrangement):
                        yield found
                        break

    def _confirmed(
        self, pattern: Pattern, numbers: Mapping[str, float], arrangement: Arrangement
    ) -> _Found | None:
        types, result = _types(arrangement.arguments), arrangement.result
        wanted = jax.ShapeDtypeStruct(result.shape, result.value.dtype)
        for options in pattern.options_for(types, wanted):
            attributes = {**options, **numbers}
            try:
                sketch = sketches.traced(pattern, types, tuple(attributes.items()), self.plain)
            except (TypeError, ValueError, IndexError):  # The code does not take such arguments.
                continue
            if sketch.result.shape != wanted.shape:
                continue
            for strict in matching.unify(sketch.graph, sketch.result, result.value, strict=True):
                if matching.confirms(strict, arrangement):
                    return _Found(pattern, attributes, arrangement, strict.sites)
        return None

    def _take(self, found: _Found) -> bool:
        plan, root = self.plan, found.arrangement.result.value
        assert root.producer is not None
        what, arguments = f"pattern of {found.pattern.name}", [x.value for x in found.layouts]
        inside = {site for site in found.sites if not site.results[0].is_fixed}
        is_shared = not inside <= plan.needless([root], arguments)
        match = found.match(self.scope.early or is_shared)
        forward = self._replacement(root.producer, functools.partial(_forward, found, match), found)
        if forward is None:
            return False
        parts = [forward]
        if is_shared and verdict(parts, self.scope, must_fold=True)[0]:
            gradients = {} if self.scope.early else self._gradients(found)
            replaced = [root, *(each.result.value for each in gradients.values())]
            read = [x.value for each in gradients.values() for x in each.arguments.values()]
            if not inside <= plan.needless(replaced, [*arguments, *read]):
                if root.producer not in self._reported:
                    self._reported |= inside
                    self.scope.report([root.producer.eqn], False, _SHARED, what, arguments)
                self._shared.add(root.producer)
                return True
            first = min((g.result.value.producer for g in gradients.values()), key=_index)
            backward = functools.partial(_backward, found, match, gradients)
            parts.append(self._replacement(first, backward, found))
            what = f"pattern and gradients of {found.pattern.name}"
        return all(parts) and plan.offer(*parts, what=what, operands=arguments, must_fold=True)

    def _replacement(self, site: Any, fn: Callable[[], Any], found: _Found) -> Any:
        def run(*_: Any) -> Any:
            try:
                return (jax.named_scope(EARLY)(fn) if self.scope.early else fn)()
            except _Unfit:
                return NotImplemented

        return self.plan.trace(site, run, f"the pattern at {found.pattern.origin}")

    def _gradients(self, found: _Found) -> dict[int, Arrangement]:
        """The values that a derivative taken earlier computes as the arguments' gradients."""
        if not _has_own_derivative(found.pattern):
            return {}
        known = {index: layout.whole for index, layout in enumerate(found.layouts)}
        types, attributes = _types(known), tuple(found.attributes.items())
        forms = sketches.pulled_back(found.pattern, types, attributes, found.maps, self.plain)
        near, level = set(found.sites), set(found.sites)
        for _ in range(max((d for _, each in forms for _, d in each.landmarks), default=0)):
            near |= (level := self._next(level) - near)
        gradients: dict[int, Arrangement] = {}
        cotangent = len(types)
        for index, sketch in forms:
            sites = sorted(self._candidates(sketch) & near, key=_index)
            each = (
                arrangement
                for site in sites
                if index not in gradients
                for state in matching.unify(sketch.graph, sketch.result, site.results[0], True)
                if (arrangement := matching.like(state, known))
                if arrangement.result.shape == types[index].shape
            )
            if arrangement := next(each, None):
                gradients[index], known[cotangent] = arrangement, arrangement.arguments[cotangent]
                near |= self._next({*filter(None, [known[cotangent].value.producer])})
        return gradients


def _index(site: Any) -> int:
    return site.index


def _outermost(value: Value) -> Value:
    """`value`, or the result of the call that it is the inlined copy of."""
    reader = value.sole_reader
    return reader.results[0] if reader and reader.primitive == either_p.name else value


def _types(arguments: Mapping[int, Layout]) -> tuple[jax.ShapeDtypeStruct, ...]:
    layouts = (layout for _, layout in sorted(arguments.items()))
    return tuple(jax.ShapeDtypeStruct(layout.shape, layout.value.dtype) for layout in layouts)


def _numbers(pattern: Pattern, loose: Pairing) -> dict[str, float] | None:
    """What the program has in place of each stand-in."""
    found = {
        name: theirs.number
        for name, number in sketches.stand_ins(pattern).items()
        for ours, theirs in loose.numbers
        if sketches.is_stand_in(ours, number) and isinstance(theirs.number, float)
    }
    return found if len(found) == len(pattern.numbers) else None


def _forward(found: _Found, match: Match) -> dict[Value, Any]:
    fn, result = (
        sketches.mapped(functools.partial(found.call, match), found.maps),
        found.arrangement.result,
    )
    return {result.value: result.restored(fn(*(layout.array for layout in found.layouts)))}


def _backward(found: _Found, match: Match, wanted: Mapping[int, Arrangement]) -> dict[Value, Any]:
    fn, count = (
        sketches.mapped(functools.partial(found.call, match), found.maps),
        len(found.layouts),
    )
    layouts = [*found.layouts, next(iter(wanted.values())).arguments[count]]
    pulled = sketches.pull_back(fn, list(wanted), *(layout.array for layout in layouts))
    replaced = {}
    for gradient, array in zip(wanted.values(), pulled):
        so_far = gradient.arguments.get(count + 1)
        total = so_far.array + array if so_far else array
        replaced[gradient.result.value] = gradient.result.restored(total)
    return replaced


def _has_own_derivative(pattern: Pattern) -> bool:
    table = pattern.entry.read()
    return table.definition.composite or bool({Rule.VJP, Rule.JVP} & table.rules.keys())


def add_patterns(plan: Plan) -> None:
    """Adds to `plan` the calls that stand for the patterns of its level."""
    graph = plan.graph
    for site in graph.sites if graph.scope.is_observed else ():
        if isinstance(site.eqn.primitive, OperatorPrimitive) and any(
            scope.name == EARLY for scope in site.eqn.source_info.name_stack.stack
        ):
            graph.scope.report([site.eqn], True, site.primitive, "pattern")
    patterns = [
        pattern
        for pattern in routes.patterns({site.primitive for site in graph.sites})
        if pattern.name not in carrier.enclosing.get()
        if not graph.scope.early or _has_own_derivative(pattern)
    ]
    if patterns:
        _Search(plan).run(patterns)
