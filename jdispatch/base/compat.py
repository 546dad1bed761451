"""All that jdispatch takes from `jax._src`, and whatever differs between JAX versions."""

import functools
import inspect
import itertools
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax import __version_info__ as _version
from jax._src import callback as _callback
from jax._src import checkify as _checkify
from jax._src import config as _config
from jax._src import core as _core
from jax._src import debugging as _debugging
from jax._src import dispatch as _dispatch
from jax._src import effects as _effects
from jax._src import sharding_impls as _sharding_impls
from jax._src import source_info_util as _source_info
from jax._src import traceback_util as _traceback
from jax._src import util as _util
from jax._src import xla_bridge as _xla_bridge
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lax.control_flow import loops as _loops
from jax._src.lib import xla_client as _xla_client
from jax._src.state import discharge as _discharge
from jax.extend import core as _extend
from jax.sharding import AbstractMesh
from jax.tree_util import tree_flatten, tree_unflatten

from jdispatch.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

abstract_token = _core.abstract_token
ordered_io_effect = _callback._OrderedIOEffect
io_effect = _callback._IOEffect
OrderedIOEffect = _callback.OrderedIOEffect
ordered_debug_effect = _debugging.ordered_debug_effect
check_vma = _config._check_vma
explicit_x64_dtypes = _config.explicit_x64_dtypes
disable_jit = _config.disable_jit
no_axis_name = _core.no_axis_name
with_axes = _core.extend_axis_env_nd
is_eager = _core.trace_state_clean
apply_primitive = _dispatch.apply_primitive
# The `inline` that leaves no `jit` equation behind. In JAX 0.12, `True` inlines only at lowering.
inline_when_traced: Any = getattr(getattr(_core, "Inline", None), "JAX_EARLY", True)
# The primitives to which XLA's partitioner gives wrong values when several of their axes are split.
MISPARTITIONED = frozenset({"conv_general_dilated"} if _version < (0, 12) else ())
# Whether XLA computes `asin`, `acos` and `atan` with vectors on a CPU.
has_vector_arcs = _version >= (0, 11)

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


def lowered_primitives() -> dict[str, _core.Primitive]:
    """By name, each primitive that has a lowering rule for every platform."""
    return {primitive.name: primitive for primitive in list(_mlir._lowerings)}


def general_lowering(primitive: _core.Primitive) -> Callable[..., Any]:
    """The lowering rule for platforms that have none of their own."""
    return _mlir._lowerings[primitive].rule


def lower_for_cpu(jaxpr: Any, rules: dict[_core.Primitive, Callable[..., Any]]) -> Any:
    """The StableHLO module of a closed jaxpr on one CPU device, with `rules` in place of JAX's."""
    takes = inspect.signature(_mlir.lower_jaxpr_to_module).parameters
    results = {"out_avals": jaxpr.out_avals} if "out_avals" in takes else {}
    options: Any = {
        "override_lowering_rules": tuple(rules.items()),
        "hoist_constants_as_args": False,
    }
    return _mlir.lower_jaxpr_to_module(
        "compiled", jaxpr, num_const_args=0, in_avals=jaxpr.in_avals, ordered_effects=[],
        platforms=["cpu"], backend=_xla_bridge.get_backend("cpu"),
        axis_context=_sharding_impls.ShardingContext(1), donated_args=[False] * len(jaxpr.in_avals),
        lowering_parameters=_mlir.LoweringParameters(**options), **results,
    ).module  # fmt: skip


def ffi_targets(platform: str) -> dict[str, Any]:
    """The handlers registered for an XLA platform, by name."""
    _xla_bridge.backends()  # Registrations wait until their backend starts.
    return _xla_client.custom_call_targets(platform)


def started_backends() -> list[Any]:
    """Starts none, and takes no lock."""
    return list(_xla_bridge._backends.values())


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


def keep_in_loops(kind: type) -> None:
    """Keeps an effect's equations, even if they have no result, when JAX splits a loop's body."""
    _effects.partial_eval_kept_effects.add_type(kind)


_HOIST: Any = getattr(_loops, "_scan_known_hoisting", None)
_MOVED_WHOLE = {
    "_while_partial_eval": "`while_loop`",
    "process_custom_jvp_call": "`custom_jvp` function",
    "process_custom_vjp_call": "`custom_vjp` function",
}


