"""Finds the stretches of a program that are worth compiling, and replaces them by native code.

Four kinds pay: loops of small arrays, which XLA runs an operation at a time; many operations on
small arrays, alone or mapped; operations on long rows, for which XLA makes a pass over memory
after each reduction; and what it does without vectors, such as short rows' sums and `atan2`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

from jdispatch.compiler import native, shards, survey
from jdispatch.compiler.front.lowering import compiling
from jdispatch.compiler.graph import Unsupported
from jdispatch.compiler.groups import Groups
from jdispatch.primitive import avals, carrier
from jdispatch.primitive.call import OperatorPrimitive
from jdispatch.rewriting.scope import Scope
from jdispatch.rewriting.splicing import Builder

# Below these, XLA takes no longer than a call of native code does.
_LEAST_IN_LOOPS = 200
_LEAST_PASSES = 8
_LEAST_ROW_ELEMENTS = 1 << 16
_LEAST_SCALAR_STEPS = 80_000
# Above these, for one item of a batch, XLA's threads and matrix products win.
_MOST_ELEMENTS = 1 << 14
_MOST_ROW_ELEMENTS = 1 << 17
_MOST_PRODUCT = 1 << 15
_MOST_WITHOUT_LOOPS = 1 << 10
# XLA can update a donated array in place. So many elements are copied while it runs an operation.
_COPIED_AN_OPERATION = 100


def outline(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """One level of a program with its regions compiled; `jaxpr` itself if it has none."""
    if compiling.value:
        return jaxpr
    level, replaced = _Level(jaxpr), []
    for region in level.candidates():
        replaced += _compiled(level, region, scope)
    if scope.is_observed:
        for eqn, found in zip(level.eqns, level.surveys):
            if eqn.primitive.name in ("scan", "while") and not _is_promising(level, [eqn], found):
                scope.report([eqn], False, f"not compiled: {_why_not(found)}")
    return level.with_calls(replaced)


def recomputed(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr` with each likely region under `jax.checkpoint`, for a derivative to be taken.

    A backward pass then holds its own forward pass, and both compile to one function. What the one
    saves for the other stays in cache, a tile at a time, and never becomes an array.
    """
    if compiling.value:
        return jaxpr
    level, calls = _Level(jaxpr), []
    for eqns in level.candidates():
        if not native.obstacle():
            region = level.region(eqns)
            policy = None if level.survey(eqns).in_loops else _is_worth_saving
            fn = jax.checkpoint(jaxpr_as_fun(region.jaxpr), prevent_cse=False, policy=policy)
            calls.append((region, fn))
    return level.with_calls(calls)


def takes_rows(shape: Sequence[Any]) -> bool:
    """Whether work on the rows of an array is compiled at this size."""
    return bool(math.prod(shape) >= _LEAST_ROW_ELEMENTS and shape[-1] <= _MOST_ROW_ELEMENTS)


def _is_worth_saving(primitive: Any, *operands: Any, **params: Any) -> bool:
    """A row's sum is small, and an exponential or a gather takes longer to redo than to read."""
    return primitive.name in ("exp", "gather") or _sums_up_long_rows(primitive, *operands, **params)


def _sums_up_long_rows(primitive: Any, *operands: Any, **params: Any) -> bool:
    if not (primitive.name.startswith("reduce_") and "axes" in params):
        return False
    return operands[0].size >= _LEAST_ROW_ELEMENTS and operands[0].ndim - 1 in params["axes"]


@dataclasses.dataclass(frozen=True)
class _Region:
    eqns: Sequence[Any]
    jaxpr: ClosedJaxpr


_Call = tuple[_Region, Callable[..., Sequence[Any]]]


