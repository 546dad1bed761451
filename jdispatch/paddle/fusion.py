"""Folds biases, batch norms, scalings and one activation into the convolution before them.

The folding is itself traced, so gradients reach every parameter as it was saved.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd
from jdispatch.importing.epilogue import ACTIVATIONS, Epilogue
from jdispatch.legacy import KernelSignature, OpDescription
from jdispatch.paddle.operators import mapping

# Operators that are affine in their first input, and those that are also in their second.
_AFFINE = ("add", "subtract", "multiply", "divide", "scale", "batch_norm", "dropout", "assign")
_AFFINE_IN_EITHER = ("add", "subtract", "multiply")


@dataclasses.dataclass(frozen=True)
class _Affine:
    """An operator that is affine in the variable `name`, alike at every pixel."""

    op: OpDescription
    name: str
    others: Mapping[str, jax.Array]

    def __call__(self, value: jax.Array) -> jax.Array:
        (result,) = mapping.run(self.op, {**self.others, self.name: value}).values()
        return result


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A convolution of channels-last images, with what has been folded into it so far."""

    op: OpDescription
    x: jax.Array
    filter: jax.Array
    settings: tuple[Any, ...]
    """Strides, paddings, dilations and groups."""
    spread: tuple[int, int] = (1, 1)
    """The block of pixels that a transposed convolution makes of each pixel."""
    earlier_spread: tuple[int, int] = (1, 1)
    """That of the transposed convolution before, whose blocks still lie along the rows of `x`."""
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)

    @classmethod
    def start(
        cls, op: OpDescription, signature: KernelSignature, operands: Mapping[str, jax.Array]
    ) -> "Convolution | None":
        """The convolution that `op` describes, if it is one that can be fused."""
        if signature.name not in ("conv2d", "conv2d_transpose") or len(op.inputs) != 2:
            return None
        x, filter = (operands[op.inputs[slot][0]] for slot in signature.inputs)
        if filter.ndim != 4 or not filter.size or not x.dtype == filter.dtype == jnp.float32:
            return None
        get = op.attributes.get
        strides, paddings = tuple(get("strides", (1, 1))), tuple(get("paddings", (0, 0)))
        dilations, groups = tuple(get("dilations", (1, 1))), get("groups", 1)
        if len(paddings) == 2:
            paddings = paddings[0], paddings[0], paddings[1], paddings[1]
        if get("padding_algorithm", "EXPLICIT") != "EXPLICIT" or len(paddings) != 4:
            return None
        if signature.name == "conv2d":
            return cls(op, x, filter, (strides, paddings, dilations, groups))
        resized = any((*paddings, *get("output_padding", ()), *get("output_size", ())))
        if resized or (filter.shape[2:], dilations, groups) != (strides, (1, 1), 1):
            return None
        # Windows that just touch: a 1x1 convolution makes all the pixels of a window at once.
        filter = filter.transpose(2, 3, 1, 0).reshape(-1, len(filter), 1, 1)
        return cls(op, x, filter, ((1, 1), paddings, dilations, 1), strides)

    @property
    def _per_channel(self) -> tuple[int, ...]:
        return 1, len(self.filter) // math.prod(self.spread), 1, 1

    def followed_by(
        self, op: OpDescription, signature: KernelSignature, name: str, others: Mapping[str, Any]
    ) -> "Convolution | None":
        """This and then `op`, which reads it as `name`; None if that can't be folded in."""
        kind = signature.base_name
        slots = signature.inputs[: 2 if kind in _AFFINE_IN_EITHER else 1]
        if all(op.inputs.get(slot) != (name,) for slot in slots):
            return None
        if kind in ACTIVATIONS and (longer := self.epilogue.activated(ACTIVATIONS[kind])):
            return dataclasses.replace(self, epilogue=longer)
        if kind not in _AFFINE or op.attributes.get("data_layout", "NCHW") != "NCHW":
            return None
        step = _Affine(op, name, others)
        probe = jax.ShapeDtypeStruct(self._per_channel, jnp.float32)
        result = jax.eval_shape(lambda value: step(value), probe)
        if (result.shape, result.dtype) != (probe.shape, probe.dtype):
            return None
        return dataclasses.replace(self, epilogue=self.epilogue.then(step))

    def reading(self, source: "Convolution") -> "Convolution":
        """This, given that `x` is the result of `source`.

        Of two transposed convolutions in a row, only the second need put its pixels in place.
        """
        if (1, 1) in (self.spread, source.spread) or source.earlier_spread != (1, 1):
            return self
        y = source._blocks()
        x = y.reshape(*y.shape[:2], y.shape[2] * math.prod(source.spread), source._per_channel[1])
        return dataclasses.replace(self, x=x, earlier_spread=source.spread)

    def run(self) -> jax.Array:
        y = self._blocks()
        if self.spread == (1, 1):
            return y
        (first_down, first_across), (down, across) = self.earlier_spread, self.spread
        batch, rows, channels = *y.shape[:2], self._per_channel[1]
        columns = y.shape[2] // (first_down * first_across)
        y = y.reshape(batch, rows, columns, first_down, first_across, down, across * channels)
        return y.transpose(0, 1, 3, 5, 2, 4, 6).reshape(
            batch, rows * first_down * down, columns * first_across * across, channels
        )

    def _blocks(self) -> jax.Array:
        """The result, with each block of a transposed convolution still in one pixel."""
        affine, activation = self.epilogue.folded(self._per_channel)
        affine = jnp.tile(affine, (1, math.prod(self.spread)))
        return jd.ops.nn.fused_conv2d(self.x, self.filter, affine, *self.settings, *activation)