def never_hoist(primitive: _core.Primitive, applies: Callable[..., bool]) -> None:
    """Keeps the equations for which `applies(*operand_types, **params)` inside their `scan`.

    To differentiate a `scan`, JAX 0.10 moves out of it whatever has the same operands at each turn,
    effects or not. Only the stack tells that partial evaluation from the others.
    """

    def rule(trace: Any, /, *tracers: Any, **params: Any) -> Any:
        frames = applies(*(x.aval for x in tracers), **params) and hoisting_frames(primitive)
        if not frames:
            return trace.default_process_primitive(primitive, tracers, params)
        for frame in frames:
            if frame.f_code.co_name in ("_cond_partial_eval", "_scan_partial_eval"):
                frame.f_locals["trace"].effect_handles.append(_StagedLater(frame))
        operands = [trace.instantiate_const(x) for x in tracers]
        types, effects = primitive.abstract_eval(*(x.aval for x in operands), **params)
        unknown = map(_partial_eval.PartialVal.unknown, types)
        results = [_partial_eval.JaxprTracer(trace, value, None) for value in unknown]
        eqn = _partial_eval.new_eqn_recipe(
            trace, operands, results, primitive, params, effects, _source_info.current()
        )
        trace.effect_handles.append(_partial_eval.EffectHandle(operands, eqn))
        for result in results:
            result.recipe = eqn
        return results

    if _HOIST:
        _partial_eval.custom_partial_eval_rules[primitive] = rule


def hoisting_frames(primitive: _core.Primitive) -> list[Any]:
    """The frames within JAX's hoisting, if it is running. Raises if that will move `primitive`."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())] if _HOIST else []
    inside = list(itertools.takewhile(lambda frame: frame.f_code is not _HOIST.__code__, frames))
    if len(inside) == len(frames):
        return []
    for frame in (frame for frame in inside if frame.f_code.co_name in _MOVED_WHOLE):
        trace = frame.f_locals.get("trace") or frame.f_locals["self"]
        if type(trace) is _partial_eval.JaxprTrace and all(
            trace.to_jaxpr_tracer(x).is_known() for x in frame.f_locals["tracers"]
        ):
            raise UnsupportedError(
                f"{primitive.name} has effects, and this JAX would lose them as it differentiates "
                f"a `scan`, because the {_MOVED_WHOLE[frame.f_code.co_name]} around the call gets "
                "the same values at every step. Pass it the scan's carry, or use JAX 0.12"
            )
    return inside


class _StagedLater:
    """An `EffectHandle` for the equation that a running rule of JAX's is about to make."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    @property
    def recipe(self) -> Any:
        return self._frame.f_locals["eqn"]

    @property
    def parents(self) -> list[Any]:
        return list(self.recipe.in_tracers)


def allows_explicit_x64() -> bool:
    return explicit_x64_dtypes.value == _config.ExplicitX64Mode.ALLOW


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


def default_platform() -> str:
    """The platform that a program is lowered for unless its arguments say otherwise."""
    default = _config.default_device.value
    name = getattr(default, "platform", default) or _xla_bridge.default_backend()
    return _xla_bridge.canonicalize_platform(name)


def user_line(source_info: Any) -> str:
    """The file and line of the user's code that made an equation. Installed packages come last."""
    frames = list(_source_info.user_frames(source_info.traceback))
    own = (frame for frame in frames if "-packages" + os.sep not in frame.file_name)
    frame = next(own, frames[0] if frames else None)
    return f"{frame.file_name}:{frame.start_line}" if frame else ""


def is_own_softmax(eqn: Any) -> bool:
    """Whether it is JAX's `softmax` or `logsumexp` with a derivative rule, as in JAX 0.12."""
    if eqn.primitive.name != "custom_jvp_call" or len(eqn.outvars) != 1:
        return False
    home = eqn.params["jvp_jaxpr_fun"].debug_info.func_filename or ""
    return home.endswith(os.path.join("jax", "_src", "ops", "special.py"))


def without_hijax(jaxpr: Any) -> Any:
    """A closed jaxpr with its high-level primitives expanded, as lowering will see it."""
    return _partial_eval.lower_jaxpr2(jaxpr) if jaxpr.jaxpr.is_high else jaxpr


