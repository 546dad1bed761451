"""`cumsum` and `linear_recurrence`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from jdispatch.simd import task_count

from ._rows import FLOATS, cpu_kernel, one_program, resolve_axis

Array = jax.Array
# Tasks share out columns in strips this wide, long enough for the processor to prefetch.
STRIP = 256


def _down_columns(scan: Callable[..., Array], axis: int, *arrays: Array) -> Array:
    """Scans along `axis` with the axes after it merged into one, which copies nothing."""
    shape = arrays[0].shape
    if any(any(jax.typeof(x).sharding.spec[axis + 1 :]) for x in arrays):
        # Axes that are split over devices must be batch axes, and those come first.
        rows = (jnp.moveaxis(x, axis, -1)[..., None] for x in arrays)
        return jnp.moveaxis(scan(*rows)[..., 0], -1, axis)
    matrices = (*shape[: axis + 1], math.prod(shape[axis + 1 :]))
    return scan(*(x.reshape(matrices) for x in arrays)).reshape(shape)


def _strip_tasks(x: Any, *_: Any) -> int:
    return task_count(x.size, x.shape[0] * -(-x.shape[-1] // STRIP))


def _has_steps(x: Any, *_: Any) -> bool:
    """XLA fuses a sum of fewer steps into one loop with its neighbours."""
    return bool(x.size > 0 and x.shape[-2] >= 8)


@jd.op("array::cumsum(Tensor x, int? axis=-1) -> Tensor", composite=True)
@one_program("axis")
def cumsum(x: Array, axis: int | None = -1) -> Array:
    """The running sum along `axis`, as `jnp.cumsum`."""
    x, axis = resolve_axis("cumsum", jnp.atleast_1d(x), axis)
    return _down_columns(cumsum_columns, axis, x.astype(int) if x.dtype == bool else x)


@jd.op(
    "array::cumsum_columns(Num<*b n c> x, bool reverse=False) -> Num<*b n c>",
    traits=[jd.traits.Batched, jd.traits.Linear],
)
def cumsum_columns(x: Array, reverse: bool = False) -> Array:
    """The running sum down each column, or up it."""
    return jax.lax.cumsum(x, x.ndim - 2, reverse)


# XLA's CPU scan makes several passes over the data; this makes one.
cumsum_columns.register_kernel("cpu", name="single_pass", when=_has_steps)(
    cpu_kernel("_scanning_numba:cumsum", _strip_tasks)
)


@cumsum_columns.register_vjp
def _(cotangent: Array, output: Array, x: Array, reverse: bool) -> tuple[Array]:
    return (cumsum_columns(cotangent, not reverse),)


cumsum_columns.register_interface(jd.interfaces.Cost, lambda x, _: x.size)


@jd.op("array::linear_recurrence(Tensor a, Tensor b, int axis) -> Tensor", composite=True)
@one_program("axis")
def linear_recurrence(a: Array, b: Array, axis: int) -> Array:
    """`h[t] = a[t] * h[t-1] + b[t]` along `axis`, from zero. `a` and `b` broadcast."""
    dtype = jnp.result_type(a, b)
    try:
        a, b = jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    except ValueError:
        shapes = f"`a` of shape {jnp.shape(a)} and `b` of shape {jnp.shape(b)}"
        raise jd.ShapeError(f"array::linear_recurrence: {shapes} don't broadcast") from None
    _, axis = resolve_axis("linear_recurrence", a, axis)
    return _down_columns(recurrence_columns, axis, a, b)


def _scan(step: Callable[..., Any], *arrays: Array, reverse: bool = False) -> Array:
    """`lax.scan` down the columns, with a carry of zeros."""
    lines = [jnp.moveaxis(x, -2, 0) for x in arrays]
    # Unlike `jnp.zeros`, the sum of no lines is split over devices as the lines are.
    zeros = sum(x[:0].sum(0, dtype=x.dtype) for x in lines)
    return jnp.moveaxis(
        jax.lax.scan(lambda h, x: step(h, *x), zeros, lines, reverse=reverse)[1], 0, -2
    )


def _before(h: Array) -> Array:
    """Each line's predecessor, and zeros for the first."""
    return jnp.concatenate([jnp.zeros_like(h[..., :1, :]), h[..., :-1, :]], -2)


@jd.op(
    "array::recurrence_columns(Num<*r n c> a, Num<*r n c> b) -> Num<*r n c>",
    traits=[jd.traits.Batched],
)
def recurrence_columns(a: Array, b: Array) -> Array:
    """`linear_recurrence` down each column."""
    return _scan(lambda h, a, b: (a * h + b,) * 2, a, b)


def _is_uniform(a: Any, *others: Any) -> bool:
    return a.size > 0 and a.shape[-2] > 1 and all(x.dtype == a.dtype for x in others)


recurrence_columns.register_kernel("cpu", name="single_pass", when=_is_uniform)(
    cpu_kernel("_scanning_numba:recurrence", _strip_tasks, dtypes=FLOATS, fastmath={"contract"})
)


def _is_float32(a: Any, *others: Any) -> bool:
    return _is_uniform(a, *others) and a.dtype == jnp.float32


@recurrence_columns.register_kernel("cuda", name="pallas", when=_is_float32, opt_in=True)
def _pallas_recurrence(a: Array, b: Array) -> Array:
    from ._pallas import recurrence

    return recurrence(a, b)


@recurrence_columns.register_jvp
def _(tangents: tuple[Array, Array], h: Array, a: Array, b: Array) -> Array:
    da, db = tangents
    return recurrence_columns(a, da * _before(h) + db)


@recurrence_columns.register_vjp
def _(dh: Array, h: Array, a: Array, b: Array) -> tuple[Array, Array]:
    return recurrence_columns_backward(a, h, dh)


@recurrence_columns.register_sampler
def _(rng: np.random.Generator, a: Any, b: Any) -> tuple[Any, ...]:
    return tuple(rng.uniform(-1, 1, x.shape).astype(x.dtype) for x in (a, b))


@jd.op(
    "array::recurrence_columns_backward(Inexact<*r n c> a, Inexact<*r n c> h, Inexact<*r n c> dh)"
    " -> (Inexact<*r n c> da, Inexact<*r n c> db)",
    traits=[jd.traits.Batched],
)
def recurrence_columns_backward(a: Array, h: Array, dh: Array) -> tuple[Array, Array]:
    """The gradients of `h = recurrence_columns(a, b)`: the same recurrence, run backwards."""
    db = _scan(lambda later, a, dh: (a * (later + dh), later + dh), a, dh, reverse=True)
    return db * _before(h), db


recurrence_columns_backward.register_kernel("cpu", name="single_pass", when=_is_uniform)(
    cpu_kernel("_scanning_numba:recurrence_backward", _strip_tasks, dtypes=FLOATS)
)


@recurrence_columns_backward.register_kernel("cuda", name="pallas", when=_is_float32, opt_in=True)
def _pallas_backward(a: Array, h: Array, dh: Array) -> tuple[Array, Array]:
    db = jnp.flip(_pallas_recurrence(_before(jnp.flip(a, -2)), jnp.flip(dh, -2)), -2)
    return db * _before(h), db


recurrence_columns.register_interface(jd.interfaces.Cost, lambda a, b: 2 * a.size)
recurrence_columns_backward.register_interface(jd.interfaces.Cost, lambda a, h, dh: 3 * a.size)
for _operator in (cumsum_columns, recurrence_columns):
    _operator.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.FLOAT32)
