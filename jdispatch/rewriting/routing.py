"""Offers each equation of one level to its routes, and puts what they return in its place."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, Var, set_current_trace, take_current_trace

from jdispatch.base import compat
from jdispatch.errors import ShapeError
from jdispatch.primitive import avals, carrier
from jdispatch.primitive.abstract import element_avals
from jdispatch.primitive.call import CALL, OperatorPrimitive
from jdispatch.primitive.expansion import kernel_call
from jdispatch.primitive.tracing import equations
from jdispatch.registry import routes
from jdispatch.registry.kernel import CATCH_ALL
from jdispatch.registry.selection import choose
from jdispatch.rewriting.graph import Graph, Site, Value
from jdispatch.rewriting.scope import Scope
from jdispatch.rewriting.splicing import Builder
from jdispatch.schema import describe


@dataclasses.dataclass(frozen=True)
class Replacement:
    jaxpr: ClosedJaxpr
    """From the operands of `site` to the new `values`. It may read other values too."""
    site: Site
    values: Sequence[Value]

    @property
    def position(self) -> int:
        """The index of the equation before which it goes."""
        return min(value.producer.index for value in self.values if value.producer)

    @property
    def reads(self) -> list[Value]:
        return [eqn.params["value"] for eqn in self.jaxpr.eqns if eqn.primitive is _read_p]


_read_p = Primitive("jdispatch_read")
"""Stands for a value of the program until the replacement is in place."""
_read_p.def_abstract_eval(lambda value: avals.varying_over(value.atom.aval))


class Plan:
    """The replacements for one level."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._replacements: dict[int, list[Replacement]] = {}
        self._replaced: set[Value] = set()
        self.spent: set[Site] = set()
        """The equations that the replacements have made needless."""

    def trace(self, site: Site, fn: Callable[..., Any], source: str) -> Replacement | None:
        """Traces `fn` on the operands of `site`. `None` if it returns `NotImplemented`."""
        values: list[Value] = []

        def run(*operands: Any) -> list[Any]:
            with take_current_trace() as trace:
                pass

            def as_array(value: Value) -> Any:
                with set_current_trace(trace):
                    return _read_p.bind(value=value)

            self.graph.as_array = as_array
            returned = fn(*operands)
            if returned is NotImplemented:
                raise _Declined
            found = _by_value(site, returned, source)
            values.extend(found)
            pairs = found.items()
            return [avals.conform(x, avals.varying_over(value.atom.aval)) for value, x in pairs]

        types = [avals.varying_over(var.aval) for var in site.eqn.invars]
        try:
            with tracing_for(site):
                jaxpr = jax.make_jaxpr(run)(*types)
                jaxpr = jaxpr if self.graph.scope.early else compat.without_hijax(jaxpr)
        except _Declined:
            return None
        finally:
            self.graph.as_array = None
        return Replacement(jaxpr, site, values)

    def offer(self, replacement: Replacement, what: str = "") -> bool:
        """Takes the replacement if it is worth having, and reports either way."""
        scope, site = self.graph.scope, replacement.site
        if self._replaced.intersection(replacement.values):
            return False
        producers = (value.producer for value in (*replacement.reads, *site.operands))
        if any(producer and producer.index >= replacement.position for producer in producers):
            return False
        is_taken, text = _verdict(replacement.jaxpr, scope)
        if text:
            scope.report([site.eqn], is_taken, text, what)
        if is_taken:
            self._replacements.setdefault(replacement.position, []).append(replacement)
            self._replaced.update(replacement.values)
            self._spend(replacement)
        return is_taken

    def _spend(self, replacement: Replacement) -> None:
        read = {*replacement.reads}
        used = {var for eqn in replacement.jaxpr.eqns for var in eqn.invars if type(var) is Var}
        inputs = zip(replacement.jaxpr.jaxpr.invars, replacement.site.operands)
        read.update(value for var, value in inputs if var in used)
        pending = [value.producer for value in replacement.values]
        while pending:
            site = pending.pop()
            if site is None or site in self.spent or site.eqn.effects:
                continue
            if all(self._is_needless(value) and value not in read for value in site.results):
                self.spent.add(site)
                pending += [value.producer for value in site.operands]

    def _is_needless(self, value: Value) -> bool:
        is_unread = not value.escapes and all(site in self.spent for site in value.readers)
        return is_unread or value in self._replaced

    def apply(self) -> ClosedJaxpr:
        """The level with the replacements in place; the same object if there are none."""
        if not self._replacements:
            return self.graph.jaxpr
        builder = _Splicer(self.graph.jaxpr)
        for site in self.graph.sites:
            builder.keep(site.eqn)
            for new in self._replacements.get(site.index, ()):
                operands = builder.atoms(new.site.eqn.invars)
                results = builder.copy(new.jaxpr, operands, new.site.eqn)
                builder.replace((value.atom for value in new.values), results)
        return builder.finish()


