"""The effects of `SideEffect` operators, which keep their calls and their kernels in order."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jdispatch.base import compat


@dataclasses.dataclass(frozen=True)
class OperatorEffect(compat.OrderedIOEffect):
    """Orders calls as JAX's own effect would. With that one, no loop could be mapped."""


compat.keep_in_loops(OperatorEffect)
SIDE_EFFECTS = frozenset({OperatorEffect(), compat.io_effect})
"""The second has JAX refuse a mapped branch, or a mapped loop whose elements may stop at different
turns. Either would make calls that the program does not ask for."""

_IO, _DEBUG = compat.ordered_io_effect, compat.ordered_debug_effect
_ORDERED_FORMS: dict[str, tuple[Any, dict[str, Any]]] = {
    "io_callback": (_IO, {"ordered": True}),
    "debug_print": (_DEBUG, {"ordered": True}),
    "debug_callback": (_DEBUG, {"effect": _DEBUG}),
}


def with_ordered_callbacks(value: Any) -> Any:
    """A jaxpr, or a parameter that may hold some, with each callback in its ordered form."""
    if type(value) is tuple:
        return tuple(map(with_ordered_callbacks, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr) or not value.effects:
        return value
    if not isinstance(value, Jaxpr):
        return value.map_jaxpr(with_ordered_callbacks)
    eqns = [_ordered(eqn) for eqn in value.eqns]
    added = {effect for eqn in eqns for effect in eqn.effects} & {_IO, _DEBUG}
    return value.replace(eqns=eqns, effects=value.effects | added)


def _ordered(eqn: Any) -> Any:
    if eqn.primitive.name in _ORDERED_FORMS:
        effect, params = _ORDERED_FORMS[eqn.primitive.name]
        return eqn.replace(params={**eqn.params, **params}, effects={effect})
    params = {name: with_ordered_callbacks(value) for name, value in eqn.params.items()}
    inner = {effect for jaxpr in jaxprs_in_params(params) for effect in jaxpr.effects}
    return eqn.replace(params=params, effects=eqn.effects | (inner & {_IO, _DEBUG}))


def in_order(
    rule: Callable[..., Any], ctx: mlir.LoweringRuleContext, *operands: Any
) -> Sequence[Any]:
    """Lowers with `rule`, with all of the kernel's ordered effects on one chain of tokens."""
    before = stablehlo.after_all([token for _, token in ctx.tokens_in.items()])
    tokens = mlir.TokenSet(dict.fromkeys({_IO, _DEBUG, *ctx.tokens_in.effects()}, before))
    inner = ctx.replace(tokens_in=tokens)
    results = rule(inner, *operands)
    after = stablehlo.after_all([token for _, token in inner.tokens_out.items()])
    ctx.set_tokens_out(mlir.TokenSet({effect: after for effect, _ in ctx.tokens_in.items()}))
    return results
