"""Expands an operator's equation into the chosen kernel's JAX operations, for one target."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray

from jdispatch.base import compat
from jdispatch.errors import RegistrationError
from jdispatch.primitive import avals, carrier
from jdispatch.primitive.abstract import aliases, check_same, infer
from jdispatch.primitive.batching import apply_vmap_rule
from jdispatch.primitive.call import Call
from jdispatch.primitive.custom_call import custom_call_p
from jdispatch.primitive.ordering import with_ordered_callbacks
from jdispatch.primitive.sharding import partition
from jdispatch.primitive.target import Target
from jdispatch.primitive.tracing import (
    CALLBACKS,
    FOREIGN_CALLS,
    OPAQUE,
    Traced,
    equations,
    refuse_captured_tracers,
    trace,
    trace_kernel,
    uses,
)
from jdispatch.primitive.widening import emit_in_float32
from jdispatch.registry.foreign_kernel import ForeignKernel, KernelCall
from jdispatch.registry.kernel import CATCH_ALL, Kernel
from jdispatch.registry.selection import choose
from jdispatch.registry.table import Rule
from jdispatch.registry.traits import SideEffect
from jdispatch.schema import message


def kernel_call(call: Call, operands: tuple[ShapedArray, ...], platform: str) -> KernelCall:
    """An unmapped call, as the choice of a kernel and a foreign kernel see it."""
    inferred, table = infer(call, operands), call.entry.read()
    batch = inferred.batch
    ranks = batch.ranks if batch else [None] * len(operands)
    return KernelCall(
        schema=table.schema,
        kernel_name="",
        platform=platform,
        arguments=tuple(call.arguments.fill(map(avals.struct, operands))),
        results=tuple(inferred.results.fill(map(avals.struct, inferred.avals))),
        aliases=aliases(call, inferred.results),
        batch_shape=batch.shape if batch else None,
        core_ranks=tuple(None if r is None else x.ndim - r for x, r in zip(operands, ranks)),
        summed=batch.summed if batch else (),
        ordered=table.trait(SideEffect) is not None,
        poison=call.settings.poison,
    )


def expand(call: Call, target: Target, *operands: Any) -> Sequence[Any]:
    types = tuple(map(jax.typeof, operands))
    inferred = infer(call, types)
    if call.maps:
        results = avals.gathering(functools.partial(_mapped, call, target), *operands)
    elif inferred.batch and any(map(avals.is_sharded, types)):
        on_shard = functools.partial(_on_shard, call, target)
        results = partition.over_explicit_axes(on_shard, inferred.batch, operands, inferred.avals)
    else:
        results = _unmapped(call, target, *operands)
    return [avals.conform(result, aval) for result, aval in zip(results, inferred.avals)]


def _unmapped(call: Call, target: Target, *operands: Any) -> Sequence[Any]:
    types = tuple(map(jax.typeof, operands))
    inferred = infer(call, types)
    name, kernel = _chosen(call, target, types)
    is_catch_all = name == CATCH_ALL and call.entry.read().reference is not None
    mark = carrier.Mark.of(call) if is_catch_all and target.platform == "cpu" else None

    def rewritten(target: Target) -> Traced:
        if mark is None or target.mapped:
            return kernel
        with carrier.inside(mark.operator):
            return Traced(carrier.rewriting.at_lowering(kernel.jaxpr, mark, target), kernel.results)

    if target.auto_partitioned and inferred.batch:
        whole = rewritten(dataclasses.replace(target, auto_partitioned=False))
        if _needs_splitting(whole):
            on_shard = functools.partial(_on_shard, call, target)
            return partition.over_auto_axes(
                whole, on_shard, inferred.batch, operands, inferred.avals
            )
    if mark and target.mapped:
        return carrier.bind(kernel.jaxpr, mark, *operands)
    return rewritten(target)(*operands)


def _on_shard(call: Call, target: Target, *operands: Any) -> Sequence[Any]:
    # XLA calls this while it compiles, when the operator's lowering has ended.
    with carrier.inside(call.entry.name):
        return expand(call, dataclasses.replace(target, auto_partitioned=False), *operands)


def _needs_splitting(kernel: Traced) -> bool:
    """Whether XLA would gather the operands or err. A Python callback crashes if partitioned."""
    jaxpr = kernel.jaxpr
    calls = [eqn.params["call"] for eqn in equations(jaxpr) if eqn.primitive is custom_call_p]
    calls_back = uses(jaxpr, CALLBACKS) or any(call.keep_alive for call in calls)
    return uses(jaxpr, OPAQUE | compat.MISPARTITIONED) and not calls_back and not jaxpr.effects


def _mapped(call: Call, target: Target, *operands: Any) -> Sequence[Any]:
    """Vectorizes the kernel, or loops over it where JAX can't."""
    inner, outer = call.peeled()
    table = call.entry.read()
    if not inner.maps and Rule.VMAP in table.rules:
        return apply_vmap_rule(inner, outer, *operands)[0]
    element = functools.partial(expand, inner, dataclasses.replace(target, mapped=True))
    if not table.trait(SideEffect):
        vectorized = outer.vmap(element, outer.axes)
        try:
            jax.eval_shape(vectorized, *operands)
        except NotImplementedError:
            pass
        else:
            return vectorized(*operands)

    def step(mapped: Sequence[Any]) -> Sequence[Any]:
        return element(*(whole if x is None else x for x, whole in zip(mapped, operands)))

    return jax.lax.map(step, [x if mapped else None for x, mapped in zip(operands, outer.mapped)])


def _chosen(call: Call, target: Target, types: tuple[ShapedArray, ...]) -> tuple[str, Traced]:
    """The chosen kernel's name, and its trace, checked against the abstract evaluation."""
    table, inferred = call.entry.read(), infer(call, types)
    described = kernel_call(call, types, target.platform)

    def is_portable(kernel: Kernel) -> bool:
        host_calls = FOREIGN_CALLS | CALLBACKS
        return not kernel.is_foreign and not uses(
            trace_kernel(call, kernel, types).jaxpr, host_calls
        )

    choice = choose(table, described, call.pin, is_portable if target.export else None)
    if target.observe:
        target.observe(call, described, choice)
    kernel = choice.require()
    source = f"kernel `{kernel.name}`"
    if isinstance(kernel.fn, ForeignKernel):
        refuse_captured_tracers(call, source, kernel.fn.function)
        emit = functools.partial(
            functools.partial(emit_in_float32, kernel.fn) if choice.widens else kernel.fn.emit,
            dataclasses.replace(described, kernel_name=kernel.name),
        )
        return kernel.name, Traced(
            trace(call, source, lambda *xs: emit(xs), *types), inferred.results
        )
    traced = trace_kernel(call, kernel, types)
    found = traced.results, traced.jaxpr.out_avals
    check_same(call, source, found, (inferred.results, inferred.avals))
    if described.ordered:
        return kernel.name, Traced(with_ordered_callbacks(traced.jaxpr), traced.results)
    if undeclared := compat.observable(traced.jaxpr.effects) - inferred.effects:
        names = ", ".join(sorted(type(effect).__name__ for effect in undeclared))
        text = (
            f"{source} has effects ({names}) that the catch-all kernel lacks, so JAX could drop "
            "them; declare the trait `jd.traits.SideEffect`"
        )
        raise RegistrationError(message(table.schema, text))
    return kernel.name, traced
