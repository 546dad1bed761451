"""`array::top_k`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..shared.rows import (
    comparisons,
    converted,
    cpu_kernel,
    has_rows,
    is_convertible,
    one_program,
    resolve_axis,
    row_tasks,
    take,
)
from ..sorting.definition import scatter_rows

Array = jax.Array
Pair = tuple[Array, Array]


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
    cpu_kernel("top_k.cpu:top_k", row_tasks(2))
)


@top_k.register_kernel("cpu", name="converted", when=is_convertible)
def _(x: Array, k: int) -> Pair:
    _, indices = top_k(converted(x), k)
    return take(x, indices), indices


def _fits_a_block(x: Any, k: int) -> bool:
    return x.dtype == jnp.float32 and 0 < k <= 128 and has_rows(x)


@top_k.register_kernel("cuda", name="pallas", when=_fits_a_block, opt_in=True)
def _(x: Array, k: int) -> Pair:
    from .gpu import top_k_positions

    indices = top_k_positions(x, k)
    return take(x, indices), indices


@top_k.register_jvp
def _(tangents: tuple[Array], output: Pair, x: Array, k: int) -> tuple[Array, None]:
    return take(tangents[0], output[1]), None


@top_k.register_vjp
def _(cotangent: Pair, output: Pair, x: Array, k: int) -> tuple[Array]:
    return (scatter_rows(cotangent[0], output[1], x.shape[-1]),)


top_k.register_interface(jd.interfaces.Cost, lambda x, k: comparisons(x.size, k))


@jd.op(
    "array::top_k.along(Tensor x, int k, *, int axis) -> (Tensor values, Tensor indices)",
    composite=True,
)
@one_program("k", "axis")
def top_k_along(x: Array, k: int, *, axis: int) -> Pair:
    """`top_k` along `axis`. A call of `top_k` with that keyword comes here."""
    x, axis = resolve_axis("top_k", x, axis)
    values, indices = top_k(jnp.moveaxis(x, axis, -1), k)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)
