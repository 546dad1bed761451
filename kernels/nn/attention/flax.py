"""`nn::attention` in the form that Flax's attention modules take as their `attention_fn`."""

from typing import Any

import jax
import jax.numpy as jnp

from .definition import attention

Array = jax.Array


def flax_attention(
    query: Array, key: Array, value: Array, bias: Array | None = None, mask: Array | None = None,
    broadcast_dropout: bool = True, dropout_rng: Array | None = None, dropout_rate: float = 0.0,
    deterministic: bool = False, dtype: Any = None, precision: Any = None, module: Any = None,
    force_fp32_for_softmax: bool = False, qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None, is_causal: bool = False,
) -> Array:  # fmt: skip
    """Stands in for `dot_product_attention` of `flax.linen` and of `flax.nnx`.

    The kernels never hold all the attention weights. So a call that drops some out, sows them or
    has products of its own goes to Flax's function, and gives what that gives.
    """
    drops = dropout_rate > 0 and not deterministic
    has_einsums = qk_attn_weights_einsum or attn_weights_value_einsum
    if not (drops or has_einsums or module is not None or value.shape != key.shape):
        dtype = dtype or jnp.result_type(query, key, value, float)
        arrays = (x.astype(dtype) for x in (query, key, value))
        mask = None if mask is None else mask.astype(bool)
        with jax.default_matmul_precision(_name_of(precision)):
            return attention(*arrays, bias, mask, scale=None, is_causal=is_causal)

    from flax import linen, nnx

    given = query, key, value, bias, mask, broadcast_dropout, dropout_rng, dropout_rate
    given += deterministic, dtype, precision, module  # type: ignore[assignment]
    if is_causal or isinstance(module, nnx.Module) or query.shape[-2] != key.shape[-2]:
        return nnx.dot_product_attention(*given, is_causal=is_causal)
    return linen.dot_product_attention(
        *given, force_fp32_for_softmax, None, qk_attn_weights_einsum, attn_weights_value_einsum
    )


def _name_of(precision: Any) -> Any:
    """The setting that asks for `precision`, or for the higher of a pair."""
    if precision is None:
        return jax.default_matmul_precision.value
    if isinstance(precision, jax.lax.DotAlgorithmPreset):
        return precision.name
    levels = map(jax.lax.Precision, precision if isinstance(precision, tuple) else [precision])
    return max(levels, key=lambda level: level.value).name.lower()
