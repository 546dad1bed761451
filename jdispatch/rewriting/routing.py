"""Offers each equation of one level to its routes, and puts what they return in its place."""

import contextlib
import dataclasses
import functools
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
from jdispatch.registry.selection import choose, eligible
from jdispatch.rewriting.graph import Graph, Site, Value
from jdispatch.rewriting.scope import Scope
from jdispatch.rewriting.splicing import Builder, either_p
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

    @functools.cached_property
    def reads(self) -> list[Value]:
        jaxpr = self.jaxpr.jaxpr
        atoms = (*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars))
        used = {atom for atom in atoms if type(atom) is Var}
        operands = [value for var, value in zip(jaxpr.invars, self.site.operands) if var in used]
        return operands + [eqn.params["value"] for eqn in jaxpr.eqns if eqn.primitive is _read_p]

    @property
    def can_be_placed(self) -> bool:
        """Whether all that it reads is there before the first value that it replaces."""
        return all(x.producer is None or x.producer.index < self.position for x in self.reads)


_read_p = Primitive("jdispatch_read")
"""Stands for a value of the program until the replacement is in place."""
_read_p.def_abstract_eval(lambda value, aval: aval)


class Plan:
    """The replacements for one level."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._replacements: dict[int, list[Replacement]] = {}
        self._replaced: set[Value] = set()
        self._read: set[Value] = set()
        self.spent: set[Site] = set()
        """The equations that the replacements have made needless."""

    def trace(self, site: Site, fn: Callable[..., Any], source: str) -> Replacement | None:
        """Traces `fn` on the operands of `site`. `None` if it returns `NotImplemented`."""
        scope, values = self.graph.scope, list[Value]()

        def type_of(value: Value) -> Any:
            # At lowering, varying axes are settled.
            return value.atom.aval if scope.early else avals.varying_over(value.atom.aval)

        def run(*operands: Any) -> list[Any]:
            with take_current_trace() as trace:
                pass

            def as_array(value: Value) -> Any:
                with set_current_trace(trace):
                    return _read_p.bind(value=value, aval=type_of(value))

            self.graph.as_array = as_array
            returned = fn(*operands)
            if returned is NotImplemented:
                raise _Declined
            found = _by_value(site, returned, source)
            values.extend(found)
            return [avals.conform(array, type_of(value)) for value, array in found.items()]

        try:
            with tracing_for(site):
                jaxpr = jax.make_jaxpr(run)(*map(type_of, site.operands))
                jaxpr = jaxpr if scope.early else compat.without_hijax(jaxpr)
        except _Declined:
            return None
        except Exception as error:
            # It was written without shardings in mind, and JAX has no one type for that error.
            if any(avals.is_sharded(x.atom.aval) for x in (*site.operands, *site.results)):
                scope.report([site.eqn], False, f"{source} can't take sharded operands")
                return None
            error.add_note(f"in {source}, for {site!r}")
            raise
        finally:
            self.graph.as_array = None
        return Replacement(jaxpr, site, values)

    def offer(
        self,
        *parts: Replacement,
        what: str = "",
        operands: Any = None,
        must_fold: bool = False,
        by: str = "",
    ) -> bool:
        """Takes replacements that belong together if they are worth having, and reports it.

        With `must_fold`, they are not if an operator would be called once for each index of a map.
        `by` names them in the report if they call no operator.
        """
        scope, values = self.graph.scope, [value for part in parts for value in part.values]
        if self._replaced.intersection(values) or not all(part.can_be_placed for part in parts):
            return False
        is_taken, text = verdict(parts, scope, must_fold)
        if text and not scope.early:
            scope.report([parts[0].site.eqn], is_taken, by or text, what, operands)
        if is_taken:
            read = [value for part in parts for value in part.reads]
            self.spent |= self.needless(values, read)
            self._read.update(read)
            self._replaced.update(values)
            for part in parts:
                self._replacements.setdefault(part.position, []).append(part)
        return is_taken

    def needless(self, replaced: Sequence[Value], read: Sequence[Value]) -> set[Site]:
        """The equations that can go if code that needs the values `read` gives those `replaced`."""
        found: set[Site] = set()

        def can_go(value: Value) -> bool:
            if value in replaced or value in self._replaced:
                return True
            is_read = value.escapes or value in read or value in self._read
            return not is_read and all(x in found or x in self.spent for x in value.readers)

        pending = [value.producer for value in replaced]
        while pending:
            site = pending.pop()
            if (
                site
                and site not in found
                and not site.eqn.effects
                and all(map(can_go, site.results))
            ):
                found.add(site)
                pending += [value.producer for value in site.operands]
        return found

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def apply(self) -> ClosedJaxpr:
        """The level with the replacements in place."""
        builder = Splicer(self.graph.jaxpr)
        for site in self.graph.sites:
            builder.keep(site.eqn)
            for new in self._replacements.get(site.index, ()):
                operands = builder.atoms(new.site.eqn.invars)
                results = builder.copy(new.jaxpr, operands, new.site.eqn)
                builder.replace((value.atom for value in new.values), results)
        return builder.finish()


class Splicer(Builder):
    """Leaves out the equations that stood for something else while the pass worked."""

    def add(self, eqn: Any) -> Sequence[Any]:
        if eqn.primitive is _read_p:
            return self.atoms([eqn.params["value"].atom])
        return super().add(eqn)

    def keep(self, eqn: Any) -> None:
        if eqn.primitive is either_p:
            self.replace(eqn.outvars, self.atoms(eqn.invars[:1]))
        else:
            super().keep(eqn)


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
            if (replacement := routed(plan, site, route)) and plan.offer(replacement):
                break
            if replacement is None and not route.takes_site:
                scope.report([site.eqn], False, f"the route at {route.origin.brief} declines it")


def routed(plan: Plan, site: Site, route: routes.Route) -> Replacement | None:
    params = {**site.params, "site": site} if route.takes_site else site.params
    source = f"the route of `{site.primitive}` at {route.origin}"
    return plan.trace(site, lambda *operands: route.fn(*operands, **params), source)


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


def verdict(parts: Sequence[Replacement], scope: Scope, must_fold: bool) -> tuple[bool, str]:
    """Whether code is worth putting in place of JAX's own; and what it calls, or why not."""
    gains, refusals = [], []
    mends = scope.target.auto_partitioned and any(
        part.site.primitive in compat.MISPARTITIONED for part in parts
    )
    for eqn in (eqn for part in parts for eqn in equations(part.jaxpr)):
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
        if must_fold and is_mapped and described.batch_shape is not None:
            return False, ""
        is_plain = choice.kernel.name == CATCH_ALL and (len(table.kernels) > 1 or call.pin)
        is_raced = scope.target.tuning and len(eligible(table, described)) > 1
        if is_plain and not is_raced and not mends:
            why = "; ".join(f"`{kernel}`: {text}" for kernel, text in choice.rejected.items())
            refusals.append(f"{name} would run its catch-all ({why or 'it is pinned'})")
        elif is_split and choice.kernel.is_foreign and (is_mapped or not described.batch_shape):
            return False, f"{name} would gather its operands from the devices"
        else:
            gains.append(name)
    if refusals and not gains:
        return False, refusals[0]
    return True, ", ".join(dict.fromkeys(gains)) or "other JAX code"
