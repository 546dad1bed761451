"""All that jdispatch takes from `jax._src`, and whatever differs between JAX versions."""

from collections.abc import Sequence
from typing import Any

from jax._src import callback as _callback
from jax._src import core as _core
from jax._src import xla_bridge as _xla_bridge
from jax._src.interpreters import mlir as _mlir
from jax._src.lib import xla_client as _xla_client

abstract_token = _core.abstract_token
ordered_io_effect = _callback._OrderedIOEffect


def result_aval(shape: Sequence[Any], dtype: Any, operands: Sequence[Any]) -> Any:
    """The type of an opaque call's result, which varies over a manual axis if any operand does."""
    varying = frozenset().union(*(operand.mat.varying for operand in operands))
    return _core.ShapedArray(
        tuple(shape),
        dtype,
        sharding=_core.get_cur_mesh_sharding(),
        manual_axis_type=_core.ManualAxisType(varying=varying),
    )


def run_once(ctx: Any, operation: Any) -> None:
    """Places an operation as JAX places `io_callback`: on one device, or on each in `shard_map`."""
    sharding = _callback._callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    if sharding is not None:
        _mlir.set_sharding(ctx.module_context, operation, sharding)


def ffi_targets(platform: str) -> dict[str, Any]:
    """The handlers registered for an XLA platform, by name."""
    _xla_bridge.backends()  # Registrations wait until their backend starts.
    return _xla_client.custom_call_targets(platform)
