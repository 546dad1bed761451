"""The primitive that every foreign kernel binds: one call of a named XLA FFI target."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jdispatch.base import compat


@dataclasses.dataclass(frozen=True, eq=False)
class CustomCall:
    """Everything about a call but its operands."""

    target: str
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: Mapping[str, Any]
    aliases: Mapping[int, int]
    """Operand index to the index of the result that reuses its buffer."""
    ordered: bool = False
    """Whether the call is never dropped, merged or reordered. The handler then gets a token as its
    last operand and its last result."""
    keep_alive: Callable[..., Any] | None = None
    """Lives as long as the executable and its runs. Such a program is neither exported nor written
    to the persistent cache."""
    retained: Any = None
    """Lives as long as the executable, or for good if the program is exported."""
    name: str = "custom_call"
    """What a profile calls it."""

    def __call__(self, *operands: Any) -> list[jax.Array]:
        return custom_call_p.bind(*operands, call=self)

    def on_host(self, *operands: Any) -> list[jax.Array]:
        """Calls a CPU target from a GPU's program, by a callback that copies the arrays."""
        # The callback keeps the order. One more result keeps a call with none from being dropped.
        spare = jax.ShapeDtypeStruct((1,), jnp.uint8)
        program = jax.jit(dataclasses.replace(self, results=[*self.results, spare], ordered=False))

        def run(*arrays: Any) -> list[jax.Array]:
            cpu = jax.local_devices(backend="cpu")[0]
            with jax.default_device(cpu):
                return jax.block_until_ready(program(*jax.device_put(arrays, cpu)))[:-1]

        if self.ordered:
            return io_callback(run, list(self.results), *operands, ordered=True)
        return jax.pure_callback(run, list(self.results), *operands)

    def __repr__(self) -> str:
        return self.target


_exported: set[Any] = set()

custom_call_p = Primitive("jdispatch_custom_call")
custom_call_p.multiple_results = True


@custom_call_p.def_effectful_abstract_eval
def _abstract_eval(*operands: Any, call: CustomCall) -> tuple[list[Any], set[Any]]:
    results = [compat.result_aval(r.shape, r.dtype, operands) for r in call.results]
    return results, {compat.ordered_io_effect} if call.ordered else set()


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: CustomCall) -> Sequence[Any]:
    if call.ordered and (devices := compat.automatic_devices(ctx)) > 1:
        return _lower_on_one_device(ctx, operands, call, devices)
    # XLA names an instruction after its location, which JAX spells as a kind around a name.
    name = ir.Location.name(call.name.replace("::", ".").replace("/", "."))
    with ir.Location.name(f"{custom_call_p.name}:", childLoc=name):
        return _lower_call(ctx, operands, call)


def _lower_call(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], call: CustomCall
) -> Sequence[Any]:
    if call.keep_alive is not None:
        # Unlike a plain keepalive, a host callback outlives a run whose executable was dropped.
        ctx.module_context.add_host_callback(call.keep_alive)
    elif call.retained is not None:
        is_export = ctx.module_context.lowering_parameters.for_export
        (_exported.add if is_export else ctx.module_context.add_keepalive)(call.retained)
    build = functools.partial(
        jax.ffi.build_ffi_lowering_function,
        call.target,
        operand_output_aliases=dict(call.aliases),
        has_side_effect=call.ordered,
    )
    if not call.ordered:
        return build()(ctx, *operands, **call.attributes).results
    token = compat.abstract_token
    with_token = ctx.replace(avals_in=[*ctx.avals_in, token], avals_out=[*ctx.avals_out, token])
    token_in = ctx.tokens_in.get(compat.ordered_io_effect)
    operation = build()(with_token, *operands, token_in, **call.attributes)
    *results, token_out = operation.results
    ctx.set_tokens_out(
        ctx.tokens_in.update_tokens(mlir.TokenSet({compat.ordered_io_effect: token_out}))
    )
    return results


def _lower_on_one_device(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], call: CustomCall, devices: int
) -> Sequence[Any]:
    """Gathers the operands and makes the call once, as JAX does for `io_callback`.

    XLA keeps the placement of its own callbacks alone, so the choice of a device is spelled out.
    """
    if hasattr(ctx.module_context.axis_context, "manual_axes"):
        raise NotImplementedError(
            "a kernel with side effects can't run in a `shard_map` that leaves some mesh axes "
            "automatic; make every axis manual, or call it outside"
        )
    axes = jax.sharding.get_abstract_mesh().shape or {"devices": devices}
    types = (jax.sharding.AxisType.Auto,) * len(axes)
    mesh = jax.sharding.AbstractMesh(tuple(axes.values()), tuple(axes), types)

    # With tokens about, XLA miscompiles a conditional here, and a constant: hence a loop of one
    # turn or none, with everything passed in.
    def on_device(pending: jax.Array, zeros: list[jax.Array], operands: Any) -> list[jax.Array]:
        _, results = jax.lax.while_loop(
            lambda state: state[0][0], lambda state: (~state[0], call(*operands)), (pending, zeros)
        )
        return [result[None] for result in results]

    def once(*operands: Any) -> list[jax.Array]:
        each, whole = jax.P(mesh.axis_names), jax.P()
        mapped = jax.shard_map(
            on_device, mesh=mesh, in_specs=(each, whole, whole), out_specs=each, check_vma=False
        )
        zeros = [jnp.zeros(result.shape, result.dtype) for result in call.results]
        return [result[0] for result in mapped(jnp.arange(devices) == 0, zeros, operands)]

    with jax.sharding.use_abstract_mesh(mesh):
        given: Sequence[Any] = ctx.avals_in
        whole = [compat.result_aval(aval.shape, aval.dtype, ()) for aval in given]
        inner = ctx.replace(avals_in=whole, jaxpr_eqn_ctx=None)
        results = mlir.lower_fun(once)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return results


mlir.register_lowering(custom_call_p, _lower)
