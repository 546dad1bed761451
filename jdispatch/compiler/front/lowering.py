"""Lowers a jaxpr to plain StableHLO.

The compiler reads StableHLO, not the jaxpr, because StableHLO has a written specification and no
trace of other libraries' primitives. Where JAX would call LAPACK or emit what suits XLA alone, the
rules here take over.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jaxlib.mlir import passmanager
from jaxlib.mlir.dialects import stablehlo

from jdispatch.base import compat
from jdispatch.compiler.front import bodies

_PASSES = "builtin.module(func.func(chlo-legalize-to-stablehlo,stablehlo-complex-math-expander))"
# On a CPU, JAX calls native code for these, or makes a loop of them.
_GENERAL = frozenset({"digamma", "erfc", "lgamma", "random_gamma_grad", "threefry2x32"})

compiling = jax.make_user_context(False)
"""Whether a lowering is for the compiler, which wants the operators in it left as JAX code."""


def lower(jaxpr: ClosedJaxpr) -> Any:
    with compiling(True):
        module = compat.lower_for_cpu(jaxpr, _rules())
    with module.context:
        passmanager.PassManager.parse(_PASSES).run(module.operation)
    return module


def _marker(name: str) -> Callable[..., Any]:
    """A rule that leaves the operation to the compiler, as a custom call of this name."""
    return lambda ctx, *operands, **_: jax.ffi.ffi_lowering(name)(ctx, *operands)


_any_p = Primitive("jdispatch_any")
_any_p.def_abstract_eval(lambda flags: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_any_p, _marker("any"))


def _while(ctx: Any, *operands: Any, **params: Any) -> Any:
    if params["cond_jaxpr"].out_avals[0].shape:
        return mlir.lower_fun(_mapped_while)(ctx, *operands, **params)
    return compat.general_lowering(lax.while_p)(ctx, *operands, **params)


def _mapped_while(
    *operands: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> Any:
    """JAX's own meaning, marked so that any part of the batch may stop by itself."""
    first = cond_nconsts + body_nconsts
    test = functools.partial(jaxpr_as_fun(cond_jaxpr), *operands[:cond_nconsts])
    body = functools.partial(jaxpr_as_fun(body_jaxpr), *operands[cond_nconsts:first])

    def step(state: Any) -> Any:
        [running], carry = state
        carry = [
            lax.select(lax.broadcast_in_dim(running, old.shape, range(running.ndim)), new, old)
            for new, old in zip(body(*carry), carry)
        ]
        return test(*carry), carry

    start = list(operands[first:])
    return lax.while_loop(lambda state: _any_p.bind(*state[0]), step, (test(*start), start))[1]


def _counters(*, shape: tuple[int, ...], **_: Any) -> list[Any]:
    """The high and the low word of each element's number. JAX counts in 64 bits, which is slow."""
    dtype = np.uint32 if math.prod(shape) < 2**32 else np.uint64
    with jax.enable_x64():
        number = lax.full(shape, 0, dtype)
        for axis in range(len(shape)):
            number += lax.broadcasted_iota(dtype, shape, axis) * dtype(math.prod(shape[axis + 1 :]))
        return [(number >> 32).astype(np.uint32), number.astype(np.uint32)]


@functools.cache
def _rules() -> dict[Primitive, Callable[..., Any]]:
    stablehlo.register_stablehlo_passes()
    known = compat.lowered_primitives()
    rules = {lax.while_p: _while, known["empty2"]: _marker("empty")}
    rules[known["iota_2x32_shape"]] = mlir.lower_fun(_counters)
    rules |= {known[n]: compat.general_lowering(known[n]) for n in known.keys() & _GENERAL}
    for name, body in bodies.BY_PRIMITIVE.items():
        rules[known[name]] = mlir.lower_fun(body, known[name].multiple_results)
    return rules
