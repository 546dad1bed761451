"""Routes of scatters and sums of gathered rows, and of `jax.experimental.sparse`'s products."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import GatherScatterMode

import jdispatch as jd

from ..shared.rows import FLOATS
from .definition import gather_dot, gather_scatter

Array = jax.Array


def _takes_rows(gather: Any) -> bool:
    """Whether an equation is `x[indices]`, for a vector of indices."""
    if gather is None or gather.primitive != "gather":
        return False
    x, indices = gather.operands
    numbers = jax.lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    takes_rows = tuple(gather.params["slice_sizes"]) == (1, *x.shape[1:])
    return takes_rows and gather.params["dimension_numbers"] == numbers and _is_column(indices)


def _is_column(indices: Any) -> bool:
    return bool(indices.ndim == 2 and indices.dtype in ("int32", "int64"))


def _one_for_each_row(factor: Any, count: int) -> Array | None:
    """A factor as a vector, if it is the same all along each row."""
    site = factor.producer
    if math.prod(factor.shape[1:]) > 1 and site and site.primitive == "broadcast_in_dim":
        axes, factor = site.params["broadcast_dimensions"], site.operands[0]
        if any(axis and size > 1 for axis, size in zip(axes, factor.shape)):
            return None
    elif math.prod(factor.shape[1:]) > 1:
        return None
    return jnp.broadcast_to(factor.array.ravel(), (count,))


def _gathered(terms: Any) -> tuple[Any, Array | None]:
    """The gather that `terms` come from, or `None`; and the weights of its rows, if any."""
    site = terms.producer
    if _takes_rows(site):
        return site, None
    if site and site.primitive == "mul":
        for rows, factor in (site.operands, site.operands[::-1]):
            is_alike = (rows.shape, rows.dtype, factor.dtype) == (terms.shape, *[terms.dtype] * 2)
            if is_alike and _takes_rows(rows.producer):
                weights = _one_for_each_row(factor, terms.shape[0])
                if weights is not None:
                    return rows.producer, weights
    return None, None


def _as_matrix(x: Array) -> Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def _table_and_rows(gather: Any) -> tuple[Array, Array]:
    """A matrix and indices that give what `gather` gives, if rows outside it read zeros."""
    x, rows = _as_matrix(gather.operands[0].array), gather.operands[1].array[:, 0]
    if gather.params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return x, jnp.clip(rows, 0, len(x) - 1)
    if (fill := gather.params["fill_value"]) == 0:
        return x, rows
    rows = jnp.where((rows >= 0) & (rows < len(x)), rows, len(x))
    return jnp.pad(x, ((0, 1), (0, 0)), constant_values=fill), rows


@jd.route(jax.lax.scatter_add_p, platform="cpu")
def _(
    base: Array,
    indices: Array,
    terms: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    site: Any,
    **_: Any,
) -> Any:
    numbers = jax.lax.ScatterDimensionNumbers(tuple(range(1, base.ndim)), (0,), (0,))
    adds_rows = dimension_numbers == numbers and terms.shape[1:] == base.shape[1:]
    if not (adds_rows and _is_column(indices) and base.dtype in FLOATS and base.size):
        return NotImplemented
    gather, weights = _gathered(site.operands[2])
    is_onto_zeros = site.operands[0].constant is not None and not site.operands[0].constant.any()
    # XLA adds a few rows to a large array in place.
    if gather is None or not (is_onto_zeros or len(terms) >= len(base)):
        return NotImplemented
    (x, sources), targets = _table_and_rows(gather), indices[:, 0]
    if mode == GatherScatterMode.CLIP:
        targets = jnp.clip(targets, 0, len(base) - 1)
    sums = gather_scatter(x, sources, targets, len(base), weights).reshape(base.shape)
    return sums if is_onto_zeros else base + sums


def _is_cheap_to_pad(gather: Any) -> bool:
    """Whether `_table_and_rows` copies no more than the gather does."""
    is_filled = gather.params["mode"] == GatherScatterMode.FILL_OR_DROP
    is_padded = is_filled and gather.params["fill_value"] != 0
    return not is_padded or gather.operands[0].shape[0] <= gather.results[0].shape[0]


@jd.route(jax.lax.gather_p, platform="cpu")
def _(*_operands: Array, site: Any, **_: Any) -> Any:
    """The dot products of two gathers' rows, as in the gradient of the edges' weights."""
    [rows] = site.results
    for product in rows.readers if rows.dtype in FLOATS and rows.ndim > 1 else ():
        total = product.results[0].sole_reader if product.primitive == "mul" else None
        if not (total and total.primitive == "reduce_sum" and product.operands[0] is rows):
            continue
        gathers = site, product.operands[1].producer
        is_alike = all((x.shape, x.dtype) == (rows.shape, rows.dtype) for x in product.operands)
        sums_rows = sorted(total.params["axes"]) == [*range(1, rows.ndim)]
        if is_alike and sums_rows and all(_takes_rows(x) and _is_cheap_to_pad(x) for x in gathers):
            (x, sources), (y, targets) = map(_table_and_rows, gathers)
            return {total.results[0]: gather_dot(x, y, sources, targets)}
    return NotImplemented


def _column(indices: Array, axis: int, size: int) -> Array:
    """The indices of a sparse matrix along one axis. Negative ones count from the end."""
    column = indices[:, axis]
    return jnp.where(column < 0, column + size, column)


def _is_matrix(indices: Array) -> bool:
    return _is_column(indices) and indices.shape[1] == 2


@jd.route("bcoo_dot_general", platform="cpu")
def _(
    data: Array,
    indices: Array,
    dense: Array,
    *,
    dimension_numbers: Any,
    lhs_spinfo: Any,
    site: Any,
    **_: Any,
) -> Any:
    (inner, dense_inner), (batch, _batch) = dimension_numbers
    is_uniform = data.dtype == dense.dtype == site.results[0].dtype and data.dtype in FLOATS
    if batch or len(inner) != 1 or data.ndim != 1 or not (_is_matrix(indices) and is_uniform):
        return NotImplemented
    shape, (inner,) = lhs_spinfo.shape, inner
    sources, targets = (_column(indices, axis, shape[axis]) for axis in (inner, 1 - inner))
    x = _as_matrix(jnp.moveaxis(dense, dense_inner[0], 0))
    return gather_scatter(x, sources, targets, shape[1 - inner], data).reshape(
        site.results[0].shape
    )


@jd.route("bcoo_dot_general_sampled", platform="cpu")
def _(a: Array, b: Array, indices: Array, *, dimension_numbers: Any, **_: Any) -> Any:
    (inner_a, inner_b), (batch, _batch) = dimension_numbers
    are_matrices = a.ndim == b.ndim == len(inner_a) + 1
    if batch or not (are_matrices and _is_matrix(indices) and a.dtype == b.dtype in FLOATS):
        return NotImplemented
    a, b = (
        _as_matrix(jnp.moveaxis(x, inner, range(1, x.ndim)))
        for x, inner in ((a, inner_a), (b, inner_b))
    )
    return gather_dot(a, b, _column(indices, 0, len(a)), _column(indices, 1, len(b)))
