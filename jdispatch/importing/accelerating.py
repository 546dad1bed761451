"""Hands a model to the pass behind `jd.accelerate`, which fuses across its operators."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr

from jdispatch.primitive import avals, carrier
from jdispatch.primitive.call import CALL, OperatorPrimitive, Settings
from jdispatch.primitive.tracing import trace_kernel
from jdispatch.rewriting.splicing import Builder

T = TypeVar("T")


def accelerated(compute: Callable[[], T]) -> T:
    """`compute()`, which gives a pytree of arrays. It is traced, so it can't read their values."""
    jaxpr, results = jax.make_jaxpr(compute, return_shape=True)()
    opener = _Opener(jaxpr)
    for eqn in jaxpr.jaxpr.eqns:
        if (found := opener.add(opener.current(eqn))) is not eqn.outvars:
            opener.replace(eqn.outvars, found)
    leaves = carrier.bind(opener.finish(), carrier.Mark(opener.settings))
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


class _Opener(Builder):
    """Puts the catch-all of an `aten` operator in its place, since the pass can't see into one."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        super().__init__(jaxpr)
        self.settings = Settings.current()

    def add(self, eqn: Any) -> Sequence[Any]:
        if not isinstance(eqn.primitive, OperatorPrimitive):
            return super().add(eqn)
        call, types = eqn.params[CALL], tuple(var.aval for var in eqn.invars)
        table = call.entry.read()
        # A user's kernel or rule must run, and so must a pin. 64-bit calls need their own flag.
        is_plain = table.reference and len(table.kernels) == 1 and not (table.rules or call.pin)
        is_alike = call.settings == self.settings and not call.maps and not eqn.effects
        is_placed = avals.varying(types) or any(map(avals.is_sharded, types))
        if table.schema.namespace != "aten" or not (is_plain and is_alike) or is_placed:
            return super().add(eqn)
        return self.copy(trace_kernel(call, table.reference, types).jaxpr, eqn.invars, eqn)
