"""An operator's JVP and transpose, from whichever of rules, traits and catch-all it has."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jdispatch.base import compat
from jdispatch.errors import DerivativeError
from jdispatch.primitive import avals, carrier, handles
from jdispatch.primitive.abstract import infer
from jdispatch.primitive.autodiff import omissions
from jdispatch.primitive.autodiff.differences import Differences
from jdispatch.primitive.autodiff.linear_map import (
    Direction,
    Fn,
    LinearMap,
    jvp_where_perturbed,
    nonzero,
)
from jdispatch.primitive.autodiff.rules import Derivative, IncompleteRuleError
from jdispatch.primitive.autodiff.smoothness import is_differentiable, is_reversible
from jdispatch.primitive.call import CALL, Call
from jdispatch.primitive.expansion import kernel_call
from jdispatch.primitive.sharding.varying import inline
from jdispatch.primitive.tracing import run_kernel, trace, trace_kernel
from jdispatch.registry import contexts
from jdispatch.registry.kernel import CATCH_ALL
from jdispatch.registry.table import Rule
from jdispatch.registry.traits import Linear
from jdispatch.schema import message


def jvp(primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> Any:
    results, derivatives = _jvp(params[CALL], list(primals), nonzero(tangents))
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None else t
        for x, t in zip(results, derivatives)
    ]


def transpose(cotangents: Sequence[Any], /, *operands: Any, **params: Any) -> list[Any]:
    """Serves `jax.linear_transpose`, and JVP rules that call an operator on their tangents."""
    call: Call = params[CALL]
    unknown = [ad.is_undefined_primal(x) for x in operands]
    point = [ad.zeros_like_aval(x.aval) if u else x for x, u in zip(operands, unknown)]
    pulled = iter(_transpose(call, unknown, point, [ad.instantiate_zeros(c) for c in cotangents]))
    return [next(pulled) if u else None for u in unknown]


def _jvp(call: Call, primals: list[Any], tangents: list[Any]) -> tuple[list[Any], list[Any]]:
    if call.maps:
        inner, outer = call.peeled()
        return outer.vmap(functools.partial(_jvp, inner), (outer.axes, outer.axes))(
            primals, tangents
        )
    table, types = call.entry.read(), tuple(map(jax.typeof, primals))
    moving = tuple(index for index, tangent in enumerate(tangents) if tangent is not None)
    derivative = Derivative(call, table, types, infer(call, types), moving)
    if not moving or not derivative.outputs:
        return call.bind(*primals), [None] * len(derivative.inferred.avals)
    if table.reference and not table.has_derivative_rule:
        return _jvp_of_catch_all(derivative, primals, tangents)
    handles.check_constant(call, moving)
    results = call.bind(*primals)
    point, given = [*primals, *results], [tangents[index] for index in moving]
    linear = None
    if Rule.VJP in table.rules:
        try:
            linear, kept, omitted = _linear_map(call, types, moving)
        except IncompleteRuleError:
            if {Rule.JVP, Rule.DIFFERENCES}.isdisjoint(table.rules):
                raise
    if linear:
        pushed = linear([point[index] for index in kept], given)
        pushed = [None if index in omitted else t for index, t in enumerate(pushed)]
    elif Rule.JVP in table.rules:
        pushed = carrier.carried(derivative.by_jvp_rule, carrier.Mark.of(call))(point, given)
    elif Rule.DIFFERENCES in table.rules:
        pushed = _differences_map(call, types, moving)(primals, given)
    elif _linear_operands(derivative):
        pushed = _by_linearity(derivative, point, given)
    elif kernel := table.self_describing:
        described = dataclasses.replace(kernel_call(call, types, "cpu"), kernel_name=kernel.name)
        found = kernel.fn.push(described, primals, dict(zip(moving, given)))
        pushed = list(map(avals.conform, found, derivative.output_types))
    else:
        raise _no_derivative(call, "it has no derivative rule and no catch-all that JAX can trace")
    for position, tangent in enumerate(pushed):
        if tangent is None:
            linear = _omitted_map(call, types, moving, position)
            (pushed[position],) = linear(point[: linear.residual_count], given)
    by_result = dict(zip(derivative.outputs, pushed))
    return results, [by_result.get(index) for index in range(len(results))]


def _transpose(
    call: Call, unknown: list[bool], point: list[Any], cotangents: list[Any]
) -> Sequence[Any]:
    if call.maps:
        inner, outer = call.peeled()
        pull = outer.vmap(functools.partial(_transpose, inner, unknown), (outer.axes, 0))
        mapped = [m for m, u in zip(outer.mapped, unknown) if u]
        return [x if m else x.sum(0) for x, m in zip(pull(point, cotangents), mapped)]
    table, types = call.entry.read(), tuple(map(jax.typeof, point))
    moving = tuple(index for index, flag in enumerate(unknown) if flag)
    derivative = Derivative(call, table, types, infer(call, types), moving)
    cotangents = [cotangents[index] for index in derivative.outputs]
    if Rule.VJP in table.rules and _linear_operands(derivative):
        fn, inputs = _of_moving(derivative, call.bind, point)
        return jax.vjp(fn, *inputs)[1](cotangents)
    if table.reference:
        fn, inputs = _of_moving(derivative, _catch_all(derivative), point)
        return jax.linear_transpose(fn, *inputs)(cotangents)
    text = (
        "it can't be transposed, as `jax.linear_transpose` and the reverse mode of a JVP rule that "
        "calls it need. If it is linear, declare `jd.traits.Linear` and use `register_vjp`"
    )
    raise DerivativeError(message(table.schema, text))


def _no_derivative(call: Call, why: str, rules: str = "`register_vjp` or `register_jvp`") -> Any:
    text = (
        f"can't be differentiated: {why}. Use {rules}, or with no formula at hand "
        "`register_finite_differences()`"
    )
    return DerivativeError(message(call.schema, text))


def _catch_all(derivative: Derivative) -> Callable[..., list[Any]]:
    """The catch-all, as if it were written inline."""
    call, kernel = derivative.call, derivative.table.reference
    assert kernel is not None

    def run(*operands: Any) -> list[Any]:
        results = inline(lambda *xs: run_kernel(call, kernel, *xs)[1], *operands)
        return [avals.conform(x, aval) for x, aval in zip(results, derivative.inferred.avals)]

    return run


def _jvp_of_catch_all(derivative: Derivative, primals: list[Any], tangents: list[Any]) -> Any:
    call, table = derivative.call, derivative.table
    run = carrier.carried(_catch_all(derivative), carrier.Mark.of(call))
    run.__name__ = call.entry.name
    try:
        # As a function of its own, it is lowered once however many calls there are.
        results, pushed = jvp_where_perturbed(jax.jit(run), primals, tangents)
    except (ValueError, NotImplementedError) as error:
        if isinstance(error, DerivativeError) or _has_smooth_catch_all(derivative):
            raise
        raise _no_derivative(call, "its catch-all calls code that JAX can't see into") from error
    # Binding the operator too would repeat the catch-all's work, so only a rival kernel earns it.
    rivals = call.pin != CATCH_ALL and len(table.kernels) > 1
    if (rivals or contexts.inspecting.value) and not compat.observable(derivative.inferred.effects):
        results = call.bind(*primals)
    return results, pushed


def _has_smooth_catch_all(derivative: Derivative) -> bool:
    kernel = derivative.table.reference
    return kernel is not None and is_differentiable(
        trace_kernel(derivative.call, kernel, derivative.operands).jaxpr
    )


def _of_moving(
    derivative: Derivative, fn: Callable[..., Sequence[Any]], point: Sequence[Any]
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """`fn` from the moving operands to the floating-point results, and those operands."""

    def restricted(*values: Any) -> list[Any]:
        given = dict(zip(derivative.moving, values))
        results = fn(*(given.get(i, point[i]) for i in range(len(derivative.operands))))
        return [results[index] for index in derivative.outputs]

    return restricted, [point[index] for index in derivative.moving]


def _push_catch_all(derivative: Derivative, point: Sequence[Any], tangents: Any) -> list[Any]:
    return jax.jvp(*_of_moving(derivative, _catch_all(derivative), point), list(tangents))[1]


def _pull_catch_all(derivative: Derivative, point: Sequence[Any], cotangents: Any) -> list[Any]:
    fn, inputs = _of_moving(derivative, _catch_all(derivative), point)
    return list(jax.vjp(fn, *inputs)[1](list(cotangents)))


def _transposed(fn: Fn, inputs: Sequence[ShapedArray]) -> Fn:
    """The transpose of `fn`. It is taken as a VJP, so the operators in `fn` need no trait."""

    def run(point: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        zeros = [ad.zeros_like_aval(aval) for aval in inputs]
        return jax.vjp(functools.partial(fn, point), zeros)[1](list(values))[0]

    return run


def _linear_operands(derivative: Derivative) -> list[int]:
    """The operands that the trait `Linear` covers, if the moving ones are all among them."""
    trait, arguments = derivative.table.trait(Linear), derivative.table.schema.arguments
    covered = [
        index
        for index, owner in enumerate(derivative.call.arguments.owners())
        if trait and owner < len(arguments) and trait.covers(arguments[owner])
        if avals.is_inexact(derivative.operands[index])
    ]
    return covered if set(derivative.moving) <= set(covered) else []


def _by_linearity(derivative: Derivative, point: Sequence[Any], tangents: Any) -> list[Any]:
    """The operator itself, on the tangents."""
    if len(_linear_operands(derivative)) == 1:
        return _of_moving(derivative, derivative.call.bind, point)[0](*tangents)
    # `x + y` and `x * y` are both called linear. One operand at a time, less the value at zero,
    # is right for either.
    terms = []
    for index, tangent in zip(derivative.moving, tangents):
        one = dataclasses.replace(derivative, moving=(index,))
        fn, _ = _of_moving(one, derivative.call.bind, point)
        at_zero = fn(ad.zeros_like_aval(derivative.operands[index]))
        terms.append([value - offset for value, offset in zip(fn(tangent), at_zero)])
    return [functools.reduce(jax.lax.add, parts) for parts in zip(*terms)]


@compat.cache
def _linear_map(
    call: Call, types: tuple[ShapedArray, ...], moving: tuple[int, ...]
) -> tuple[LinearMap, list[int], set[int]]:
    """The derivative of an operator with a VJP rule, the parts of the point that it reads, and the
    positions among the outputs for which it does not hold."""
    table = call.entry.read()
    derivative = Derivative(call, table, types, infer(call, types), moving)
    point = [*types, *derivative.inferred.avals]
    inputs, outputs = derivative.input_types, derivative.output_types
    read: set[int] = set()

    def traced(source: str, fn: Fn, values: Sequence[ShapedArray]) -> Any:
        jaxpr = trace(call, source, fn, point, list(values)).jaxpr
        live, used = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=False)
        read.update(index for index in range(len(point)) if used[index])
        return live, [index >= len(point) for index, flag in enumerate(used) if flag]

    def unavailable(*_: Any) -> list[Any]:
        why = "forward mode can't transpose its VJP rule, which calls an opaque kernel"
        raise _no_derivative(call, why, "`register_jvp`")

    pull: Fn = derivative.by_vjp_rule
    pull_jaxpr, linear_inputs = traced("the VJP rule", pull, outputs)
    smooth_pull = pull if is_differentiable(pull_jaxpr) else None
    linear_operands = _linear_operands(derivative)
    push: Fn | None = None
    smooth_push: Fn | None = None
    if Rule.JVP in table.rules:
        push = functools.partial(omissions.push_or_zeros, derivative)
        smooth_push = push if is_differentiable(traced("the JVP rule", push, inputs)[0]) else None
    elif len(linear_operands) == 1:
        push = smooth_push = functools.partial(_by_linearity, derivative)
        read.update(set(range(len(types))) - set(moving))
    elif is_reversible(pull_jaxpr, linear_inputs):
        push = _transposed(pull, outputs)
        smooth_push = push if smooth_pull else None
    if not (smooth_pull and smooth_push) and len(linear_operands) != 1:
        if _has_smooth_catch_all(derivative):
            smooth_push = smooth_push or functools.partial(_push_catch_all, derivative)
            smooth_pull = smooth_pull or functools.partial(_pull_catch_all, derivative)
            read.update(range(len(types)))
        elif Rule.DIFFERENCES in table.rules:
            differences = Differences(derivative)
            smooth_push, smooth_pull = (
                smooth_push or differences.push,
                smooth_pull or differences.pull,
            )
            read.update(range(len(types)))
        elif linear_operands and not push:
            push = functools.partial(_by_linearity, derivative)
            read.update(range(len(types)))
        elif smooth_push and not smooth_pull:
            smooth_pull = _transposed(smooth_push, inputs)
    push = push or smooth_push or unavailable
    kept = sorted(read)

    def on_residuals(fn: Fn) -> Fn:
        def run(residuals: Sequence[Any], values: Sequence[Any]) -> list[Any]:
            given = dict(zip(kept, residuals))
            # What nothing reads is still passed to the rule, for its shape and dtype.
            full = [given[i] if i in given else ad.zeros_like_aval(a) for i, a in enumerate(point)]
            return carrier.carried(fn, carrier.Mark.of(call))(full, values)

        return run

    name = call.entry.name
    forward = Direction(f"{name}.jvp", push, smooth_push or push, outputs)
    backward = Direction(f"{name}.vjp", pull, smooth_pull or pull, inputs, smooth_pull is not pull)
    directions = forward.mapped(on_residuals, outputs), backward.mapped(on_residuals, inputs)
    omitted = omissions.of_vjp_rule(derivative) | omissions.of_jvp_rule(derivative)
    return LinearMap(*directions, len(kept)), kept, omitted


@compat.cache
def _differences_map(
    call: Call, types: tuple[ShapedArray, ...], moving: tuple[int, ...]
) -> LinearMap:
    derivative = Derivative(call, call.entry.read(), types, infer(call, types), moving)
    push, pull = Differences(derivative).push, Differences(derivative).pull
    return LinearMap(
        Direction(f"{call.entry.name}.jvp", push, push, derivative.output_types),
        Direction(f"{call.entry.name}.vjp", pull, pull, derivative.input_types),
        len(types),
    )


@compat.cache
def _omitted_map(
    call: Call, types: tuple[ShapedArray, ...], moving: tuple[int, ...], position: int
) -> LinearMap:
    """The derivative of one output that a rule leaves out, by whatever else can give it.

    If nothing can, the map raises when it is lowered or transposed, which is when it is needed.
    """
    table = call.entry.read()
    derivative = Derivative(call, table, types, infer(call, types), moving)
    inputs, outputs = derivative.input_types, derivative.output_types
    whole_push: Fn | None = None
    whole_pull: Fn | None = None
    if Rule.JVP in table.rules and position not in omissions.of_jvp_rule(derivative):
        whole_push = functools.partial(omissions.push_or_zeros, derivative)
    elif _has_smooth_catch_all(derivative):
        whole_push = functools.partial(_push_catch_all, derivative)
    elif Rule.DIFFERENCES in table.rules:
        whole_push, whole_pull = Differences(derivative).push, Differences(derivative).pull
    if Rule.VJP in table.rules and position not in omissions.of_vjp_rule(derivative):
        whole_pull = derivative.by_vjp_rule
        whole_push = whole_push or _transposed(whole_pull, outputs)

    def push(point: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        if whole_push is None:
            raise omissions.error(derivative, position)
        return [whole_push(point, tangents)[position]]

    def pull(point: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        if whole_pull is None:
            return _transposed(push, inputs)(point, cotangents)
        padded = [ad.zeros_like_aval(aval) for aval in outputs]
        padded[position : position + 1] = cotangents
        return whole_pull(point, padded)

    name = call.entry.name
    return LinearMap(
        Direction(f"{name}.jvp", push, push, (outputs[position],)),
        Direction(f"{name}.vjp", pull, pull, inputs),
        len(types) + len(derivative.inferred.avals) if whole_push else 0,
    )
