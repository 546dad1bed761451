"""What follows a fused product: `activation(y * a + b) * c + d`, in JAX and on vectors alike."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import jdispatch as jd
from jdispatch.simd import fma, where

Activation = tuple[Any, Any, bool]
"""The bounds to clip to, and whether hardswish follows."""
Step = Callable[..., Any]


def _hardswish(fma: Step, clip: Step) -> Step:
    @jd.numba_helper(inline=True)
    def hardswish(y: Any) -> Any:
        return y * clip(fma(y, 1 / 6, 0.5), 0, 1)

    return hardswish


def _activation(clip: Step, hardswish: Step) -> Step:
    @jd.numba_helper(inline=True)
    def activate(y: Any, activation: Activation) -> Any:
        low, high, gated = activation
        if low > -math.inf or high < math.inf:
            y = clip(y, low, high)
        return hardswish(y) if gated else y

    return activate


def _epilogue(fma: Step, clip: Step) -> Step:
    activate = _activation(clip, _hardswish(fma, clip))

    @jd.numba_helper(inline=True)
    def finish(y: Any, maps: tuple[Any, Any, Any, Any], activation: Activation) -> Any:
        a, b, c, d = maps
        return fma(activate(fma(y, a, b), activation), c, d)

    return finish


def _on_six(step: Step) -> Step:
    @jd.numba_helper(inline=True)
    def on_six(y: Any, *others: Any) -> Any:
        return (
            step(y[0], *others), step(y[1], *others), step(y[2], *others),
            step(y[3], *others), step(y[4], *others), step(y[5], *others),
        )  # fmt: skip

    return on_six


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
# A tile's six sums nearly fill the registers. Taken through one step at a time, they leave room for
# that step's operands; taken one by one through all the steps, they spill.
fma_six = _on_six(fma)
activate_six = _activation(_on_six(_clip_vector), _on_six(_hardswish(fma, _clip_vector)))
