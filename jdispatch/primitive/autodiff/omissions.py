"""Finds the floating-point results that a rule says nothing about, such as a saved intermediate.

Taking their derivative for zero would be wrong, and would show only in a Hessian.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jdispatch.primitive import avals
from jdispatch.primitive.autodiff.rules import Derivative, IncompleteRuleError
from jdispatch.primitive.tracing import trace
from jdispatch.registry.table import Rule
from jdispatch.schema import message


class OmittedResultError(IncompleteRuleError):
    """What is left out is the derivative of a result."""


def of_vjp_rule(derivative: Derivative) -> set[int]:
    """The positions among the outputs whose cotangents the rule never reads.

    A rule that reads none at all means that the derivative is zero.
    """
    outputs = derivative.output_types
    if len(outputs) < 2:
        return set()
    # A result may well depend only on operands that are not moving now.
    everything = tuple(i for i, aval in enumerate(derivative.operands) if avals.is_inexact(aval))
    try:
        read = _read_cotangents(dataclasses.replace(derivative, moving=everything))
    except NotImplementedError:  # The rule's way to refuse an entry of `needs_grad`.
        read = _read_cotangents(derivative)
    return {i for i, aval in enumerate(outputs) if any(read) and not read[i] and aval.size != 0}


def of_jvp_rule(derivative: Derivative) -> set[int]:
    """The positions among the outputs for which the rule returns `None`."""
    if Rule.JVP not in derivative.table.rules:
        return set()
    point = [*derivative.operands, *derivative.inferred.avals]
    _, tangents = jax.make_jaxpr(derivative.by_jvp_rule, return_shape=True)(
        point, derivative.input_types
    )
    return {position for position, tangent in enumerate(tangents) if tangent is None}


def push_or_zeros(
    derivative: Derivative, point: Sequence[Any], tangents: Sequence[Any]
) -> list[Any]:
    """The JVP rule's tangents, with zeros to hold the place of those that it omits."""
    pushed = zip(derivative.by_jvp_rule(point, tangents), derivative.output_types)
    return [ad.zeros_like_aval(aval) if tangent is None else tangent for tangent, aval in pushed]


def error(derivative: Derivative, position: int) -> OmittedResultError:
    schema = derivative.table.schema
    owner = derivative.inferred.results.owners()[derivative.outputs[position]]
    name = "" if schema.is_varret else schema.functional_returns[owner].name
    result = f"result `{name}`" if name else f"result {owner}"
    if Rule.VJP in derivative.table.rules:
        cause = "the VJP rule ignores its cotangent. Use that cotangent in the rule"
    else:
        cause = "the JVP rule returned None for it. Return its tangent"
    text = (
        f"the derivative of {result} is needed, but {cause} (times zero, if the derivative is "
        "zero), or give the operator a catch-all in JAX or `register_finite_differences()`. A "
        "second derivative needs it if a rule reads that result. "
        "Forward mode needs it unless `jit` or a composite drops the result"
    )
    return OmittedResultError(message(schema, text))


def _read_cotangents(derivative: Derivative) -> list[bool]:
    def pull(point: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return [gradient for _, gradient in derivative.named_gradients(point, cotangents)]

    point = [*derivative.operands, *derivative.inferred.avals]
    jaxpr = trace(derivative.call, "the VJP rule", pull, point, derivative.output_types).jaxpr
    _, used = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=False)
    return list(used[len(point) :])
