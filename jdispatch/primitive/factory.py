"""Makes an operator's primitive and installs its rules with JAX."""

import functools
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from jdispatch.base import compat
from jdispatch.primitive import avals, carrier
from jdispatch.primitive.abstract import infer
from jdispatch.primitive.autodiff import derivatives
from jdispatch.primitive.batching import batch
from jdispatch.primitive.call import CALL, Call, OperatorPrimitive
from jdispatch.primitive.expansion import expand
from jdispatch.primitive.ordering import in_order
from jdispatch.primitive.target import Target
from jdispatch.registry.entry import Entry
from jdispatch.registry.traits import SideEffect


def make_primitive(entry: Entry) -> OperatorPrimitive:
    primitive = OperatorPrimitive(entry)
    primitive.def_impl(functools.partial(compat.apply_primitive, primitive))
    primitive.def_effectful_abstract_eval(_abstract_eval)
    # A rule for each platform makes JAX branch in an export for several.
    for platform in ("cpu", "cuda", "rocm", "tpu", None):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform)
    ad.primitive_jvps[primitive] = derivatives.jvp
    ad.primitive_transposes[primitive] = derivatives.transpose
    batching.fancy_primitive_batchers[primitive] = batch
    compat.lower_with_devices(primitive)
    compat.never_hoist(
        primitive,
        lambda *types, **params: bool(compat.observable(_abstract_eval(*types, **params)[1])),
    )
    compat.print_as(primitive, _view)
    return primitive


def _view(eqn: Any) -> tuple[str, list[str]]:
    return eqn.primitive.name, list(eqn.params[CALL].attributes)


def _abstract_eval(*operands: Any, **params: Any) -> tuple[list[Any], frozenset[Any]]:
    inferred = infer(params[CALL], operands)
    return list(inferred.avals), inferred.effects


def _lower(platform: str | None, ctx: Any, /, *operands: Any, **params: Any) -> Any:
    call: Call = params[CALL]
    target = Target.of(ctx, platform)
    # Varying axes are settled by now, and kernels are written without them in mind.
    ctx.avals_in = [avals.varying_over(aval) for aval in ctx.avals_in]
    # The scope names the operator in profiles.
    scoped = jax.named_scope(call.entry.name)(lambda *arrays: expand(call, target, *arrays))
    rule = mlir.lower_fun(scoped)
    with call.settings.reopened(), compat.check_vma(False), carrier.inside(call.entry.name):
        if call.entry.read().trait(SideEffect):
            return in_order(rule, ctx, *operands)
        return rule(ctx, *operands)
