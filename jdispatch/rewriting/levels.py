"""The pass: walks a program level by level, through patterns, routes and regions."""

import dataclasses
import math
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jdispatch.base import compat
from jdispatch.primitive import carrier
from jdispatch.primitive.carrier import Mark
from jdispatch.primitive.target import Target
from jdispatch.rewriting import draws, gathers, patterns, regions, routing
from jdispatch.rewriting.graph import Graph
from jdispatch.rewriting.scope import Scope
from jdispatch.rewriting.splicing import CHECKPOINTS, as_call, closed, flattened

_BODIES = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
    "jit": ("jaxpr",),
    **dict.fromkeys(CHECKPOINTS, ("jaxpr",)),
}
"""The primitives that the pass descends into, and the parameters that hold their code."""


def at_lowering(jaxpr: ClosedJaxpr, mark: Mark, target: Target) -> ClosedJaxpr:
    """`jaxpr` rewritten for `target`; the same object if nothing in it gains."""
    if target.export or (mark.operator and target.platform != "cpu"):
        return jaxpr
    return _Walk(mark).start(jaxpr, Scope(target))


@compat.cache
def before_derivative(jaxpr: ClosedJaxpr, mark: Mark) -> ClosedJaxpr:
    """`jaxpr` with operators for its patterns, so that it gets their derivative rules.

    The platform is not known yet. The default one decides, and on any other the operators still
    compute the same.
    """
    target = Target(compat.default_platform())
    if mark.operator and target.platform != "cpu":
        return jaxpr
    with carrier.inside(mark.operator):
        new = _Walk(mark).start(jaxpr, Scope(target, early=True))
    if target.platform == "cpu":
        flat = flattened(new, mark, early=True)
        recomputed = gathers.regathered(regions.recomputed(flat))
        new = new if recomputed is flat else recomputed
    return as_call(new) if new.consts else new


class _Walk:
    def __init__(self, mark: Mark) -> None:
        self._mark = mark
        self._done: dict[tuple[Any, Scope], Any] = {}

    def start(self, jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        # Routes and kernels are written without varying axes or strict promotion in mind.
        with (
            self._mark.settings.reopened(),
            compat.check_vma(scope.early and compat.check_vma.value),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            return self._level(jaxpr, scope)

    def _level(self, original: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        whole = original if scope.early else compat.without_hijax(original)
        jaxpr = flat = flattened(whole, self._mark, scope.early, to_match=True)
        if not flat.eqns:
            return original
        plan = routing.Plan(Graph(flat, scope))
        patterns.add_patterns(plan)
        if not scope.early:
            draws.add_draws(plan)
            routing.add_routes(plan)
        if plan:
            jaxpr = plan.apply() if scope.early else flattened(plan.apply(), self._mark)
        if scope.target.platform == "cpu" and not scope.early:
            with flat.eqns[0].ctx.manager:
                jaxpr = regions.outline(jaxpr, scope)
        eqns = [self._descended(eqn, scope) for eqn in jaxpr.eqns]
        if jaxpr is flat and all(new is old for new, old in zip(eqns, flat.eqns)):
            return original
        builder = routing.Splicer(jaxpr)
        for eqn in eqns:
            builder.keep(eqn)
        return builder.finish()

    def _descended(self, eqn: Any, scope: Scope) -> Any:
        name = eqn.primitive.name
        if name not in _BODIES or getattr(eqn.ctx, "compute_type", None):
            return eqn
        if scope.early and name == "shard_map":
            return eqn
        if name in ("scan", "while"):
            scope = dataclasses.replace(scope, in_loop=True)
        elif name == "shard_map":
            scope = _on_shard(eqn, scope)
        bodies = {key: self._body(eqn.params[key], scope) for key in _BODIES[name]}
        if all(body is eqn.params[key] for key, body in bodies.items()):
            return eqn
        return eqn.replace(params={**eqn.params, **bodies})

    def _body(self, body: Any, scope: Scope) -> Any:
        """A parameter that holds code, rewritten and in the form that it had."""
        if isinstance(body, tuple):
            branches = tuple(self._body(branch, scope) for branch in body)
            return body if all(new is old for new, old in zip(branches, body)) else branches
        if (body, scope) not in self._done or scope.is_observed:
            whole = closed(body)
            new = self._level(whole, scope)
            if new is not whole and new.consts:
                new = as_call(new)
            self._done[body, scope] = body if new is whole else new if whole is body else new.jaxpr
        return self._done[body, scope]


def _on_shard(eqn: Any, scope: Scope) -> Scope:
    mesh = eqn.params["mesh"]
    manual = {*mesh.manual_axes, *eqn.params["newly_manual_axes"]}
    is_spread = math.prod(size for name, size in mesh.shape.items() if name not in manual) > 1
    target = dataclasses.replace(scope.target, auto_partitioned=is_spread)
    return dataclasses.replace(scope, target=target)
