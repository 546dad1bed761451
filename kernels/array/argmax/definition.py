"""`array::argmax` and `argmin`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..shared.columns import down_columns, strip_tasks
from ..shared.rows import converted, cpu_kernel, is_convertible, one_program, resolve_axis

Array = jax.Array


def _along(name: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    flat, along = resolve_axis(name, jnp.asarray(x), axis)
    if not flat.shape[along]:
        raise jd.ShapeError(f"array::{name}: the axis to reduce of {jnp.shape(x)} is empty")
    found = down_columns(lambda x: extreme_columns(x, name == "argmin"), along, flat).astype(int)
    if not keepdims:
        return found.squeeze(along)
    return found.reshape((1,) * jnp.ndim(x)) if axis is None else found


@jd.op("array::argmax(Tensor x, int? axis=-1, *, bool keepdims=False) -> Tensor", composite=True)
@one_program("axis", "keepdims")
def argmax(x: Array, axis: int | None = -1, *, keepdims: bool = False) -> Array:
    """Where the first NaN stands along `axis`, or else the first greatest element, as `jnp.argmax`.

    Unlike there, the default is the last axis. `axis=None` flattens `x`.
    """
    return _along("argmax", x, axis, keepdims)


@jd.op("array::argmin(Tensor x, int? axis=-1, *, bool keepdims=False) -> Tensor", composite=True)
@one_program("axis", "keepdims")
def argmin(x: Array, axis: int | None = -1, *, keepdims: bool = False) -> Array:
    """Where the first NaN stands along `axis`, or else the first least element, as `jnp.argmin`.

    Unlike there, the default is the last axis. `axis=None` flattens `x`.
    """
    return _along("argmin", x, axis, keepdims)


@jd.op(
    "array::extreme_columns(Tensor<*b n c> x, bool least=False) -> Int32<*b 1 c>",
    traits=[jd.traits.Batched],
)
def extreme_columns(x: Array, least: bool = False) -> Array:
    """`argmax` of each column, or with `least` its `argmin`."""
    return (jax.lax.argmin if least else jax.lax.argmax)(x, x.ndim - 2, jnp.int32)[..., None, :]


def _is_worth_a_call(x: Any, least: bool) -> bool:
    """XLA's loop is as fast where a step would fill only a few lanes of a vector."""
    *_, n, c = x.shape
    return bool(x.size >= 1024 and 2 <= n < 2**31 and (n if c == 1 else c) >= 8)


# XLA compares one element at a time, with its index.
extreme_columns.register_kernel("cpu", name="vectors", when=_is_worth_a_call)(
    cpu_kernel("argmax.cpu:extreme", strip_tasks)
)


@extreme_columns.register_kernel(
    "cpu", name="converted", when=lambda x, least: is_convertible(x) and _is_worth_a_call(x, least)
)
def _(x: Array, least: bool) -> Array:
    return extreme_columns(converted(x), least)


extreme_columns.register_interface(jd.interfaces.Cost, lambda x, _: x.size)