class _Splicer(Builder):
    def add(self, eqn: Any) -> Sequence[Any]:
        if eqn.primitive is _read_p:
            return self.atoms([eqn.params["value"].atom])
        return super().add(eqn)


class _Declined(Exception):
    """Ends a route's trace early."""


@contextlib.contextmanager
def tracing_for(site: Site) -> Iterator[None]:
    """The settings under which code that stands in for `site` is traced."""
    values = (*site.operands, *site.results)
    is_wide = any(str(value.dtype) in _WIDE for value in values)
    with site.eqn.ctx.manager, jax.enable_x64(is_wide or jax.enable_x64.value):
        yield


_WIDE = frozenset({"int64", "uint64", "float64", "complex128"})


def add_routes(plan: Plan) -> None:
    """Adds to `plan` what the routes make of the equations that it has not dealt with."""
    scope = plan.graph.scope
    for site in plan.graph.sites:
        for route in routes.read(site.primitive):
            if site in plan.spent or site.eqn.effects or not route.runs_on(scope.target.platform):
                continue
            if (replacement := _routed(plan, site, route)) and plan.offer(replacement):
                break
            if replacement is None and route.platform is None and not route.takes_site:
                scope.report([site.eqn], False, f"the route at {route.origin.brief} declines it")


def _routed(plan: Plan, site: Site, route: routes.Route) -> Replacement | None:
    params = {**site.params, "site": site} if route.takes_site else site.params
    source = f"the route of `{site.primitive}` at {route.origin}"
    try:
        return plan.trace(site, lambda *operands: route.fn(*operands, **params), source)
    except Exception as error:
        # A route is written without shardings in mind, and JAX has no one type for this error.
        if any(avals.is_sharded(value.atom.aval) for value in site.operands):
            plan.graph.scope.report([site.eqn], False, "its route can't take sharded operands")
            return None
        error.add_note(f"in {source}, for {site!r}")
        raise


def _by_value(site: Site, returned: Any, source: str) -> Mapping[Value, Any]:
    """What a route returned, by the value that each array replaces."""
    if not isinstance(returned, Mapping):
        arrays = returned if isinstance(returned, tuple | list) else [returned]
        if len(arrays) != len(site.results):
            count = len(site.results)
            raise ShapeError(f"{source} returned {describe(returned)}, but it has {count} results")
        returned = dict(zip(site.results, arrays))
    for value, array in returned.items():
        found = getattr(array, "shape", None), getattr(array, "dtype", None)
        if found != (value.shape, value.dtype):
            wanted = describe(value.atom.aval)
            raise ShapeError(f"{source} returned {describe(array)} in place of {wanted}")
    return returned


def _verdict(jaxpr: ClosedJaxpr, scope: Scope) -> tuple[bool, str]:
    """Whether code is worth putting in place of JAX's own; and what it calls, or why not."""
    gains, refusals = [], []
    for eqn in equations(jaxpr):
        if not isinstance(eqn.primitive, OperatorPrimitive):
            continue
        call, types = eqn.params[CALL], tuple(var.aval for var in eqn.invars)
        name, table = call.entry.name, call.entry.read()
        if name in carrier.enclosing.get():
            return False, ""
        is_split = scope.target.auto_partitioned or any(map(avals.is_sharded, types))
        is_mapped = bool(call.maps)
        while call.maps:
            call, outer = call.peeled()
            types = element_avals(outer, types)
        described = kernel_call(call, types, scope.target.platform)
        choice = choose(table, described, call.pin)
        if choice.kernel is None:
            return False, f"no kernel of {name} can take it"
        if choice.kernel.name == CATCH_ALL and (len(table.kernels) > 1 or call.pin):
            why = "; ".join(f"`{kernel}`: {text}" for kernel, text in choice.rejected.items())
            refusals.append(f"{name} would run its catch-all ({why or 'it is pinned'})")
        elif is_split and choice.kernel.is_foreign and (is_mapped or not described.batch_shape):
            return False, f"{name} would gather its operands from the devices"
        else:
            gains.append(name)
    if refusals and not gains:
        return False, refusals[0]
    return True, ", ".join(dict.fromkeys(gains)) or "other JAX code"
