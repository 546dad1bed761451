"""`nn::attention` with masks in short forms: few axes, a window or lengths."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from .definition import HEADS, attention
from .traced import with_rank

Array = jax.Array
# Queries that have a window are taken so many at a time, with just the keys that they can see.
_BLOCK = 128


@jd.op(
    f"nn::attention.few_axes({HEADS}, Real<...>? bias=None, Bool<...>? mask=None, *,"
    " float? scale=None, bool is_causal=False, Integer<*b>? query_seq_lengths=None,"
    " Integer<*b>? key_value_seq_lengths=None, int[2]? local_window_size=None)"
    " -> Float<*b t n h>",
    composite=True,
)
def _few_axes(
    query: Array, key: Array, value: Array, bias: Any, mask: Any, *, scale: float | None,
    is_causal: bool, query_seq_lengths: Any, key_value_seq_lengths: Any,
    local_window_size: Sequence[int] | None,
) -> Array:  # fmt: skip
    """`attention` with its masks in the short forms that `jax.nn.dot_product_attention` takes.

    `bias` and `mask` may have fewer than three axes, such as `[t, s]`.

    Keys from `key_value_seq_lengths` on are hidden, and queries from `query_seq_lengths` on give 0.
    With `local_window_size=(left, right)`, or one int for both, a query sees from `left` keys
    before its own position to `right` after it. In self-attention with no bias, mask or key
    lengths, time and memory then grow linearly with the length.
    """
    (t, _, _), s, masks = query.shape[-3:], key.shape[-3], [] if mask is None else [mask]
    if query_seq_lengths is not None:
        is_query = _is_before(query_seq_lengths, t)[..., None, None]
        query = jnp.where(is_query, query, 0)
        if bias is not None:  # Whatever it holds for the other queries must not spread.
            masks.append(is_query.swapaxes(-2, -3))
    if key_value_seq_lengths is not None:
        masks.append(_is_before(key_value_seq_lengths, s)[..., None, None, :])
    attend = functools.partial(attention, is_causal=is_causal)
    if local_window_size is not None:
        if len(local_window_size) != 2:
            raise jd.ArgumentError(
                "nn::attention: `local_window_size` must be one int or (left, right), not "
                f"{local_window_size}"
            )
        left, right = local_window_size
        right = min(right, 0) if is_causal else right
        is_long = isinstance(t, int) and t == s and t >= 2 * (_BLOCK + left + right)
        if is_long and min(left, right) >= 0 and bias is None and not masks:
            attend = functools.partial(_in_blocks, left=left, right=right)
        else:
            distance = jnp.arange(s)[None] - jnp.arange(t)[:, None]
            masks.append((distance >= -left) & (distance <= right))
    rank = query.ndim
    masks = [with_rank(jnp.asarray(x), rank) for x in masks]
    mask = functools.reduce(jnp.logical_and, masks) if masks else None
    bias = None if bias is None else with_rank(jnp.asarray(bias), 3)
    result = attend(query, key, value, bias, mask, scale=scale)
    return result if query_seq_lengths is None else jnp.where(is_query, result, 0)


def _is_before(lengths: Array, size: Any) -> Array:
    return with_rank(jnp.arange(size), lengths.ndim + 1) < lengths[..., None].astype(int)


def _in_blocks(
    query: Array, key: Array, value: Array, bias: None, mask: None, *, scale: float | None,
    left: int, right: int,
) -> Array:  # fmt: skip
    """Makes each block of queries a member of the batch. Every query sees its own key at least."""
    *batch, t, n, h = query.shape
    starts = jnp.arange(0, t, _BLOCK)[:, None]
    queries, keys = (
        starts + jnp.arange(_BLOCK)[None],
        starts + jnp.arange(-left, _BLOCK + right)[None],
    )
    distance = keys[:, None] - queries[..., None]
    visible = (distance >= -left) & (distance <= right) & ((keys >= 0) & (keys < t))[:, None]
    arrays = (
        jnp.take(x, jnp.clip(places, 0, t - 1), -3, mode="clip")
        for x, places in ((query, queries), (key, keys), (value, keys))
    )
    visible = with_rank(visible[:, None], query.ndim + 1)
    result = attention(*arrays, None, visible, scale=scale, is_causal=False)
    return result.reshape(*batch, queries.size, n, h)[..., :t, :, :]
