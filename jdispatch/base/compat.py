"""All that jdispatch takes from `jax._src`, and whatever differs between JAX versions."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax._src import callback as _callback
from jax._src import config as _config
from jax._src import core as _core
from jax._src import debugging as _debugging
from jax._src import dispatch as _dispatch
from jax._src import source_info_util as _source_info
from jax._src import traceback_util as _traceback
from jax._src import util as _util
from jax._src import xla_bridge as _xla_bridge
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lib import xla_client as _xla_client
from jax.sharding import AbstractMesh

F = TypeVar("F", bound=Callable[..., Any])

abstract_token = _core.abstract_token
ordered_io_effect = _callback._OrderedIOEffect
ordered_debug_effect = _debugging.ordered_debug_effect
check_vma = _config._check_vma
no_axis_name = _core.no_axis_name
with_axes = _core.extend_axis_env_nd
is_eager = _core.trace_state_clean
apply_primitive = _dispatch.apply_primitive
# The `inline` that leaves no `jit` equation behind. In JAX 0.12, `True` inlines only at lowering.
inline_when_traced: Any = getattr(getattr(_core, "Inline", None), "JAX_EARLY", True)

# JAX then leaves our frames out of tracebacks and source locations, as it does its own.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_traceback.register_exclusion(_PACKAGE)
_source_info.register_exclusion(_PACKAGE + os.sep)


def result_aval(shape: Sequence[Any], dtype: Any, operands: Sequence[Any]) -> Any:
    """The type of an opaque call's result, which varies over a manual axis if any operand does."""
    varying = frozenset().union(*(operand.mat.varying for operand in operands))
    return _core.ShapedArray(
        tuple(shape),
        dtype,
        sharding=_core.get_cur_mesh_sharding(),
        manual_axis_type=_core.ManualAxisType(varying=varying),
    )


def automatic_devices(ctx: Any) -> int:
    """Over how many devices XLA's partitioner will spread the operation being lowered."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape.items()
        return math.prod(size for name, size in sizes if name not in context.manual_axes)
    return context.num_devices


def ffi_targets(platform: str) -> dict[str, Any]:
    """The handlers registered for an XLA platform, by name."""
    _xla_bridge.backends()  # Registrations wait until their backend starts.
    return _xla_client.custom_call_targets(platform)


def cache(fn: F) -> F:
    """Memoizes `fn` by its arguments and JAX's trace context, until `jax.clear_caches`."""
    return _util.cache(2048, _trace_context)(fn)


def _trace_context() -> tuple[Any, ...]:
    # JAX 0.10 spells "no mesh" as None while it traces and as an empty mesh while it lowers.
    return tuple(
        None if type(x) is AbstractMesh and x.empty else x for x in _config.trace_context()
    )


def observable(found: Iterable[Any]) -> frozenset[Any]:
    """The effects that a program can notice, as opposed to JAX's own bookkeeping."""
    return frozenset(e for e in found if not _partial_eval.dceable_effects.contains(e))


def named_axes(found: Iterable[Any]) -> frozenset[Any]:
    """The effects that mark the use of a named axis."""
    return frozenset(e for e in found if isinstance(e, _core.NamedAxisEffect))


def batched_results(jaxpr: Any, axis: Any, mapped: Sequence[bool]) -> list[bool]:
    """Which results of `jaxpr` differ along a `vmap`'s axis, given which operands do."""
    return list(_batching.batch_jaxpr(jaxpr, axis, mapped, instantiate=False)[1])


def lower_with_devices(primitive: _core.Primitive) -> None:
    """Lets the lowering rule of `primitive` use `custom_partitioning`."""
    _dispatch.prim_requires_devices_during_lowering.add(primitive)


def print_as(primitive: _core.Primitive, view: Callable[[Any], tuple[str, list[str]]]) -> None:
    """Prints each equation of `primitive` with the name and the parameters that `view` gives."""

    def rule(eqn: Any, context: Any, settings: Any) -> Any:
        name, shown = view(eqn)
        return _core._pp_eqn(eqn.replace(primitive=_core.Primitive(name)), context, settings, shown)

    _core.pp_eqn_rules[primitive] = rule


def spans_devices(axis_context: Any) -> bool:
    """Whether XLA's partitioner will spread the code being lowered over a mesh."""
    mesh = getattr(axis_context, "abstract_mesh", None)
    return mesh is not None and mesh.size > 1 and bool(mesh.auto_axes)


def without_our_frames(error: BaseException) -> BaseException:
    """`error` with the user's frames alone, unless `jax_traceback_filtering` is off."""
    if _config.traceback_filtering.value == "off" or error.__traceback__ is None:
        return error
    return error.with_traceback(_traceback.filter_traceback(error.__traceback__))


def lowering_platform(device: Any) -> str:
    """The platform that programs for `device` are lowered for: "cuda" where it says "gpu"."""
    return _xla_bridge.canonicalize_platform(device.platform)
