"""Row-sparse values, such as the gradient of an embedding table."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jdispatch.errors import ShapeError


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class SelectedRows:
    """An array of `height` rows that is zero except that row `rows[i]` holds `values[i]`.

    Repeated rows add up. Rows outside `range(height)` count for nothing, so they can pad `rows`
    to a fixed length.
    """

    rows: jax.Array
    values: jax.Array
    height: int

    def __init__(self, rows: jax.Array, values: jax.Array, height: int) -> None:
        rows, values, height = jnp.asarray(rows), jnp.asarray(values), operator.index(height)
        if rows.ndim != 1 or not jnp.issubdtype(rows.dtype, jnp.integer):
            raise ShapeError(
                f"SelectedRows: `rows` is {rows.dtype}{list(rows.shape)}, "
                "but must be a vector of integers"
            )
        if values.shape[:1] != rows.shape:
            raise ShapeError(
                f"SelectedRows: `values` has shape {list(values.shape)}, "
                f"but must have one entry for each of the {rows.size} rows"
            )
        if height < 0:
            raise ShapeError(f"SelectedRows: `height` is {height}, but can't be negative")
        vars(self).update(rows=rows, values=values, height=height)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return (self.height, *self.values.shape[1:])

    def add_to(self, dense: jax.Array) -> jax.Array:
        """`dense + self.to_dense()`, touching only the selected rows."""
        if dense.shape != self.shape:
            raise ShapeError(
                f"SelectedRows: can't add rows of a {list(self.shape)} array "
                f"to one of shape {list(dense.shape)}"
            )
        selected = jnp.asarray(dense).at[self.rows]
        return selected.add(self.values, mode="drop", wrap_negative_indices=False)

    def to_dense(self) -> jax.Array:
        """The whole array."""
        return self.add_to(jnp.zeros(self.shape, self.values.dtype))


def _flatten(value: SelectedRows) -> tuple[list[tuple[Any, Any]], int]:
    key = jax.tree_util.GetAttrKey
    return [(key("rows"), value.rows), (key("values"), value.values)], value.height


def _unflatten(height: int, leaves: Iterable[Any]) -> SelectedRows:
    # Transformations put stacked arrays and placeholders here, which the checks would refuse.
    value = object.__new__(SelectedRows)
    vars(value).update(zip(("rows", "values"), leaves), height=height)
    return value


jax.tree_util.register_pytree_with_keys(SelectedRows, _flatten, _unflatten)
