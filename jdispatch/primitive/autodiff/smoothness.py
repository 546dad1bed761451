"""Tells from a jaxpr whether JAX could differentiate it.

Trying would not do: a rule may call its own operator, and the attempt would never end.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var, jaxprs_in_params

from jdispatch.primitive import avals
from jdispatch.primitive.call import OperatorPrimitive
from jdispatch.primitive.tracing import OPAQUE

_OWN_RULE = {"custom_jvp_call", "custom_vjp_call"}


def is_differentiable(jaxpr: Any) -> bool:
    """Whether `jaxpr` has a derivative by all of its inputs."""
    return _passes(jaxpr, None, OPAQUE)


def is_reversible(jaxpr: Any, moving: Sequence[bool]) -> bool:
    """Whether reverse mode gets through `jaxpr` to the inputs marked in `moving`."""
    return _passes(jaxpr, moving, OPAQUE | {"while"})


def _passes(jaxpr: Any, moving: Sequence[bool] | None, barriers: frozenset[str]) -> bool:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    flags = [True] * len(jaxpr.invars) if moving is None else moving
    reached = {var for var, flag in zip(jaxpr.invars, flags) if flag}
    for eqn in jaxpr.eqns:
        inputs = [isinstance(var, Var) and var in reached for var in eqn.invars]
        outputs = [v for v in eqn.outvars if hasattr(v.aval, "dtype") and avals.is_inexact(v.aval)]
        name = eqn.primitive.name
        if not any(inputs) or not outputs or name == "stop_gradient":
            continue
        reached.update(outputs)
        if isinstance(eqn.primitive, OperatorPrimitive):
            table = eqn.primitive.entry.read()
            if not (table.reference or table.has_derivative_rule):
                return False
        elif name in barriers or (
            name not in _OWN_RULE
            and not all(
                _passes(inner, inputs if name == "jit" else None, barriers)
                for inner in jaxprs_in_params(eqn.params)
            )
        ):
            return False
    return True
