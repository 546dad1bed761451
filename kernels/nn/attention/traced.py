"""Kernels of `nn::attention` that JAX traces: whole, in blocks of queries, and through cuDNN."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array

# As in `jax.nn`. It is finite, so a query that sees no key gets equal weights and not NaN.
MASKED_LOGIT = -0.7 * float(np.finfo(np.float32).max)
BLOCK = 64


def whole(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    *,
    scale: float | None,
    is_causal: bool,
    first: Any = 0,
) -> Array:
    """Holds all the logits at once. `first` is the position of the first query."""
    (*batch, t, n, h), (s, k) = query.shape, key.shape[-3:-1]
    dtype = jnp.result_type(query, key, value)
    wide = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    groups = query.astype(dtype).reshape(*batch, t, k, n // k, h)
    logits = jnp.einsum(
        "...tkgh,...skh->...kgts", groups, key.astype(dtype), preferred_element_type=wide
    ).reshape(*batch, n, t, s)
    logits *= jnp.maximum(h, 1) ** -0.5 if scale is None else scale
    if bias is not None:
        logits += with_rank(bias, logits.ndim).astype(wide)
    if is_causal:
        is_past = jnp.arange(s)[None, :] <= first + jnp.arange(t)[:, None]
        mask = is_past if mask is None else mask & with_rank(is_past, mask.ndim)
    if mask is not None:
        logits = jnp.where(with_rank(mask, logits.ndim), logits, MASKED_LOGIT)
    weights = jax.nn.softmax(logits).astype(dtype).reshape(*batch, k, n // k, t, s)
    return jnp.einsum("...kgts,...skh->...tkgh", weights, value.astype(dtype)).reshape(query.shape)


def with_rank(x: Array, rank: int) -> Array:
    """`x` with axes of size 1 in front, up to `rank` axes."""
    return jnp.expand_dims(x, range(rank - x.ndim))


def blocked(
    query: Array, key: Array, value: Array, bias: Array | None, mask: Array | None, **options: Any
) -> Array:
    """Holds the logits of `BLOCK` queries at a time, in the backward pass too."""
    t = query.shape[-3]

    @jax.checkpoint
    def attend(first: Array) -> Array:
        def rows(x: Any, axis: int) -> Any:
            is_shared = x is None or x.shape[axis] == 1
            return x if is_shared else jax.lax.dynamic_slice_in_dim(x, first, BLOCK, axis)

        arrays = rows(query, -3), key, value, rows(bias, -2), rows(mask, -2)
        return whole(*arrays, **options, first=first)

    def step(out: Array, first: Array) -> tuple[Array, None]:
        return jax.lax.dynamic_update_slice_in_dim(out, attend(first), first, -3), None

    # The last block overlaps the one before it.
    firsts = jnp.minimum(jnp.arange(0, t, BLOCK), t - BLOCK)
    return jax.lax.scan(step, jnp.zeros_like(query, jnp.result_type(query, key, value)), firsts)[0]


def cudnn(
    query: Array, key: Array, value: Array, bias: Array | None, mask: None, **options: Any
) -> Array:
    """cuDNN's flash attention, which has one batch axis."""
    batch = query.shape[:-3]

    def flat(x: Array) -> Array:
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    if bias is not None:
        batch = batch if math.prod(bias.shape[:-3]) > 1 else ()
        sizes = bias.shape[-3], query.shape[-3], key.shape[-3]
        bias = flat(jnp.broadcast_to(bias if batch else flat(bias)[0], (*batch, *sizes)))
    arrays = flat(query), flat(key), flat(value), bias
    out = jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")
    return out.reshape(query.shape)


def backward_of(forward: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    """The kernel of `nn::attention_backward` that differentiates a forward one."""

    def backward(
        grad: Array,
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None,
        mask: Array | None,
        *,
        bias_keys: int,
        **options: Any,
    ) -> tuple[Array, ...]:
        dtype = jnp.result_type(grad, query, key, value)
        *batch, t, n, _ = query.shape
        key, value = (jnp.repeat(x, n // x.shape[-2], -2) for x in (key, value))
        # The gradient of zeros that are added to the logits is that of the logits.
        zeros = jnp.zeros_like(query, dtype, (*batch, n, t, 0))
        zeros = jnp.pad(zeros, [(0, 0)] * (query.ndim - 1) + [(0, bias_keys)])

        def attend(query: Array, key: Array, value: Array, zeros: Array) -> Array:
            shift = bias
            if bias_keys and bias is not None:
                shift = with_rank(bias, zeros.ndim) + zeros
            return forward(query, key, value, shift, mask, **options)

        arrays = (x.astype(dtype) for x in (query, key, value))
        return jax.vjp(attend, *arrays, zeros)[1](grad.astype(dtype))

    return backward
