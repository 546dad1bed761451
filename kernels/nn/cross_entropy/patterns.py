"""Softmax cross-entropy with integer labels, as Optax writes it and as most write it by hand."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..shared.patterns import is_better_in_a_region
from .definition import cross_entropy

_EXAMPLE = jax.ShapeDtypeStruct((3, 7), jnp.float32), jax.ShapeDtypeStruct((3,), jnp.int32)


def _loss(logits: Any, labels: Any) -> Any:
    """As JAX indexes, a negative label counts from the end."""
    classes = logits.shape[-1]
    return cross_entropy(logits, jnp.where(labels < 0, labels.astype(int) + classes, labels))


def _log_likelihood(logits: Any, labels: Any) -> Any:
    return -_loss(logits, labels)


def _one_hot_likelihood(logits: Any, labels: Any) -> Any:
    """A label that names no class has a row of zeros."""
    is_class = (labels >= 0) & (labels.astype(int) < logits.shape[-1])
    return jnp.where(is_class, -cross_entropy(logits, labels), 0)


def _pattern(replacement: Callable[..., Any]) -> Any:
    def call(logits: Any, labels: Any, match: Any) -> Any:
        is_left = is_better_in_a_region(match.value("logits"), match.result)
        return NotImplemented if is_left else replacement(logits, labels)

    return cross_entropy.register_pattern(example=_EXAMPLE, replacement=call)


def _picked(x: Any, labels: Any) -> Any:
    return jnp.take_along_axis(x, labels[..., None], -1)


@_pattern(_loss)
def _of_optax(logits: Any, labels: Any) -> Any:
    return jax.nn.logsumexp(logits, -1) - _picked(logits, labels).take(0, -1)


@_pattern(_loss)
def _by_logsumexp(logits: Any, labels: Any) -> Any:
    return jax.nn.logsumexp(logits, -1) - _picked(logits, labels).squeeze(-1)


@_pattern(_log_likelihood)
def _by_log_softmax(logits: Any, labels: Any) -> Any:
    return _picked(jax.nn.log_softmax(logits), labels).squeeze(-1)


@_pattern(_one_hot_likelihood)
def _by_one_hot(logits: Any, labels: Any) -> Any:
    one_hot = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    return (one_hot * jax.nn.log_softmax(logits)).sum(-1)
