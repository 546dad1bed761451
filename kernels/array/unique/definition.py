"""`array::unique`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..shared.rows import (
    by_row,
    comparisons,
    cpu_kernel,
    flattened,
    has_rows,
    one_program,
    row_tasks,
    take,
)
from ..sorting.definition import sort_rows

Array = jax.Array


@jd.op("array::unique(Tensor x, int size, Scalar? fill_value=None) -> Tensor", composite=True)
@one_program("size")
def unique(x: Array, size: int, fill_value: Any = None) -> Array:
    """The `size` least distinct elements, as `jnp.unique`.

    If there are fewer, `fill_value` pads them, or else the least.
    """
    x = flattened(jnp.asarray(x))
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
    cpu_kernel("unique.cpu:unique", row_tasks(8))
)
unique_rows.register_interface(jd.interfaces.Cost, lambda x, _: comparisons(x.size, x.shape[-1]))
