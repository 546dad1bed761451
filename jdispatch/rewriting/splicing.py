"""Copies equations from one jaxpr into another: inlines calls, and puts replacements in place."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, Literal, Primitive, Var, new_jaxpr_eqn
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import partial_eval as pe

from jdispatch.base import compat
from jdispatch.primitive.carrier import Mark, carrier_p

_PLAIN_CALLS = frozenset({"closed_call", "call", "eval_jaxpr"})
_CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
CHECKPOINTS = frozenset({"checkpoint", "remat2"})

either_p = Primitive("jdispatch_either")
"""Joins the result of a call that has a derivative rule with that of its inlined copy.

A pattern is looked for in the copy. If none is found there, the call stays.
"""


def closed(jaxpr: Any) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def callee(eqn: Any, mark: Mark | None, early: bool) -> ClosedJaxpr | None:
    """The jaxpr that can stand in for a call, in code that has `mark`.

    If `early`, derivatives are still to be taken, and calls that change them stay.
    """
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        placements = (*params["in_shardings"], *params["out_shardings"])
        is_free = all(type(x).__name__ == "UnspecifiedValue" for x in placements)
        has_layouts = any(x is not None for x in (*params["in_layouts"], *params["out_layouts"]))
        jaxpr = params["jaxpr"] if is_free and not has_layouts else None
    elif name in _PLAIN_CALLS or (name in _CUSTOM_CALLS and not early):
        jaxpr = params["call_jaxpr"]
    elif eqn.primitive is carrier_p:
        is_alike = mark and mark.settings.pins == params["mark"].settings.pins
        jaxpr = params["call_jaxpr"] if is_alike else None
    elif name in CHECKPOINTS and not early:
        # The barrier of a backward pass is what keeps XLA from saving the forward one's values.
        barriers = params["prevent_cse"]
        is_barred = any(barriers) if isinstance(barriers, tuple) else barriers
        jaxpr = None if params["differentiated"] and is_barred else params["jaxpr"]
    else:
        return None
    if jaxpr is None or eqn.ctx.xla_metadata or getattr(eqn.ctx, "compute_type", None):
        return None
    return closed(jaxpr)


class Builder:
    """A jaxpr in the making, with the inputs of an old one."""

    def __init__(self, old: ClosedJaxpr) -> None:
        self._old = old
        self._consts = dict(zip(old.jaxpr.constvars, old.consts))
        self._renamed: dict[Any, Any] = {}
        self.eqns: list[Any] = []

    def keep(self, eqn: Any) -> None:
        """Adds an equation of the old jaxpr."""
        self.eqns.append(self.current(eqn))

    def current(self, eqn: Any) -> Any:
        """An equation of the old jaxpr, reading what has replaced its operands."""
        if any(type(var) is not Literal and var in self._renamed for var in eqn.invars):
            return _moved(eqn, self.atoms(eqn.invars), eqn.outvars)
        return eqn

    def atoms(self, old: Iterable[Any]) -> list[Any]:
        return _looked_up(old, self._renamed)

    def replace(self, old: Iterable[Any], new: Iterable[Any]) -> None:
        """Has the old jaxpr's later equations read `new` in place of `old`."""
        self._renamed.update(zip(old, new))

    def copy(self, jaxpr: ClosedJaxpr, operands: Sequence[Any], caller: Any) -> list[Any]:
        """Adds the equations of `jaxpr`, as made by the equation `caller`. Returns its results."""
        constvars = [Var(var.aval) for var in jaxpr.jaxpr.constvars]
        self._consts.update(zip(constvars, jaxpr.consts))
        names = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*constvars, *operands]))
        for eqn in jaxpr.jaxpr.eqns:
            outvars = [v if isinstance(v, DropVar) else Var(v.aval) for v in eqn.outvars]
            source = _under(eqn.source_info, caller.source_info)
            moved = _moved(eqn, _looked_up(eqn.invars, names), outvars, source_info=source)
            names.update(zip(eqn.outvars, self.add(moved)))
        return _looked_up(jaxpr.jaxpr.outvars, names)

    def add(self, eqn: Any) -> Sequence[Any]:
        """Adds a new equation. Returns its results."""
        self.eqns.append(eqn)
        return eqn.outvars

    def finish(self) -> ClosedJaxpr:
        """The jaxpr, without what nothing uses."""
        old = self._old.jaxpr
        inputs, results = [*self._consts, *old.invars], self.atoms(old.outvars)
        effects = set(old.effects).union(*(eqn.effects for eqn in self.eqns))
        names = old.debug_info.with_unknown_names()
        whole = Jaxpr((), inputs, results, self.eqns, effects, names, old.is_high)
        live, _ = pe.dce_jaxpr(whole, [True] * len(results), instantiate=True)
        count = len(self._consts)
        parts = live.invars[:count], live.invars[count:], live.outvars, live.eqns, live.effects
        return ClosedJaxpr(Jaxpr(*parts, old.debug_info, old.is_high), [*self._consts.values()])


