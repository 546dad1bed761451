"""`array::sort`, `argsort`, `lexsort` and `partition`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd
from jdispatch.simd import task_count

from ..shared.rows import (
    FLOATS,
    by_row,
    comparisons,
    converted,
    cpu_kernel,
    has_rows,
    is_convertible,
    many_rows_of_at_most,
    one_program,
    part_tasks,
    resolve_axis,
    row_tasks,
    rows_of_at_least,
    take,
)

Array = jax.Array
_WORTH_SPLITTING = 1 << 14


@jd.op(
    "array::sort(Tensor x, int? axis=-1, bool descending=False, *, bool stable=True) -> Tensor",
    composite=True,
)
@one_program("axis", "descending", "stable")
def sort(
    x: Array, axis: int | None = -1, descending: bool = False, *, stable: bool = True
) -> Array:
    """The elements in order along `axis`, with NaN as the greatest, as `jnp.sort`.

    The sort is stable whatever `stable` says.
    """
    x, axis = resolve_axis("sort", jnp.asarray(x), axis)
    rows = sort_rows(jnp.moveaxis(x, axis, -1))
    return jnp.moveaxis(jnp.flip(rows, -1) if descending else rows, -1, axis)


@jd.op("array::sort_rows(Tensor<*b n> x) -> Tensor<*b n>", traits=[jd.traits.Batched])
def sort_rows(x: Array) -> Array:
    """`sort` along the last axis, ascending."""
    return jnp.sort(x)


# XLA calls a comparison function for each pair; a network compares a vector of pairs at once.
sort_rows.register_kernel("cpu", name="network", when=rows_of_at_least(4))(
    cpu_kernel("sorting.cpu:sort", part_tasks(8, _WORTH_SPLITTING))
)
sort_rows.register_kernel("cpu", name="all_pairs", when=many_rows_of_at_most(28))(
    cpu_kernel("sorting.cpu:sort_short", row_tasks(8))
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
    cpu_kernel("sorting.cpu:scatter", _scatter_tasks, dtypes=FLOATS)
)
scatter_rows.register_interface(jd.interfaces.Cost, lambda values, *_: values.size)


@jd.op(
    "array::argsort(Tensor x, int? axis=-1, bool descending=False, *, bool stable=True,"
    " ScalarType? dtype=None) -> Tensor",
    composite=True,
)
@one_program("axis", "descending", "stable", "dtype")
def argsort(
    x: Array,
    axis: int | None = -1,
    descending: bool = False,
    *,
    stable: bool = True,
    dtype: Any = None,
) -> Array:
    """The positions that sort `x` along `axis`, as `jnp.argsort`, in the integer type `dtype`.

    Ties keep their order whatever `stable` says.
    """
    x, axis = resolve_axis("argsort", jnp.asarray(x), axis)
    if dtype is not None and not (dtype.kind in "iu" and jnp.iinfo(dtype).max >= x.shape[axis] - 1):
        text = f"`dtype` is {dtype}, which can't hold the positions of {x.shape[axis]} elements"
        raise jd.ArgumentError(f"array::argsort: {text}")
    order = jnp.moveaxis(argsort_rows(jnp.moveaxis(x, axis, -1), descending), -1, axis)
    return order if dtype is None else order.astype(dtype)


@jd.op(
    "array::argsort_rows(Tensor<*b n> x, bool descending=False) -> Int<*b n>",
    traits=[jd.traits.Batched],
)
def argsort_rows(x: Array, descending: bool = False) -> Array:
    """`argsort` along the last axis."""
    return jnp.argsort(x, descending=descending)


argsort_rows.register_kernel("cpu", name="network", when=rows_of_at_least(4))(
    cpu_kernel("sorting.cpu:argsort", part_tasks(16, _WORTH_SPLITTING))
)
argsort_rows.register_kernel("cpu", name="all_pairs", when=many_rows_of_at_most(48))(
    cpu_kernel("sorting.cpu:argsort_short", row_tasks(8))
)


@argsort_rows.register_kernel("cpu", name="converted", when=is_convertible)
def _(x: Array, descending: bool) -> Array:
    return argsort_rows(converted(x), descending)


@jd.op("array::lexsort(Tensor[] keys, int axis=-1) -> Tensor", composite=True)
@one_program("axis")
def lexsort(keys: list[Array], axis: int = -1) -> Array:
    """The positions that sort by the last of `keys`, ties by the one before, as `jnp.lexsort`."""
    if len(shapes := {jnp.shape(key) for key in keys}) != 1:
        raise jd.ShapeError(f"array::lexsort: `keys` must have one shape, not {sorted(shapes)}")
    _, axis = resolve_axis("lexsort", keys[0], axis)
    first, *others = (jnp.moveaxis(key, axis, -1) for key in keys)
    order = argsort_rows(first)
    for key in others:
        order = take(order, argsort_rows(take(key, order)))
    return jnp.moveaxis(order, -1, axis)


@jd.op("array::partition(Tensor x, int kth, int axis=-1) -> Tensor", composite=True)
@one_program("kth", "axis")
def partition(x: Array, kth: int, axis: int = -1) -> Array:
    """`x` with element `kth` in its sorted place, none greater before it and none less after it.

    The order on each side is that of `jnp.partition`, but NaN counts as the greatest, as in NumPy.
    """
    x, axis = resolve_axis("partition", jnp.asarray(x), axis)
    n = x.shape[axis]
    if not -n <= kth < n:
        raise jd.ShapeError(f"array::partition: `kth` is {kth}, but the axis has {n} elements")
    lesser, greater = jnp.split(sort(x, axis), [kth % n + 1], axis)
    return jnp.concatenate([lesser, jnp.flip(greater, axis)], axis)


@jd.op(
    "array::ends_rows(Real<*b n> x, int least, int size) -> Real<*b size>",
    traits=[jd.traits.Batched],
)
def ends_rows(x: Array, least: int, size: int) -> Array:
    """The `least` least of each row, rising, and then its greatest, falling, up to `size` in all.

    The order is that of `lax.top_k`, in which -NaN is the least and -0.0 is less than 0.0.
    """
    if not 0 <= least <= size <= x.shape[-1]:
        text = f"`least` is {least} and `size` is {size}, but a row of `x` has {x.shape[-1]}"
        raise jd.ShapeError(f"array::ends_rows: {text}")
    reverse = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    lesser, greater = jax.lax.top_k(reverse(x), least)[0], jax.lax.top_k(x, size - least)[0]
    return jnp.concatenate([reverse(lesser), greater], -1)


ends_rows.register_kernel("cpu", name="network", when=rows_of_at_least(4))(
    cpu_kernel("sorting.cpu:ends", part_tasks(8, _WORTH_SPLITTING))
)

for _operator in (sort_rows, argsort_rows, ends_rows):
    _operator.register_interface(jd.interfaces.Cost, lambda x, *_: comparisons(x.size, x.shape[-1]))
