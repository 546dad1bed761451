"""Scaled dot-product attention, on `nn::attention`."""

import math

import jax
import jax.numpy as jnp
from jax import Array

import jdispatch as jd

from .dtypes import BOOL, FLOAT, cast, category, require, require_same, widen


def _with_batch(x: Array, batch: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, batch + x.shape[-2:])


def _repeat_heads(x: Array, heads: int) -> Array:
    return jnp.repeat(x, heads // x.shape[-3], -3)


def _with_dropout(
    query: Array, key: Array, value: Array, mask: Array | None, scale: float, p: float
) -> Array:
    """Dropout acts on the weights, which the fused kernels never hold."""
    logits = widen(query) @ widen(key).mT * scale
    if mask is not None:
        logits = jnp.where(mask, logits, -jnp.inf) if mask.dtype == bool else logits + widen(mask)
    weights = jd.ops.aten.dropout(jax.nn.softmax(logits), p, True)
    return cast(weights @ widen(value), query.dtype)


def _in_groups(x: Array, groups: int) -> Array:
    """With one more batch axis, for the groups of heads that share a head of the keys."""
    *batch, heads, length, width = x.shape
    groups = 1 if heads == 1 else groups
    return x.reshape(*batch, groups, heads // groups, length, width)


def _fused(
    query: Array, key: Array, value: Array, mask: Array | None, scale: float, is_causal: bool
) -> Array:
    # `nn::attention` wants one width for keys and values, and zeros change no product.
    width = max(query.shape[-1], value.shape[-1])
    heads = [
        jd.ops.aten.constant_pad_nd(x, [0, width - x.shape[-1]]) if x.shape[-1] != width else x
        for x in (query, key, value)
    ]
    t, s = query.shape[-2], key.shape[-2]
    # Many keys for each query come from a cache, which it would cost too much to transpose.
    if isinstance(t, int) and isinstance(s, int) and 0 < 4 * t <= s and key.shape[-3]:
        heads = [_in_groups(x, key.shape[-3]) for x in heads]
        mask = None if mask is None else _in_groups(mask, key.shape[-3])
    bias, mask = (None, mask) if mask is None or mask.dtype == bool else (mask, None)
    arrays = (x.swapaxes(-2, -3) for x in heads)
    out = jd.ops.nn.attention(*arrays, bias, mask, scale=scale, is_causal=is_causal)
    return out.swapaxes(-2, -3).reshape(*query.shape[:-1], width)[..., : value.shape[-1]]


@jd.op(
    "aten::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
    "Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, *, float? scale=None, "
    "bool enable_gqa=False) -> Tensor",
    composite=True,
)
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Array:
    """Over `[..., heads, length, width]`. A query that may see no key gives zeros."""
    require("`query`", query.dtype, FLOAT)
    require_same(query=query, key=key, value=value)
    shapes = [x.shape for x in (query, key, value)]
    rank = max(map(len, shapes))
    fits = min(map(len, shapes)) >= 2 + enable_gqa and query.shape[-1] == key.shape[-1]
    if not fits or (enable_gqa and any(query.shape[-3] % shape[-3] for shape in shapes)):
        raise jd.ShapeError(f"`query`, `key` and `value` don't fit each other: {shapes}")
    query, key, value = (
        jnp.expand_dims(x, range(max(rank, 3) - x.ndim)) for x in (query, key, value)
    )
    batch = jnp.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
    heads = query.shape[-3]
    if not enable_gqa:
        [heads] = jnp.broadcast_shapes(*(x.shape[-3:-2] for x in (query, key, value)))
    if dropout_p or key.shape[-3] != value.shape[-3]:
        key, value = _repeat_heads(key, heads), _repeat_heads(value, heads)
    query = _with_batch(query, (*batch, heads))
    key, value = (_with_batch(x, (*batch, x.shape[-3])) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1] or 1)

    if is_causal and (dropout_p or mask is not None):
        causal, is_causal = jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), False
        hidden = False if mask is None or mask.dtype == bool else -jnp.inf
        mask = causal if mask is None else jnp.where(causal, mask, hidden)
    sees_a_key = None
    if mask is not None:
        require("`attn_mask`", mask.dtype, BOOL, FLOAT)
        mask = jnp.expand_dims(mask, range(query.ndim - mask.ndim))
        is_bias = category(mask.dtype) == FLOAT
        sees_a_key = jnp.any(mask != -jnp.inf if is_bias else mask, -1, keepdims=True)
        if is_bias or dropout_p:  # Keep NaN out of the softmax and of its gradient.
            mask = jnp.where(sees_a_key, mask, 0 if is_bias else True)

    if dropout_p:
        out = _with_dropout(query, key, value, mask, scale, dropout_p)
    else:
        out = _fused(query, key, value, mask, scale, is_causal)
    out = out if sees_a_key is None else jnp.where(sees_a_key, out, 0)
    return out[0] if rank == 2 else out
