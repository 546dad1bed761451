"""Has a backward pass gather rows again, in place of saving them."""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

from jdispatch.rewriting.splicing import Builder, closed

_LEAST_ELEMENTS = 2048


def regathered(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr` with each product of gathered rows under `jax.checkpoint`, with its gathers.

    The forward and the backward pass are rewritten apart. A row for each edge of a graph, saved by
    one for the other, would have to be written out, and no route could see where it came from.
    """
    gathers = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if _repeats_rows(eqn)}
    builder, is_changed = Builder(jaxpr), False
    for eqn in jaxpr.eqns if gathers else ():
        is_product = eqn.primitive.name == "mul" and Literal not in map(type, eqn.invars)
        own = [gathers[x] for x in dict.fromkeys(eqn.invars) if x in gathers] if is_product else []
        if not own:
            builder.keep(eqn)
            continue
        read = (x for each in (*own, eqn) for x in each.invars if type(x) is not Literal)
        inputs = [x for x in dict.fromkeys(read) if all(x is not g.outvars[0] for g in own)]
        names = jaxpr.jaxpr.debug_info.with_unknown_names()
        inner = closed(Jaxpr((), inputs, eqn.outvars, [*own, eqn], debug_info=names))
        fn = jax.checkpoint(jaxpr_as_fun(inner), prevent_cse=False)
        call = jax.make_jaxpr(lambda *xs, fn=fn: fn(*xs))(*inner.in_avals)
        builder.replace(eqn.outvars, builder.copy(call, builder.atoms(inputs), eqn))
        is_changed = True
    return builder.finish() if is_changed else jaxpr


def _repeats_rows(eqn: Any) -> bool:
    if eqn.primitive.name != "gather":
        return False
    table, rows = eqn.invars[0].aval, eqn.outvars[0].aval
    is_static = all(isinstance(n, int) for n in (*table.shape, *rows.shape))
    return bool(is_static and rows.ndim > 1 and rows.size > max(table.size, _LEAST_ELEMENTS))
