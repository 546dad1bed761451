"""What the importers fold into a product."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Affine = Callable[[jax.Array], jax.Array]
Activation = tuple[tuple[float, float], bool]
"""As the fused operators of `nn` take it: the bounds to clip to, and whether to gate."""

IDENTITY: Activation = (-math.inf, math.inf), False
ACTIVATIONS: dict[str, Activation] = {
    "relu": ((0.0, math.inf), False),
    "relu6": ((0.0, 6.0), False),
    "hardswish": ((-math.inf, math.inf), True),
}


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What follows a product: maps that are affine in each channel, around one activation."""

    before: tuple[Affine, ...] = ()
    activation: Activation | None = None
    after: tuple[Affine, ...] = ()

    def then(self, step: Affine) -> "Epilogue":
        if self.activation is None:
            return dataclasses.replace(self, before=(*self.before, step))
        return dataclasses.replace(self, after=(*self.after, step))

    def activated(self, activation: Activation) -> "Epilogue | None":
        return None if self.activation else dataclasses.replace(self, activation=activation)

    def folded(self, shape: tuple[int, ...]) -> tuple[jax.Array, Activation]:
        """The `affine` argument of a fused operator, from maps that take arrays of `shape`."""
        rows = *_gain_and_shift(self.before, shape), *_gain_and_shift(self.after, shape)
        return jnp.stack([row.ravel() for row in rows]), self.activation or IDENTITY


def _gain_and_shift(steps: tuple[Affine, ...], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Of `steps` in a row: their slope, and their value at zero."""

    def chain(value: jax.Array) -> jax.Array:
        for step in steps:
            value = step(value)
        return value

    zeros, ones = (jnp.full(shape, n, jnp.float32) for n in (0, 1))
    shift, gain = jax.jvp(chain, (zeros,), (ones,))
    return gain, shift
