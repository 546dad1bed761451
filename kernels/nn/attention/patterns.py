"""Attention as `jax.nn`, Flax and Equinox write it, and as most write it by hand.

Code that scales the queries first needs no form of its own: the scaled ones are the argument.
"""

import functools
import inspect
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .definition import attention

_SHAPES = {
    "query": (2, 5, 3, 4),
    "key": (2, 7, 3, 4),
    "value": (2, 7, 3, 4),
    "bias": (2, 3, 5, 7),
    "mask": (2, 3, 5, 7),
}


def _written_out(
    query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, **numbers: float
) -> jax.Array:
    logits = jnp.einsum("btnh,bsnh->bnts", query, key)
    logits = logits * numbers["scale"] if "scale" in numbers else logits
    logits = logits / numbers["divisor"] if "divisor" in numbers else logits
    logits = logits if bias is None else logits + bias
    logits = logits if mask is None else jnp.where(mask, logits, numbers["fill"])
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits), value)


def _as_one_call(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: float = 1.0,
    divisor: float = 1.0,
    fill: float = -np.inf,
    match: Any,
) -> Any:
    # The fill must leave a hidden key no weight, however low the bias of the others is.
    lowest = -1e9 if bias is None else jnp.finfo(query.dtype).min / 2
    if not fill <= lowest or divisor == 0 or query.shape[1] * key.shape[1] < 2 * key.shape[3]:
        return NotImplemented
    known = None if mask is None else match.constant("mask")
    is_causal = known is not None and bool(
        (known == np.tri(query.shape[1], key.shape[1], dtype=bool)).all()
    )
    mask = None if is_causal else mask
    result = attention(query, key, value, bias, mask, scale=scale / divisor, is_causal=is_causal)
    if mask is not None and fill == -np.inf:
        result = jnp.where(mask.any(-1).swapaxes(1, 2)[..., None], result, jnp.nan)
    return result


for _scale, _bias, _mask in itertools.product(
    ([], ["scale"], ["divisor"]), ([], ["bias"]), ([], ["mask"])
):
    _tensors = ["query", "key", "value", *_bias, *_mask]
    _form: Any = functools.partial(_written_out)
    _form.__signature__ = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            for name in (*_tensors, *_scale, *["fill"] * len(_mask))
        ]
    )
    _example = [
        jax.ShapeDtypeStruct(_SHAPES[name], bool if name == "mask" else np.float32)
        for name in _tensors
    ]
    attention.register_pattern(_form, example=_example, replacement=_as_one_call)
