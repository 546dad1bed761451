"""What follows a fused product: `activation(y * a + b) * c + d`, in JAX and on vectors alike."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import jdispatch as jd
from jdispatch.simd import fma, where

Activation = tuple[Any, Any, bool]
"""The bounds to clip to, and whether hardswish follows."""


def _epilogue(fma: Callable[..., Any], clip: Callable[..., Any]) -> Callable[..., Any]:
    @jd.numba_helper(inline=True)
    def finish(y: Any, maps: tuple[Any, Any, Any, Any], activation: Activation) -> Any:
        (a, b, c, d), (low, high, gated) = maps, activation
        y = clip(fma(y, a, b), low, high)
        if gated:
            y = y * clip(fma(y, 1 / 6, 0.5), 0, 1)
        return fma(y, c, d)

    return finish


def _clip_array(y: Any, low: float, high: float) -> Any:
    """The slope at a bound is 0, as in PyTorch and Paddle."""
    y = y if low == -math.inf else jnp.where(y <= low, low, y)
    return y if high == math.inf else jnp.where(y >= high, high, y)


@jd.numba_helper(inline=True)
def _clip_vector(y: Any, low: Any, high: Any) -> Any:
    """Leaves NaN as it is."""
    y = where(y < low, low, y)
    return where(y > high, high, y)


finish_array = _epilogue(lambda x, a, b: x * a + b, _clip_array)
finish_vector = _epilogue(fma, _clip_vector)