class _Level:
    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.jaxpr, self.eqns = jaxpr, jaxpr.jaxpr.eqns
        self.surveys = list(survey.of_each(self.eqns))
        self._places = {id(eqn): place for place, eqn in enumerate(self.eqns)}
        self._readers: dict[Any, list[Any]] = {var: [None] for var in _vars(jaxpr.jaxpr.outvars)}
        for eqn in self.eqns:
            for var in _vars(eqn.invars):
                self._readers.setdefault(var, []).append(eqn)

    def survey(self, eqns: Sequence[Any]) -> survey.Survey:
        return survey.together(self.surveys[self._places[id(eqn)]] for eqn in eqns)

    def candidates(self) -> Iterator[list[Any]]:
        """The connected parts of each run of equations that the compiler could take."""

        def fits(pair: tuple[Any, survey.Survey]) -> bool:
            eqn, found = pair
            # An operator picks its own kernel.
            is_own = not isinstance(eqn.primitive, OperatorPrimitive)
            return is_own and not (found.obstacle or found.has_large_product)

        for is_fit, pairs in itertools.groupby(zip(self.eqns, self.surveys), fits):
            for eqns in _connected([eqn for eqn, _ in pairs]) if is_fit else ():
                if _is_promising(self, eqns, self.survey(eqns)):
                    yield eqns

    def region(self, eqns: Sequence[Any]) -> _Region:
        """What others read through a mere move, such as a broadcast, they get before the move."""
        inside = set(map(id, eqns))
        results = []
        for eqn in reversed(eqns):
            readers = (self._readers.get(var, ()) for var in eqn.outvars)
            read = [
                v for v, some in zip(eqn.outvars, readers) if not inside.issuperset(map(id, some))
            ]
            if read and eqn.primitive.name in survey.MOVES:
                inside.remove(id(eqn))
            else:
                results += read
        live, kept = set(results), []
        for eqn in reversed(eqns):
            if not live.isdisjoint(eqn.outvars):
                kept.append(eqn)
                live.update(_vars(eqn.invars))
        kept.reverse()
        made = {var for eqn in kept for var in eqn.outvars}
        inputs = list(dict.fromkeys(v for eqn in kept for v in _vars(eqn.invars) if v not in made))
        names = self.jaxpr.jaxpr.debug_info.with_unknown_names()
        return _Region(
            eqns, ClosedJaxpr(Jaxpr((), inputs, results[::-1], kept, debug_info=names), ())
        )

    def with_calls(self, calls: Sequence[_Call]) -> ClosedJaxpr:
        """The level, with a call after each region's equations. Those that are left unread go."""
        if not calls:
            return self.jaxpr
        builder = Builder(self.jaxpr)
        ends = {id(region.eqns[-1]): (region, fn) for region, fn in calls}
        owned = {id(eqn) for region, _ in calls for eqn in region.eqns}
        for eqn in self.eqns:
            if id(eqn) not in owned:
                builder.keep(eqn)
            elif id(eqn) in ends:
                region, fn = ends[id(eqn)]
                inner = region.jaxpr.jaxpr
                call = jax.make_jaxpr(lambda *xs, fn=fn: fn(*xs))(*region.jaxpr.in_avals)
                builder.replace(
                    inner.outvars,
                    builder.copy(call, builder.atoms(inner.invars), _main(region.eqns)),
                )
                for own in region.eqns:
                    if own.primitive.name in survey.MOVES:
                        builder.keep(own)
        return builder.finish()


def _vars(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if type(atom) is not Literal]


def _connected(eqns: Sequence[Any]) -> list[list[Any]]:
    """Groups of equations, in their order, none of which reads what another group computes."""
    joined: Groups[int] = Groups()
    makers = {var: place for place, eqn in enumerate(eqns) for var in eqn.outvars}
    for place, eqn in enumerate(eqns):
        for var in _vars(eqn.invars):
            joined.join(makers.get(var, place), place)
    # The gradient of a bias reads the same rows as the rest of a backward pass, and nothing else.
    readers = {
        var: place
        for place, eqn in enumerate(eqns)
        if eqn.primitive.name not in ("reduce_sum", *survey.MOVES)
        for var in _vars(eqn.invars)
    }
    for place, eqn in enumerate(eqns):
        if eqn.primitive.name == "reduce_sum" and eqn.invars[0].aval.size >= _LEAST_ROW_ELEMENTS:
            for var in _vars(eqn.invars):
                joined.join(readers.get(var, place), place)
    groups: dict[int, list[Any]] = {}
    for place, eqn in enumerate(eqns):
        groups.setdefault(joined.root(place), []).append(eqn)
    return list(groups.values())


def _main(eqns: Sequence[Any]) -> Any:
    return next((eqn for eqn in eqns if eqn.primitive.name in ("scan", "while")), eqns[0])


def _is_promising(level: _Level, eqns: Sequence[Any], found: survey.Survey) -> bool:
    if found.obstacle or found.has_large_product:
        return False
    return found.scalar_steps >= _LEAST_SCALAR_STEPS or _is_busy(eqns, found)


def _is_busy(eqns: Sequence[Any], found: survey.Survey) -> bool:
    is_busy = found.in_loops >= _LEAST_IN_LOOPS or found.passes >= _LEAST_PASSES
    return is_busy or bool(found.factorizations) or _revisits_rows(eqns)


