"""Convolutions that JAX traces: XLA's own, and a sum of shifted images."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...windows import Window
from ..shared.rows import widened

# Larger windows would make long programs, and are looped over.
_MOST_UNROLLED = 64


@dataclasses.dataclass(frozen=True)
class Convolution:
    """What a call of `nn::conv3d`, or of its weight gradient, computes."""

    window: Window
    batch: tuple[Any, ...]
    channels: Any
    filters: Any
    groups: int
    channels_first: bool
    filters_first: bool

    @property
    def depth(self) -> Any:
        """How many channels a filter reads."""
        return self.channels // self.groups

    @property
    def is_lanewise(self) -> bool:
        return bool(self.groups == self.channels == self.filters)

    @property
    def pixels(self) -> Any:
        """Of the whole batch's result."""
        return math.prod((*self.batch, *self.window.output))

    @property
    def weights(self) -> Any:
        return self.window.taps * self.depth * self.filters

    @property
    def products(self) -> Any:
        return self.pixels * self.weights // math.prod(self.window.input_dilation)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The result's."""
        if self.channels_first:
            return (*self.batch, self.filters, *self.window.output)
        return (*self.batch, *self.window.output, self.filters)

    @property
    def settings(self) -> tuple[Any, ...]:
        """The arguments from `stride` to `channels_first`."""
        w = self.window
        return (
            w.stride,
            w.flat_padding,
            w.dilation,
            w.input_dilation,
            self.groups,
            self.channels_first,
        )

    def transposed(self) -> "Convolution":
        """From this one's result back to its input."""
        window = self.window.transposed()
        return dataclasses.replace(
            self, window=window, filters=self.channels, channels=self.filters
        )

    def along_filters(self, vector: Array) -> Array:
        """One value for each filter, shaped to broadcast against the result."""
        rank = len(self.shape)
        axis = rank - (4 if self.channels_first else 1)
        return jnp.expand_dims(vector, [other for other in range(rank) if other != axis])


Convolve = Callable[[Array, Array, Convolution], Array]


def filters_last(weight: Array, filters_first: bool) -> Array:
    return weight.transpose(2, 3, 4, 1, 0) if filters_first else weight


def by_xla(input: Array, weight: Array, c: Convolution) -> Array:
    """Leaves out idle axes, so that a GPU's library sees the rank that the user meant."""
    w, idle = c.window, 0
    while idle < 2 and (w.image[idle], w.size[idle], w.padding[idle]) == (1, 1, (0, 0)):
        idle += 1
    axes = "DHW"[idle:]
    images = "NC" + axes if c.channels_first else f"N{axes}C"
    filters = "OI" + axes if c.filters_first else axes + "IO"
    input = input.reshape(math.prod(c.batch), *input.shape[-4:])
    first = 2 if c.channels_first else 1
    result = lax.conv_general_dilated(
        lax.squeeze(input, range(first, first + idle)),
        lax.squeeze(weight, range(2 * c.filters_first, 2 * c.filters_first + idle)),
        w.stride[idle:], w.padding[idle:], w.input_dilation[idle:], w.dilation[idle:],
        (images, filters, images), c.groups,
    )  # fmt: skip
    return result.reshape(c.shape)


def by_shifts(input: Array, weight: Array, c: Convolution) -> Array:
    """For filters that read one channel: adds up a shifted image for each tap, which XLA fuses."""
    w, weight = c.window, widened(filters_last(weight, c.filters_first))
    axes = [input.ndim - (3 if c.channels_first else 4) + k for k in range(3)]
    if c.filters > c.channels:
        input = jnp.repeat(input, c.filters // c.channels, -4 if c.channels_first else -1)
    edges = [(0, 0, 0)] * input.ndim
    for axis, sides, apart in zip(axes, w.padding, w.input_dilation):
        edges[axis] = (*sides, apart - 1)
    padded = lax.pad(widened(input), weight.dtype.type(0), edges)

    def term(number: Any) -> Array:
        tap = number // (w.size[1] * w.size[2]), number // w.size[2] % w.size[1], number % w.size[2]
        patch, inside = padded, jnp.ones((1,) * input.ndim, bool)
        for k, axis in enumerate(axes):
            if w.size[k] == w.stride[k] == w.input_dilation[k] == 1 and w.padding[k] == (0, 0):
                continue
            start, count, step = tap[k] * w.dilation[k], w.output[k], w.stride[k]
            patch = lax.dynamic_slice_in_dim(patch, start, (count - 1) * step + 1, axis)
            patch = lax.slice_in_dim(patch, 0, None, step, axis)
            at, apart = start - w.padding[k][0] + step * jnp.arange(count), w.input_dilation[k]
            is_pixel = (at >= 0) & (at < w.image[k] * apart) & (at % apart == 0)
            inside &= jnp.expand_dims(is_pixel, [a for a in range(input.ndim) if a != axis])
        return jnp.where(inside, patch * c.along_filters(weight[tap][0]), 0)

    step = jax.checkpoint(lambda number, total: total + term(number), prevent_cse=False)
    return lax.fori_loop(1, w.taps, step, term(0), unroll=w.taps <= _MOST_UNROLLED)


def weight_gradient(convolve: Convolve, grad: Array, input: Array, c: Convolution) -> Array:
    dtype = jnp.result_type(grad, input)
    zeros = jnp.zeros((*c.window.size, c.depth, c.filters), dtype)
    result, pull = jax.vjp(lambda weight: convolve(input.astype(dtype), weight, c), zeros)
    return pull(grad.astype(result.dtype))[0]
