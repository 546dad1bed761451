"""Runs code inside `shard_map` that was written without varying axes in mind.

A `scan` that starts from `jnp.zeros` is such code: its carry goes in invariant and comes out
varying, which JAX refuses. The code is then traced as for one device and replayed with every value
marked as varying.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal

from jdispatch.base import compat
from jdispatch.primitive import avals

_WITH_BODIES = frozenset({"scan", "while", "cond", "jit"})


def inline(fn: Callable[..., Any], *values: Any) -> Any:
    """`fn(*values)` in the current trace, however the values are sharded or vary."""
    run = functools.partial(avals.gathering, fn)
    leaves = jax.tree.leaves(values)
    axes = avals.varying([jax.typeof(leaf) for leaf in leaves])
    if not axes:
        return run(*values)
    try:
        jax.eval_shape(lambda: run(*values))
    except TypeError:
        plain = jax.tree.map(lambda x: avals.varying_over(jax.typeof(x)), values)
        with compat.check_vma(False):
            jaxpr, results = jax.make_jaxpr(run, return_shape=True)(*plain)
        if not compat.named_axes(jaxpr.effects):
            return jax.tree.unflatten(jax.tree.structure(results), _replay(axes, jaxpr, *leaves))
    return run(*values)


def _replay(axes: frozenset[Any], closed: ClosedJaxpr, *operands: Any) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands]))

    def read(var: Any) -> Any:
        return avals.vary(var.val if isinstance(var, Literal) else known[var], axes)

    def retraced(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(retraced, param))
        if not isinstance(param, ClosedJaxpr):
            return param
        types = (avals.varying_over(aval, axes) for aval in param.in_avals)
        return jax.make_jaxpr(functools.partial(_replay, axes, param))(*types)

    for eqn in jaxpr.eqns:
        primitive, params = eqn.primitive, eqn.params
        if primitive.name in _WITH_BODIES:
            params = {name: retraced(param) for name, param in params.items()}
        results = primitive.bind(*map(read, eqn.invars), **primitive.get_bind_params(params))
        known.update(zip(eqn.outvars, results if primitive.multiple_results else [results]))
    return [read(var) for var in jaxpr.outvars]