def _revisits_rows(eqns: Sequence[Any]) -> bool:
    """Whether a large array is reduced along its last axis, and the result goes back over it."""
    sizes: dict[Any, int] = {}
    for eqn in eqns:
        size = max((sizes.get(var, 0) for var in _vars(eqn.invars)), default=0)
        if size and eqn.primitive.name not in survey.MOVES and eqn.outvars[0].aval.size >= size:
            return True
        if _sums_up_long_rows(eqn.primitive, *(var.aval for var in eqn.invars), **eqn.params):
            size = size or eqn.invars[0].aval.size
        sizes.update(dict.fromkeys(eqn.outvars, size))
    return False


def _why_not(found: survey.Survey) -> str:
    if found.has_large_product:
        return found.obstacle or "XLA is faster at its large matrix products"
    return found.obstacle or "it is too short to gain"


def _compiled(level: _Level, eqns: Sequence[Any], scope: Scope) -> list[_Call]:
    """The call that replaces `eqns`, or else those that replace its best parts."""
    region, found = level.region(eqns), level.survey(eqns)
    shown = [_main(eqns), *eqns]
    try:
        call, text = _attempt(region, found, scope)
    except Unsupported as unsupported:
        if not (parts := _parts(level, eqns)):
            scope.report(shown, False, f"not compiled: {unsupported}")
        return [call for part in parts for call in _compiled(level, part, scope)]
    scope.report(shown, True, text)
    return [(region, call)]


def _parts(level: _Level, eqns: Sequence[Any]) -> list[Sequence[Any]]:
    """What to try in place of the whole: its loops, or what leads up to its scalar work."""
    found = [level.survey([eqn]) for eqn in eqns]
    if loops := [n for n, each in enumerate(found) if each.in_loops >= _LEAST_IN_LOOPS]:
        span = eqns[loops[0] : loops[-1] + 1]
        return [span] if len(span) < len(eqns) else [[eqns[n]] for n in loops if len(eqns) > 1]
    ends = [n + 1 for n, each in enumerate(found) if each.scalar_steps >= _LEAST_SCALAR_STEPS]
    return [eqns[: ends[-1]]] if ends and ends[-1] < len(eqns) else []


def _attempt(region: _Region, found: survey.Survey, scope: Scope) -> tuple[Callable[..., Any], str]:
    if why := native.obstacle():
        raise Unsupported(why)
    types = [var.aval for eqn in region.eqns for var in (*eqn.invars, *eqn.outvars)]
    is_spread = scope.target.auto_partitioned or any(map(avals.is_sharded, types))
    label = ".".join(
        [*sorted(carrier.enclosing.get()), f"compiled_{_main(region.eqns).primitive.name}"]
    )
    compiled = native.Native.of(region.jaxpr, label, is_spread)
    plan = compiled.plan
    # A region that takes less time than XLA needs for its scalar work alone pays at any size.
    if plan.estimate.time > found.scalar_steps:
        _check_sizes(region.eqns, found, plan)
    if is_spread and (why := shards.obstacle(plan)):
        raise Unsupported(why)
    return (
        compiled.over_devices if is_spread else compiled,
        f"compiled code{_batching(plan.cut)}",
    )


def _check_sizes(eqns: Sequence[Any], found: survey.Survey, plan: Any) -> None:
    estimate = plan.estimate
    if not _is_busy(eqns, found):
        raise Unsupported("too little of it is work that XLA does without vectors")
    if estimate.largest_product > _MOST_PRODUCT:
        raise Unsupported("XLA is faster at its large matrix products")
    if estimate.copied > max(_COPIED_AN_OPERATION * estimate.operations, _LEAST_ROW_ELEMENTS):
        raise Unsupported("it updates a small part of a large array, which XLA can do in place")
    most = _MOST_ELEMENTS if found.in_loops >= _LEAST_IN_LOOPS else _MOST_WITHOUT_LOOPS
    if plan.cut.tiles > 1 and _revisits_rows(eqns):
        most = _MOST_ROW_ELEMENTS
    if estimate.largest > most:
        raise Unsupported(
            f"it works on {estimate.largest:,} elements at once, and XLA is faster above {most:,}"
        )


def _batching(cut: Any) -> str:
    if not cut.axes:
        return ""
    sizes = " x ".join(str(axis.size) for axis in cut.axes)
    return f", for {sizes} items, {cut.lanes} at a time"
