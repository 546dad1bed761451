"""`array::linear_recurrence`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from ..shared.columns import before, down_columns, strip_tasks
from ..shared.rows import FLOATS, cpu_kernel, one_program, resolve_axis

Array = jax.Array
State = tuple[Array, Array]
_LONG = 2048


@jd.op("array::linear_recurrence(Tensor a, Tensor b, int axis) -> Tensor", composite=True)
@one_program("axis")
def linear_recurrence(a: Array, b: Array, axis: int) -> Array:
    """`h[t] = a[t] * h[t-1] + b[t]` along `axis`, from zero. `a` and `b` broadcast.

    Along more than 2,048 steps the state has more digits than float32, so that it does not stall.
    """
    dtype = jnp.result_type(a, b)
    try:
        a, b = jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    except ValueError:
        shapes = f"`a` of shape {jnp.shape(a)} and `b` of shape {jnp.shape(b)}"
        raise jd.ShapeError(f"array::linear_recurrence: {shapes} don't broadcast") from None
    _, axis = resolve_axis("linear_recurrence", a, axis)
    return down_columns(recurrence_columns, axis, a, b)


def step(state: State, a: Array, b: Array) -> State:
    """`a * h + b`, and what that rounded away, which the next step makes up for (Kahan's sum)."""
    h, lost = state
    if not jnp.issubdtype(h.dtype, jnp.inexact):
        return a * h + b, lost
    kept, owed = a * h, a * lost
    added = jnp.where(owed - owed == 0, b + owed, b)  # It is not finite once `h` is not.
    h = kept + added
    return h, added - (h - kept)


def _later(a: Array, dh: Array, recurrence: Callable[..., Array]) -> Array:
    """`g[t] = a[t+1] * g[t+1] + dh[t]`."""
    return jnp.flip(recurrence(before(jnp.flip(a, -2)), jnp.flip(dh, -2)), -2)


def _scan(a: Array, b: Array) -> Array:
    def body(state: State, line: State) -> tuple[State, Array]:
        state = step(state, *line)
        return state, state[0]

    lines = jnp.moveaxis(a, -2, 0), jnp.moveaxis(b, -2, 0)
    # Unlike `jnp.zeros`, the sum of no lines is split over devices as the lines are.
    zeros: Any = sum(x[:0].sum(0, dtype=x.dtype) for x in lines)
    return jnp.moveaxis(jax.lax.scan(body, (zeros, zeros), lines)[1], 0, -2)


@jd.op(
    "array::recurrence_columns(Num<*r n c> a, Num<*r n c> b) -> Num<*r n c>",
    traits=[jd.traits.Batched],
)
def recurrence_columns(a: Array, b: Array) -> Array:
    """`linear_recurrence` down each column."""
    return _scan(a, b)


def _is_uniform(a: Any, *others: Any) -> bool:
    return a.size > 0 and a.shape[-2] > 1 and all(x.dtype == a.dtype for x in others)


def _state_dtype(a: Any, *_: Any) -> tuple[str]:
    """In float32, a long run of small terms would be rounded away."""
    is_long = jax.export.is_symbolic_dim(a.shape[-2]) or a.shape[-2] > _LONG
    return ("float64" if is_long else a.dtype.name,)


def _cpu_kernel(name: str) -> Any:
    options = {"dtypes": FLOATS, "fastmath": {"contract"}, "specialize": _state_dtype}
    return cpu_kernel(f"recurrence.cpu:{name}", strip_tasks, **options)


recurrence_columns.register_kernel("cpu", name="single_pass", when=_is_uniform)(
    _cpu_kernel("recurrence")
)


def _is_float32(a: Any, *others: Any) -> bool:
    return _is_uniform(a, *others) and a.dtype == jnp.float32


@recurrence_columns.register_kernel("cuda", name="pallas", when=_is_float32, opt_in=True)
def _pallas_recurrence(a: Array, b: Array) -> Array:
    from .gpu import recurrence

    return recurrence(a, b)


@recurrence_columns.register_jvp
def _(tangents: tuple[Array, Array], h: Array, a: Array, b: Array) -> Array:
    da, db = tangents
    return recurrence_columns(a, da * before(h) + db)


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
    db = _later(a, dh, _scan)
    return db * before(h), db


recurrence_columns_backward.register_kernel("cpu", name="single_pass", when=_is_uniform)(
    _cpu_kernel("recurrence_backward")
)


@recurrence_columns_backward.register_kernel("cuda", name="pallas", when=_is_float32, opt_in=True)
def _pallas_backward(a: Array, h: Array, dh: Array) -> tuple[Array, Array]:
    db = _later(a, dh, _pallas_recurrence)
    return db * before(h), db


recurrence_columns.register_interface(jd.interfaces.Cost, lambda a, b: 2 * a.size)
recurrence_columns_backward.register_interface(jd.interfaces.Cost, lambda a, h, dh: 3 * a.size)
recurrence_columns.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.FLOAT32)
