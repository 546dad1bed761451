"""The carrier: a call that marks its jaxpr for the rewriting pass.

The pass runs at lowering, where the platform is known and derivatives have been taken. Until then
JAX transforms a carrier as it would a `jit`, and what comes out is again a carrier.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters import mlir

from jdispatch.base import compat
from jdispatch.primitive.call import Call, Settings
from jdispatch.primitive.target import Target
from jdispatch.registry import contexts
from jdispatch.registry.kernel import CATCH_ALL


@dataclasses.dataclass(frozen=True)
class Mark:
    settings: Settings
    operator: str | None = None
    """The operator whose catch-all or rule the jaxpr comes from; `None` under `accelerate`."""

    @classmethod
    def of(cls, call: Call) -> "Mark | None":
        """The mark for an operator's own JAX code. Pinning the catch-all asks for plain XLA."""
        is_plain = call.pin == CATCH_ALL and not contexts.racing.value
        return None if is_plain else cls(call.settings, call.entry.name)


class Pass(Protocol):
    """`jdispatch.rewriting`, which lies above this layer. Each function may return `jaxpr`."""

    def at_lowering(self, jaxpr: ClosedJaxpr, mark: Mark, target: Target) -> ClosedJaxpr: ...

    def before_derivative(self, jaxpr: ClosedJaxpr, mark: Mark) -> ClosedJaxpr: ...


rewriting = cast(Pass, None)
"""Set when `jdispatch.rewriting` is imported."""

enclosing: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar(
    "enclosing", default=frozenset()
)
"""The operators whose code is being lowered. Nothing in it may be routed back to them."""


@contextlib.contextmanager
def inside(operator: str | None) -> Iterator[None]:
    token = enclosing.set(enclosing.get() | {operator} if operator else enclosing.get())
    try:
        yield
    finally:
        enclosing.reset(token)


def bind(jaxpr: ClosedJaxpr, mark: Mark, *operands: Any) -> list[Any]:
    """Runs `jaxpr` in the current trace, as a carrier."""
    return carrier_p.bind(*jaxpr.consts, *operands, call_jaxpr=_without_consts(jaxpr), mark=mark)


def carried(fn: Callable[..., Any], mark: Mark | None) -> Callable[..., Any]:
    """`fn`, from pytrees of arrays to one, as a carrier. It is traced at each call."""

    def run(*args: Any) -> Any:
        assert mark is not None
        jaxpr, results = jax.make_jaxpr(functools.partial(fn), return_shape=True)(*args)
        leaves = bind(jaxpr, mark, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return run if mark else fn


def _without_consts(closed: ClosedJaxpr) -> ClosedJaxpr:
    if not closed.consts:
        return closed
    jaxpr = closed.jaxpr
    inputs, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    opened = Jaxpr((), inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names, jaxpr.is_high)
    return ClosedJaxpr(opened, ())


def _lower(ctx: Any, *operands: Any, call_jaxpr: ClosedJaxpr, mark: Mark) -> Sequence[Any]:
    with inside(mark.operator):
        jaxpr = rewriting.at_lowering(call_jaxpr, mark, Target.of(ctx))
        return compat.lower_inline(ctx, jaxpr, *operands)


carrier_p = compat.call_primitive(
    "accelerate", lambda call_jaxpr, mark: rewriting.before_derivative(call_jaxpr, mark)
)
mlir.register_lowering(carrier_p, _lower)
compat.lower_with_devices(carrier_p)
compat.print_as(
    carrier_p, lambda eqn: (eqn.params["mark"].operator or "accelerate", ["call_jaxpr"])
)
