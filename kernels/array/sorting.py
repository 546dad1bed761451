"""`sort`, `argsort` and `unique`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd
from jdispatch.simd import task_count

from ._rows import (
    FLOATS,
    by_row,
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

Array = jax.Array


@jd.op("array::sort(Tensor x, int? axis=-1, bool descending=False) -> Tensor", composite=True)
@one_program("axis", "descending")
def sort(x: Array, axis: int | None = -1, descending: bool = False) -> Array:
    """The elements in order along `axis`, with NaN as the greatest, as `jnp.sort`."""
    x, axis = resolve_axis("sort", jnp.asarray(x), axis)
    rows = sort_rows(jnp.moveaxis(x, axis, -1))
    return jnp.moveaxis(jnp.flip(rows, -1) if descending else rows, -1, axis)


@jd.op("array::sort_rows(Tensor<*b n> x) -> Tensor<*b n>", traits=[jd.traits.Batched])
def sort_rows(x: Array) -> Array:
    """`sort` along the last axis, ascending."""
    return jnp.sort(x)


# XLA calls a comparison function for each pair; a network compares a vector of pairs at once.
sort_rows.register_kernel("cpu", name="network", when=rows_of_at_least(4))(
    cpu_kernel("_sorting_numba:sort", row_tasks(8))
)


@sort_rows.register_kernel("cpu", name="converted", when=is_convertible)
def _(x: Array) -> Array:
    return take(x, argsort_rows(x))


@sort_rows.register_jvp
def _(tangents: tuple[Array], output: Array, x: Array) -> Array:
    return take(tangents[0], argsort_rows(x))


@sort_rows.register_vjp
def _(cotangent: Array, output: Array, x: Array) -> tuple[Array]:
    return (scatter_rows(cotangent, argsort_rows(x), x.shape[-1]),)


@jd.op(
    "array::scatter_rows(Inexact<*b k> values, Int<*b k> positions, int n) -> Inexact<*b n>",
    traits=[jd.traits.Batched, jd.traits.Linear(("values",))],
)
def scatter_rows(values: Array, positions: Array, n: int) -> Array:
    """Rows of zeros plus `values` at `positions`, which are dropped unless in `range(n)`.

    It is the gradient of every operator that picks elements from a row.
    """

    def scatter(values: Array, positions: Array) -> Array:
        zeros = jnp.zeros(n, values.dtype)
        return zeros.at[positions].add(values, mode="drop", wrap_negative_indices=False)

    return by_row(scatter, values, positions)


def _scatter_tasks(values: Any, positions: Any, n: int) -> int:
    rows = values.shape[0]
    return task_count(rows * n + 2 * values.size, rows)


# XLA fills the whole result and then scatters on one thread; here a row is still in the cache.
scatter_rows.register_kernel("cpu", name="by_row", when=has_rows)(
    cpu_kernel("_sorting_numba:scatter", _scatter_tasks, dtypes=FLOATS)
)
scatter_rows.register_interface(jd.interfaces.Cost, lambda values, *_: values.size)


@jd.op("array::argsort(Tensor x, int? axis=-1, bool descending=False) -> Tensor", composite=True)
@one_program("axis", "descending")
def argsort(x: Array, axis: int | None = -1, descending: bool = False) -> Array:
    """The positions that sort `x` along `axis`, ties in their own order, as `jnp.argsort`."""
    x, axis = resolve_axis("argsort", jnp.asarray(x), axis)
    return jnp.moveaxis(argsort_rows(jnp.moveaxis(x, axis, -1), descending), -1, axis)


@jd.op(
    "array::argsort_rows(Tensor<*b n> x, bool descending=False) -> Int<*b n>",
    traits=[jd.traits.Batched],
)
def argsort_rows(x: Array, descending: bool = False) -> Array:
    """`argsort` along the last axis."""
    return jnp.argsort(x, descending=descending)


argsort_rows.register_kernel("cpu", name="network", when=rows_of_at_least(4))(
    cpu_kernel("_sorting_numba:argsort", row_tasks(16))
)


@argsort_rows.register_kernel("cpu", name="converted", when=is_convertible)
def _(x: Array, descending: bool) -> Array:
    return argsort_rows(converted(x), descending)


@jd.op("array::unique(Tensor x, int size, Scalar? fill_value=None) -> Tensor", composite=True)
@one_program("size")
def unique(x: Array, size: int, fill_value: Any = None) -> Array:
    """The `size` least distinct elements, as `jnp.unique`.

    If there are fewer, `fill_value` pads them, or else the least.
    """
    x = jnp.ravel(x)
    if size < 0:
        raise jd.ArgumentError(f"array::unique: `size` is {size}, but it can't be negative")
    fill = None if fill_value is None else jnp.asarray(fill_value).astype(x.dtype)
    if not x.size:
        if size and fill is None:
            raise jd.ArgumentError("array::unique: `x` is empty, so give a `fill_value`")
        return x if fill is None else jnp.full(size, fill)
    values, count = unique_rows(x, size)
    return values if fill is None else jnp.where(jnp.arange(size) < count, values, fill)


@jd.op(
    "array::unique_rows(Tensor<*b n> x, int size) -> (Tensor<*b size> values, Int32<*b> count)",
    traits=[jd.traits.Batched],
)
def unique_rows(x: Array, size: int) -> tuple[Array, Array]:
    """`unique` of each row, padded with its least element, and how many are not padding."""
    x = sort_rows(x)
    later, earlier = x[..., 1:], x[..., :-1]
    differs = (later != earlier) & ~(jnp.isnan(later) & jnp.isnan(earlier))
    is_first = jnp.concatenate([jnp.ones_like(x[..., :1], bool), differs], -1)
    firsts = by_row(lambda row: jnp.nonzero(row, size=size)[0], is_first)
    return take(x, firsts), jnp.minimum(is_first.sum(-1, dtype=jnp.int32), size)


unique_rows.register_kernel("cpu", name="hashed", when=lambda x, size: size > 0 and has_rows(x))(
    cpu_kernel("_sorting_numba:unique", row_tasks(8))
)

for _operator in (sort_rows, argsort_rows, unique_rows):
    _operator.register_interface(jd.interfaces.Cost, lambda x, *_: comparisons(x.size, x.shape[-1]))