def lower_inline(ctx: Any, jaxpr: Any, *operands: Any) -> Sequence[Any]:
    """Lowers a closed jaxpr in place of the equation that `ctx` describes."""
    consts = _mlir.ir_consts(jaxpr.consts, [var.aval for var in jaxpr.jaxpr.constvars])
    results, tokens = _mlir.jaxpr_subcomp(
        ctx.module_context,
        jaxpr.jaxpr,
        ctx.name_stack,
        ctx.tokens_in,
        consts,
        *operands,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        outer_traceback=ctx.traceback,
    )
    ctx.set_tokens_out(tokens)
    return results


def call_primitive(name: str, before_derivative: Callable[..., Any]) -> _core.Primitive:
    """A primitive that runs its parameter `call_jaxpr`, which has no constants.

    Every transformation gives equations of the same primitive, with the same other parameters.
    `before_derivative(**params)` returns the jaxpr to differentiate. It has no lowering rule.
    """
    primitive = _core.Primitive(name)
    getattr(_extend, "register_call_primitive_rules", _register_call_rules)(primitive)
    primitive.def_impl(functools.partial(apply_primitive, primitive))

    def differentiate(rule: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
        return rule(*args, **{**params, "call_jaxpr": before_derivative(**params)})

    for rules in (_ad.primitive_jvps, _ad.primitive_linearizations):
        rules[primitive] = functools.partial(differentiate, rules[primitive])
    _checkify.error_checks[primitive] = getattr(_checkify, "eval_jaxpr_error_check", _check_call)
    return primitive


def _check_call(error: Any, enabled: Any, *operands: Any, call_jaxpr: Any, **_: Any) -> Any:
    return _checkify.checkify_jaxpr(call_jaxpr, enabled, error, *operands)


def _register_call_rules(primitive: Any) -> None:
    """`register_call_primitive_rules`, for JAX 0.10."""
    pe: Any = _partial_eval
    ad: Any = _ad

    def with_zeros(values: Iterable[Any], flags: Sequence[bool], jaxpr: Any) -> list[Any]:
        supply = iter(values)
        pairs = zip(flags, jaxpr.out_avals)
        return [next(supply) if flag else ad.Zero(aval.to_tangent_aval()) for flag, aval in pairs]

    def forwarded(jaxpr: Any, sources: Any, operands: Any, params: Any) -> tuple[Any, Any]:
        """Runs `jaxpr`. Returns its results, and the residuals, some of which are operands."""
        values = primitive.bind(*operands, call_jaxpr=jaxpr, **params)
        count = len(values) - sum(source is None for source in sources)
        return values[:count], _util.subs_list(sources, operands, values[count:])

    def jvp(primals: Any, tangents: Any, *, call_jaxpr: Any, **params: Any) -> Any:
        moving = [type(tangent) is not ad.Zero for tangent in tangents]
        jaxpr, moved = ad.jvp_jaxpr(call_jaxpr, moving, False)
        given = itertools.compress(tangents, moving)
        values = primitive.bind(*primals, *given, call_jaxpr=jaxpr, **params)
        return values[: len(moved)], with_zeros(values[len(moved) :], moved, call_jaxpr)

    def linearize(is_vjp: bool, moving: Any, *primals: Any, call_jaxpr: Any, **params: Any) -> Any:
        forward, _, moved, sources, linear = ad.linearize_jaxpr(call_jaxpr, moving, is_vjp=is_vjp)
        results, residuals = forwarded(forward, sources, primals, params)

        def push(residuals: Any, *tangents: Any) -> list[Any]:
            given = map(ad.instantiate_zeros, itertools.compress(tangents, moving))
            values = primitive.bind(*residuals, *given, call_jaxpr=linear, **params)
            return with_zeros(values, moved, call_jaxpr)

        return results, moved, residuals, push

    def partial_eval(trace: Any, *tracers: Any, call_jaxpr: Any, **params: Any) -> Any:
        unknown = [not tracer.pval.is_known() for tracer in tracers]
        now, later, unknown_results, _, sources = pe.partial_eval_jaxpr_nounits_fwd(
            call_jaxpr, unknown, instantiate=False
        )
        known = [tracer.pval.get_known() for tracer in tracers if tracer.pval.is_known()]
        results, residuals = forwarded(now, sources, known, params)
        inputs = [*map(trace.new_instantiated_const, residuals)]
        inputs += itertools.compress(tracers, unknown)
        outputs = [pe.JaxprTracer(trace, pe.PartialVal.unknown(a), None) for a in later.out_avals]
        recipe = pe.new_eqn_recipe(
            trace,
            inputs,
            outputs,
            primitive,
            {**params, "call_jaxpr": later},
            _core.positional_effects(later),
            _source_info.current(),
        )
        for output in outputs:
            output.recipe = recipe
        if pe.effects.partial_eval_kept_effects.filter_in(later.effects):
            trace.effect_handles.append(pe.EffectHandle(inputs, recipe))
        return _util.merge_lists(unknown_results, results, outputs)

    @_util.weakref_lru_cache
    def transposed(jaxpr: Any, tree: Any, types: Any, specs: Any) -> tuple[Any, Any]:
        def run(*leaves: Any) -> list[Any]:
            known, cotangents = tree_unflatten(tree, leaves)
            operands = ad.unproject_accums(specs, known)
            ad.backward_pass3(jaxpr.jaxpr, False, jaxpr.consts, operands, cotangents)
            pulled = [x.freeze() if isinstance(x, ad.ValAccum) else None for x in operands]
            flat, layout[0] = tree_flatten(pulled)
            return flat

        layout: list[Any] = [None]
        function = pe.lu.wrap_init(run, debug_info=jaxpr.jaxpr.debug_info.with_unknown_names())
        traced, _, consts = pe.trace_to_jaxpr_dynamic(function, types)
        return _core.ClosedJaxpr(traced, consts), layout[0]

    def transpose(cotangents: Any, *operands: Any, call_jaxpr: Any, **params: Any) -> None:
        known, specs = ad.project_accums(operands)
        leaves, tree = tree_flatten((known, cotangents))
        jaxpr, layout = transposed(call_jaxpr, tree, tuple(map(_core.typeof, leaves)), specs)
        pulled = tree_unflatten(layout, primitive.bind(*leaves, call_jaxpr=jaxpr, **params))
        for operand, cotangent in zip(operands, pulled):
            if isinstance(operand, ad.ValAccum):
                operand.accum(cotangent)

    def batch(axis: Any, operands: Any, dims: Any, *, call_jaxpr: Any, **params: Any) -> Any:
        jaxpr, result_dims = _batching.batch_jaxpr2(call_jaxpr, axis, tuple(dims))
        return primitive.bind(*operands, call_jaxpr=jaxpr, **params), list(result_dims)

    def discharge(types: Any, _: Any, *operands: Any, call_jaxpr: Any, **params: Any) -> Any:
        jaxpr, count = _discharge.discharge_state(call_jaxpr), len(call_jaxpr.out_avals)
        values = primitive.bind(*operands, call_jaxpr=jaxpr, **params)
        written = iter(values[count:])
        is_ref = [isinstance(aval, _discharge.AbstractRef) for aval in types]
        return [next(written) if flag else None for flag in is_ref], values[:count]

    def to_lojax(*operands: Any, call_jaxpr: Any, **params: Any) -> list[Any]:
        parts = [part for a, x in zip(call_jaxpr.in_avals, operands) for part in a.lower_val(x)]
        values = iter(primitive.bind(*parts, call_jaxpr=pe.lower_jaxpr2(call_jaxpr), **params))
        return [
            aval.raise_val(*itertools.islice(values, len(aval.lo_ty())))
            for aval in call_jaxpr.out_avals
        ]

    primitive.multiple_results = True
    primitive.to_lojax = to_lojax
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, _core.positional_effects(call_jaxpr))
    )
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_linearizations[primitive] = linearize
    ad.fancy_transposes[primitive] = transpose
    _batching.fancy_primitive_batchers[primitive] = batch
    _discharge.register_discharge_rule(primitive)(discharge)
    pe.custom_partial_eval_rules[primitive] = partial_eval
    for rules in (pe.partial_eval_jaxpr_custom_rules, pe.dce_rules):
        rules[primitive] = rules[_core.closed_call_p]
