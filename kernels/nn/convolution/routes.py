"""Sends JAX's convolution to `nn`, in the forms that differentiation and `vmap` give it too."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from ...windows import Window
from .choices import LONG_ROW
from .definition import weight_backward
from .interface import added_axes, convolve

_DTYPES = ("bfloat16", "float16", "float32", "float64")


@jd.route(lax.conv_general_dilated_p, platform="cpu")
def _convolution(
    lhs: Array, rhs: Array, *, window_strides: Any, padding: Any, lhs_dilation: Any,
    rhs_dilation: Any, dimension_numbers: Any, feature_group_count: int, batch_group_count: int,
    preferred_element_type: Any, site: Any, **_: Any,
) -> Any:  # fmt: skip
    """A CPU multiplies in the arrays' full precision, whatever `precision` asks for."""
    dtype = np.dtype(preferred_element_type or lhs.dtype)
    is_float = lhs.dtype == rhs.dtype and {lhs.dtype.name, dtype.name} <= {*_DTYPES}
    if not is_float or not 3 <= lhs.ndim <= 5 or not lhs.size or not rhs.size:
        return NotImplemented
    images, filters, results = dimension_numbers
    window = Window(
        tuple(lhs.shape[axis] for axis in images[2:]),
        tuple(rhs.shape[axis] for axis in filters[2:]),
        tuple(map(int, window_strides)), tuple((int(a), int(b)) for a, b in padding),
        tuple(map(int, rhs_dilation)), tuple(map(int, lhs_dilation)),
    )  # fmt: skip
    if min(window.output) < 1:
        return NotImplemented
    if dtype.itemsize > lhs.dtype.itemsize:
        lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    # A weight gradient is the same sum, with the batch where the channels were and a small result.
    is_gradient = images[0] > images[1] and math.prod(window.output) <= max(window.taps, 64)
    if is_gradient or batch_group_count > 1:
        groups = feature_group_count, batch_group_count
        result, axes = _weight_gradient(lhs, rhs, window, images, filters, *groups)
    else:
        channels_first = images[1] < images[-1] and not was_channels_last(site, images[1])
        result, axes = _forward(
            lhs, rhs, window, images, filters, feature_group_count, channels_first
        )
    return jnp.moveaxis(result, axes, results).astype(dtype)


def was_channels_last(site: Any, channels: int) -> bool:
    """Whether the images come from a transpose that took their channels from the last axis."""
    source = site.operands[0].producer
    order = source.params["permutation"] if source and source.primitive == "transpose" else None
    return order is not None and order[channels] == len(order) - 1


def _arranged(x: Array, outer: int, channel: int, pixels: Any, channels_first: bool) -> Array:
    return x.transpose((outer, channel, *pixels) if channels_first else (outer, *pixels, channel))


def _forward(
    lhs: Array, rhs: Array, window: Window, images: Any, filters: Any, groups: int,
    channels_first: bool,
) -> tuple[Array, tuple[int, ...]]:  # fmt: skip
    """The result, and where its batch, its channels and its pixels are."""
    filters_first = filters[0] < min(filters[1:])
    input = _arranged(lhs, images[0], images[1], images[2:], channels_first)
    weight = rhs.transpose(filters if filters_first else (*filters[2:], filters[1], filters[0]))
    if groups == rhs.shape[filters[0]] == input.shape[-1] < 8 and not channels_first:
        input, window = _with_zeros(input, window, -2)
    result = convolve(input, weight, None, window, groups, channels_first, filters_first)
    rank = lhs.ndim
    return result, tuple(range(rank)) if channels_first else (0, rank - 1, *range(1, rank - 1))


def _with_zeros(input: Array, window: Window, axis: int) -> tuple[Array, Window]:
    """Pads rows whose pixels are lanes, if many lie near an end and would each be alone."""
    sides = window.padding[-1]
    if (
        window.stride[-1] * window.input_dilation[-1] > 1
        or not 16 * sum(sides) > window.output[-1] >= LONG_ROW
    ):
        return input, window
    edges = [(0, 0, 0)] * input.ndim
    edges[axis] = (*sides, 0)
    image, padding = (*window.image[:-1], window.padded[-1]), (*window.padding[:-1], (0, 0))
    padded = lax.pad(input, np.zeros((), input.dtype), edges)
    return padded, dataclasses.replace(window, image=image, padding=padding)


def _weight_gradient(
    lhs: Array, rhs: Array, window: Window, images: Any, filters: Any, feature_groups: int,
    batch_groups: int,
) -> tuple[Array, tuple[int, ...]]:  # fmt: skip
    rank, channels_first = lhs.ndim - 2, images[0] < images[-1]
    input = _arranged(lhs, images[1], images[0], images[2:], channels_first)
    grad = _arranged(rhs, filters[1], filters[0], filters[2:], channels_first)
    if feature_groups > 1:  # Under `vmap`, each member's images are a group.
        members = input.reshape(feature_groups, -1, *input.shape[1:])
        channel = 1 if channels_first else rank + 1
        input = lax.collapse(jnp.moveaxis(members, 0, channel), channel, channel + 2)
    forward = Window(
        window.image, window.output, window.dilation, window.padding, window.stride,
        window.input_dilation,
    ).with_output(window.size)  # fmt: skip
    groups = feature_groups * batch_groups
    is_lanewise = lhs.shape[images[0]] == batch_groups and rhs.shape[filters[0]] == groups
    if is_lanewise and (channels_first or groups < 8):
        input, forward = _with_zeros(input, forward, -1 if channels_first else -2)
    w, added = forward.in_three_axes(), added_axes(input, rank, channels_first)
    result = weight_backward(
        jnp.expand_dims(grad, added), jnp.expand_dims(input, added), w.size, w.stride,
        w.flat_padding, w.dilation, w.input_dilation, groups, channels_first,
    )  # fmt: skip
    return result.squeeze(tuple(range(3 - rank))), (rank, rank + 1, *range(rank))
