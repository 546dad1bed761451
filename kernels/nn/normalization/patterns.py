"""Layer and RMS norms as Flax and Equinox write them, and as most write them by hand."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..shared.patterns import is_better_in_a_region
from .definition import layer_norm, rms_norm

Moments = Callable[[Any], tuple[Any, Any]]
"""Gives what is to be divided, and its mean square."""


# Their gradients match too only if they take their steps in the same order as the program.
def _of_flax(x: Any) -> tuple[Any, Any]:
    squares = jnp.square(x)
    mean, square = x.mean(), squares.mean()
    variance = jnp.maximum(0.0, square - jnp.square(mean))
    return x - mean, variance


def _of_equinox(x: Any) -> tuple[Any, Any]:
    mean, variance = x.mean(), jnp.maximum(0.0, x.var())
    return x - mean, variance


def _by_var(x: Any) -> tuple[Any, Any]:
    mean, variance = x.mean(), x.var()
    return x - mean, variance


def _by_mean(x: Any) -> tuple[Any, Any]:
    return _uncentered(x - x.mean())


def _uncentered(x: Any) -> tuple[Any, Any]:
    return x, jnp.square(x).mean()


def _forms(moments: Moments, has_bias: bool) -> list[Callable[..., Any]]:
    def parts(x: Any, eps: float) -> tuple[Any, Any]:
        centered, square = moments(x)
        return centered, square + eps

    def times(x: Any, eps: float) -> Any:
        centered, square = parts(x, eps)
        return centered * jax.lax.rsqrt(square)

    def over(x: Any, eps: float) -> Any:
        centered, square = parts(x, eps)
        return centered / jnp.sqrt(square)

    def factors_first(x: Any, weight: Any, eps: float) -> Any:
        centered, square = parts(x, eps)
        return centered * (jax.lax.rsqrt(square) * weight)

    def weight_first(x: Any, weight: Any, eps: float) -> Any:
        centered, square = parts(x, eps)
        return weight * centered / jnp.sqrt(square)

    def weighted(form: Any) -> Any:
        return lambda x, weight, eps: form(x, eps) * weight

    def biased(form: Any) -> Any:
        return lambda x, weight, bias, eps: form(x, weight, eps) + bias

    bare, scaled = [times], [weighted(times), factors_first]
    if moments not in (_of_flax, _of_equinox):
        bare, scaled = [*bare, over], [*scaled, weighted(over), weight_first]
    return [*bare, *scaled, *map(biased, scaled if has_bias else ())]


def _as_one_call(is_centered: bool) -> Callable[..., Any]:
    def call(x: Any, eps: float, match: Any, weight: Any = None, bias: Any = None) -> Any:
        # Along any axis but the last, as in a batch norm, two transposes would cost more.
        if match.is_transposed or is_better_in_a_region(match.value("x"), match.result):
            return NotImplemented
        weight = jnp.ones(x.shape, x.dtype) if weight is None else weight
        if not is_centered:
            return rms_norm(x, weight, eps)
        return layer_norm(x, weight, jnp.zeros(x.shape, x.dtype) if bias is None else bias, eps)

    return call


for _op, _moments in (
    (rms_norm, _uncentered),
    *itertools.product([layer_norm], (_of_flax, _of_equinox, _by_var, _by_mean)),
):
    for _form in _forms(_moments, _op is layer_norm):
        _op.register_pattern(_form, replacement=_as_one_call(_op is layer_norm))
