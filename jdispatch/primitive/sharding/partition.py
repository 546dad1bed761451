"""Runs a Batched call once for each shard of its batch axes, on Explicit or Auto mesh axes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jdispatch.primitive import avals

Flat = Callable[..., Sequence[Any]]
Spans = Sequence[int | None]


class BatchAxes(Protocol):
    """As `primitive.batch_axes.BatchAxes`, though the axes need not lead."""

    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def summed(self) -> tuple[int, ...]: ...
    def spans(self, index: int, shape: Sequence[Any]) -> Spans: ...
    def result_spans(self, index: int, shape: Sequence[Any]) -> Spans: ...


def batch_sharding(
    batch: BatchAxes, shapes: Sequence[Any], specs: Iterable[Sequence[Any]], mesh: Any
) -> list[Any]:
    """The mesh axes that split each batch axis evenly: those of the first operand to name any."""
    chosen: list[Any] = [None] * len(batch.shape)
    for index, (shape, spec) in enumerate(zip(shapes, specs)):
        for axis, entry in zip(batch.spans(index, shape), spec):
            names = _names([entry])
            if axis is None or not names or chosen[axis] or set(names) & set(_names(chosen)):
                continue
            if batch.shape[axis] % math.prod(mesh.shape[name] for name in names) == 0:
                chosen[axis] = entry
    return chosen


def place(sharding: Sequence[Any], spans: Spans) -> PartitionSpec:
    return PartitionSpec(*(None if axis is None else sharding[axis] for axis in spans))


def over_explicit_axes(
    fn: Flat, batch: BatchAxes, operands: Sequence[Any], results: Sequence[Any]
) -> Sequence[Any]:
    types = [jax.typeof(operand) for operand in operands]
    mesh = avals.mesh_of(types)
    sharding = batch_sharding(batch, [t.shape for t in types], map(avals.spec, types), mesh)
    in_specs, out_specs = _specs(batch, sharding, types, results)
    operands = [
        avals.conform(operand, avals.sharded_as(aval, mesh, spec))
        for operand, aval, spec in zip(operands, types, in_specs)
    ]
    return jax.shard_map(
        _summing(fn, batch, sharding),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )(*operands)


def over_auto_axes(
    whole: Flat, fn: Flat, batch: BatchAxes, operands: Sequence[Any], results: Sequence[Any]
) -> Sequence[Any]:
    """`whole`, which XLA replaces with `fn` on each shard once it has placed the operands."""

    def partition(mesh: Any, arguments: Any, outputs: Any) -> Any:
        specs = [argument.sharding.spec for argument in arguments]
        sharding = batch_sharding(batch, [a.shape for a in arguments], specs, mesh)
        in_shardings, out_shardings = (
            tuple(NamedSharding(mesh, spec) for spec in side)
            for side in _specs(batch, sharding, arguments, outputs)
        )
        return mesh, _summing(fn, batch, sharding), out_shardings, in_shardings

    cores: list[str] = []

    def factors(spans: Spans) -> str:
        names = []
        for axis in spans:
            if axis is None:
                cores.append(f"c{len(cores)}")
            names.append(cores[-1] if axis is None else f"b{axis}")
        return " ".join(names)

    sides = _spans(batch, operands, results)
    rule = " -> ".join(", ".join(map(factors, side)) for side in sides)
    # The inner jit keeps constants out of the partitioned function, which may have none.
    partitioned = custom_partitioning(lambda *args: tuple(jax.jit(whole)(*args)))
    partitioned.def_partition(partition, sharding_rule=rule, need_replication_factors=tuple(cores))
    return partitioned(*operands)


def _spans(
    batch: BatchAxes, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[list[Spans], list[Spans]]:
    return (
        [batch.spans(index, operand.shape) for index, operand in enumerate(operands)],
        [batch.result_spans(index, result.shape) for index, result in enumerate(results)],
    )


def _specs(
    batch: BatchAxes, sharding: Sequence[Any], operands: Sequence[Any], results: Sequence[Any]
) -> list[tuple[PartitionSpec, ...]]:
    return [
        tuple(place(sharding, spans) for spans in side) for side in _spans(batch, operands, results)
    ]


def _summing(fn: Flat, batch: BatchAxes, sharding: Sequence[Any]) -> Flat:
    def on_shard(*operands: Any) -> tuple[Any, ...]:
        return tuple(
            jax.lax.psum(result, _names(sharding)) if index in batch.summed else result
            for index, result in enumerate(fn(*operands))
        )

    return on_shard


def _names(spec: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(jax.tree.leaves(list(spec)))
