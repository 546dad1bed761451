"""Classification losses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jdispatch as jd

from .arguments import one_of, require_shape
from .dtypes import FLOAT, INTEGER, as_index, cast, category, require, widen
from .indexing import take

_NONE, _MEAN, _SUM = range(3)


def _reduce(losses: Array, count: Array | int, reduction: int) -> Array:
    if one_of("reduction", reduction, (_NONE, _MEAN, _SUM)) == _NONE:
        return losses
    return jnp.sum(losses) / (count if reduction == _MEAN else 1)


@jd.op(
    "aten::cross_entropy_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, "
    "SymInt ignore_index=-100, float label_smoothing=0.) -> Tensor",
    composite=True,
)
def cross_entropy_loss(
    x: Array, target: Array, weight: Any, reduction: int, ignore_index: int, smoothing: float
) -> Array:
    """`target` holds class numbers, or probabilities if it has the shape of `self`."""
    require("`self`", x.dtype, FLOAT)
    if not 0 <= smoothing <= 1:
        raise jd.ArgumentError(f"`label_smoothing` must be from 0 to 1, but is {smoothing}")
    axis, target = min(x.ndim - 1, 1), jnp.asarray(target)
    logits = jnp.moveaxis(widen(x), axis, -1)
    classes = logits.shape[-1]
    require_shape("weight", weight, [classes])
    weight = jnp.ones(classes, logits.dtype) if weight is None else cast(weight, logits.dtype)

    def against(probabilities: Array | float) -> Array:
        return -jnp.sum(jax.nn.log_softmax(logits) * probabilities * weight, -1)

    if target.shape == x.shape and (x.shape != (1,) or category(target.dtype) == FLOAT):
        require("a `target` of probabilities", target.dtype, FLOAT)
        probabilities = cast(jnp.moveaxis(target, axis, -1), logits.dtype)
        losses = against(probabilities * (1 - smoothing) + smoothing / classes)
        return cast(_reduce(losses, losses.size, reduction), x.dtype)

    require("a `target` of class numbers", target.dtype, INTEGER)
    target = as_index(target.reshape(()) if x.ndim == 1 and target.size == 1 else target)
    require_shape("target", target, logits.shape[:-1])
    counted = target != ignore_index
    labels = jnp.where(counted, target, 0)
    weights = jnp.where(counted, take(weight, labels), 0)
    losses = jd.ops.nn.cross_entropy(logits, labels) * weights
    if smoothing:
        losses = (1 - smoothing) * losses + against(smoothing / classes)
    return cast(_reduce(jnp.where(counted, losses, 0), jnp.sum(weights), reduction), x.dtype)
