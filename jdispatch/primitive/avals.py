"""The parts of an abstract value that kernels don't see: its sharding and its varying axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec


def struct(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def is_inexact(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)


def spec(aval: ShapedArray) -> tuple[Any, ...]:
    """The Explicit mesh axes that shard each axis."""
    return tuple(aval.sharding.spec)


def is_sharded(aval: ShapedArray) -> bool:
    return any(spec(aval))


def mesh_of(avals: Sequence[ShapedArray]) -> Any:
    """The mesh in the context, or else that of the values."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def sharded_as(aval: ShapedArray, mesh: Any, axes: Any) -> ShapedArray:
    return aval.update(sharding=NamedSharding(mesh, PartitionSpec(*axes)))


def replicated(aval: ShapedArray) -> ShapedArray:
    return sharded_as(aval, aval.sharding.mesh, ())


def varying(avals: Sequence[ShapedArray]) -> frozenset[Any]:
    """The manual mesh axes over which any of the values varies."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def varying_over(aval: ShapedArray, axes: frozenset[Any] = frozenset()) -> ShapedArray:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def vary_alike(values: Sequence[Any]) -> tuple[Any, ...]:
    """Marks each value as varying wherever one does. The mark's transpose sums the gradient."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tuple(values)
    axes = varying([jax.typeof(value) for value in values])
    return tuple(vary(value, axes) for value in values)


def conform(value: Any, aval: ShapedArray) -> Any:
    """Gives `value` the sharding and the varying axes of `aval`."""
    found = jax.typeof(value)
    if spec(found) != spec(aval):
        mesh = mesh_of([aval, found])
        value = jax.sharding.reshard(value, NamedSharding(mesh, PartitionSpec(*spec(aval))))
    return vary(value, aval.manual_axis_type.varying)


def gathering(fn: Callable[..., Any], *values: Any) -> Any:
    """`fn(*values)`; if it can't be typed with their Explicit shardings, on whole copies."""
    if any(is_sharded(jax.typeof(leaf)) for leaf in jax.tree.leaves(values)):
        try:
            jax.eval_shape(lambda: fn(*values))
        except Exception:  # JAX has no one type for this, and any other error comes again below.
            values = jax.tree.map(lambda x: conform(x, replicated(jax.typeof(x))), values)
    return fn(*values)


def vary(value: Any, axes: frozenset[Any]) -> Any:
    missing = axes - jax.typeof(value).manual_axis_type.varying
    return jax.lax.pcast(value, tuple(missing), to="varying") if missing else value