class _Inliner(Builder):
    def __init__(self, old: ClosedJaxpr, mark: Mark | None, early: bool, to_match: bool) -> None:
        super().__init__(old)
        self._mark, self._early, self._to_match = mark, early, to_match

    def add(self, eqn: Any) -> Sequence[Any]:
        inner = callee(eqn, self._mark, self._early)
        if inner is not None:
            return self.copy(inner, eqn.invars, eqn)
        if not (self._to_match and compat.is_own_softmax(eqn)):
            return super().add(eqn)
        both = [*super().add(eqn), *self.copy(eqn.params["call_jaxpr"], eqn.invars, eqn)]
        joined = [Var(eqn.outvars[0].aval)]
        return super().add(eqn.replace(primitive=either_p, invars=both, outvars=joined, params={}))


def flattened(
    jaxpr: ClosedJaxpr, mark: Mark | None = None, early: bool = False, to_match: bool = False
) -> ClosedJaxpr:
    """`jaxpr` with its calls inlined, and without what nothing uses.

    With `to_match`, it may have equations of `either_p`, so it is only for looking at.
    """
    builder = _Inliner(jaxpr, mark, early, to_match)
    for eqn in jaxpr.jaxpr.eqns:
        results = builder.add(builder.current(eqn))
        if results is not eqn.outvars:
            builder.replace(eqn.outvars, results)
    return builder.finish()


def as_call(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The same code with its constants inside a call, as a loop's body may have none of its own."""
    old = jaxpr.jaxpr
    results = [Var(aval) for aval in jaxpr.out_avals]
    call = new_jaxpr_eqn(old.invars, results, closed_call_p, {"call_jaxpr": jaxpr}, old.effects)
    return closed(Jaxpr((), old.invars, results, [call], old.effects, old.debug_info))


def _looked_up(atoms: Iterable[Any], names: dict[Any, Any]) -> list[Any]:
    return [atom if type(atom) is Literal else names.get(atom, atom) for atom in atoms]


def _moved(eqn: Any, invars: Sequence[Any], outvars: Sequence[Any], **changes: Any) -> Any:
    if eqn.effects:  # An effect on a Ref names its variable.
        names = {old: new for old, new in zip(eqn.invars, invars) if type(old) is not Literal}
        changes["effects"] = {
            effect.replace(names[effect.input])
            if getattr(effect, "input", None) in names
            else effect
            for effect in eqn.effects
        }
    return eqn.replace(invars=invars, outvars=outvars, **changes)


def _under(inner: Any, outer: Any) -> Any:
    """The source of an equation in a call. Its own traceback ends where the call begins."""
    traceback = inner.traceback or outer.traceback
    if inner.traceback and outer.traceback:
        traceback = inner.traceback + outer.traceback
    return inner.replace(traceback=traceback, name_stack=outer.name_stack + inner.name_stack)
