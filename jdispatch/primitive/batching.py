"""`vmap`: folds the mapped axis into the batch axes, or leaves the map for the lowering."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import batching

from jdispatch.base import compat
from jdispatch.errors import ShapeError
from jdispatch.primitive import avals
from jdispatch.primitive.abstract import check_same, element_avals, infer, stacked_aval
from jdispatch.primitive.batch_axes import BatchAxes
from jdispatch.primitive.call import CALL, Call, Map
from jdispatch.primitive.tracing import split_results, trace_kernel, unpack
from jdispatch.registry.carried import is_carried
from jdispatch.registry.table import Rule
from jdispatch.schema import Role, message


def leading_map(axis: Any, operands: Sequence[Any], dims: Sequence[Any]) -> tuple[Map, list[Any]]:
    """The map that JAX describes by `axis` and `dims`, and the operands with its axis in front."""
    mapped = tuple(dim is not None for dim in dims)
    moved = [
        x if dim is None else batching.bdim_at_front(x, dim, axis.size)
        for x, dim in zip(operands, dims)
    ]
    name = None if axis.name is compat.no_axis_name else axis.name
    return Map(axis.size, mapped, axis.spmd_name, axis.explicit_mesh_axis, name), moved


def batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], /, **params: Any) -> Any:
    call: Call = params[CALL]
    outer, operands = leading_map(axis, operands, dims)
    types = element_avals(outer, list(map(jax.typeof, operands)))
    inferred = infer(call, types)
    is_collective = bool(inferred.uses(outer))
    if not any(outer.mapped) and not is_collective:
        results = call.bind(*operands)
        return results, [None] * len(results)
    table = call.entry.read()
    has_rule = not call.maps and Rule.VMAP in table.rules
    if not (has_rule or is_collective) and inferred.batch and _can_fold(outer, inferred.batch):
        results = call.bind(*_folded(outer, inferred.batch, operands))
    else:
        # Even a vmap rule waits for the lowering, so that derivatives use the operator's own rules.
        results = dataclasses.replace(call, maps=(*call.maps, outer)).bind(*operands)
    batched = [True] * len(results)
    if has_rule and outer.size != 0:
        batched = _batched_by_rule(call, outer, operands)
    elif is_collective and table.reference and not call.maps and outer.size != 0:
        kernel = table.reference
        batched = compat.batched_results(
            trace_kernel(call, kernel, types).jaxpr, axis, outer.mapped
        )
    results = [x if flag else x[0] for x, flag in zip(results, batched)]
    return results, [0 if flag else None for flag in batched]


def _batched_by_rule(call: Call, outer: Map, operands: Sequence[Any]) -> list[bool]:
    batched: list[bool] = []
    jax.eval_shape(lambda: batched.extend(apply_vmap_rule(call, outer, *operands)[1]))
    return batched


def _can_fold(outer: Map, axes: BatchAxes) -> bool:
    shared_is_mapped = any(m and rank is None for m, rank in zip(outer.mapped, axes.ranks))
    return not shared_is_mapped and not axes.summed


def _folded(outer: Map, axes: BatchAxes, operands: Sequence[Any]) -> list[Any]:
    folded = []
    for operand, mapped, rank in zip(operands, outer.mapped, axes.ranks):
        if rank is not None:
            if not mapped:
                operand = batching.broadcast(operand, outer.size, 0, outer.mesh_axes)
            operand = jax.lax.expand_dims(operand, range(1, 1 + len(axes.shape) - rank))
        folded.append(operand)
    return folded


def apply_vmap_rule(call: Call, outer: Map, *operands: Any) -> tuple[list[Any], list[bool]]:
    """The results of the operator's vmap rule, all batched, and which of them the rule batched."""
    schema, source = call.schema, "the vmap rule"
    flags = [
        any(jax.tree.leaves(flag)) if is_carried(flag) else flag
        for flag in call.arguments.fill(outer.mapped)
    ]
    in_batched = [
        False if argument.role is Role.ATTRIBUTE else flag
        for argument, flag in zip(schema.arguments, flags)
        if not (argument.kwarg_only and argument.role is Role.ATTRIBUTE)
    ] + flags[len(schema.arguments) :]
    returned = call.apply(call.entry.read().rules[Rule.VMAP], operands, outer.size, in_batched)
    wrong = f"{source} must return `(out, out_batched)`, with a bool for each array of `out`"
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ShapeError(message(schema, wrong))
    template, results = split_results(schema, unpack(schema, returned[0], source), source)
    batched = jax.tree.leaves(returned[1])
    if isinstance(returned[1], bool):
        batched *= len(results)
    if len(batched) != len(results) or not all(isinstance(flag, bool) for flag in batched):
        raise ShapeError(message(schema, wrong))
    results = [
        x if flag else batching.broadcast(x, outer.size, 0, outer.mesh_axes)
        for x, flag in zip(results, batched)
    ]
    element = infer(call, element_avals(outer, list(map(jax.typeof, operands))))
    expected = [stacked_aval(outer, aval) for aval in element.avals]
    found = [avals.struct(jax.typeof(result)) for result in results]
    check_same(call, source, (template, found), (element.results, expected))
    return results, batched
