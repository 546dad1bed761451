"""Rows looked up in a table, one by one or pooled in bags."""

import jax
import jax.numpy as jnp
from jax import Array, lax

import jdispatch as jd

from .arguments import one_of, require_rank
from .dtypes import INTEGER, cast, require, result_type, widen
from .indexing import NO_WRAP, take


def _frequencies(indices: Array, rows: int) -> Array:
    """How often each row is looked up, and 1 for never."""
    return jnp.maximum(jd.ops.array.bincount(indices.ravel(), rows), 1)


@jax.custom_jvp
def _scale_gradient(x: Array, factor: Array) -> Array:
    return x


_scale_gradient.defjvps(lambda dx, out, x, factor: cast(widen(dx) * factor, dx.dtype), None)


def _by_frequency(weight: Array, indices: Array) -> Array:
    """`weight`, with each row's gradient divided by how often it is looked up."""
    counts = cast(_frequencies(indices, weight.shape[0]), widen(weight).dtype)
    return _scale_gradient(weight, 1 / counts[:, None])


@jd.op(
    "aten::embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
    "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor"
)
def embedding(
    weight: Array, indices: Array, padding: int, by_frequency: bool, sparse: bool
) -> Array:
    require_rank("weight", weight, 2)
    rows = take(_by_frequency(weight, indices) if by_frequency else weight, indices)
    if padding < 0:
        return rows
    return jnp.where(indices[..., None] == padding, lax.stop_gradient(rows), rows)


@jd.op(
    "aten::embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, "
    "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor"
)
def embedding_backward(
    grad: Array, indices: Array, rows: int, padding: int, by_frequency: bool
) -> Array:
    require("`indices`", indices.dtype, INTEGER)
    terms = widen(grad).reshape(indices.size, grad.shape[-1])
    where = jnp.where(indices == padding, -1, indices).ravel()
    total = jnp.zeros((rows, grad.shape[-1]), terms.dtype).at[where].add(terms, **NO_WRAP)
    if by_frequency:
        total /= cast(_frequencies(indices, rows), total.dtype)[:, None]
    return cast(total, grad.dtype)


_MODES = ("sum", "mean", "max")


def _winners(weight: Array, indices: Array, bags: Array, maxima: Array) -> Array:
    """For each bag and column, the first of its rows that holds the maximum."""
    turns = jnp.where(
        take(weight, indices) == take(maxima, bags), jnp.arange(indices.size)[:, None], indices.size
    )
    first = jnp.full(maxima.shape, indices.size, turns.dtype).at[bags].min(turns, **NO_WRAP)
    return jnp.append(indices, jnp.zeros(1, indices.dtype))[first]


@jd.op_family(
    "aten::_embedding_bag{suffix}(Tensor weight, Tensor indices, Tensor offsets, "
    "bool scale_grad_by_freq=False, int mode=0, bool sparse=False, "
    "Tensor? per_sample_weights=None, bool include_last_offset=False, int padding_idx=-1)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    suffix=["", "_forward_only"],
)
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Array | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Array, Array, Array, Array]:
    """The pooled bags, each index's bag, each bag's size, and in "max" mode the winning rows."""
    require_rank("indices", indices, 1)
    require_rank("offsets", offsets, 1)
    dtype = result_type(indices, offsets)
    indices, offsets = cast(indices, dtype), cast(offsets, dtype)
    pooled = jd.ops.nn.embedding_bag(
        indices,
        _by_frequency(weight, indices) if by_frequency else weight,
        offsets,
        mode=_MODES[one_of("mode", mode, range(3))],
        per_sample_weights=scales,
        include_last_offset=include_last_offset,
        padding_idx=None if padding < 0 else padding,
    )
    positions = jnp.arange(indices.size, dtype=dtype)
    bags = cast(jd.ops.array.searchsorted(offsets, positions, side="right") - 1, dtype)
    members = jnp.where(indices == padding, -1, bags)
    sizes = jnp.zeros(pooled.shape[0], dtype).at[members].add(1, **NO_WRAP)
    if _MODES[mode] != "max":
        return pooled, bags, sizes, sizes
    return pooled, bags, sizes, _winners(weight, indices, members, pooled)
