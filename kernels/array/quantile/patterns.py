"""`jnp.quantile`, which `jnp.median` and `percentile` call."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from .definition import METHODS, quantile


def _options(x: Any, q: Any) -> list[dict[str, Any]]:
    choices = itertools.product((False, True), reversed(range(x.ndim)))
    return [{"axis": axis, "keepdims": keepdims} for keepdims, axis in choices]


def _register(method: str, q_shape: tuple[int, ...]) -> None:
    def pattern(x: Any, q: Any, axis: int, keepdims: bool) -> Any:
        return jnp.quantile(x, q, axis, method=method, keepdims=keepdims)

    def replacement(x: Any, q: Any, axis: int, keepdims: bool) -> Any:
        return quantile(x, q, axis, method=method, keepdims=keepdims)

    example = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((7,), q_shape)]
    quantile.register_pattern(pattern, example=example, options=_options, replacement=replacement)


for _method in METHODS:
    _register(_method, ())
_register("linear", (3,))  # With other methods, the route of `sort` is left to serve.
