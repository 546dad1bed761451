"""`median` and `top_k`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ._rows import (
    FLOATS,
    comparisons,
    converted,
    cpu_kernel,
    has_rows,
    is_convertible,
    one_program,
    resolve_axis,
    row_tasks,
    rows_of_at_least,
    take,
)
from .sorting import argsort_rows, scatter_rows, sort_rows

Array = jax.Array
Pair = tuple[Array, Array]


@jd.op("array::median(Tensor x, int? axis=-1) -> Tensor", composite=True)
@one_program("axis")
def median(x: Array, axis: int | None = -1) -> Array:
    """The middle element along `axis`, or the mean of the middle two, as `jnp.median`."""
    x, axis = resolve_axis("median", jnp.asarray(x), axis)
    if not x.shape[axis]:
        raise jd.ShapeError(f"array::median: axis {axis} of {x.shape} is empty and has no median")
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)
    return median_rows(jnp.moveaxis(x, axis, -1))[0]


@jd.op(
    "array::median_rows(Float<*b n> x) -> (Float<*b> median, Int32<*b 2> positions)",
    traits=[jd.traits.Batched],
)
def median_rows(x: Array) -> Pair:
    """`median` of each row, and where its middle two stand: at `n` if the row holds a NaN."""
    n = x.shape[-1]
    order = argsort_rows(x).astype(jnp.int32)
    middle = jnp.stack([order[..., (n - 1) // 2], order[..., n // 2]], -1)
    has_nan = jnp.isnan(x).any(-1, keepdims=True)
    values = sort_rows(x)
    mean = (values[..., (n - 1) // 2] + values[..., n // 2]) * 0.5
    return jnp.where(has_nan[..., 0], jnp.nan, mean), jnp.where(has_nan, n, middle)


median_rows.register_kernel("cpu", name="bisection", when=rows_of_at_least(5))(
    cpu_kernel("_selection_numba:median", row_tasks(4), dtypes=FLOATS)
)


@median_rows.register_jvp
def _(tangents: tuple[Array], output: Pair, x: Array) -> tuple[Array, None]:
    middle = jnp.take_along_axis(tangents[0], output[1], -1, mode="fill", fill_value=0)
    return middle.sum(-1) * 0.5, None


@median_rows.register_vjp
def _(cotangent: Pair, output: Pair, x: Array) -> tuple[Array]:
    halves = jnp.stack([0.5 * cotangent[0]] * 2, -1)
    return (scatter_rows(halves, output[1], x.shape[-1]),)


median_rows.register_interface(jd.interfaces.Cost, lambda x: 2 * x.size)


@jd.op(
    "array::top_k(Tensor<*b n> x, int k) -> (Tensor<*b k> values, Int32<*b k> indices)",
    traits=[jd.traits.Batched],
)
def top_k(x: Array, k: int) -> Pair:
    """The `k` greatest of each row and their positions, greatest first, as `lax.top_k`."""
    if not 0 <= k <= x.shape[-1]:
        raise jd.ShapeError(f"array::top_k: `k` is {k}, but a row of `x` has {x.shape[-1]}")
    if jnp.iscomplexobj(x):
        raise jd.ArgumentError(f"array::top_k: `x` is {x.dtype}, which has no order")
    values, indices = jax.lax.top_k(x, k)
    return values, indices


def _is_worth_a_threshold(x: Any, k: int) -> bool:
    return k > 0 and has_rows(x) and x.shape[-1] >= 32


top_k.register_kernel("cpu", name="threshold", when=_is_worth_a_threshold)(
    cpu_kernel("_selection_numba:top_k", row_tasks(2))
)


@top_k.register_kernel("cpu", name="converted", when=is_convertible)
def _(x: Array, k: int) -> Pair:
    _, indices = top_k(converted(x), k)
    return take(x, indices), indices


def _fits_a_block(x: Any, k: int) -> bool:
    return x.dtype == jnp.float32 and 0 < k <= 128 and has_rows(x)


@top_k.register_kernel("cuda", name="pallas", when=_fits_a_block, opt_in=True)
def _(x: Array, k: int) -> Pair:
    from ._pallas import top_k_positions

    indices = top_k_positions(x, k)
    return take(x, indices), indices


@top_k.register_jvp
def _(tangents: tuple[Array], output: Pair, x: Array, k: int) -> tuple[Array, None]:
    return take(tangents[0], output[1]), None


@top_k.register_vjp
def _(cotangent: Pair, output: Pair, x: Array, k: int) -> tuple[Array]:
    return (scatter_rows(cotangent[0], output[1], x.shape[-1]),)


top_k.register_interface(jd.interfaces.Cost, lambda x, k: comparisons(x.size, k))
