"""`nn::conv` and `nn::conv_transpose`, which take one to three dimensions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jdispatch as jd

from ...windows import Ints, Window, per_axis, sides_of, slide
from .definition import conv3d, input_gradient
from .traced import Convolution

_START = "Float input, Float weight, Float<_>? bias=None, int[1] stride=1"
_SETTINGS = "stride", "padding", "dilation", "groups", "channels_first"


def _sizes(op: str, input: Any, weight: Any, channels_first: bool) -> tuple[Any, Any]:
    """The image's size and the window's."""
    rank = weight.ndim - 2
    if not 1 <= rank <= 3 or input.ndim <= rank:
        raise jd.ShapeError(
            f"{op}: `weight` must have 3 to 5 axes and `input` at most one fewer, but they are "
            f"{list(weight.shape)} and {list(input.shape)}"
        )
    if channels_first:
        return input.shape[-rank:], weight.shape[2:]
    return input.shape[-rank - 1 : -1], weight.shape[:-2]


def added_axes(images: Any, rank: int, channels_first: bool) -> range:
    """Where images of `rank` dimensions get the axes that make them three."""
    first = images.ndim - rank - (not channels_first)
    return range(first, first + 3 - rank)


def _weight_in_three_axes(weight: Array, filters_first: bool) -> Array:
    return jnp.expand_dims(weight, range(2 * filters_first, 2 * filters_first + 5 - weight.ndim))


def convolve(
    input: Array, weight: Array, bias: Array | None, window: Window, groups: int,
    channels_first: bool, filters_first: bool,
) -> Array:  # fmt: skip
    added, w = added_axes(input, len(window.size), channels_first), window.in_three_axes()
    result = conv3d(
        jnp.expand_dims(input, added), _weight_in_three_axes(weight, filters_first), bias, w.stride,
        w.flat_padding, w.dilation, w.input_dilation, groups, channels_first, filters_first,
    )  # fmt: skip
    return result.squeeze(tuple(added))


@jd.op(
    f"nn::conv({_START}, Union(int[1], str) padding=0, int[1] dilation=1, int groups=1, *,"
    " int[1] input_dilation=1, bool channels_first=False) -> Float",
    composite=True,
)
@functools.partial(jax.jit, static_argnames=(*_SETTINGS, "input_dilation"), inline=True)
def conv(
    input: Array, weight: Array, bias: Array | None, stride: Ints, padding: Ints | str,
    dilation: Ints, groups: int, *, input_dilation: Ints, channels_first: bool,
) -> Array:  # fmt: skip
    """Convolution in one, two or three dimensions, as `jax.lax.conv_general_dilated`.

    `input` is (..., *image, channels) and `weight` is (*window, channels / groups, filters), as in
    Flax. With `channels_first` they are (..., channels, *image) and (filters, channels / groups,
    *window), as in PyTorch and Equinox. The number of dimensions is read from `weight`.

    `stride`, `dilation` and `input_dilation` are one int, or one for each dimension. So is
    `padding`, which may also be "SAME", "VALID", or the amounts before and after each dimension
    in turn. Negative padding crops. `input_dilation` spreads the pixels apart.

    Half precision is summed in float32 on a CPU. As in XLA, an infinite weight or gradient that
    meets the padding may give NaN or add nothing.

    Large float32 convolutions run on a CPU by Winograd's method, which adds pixels and weights up
    before it multiplies them. A result still depends only on the pixels under its window, but its
    rounding error grows with the largest of them, even one whose weight is zero. The kernel of
    `conv3d` that takes the direct sum is `tiles`.
    """
    sizes = _sizes("nn::conv", input, weight, channels_first)
    window = slide("nn::conv", *sizes, stride, padding, dilation, input_dilation, crops=True)
    return convolve(input, weight, bias, window, groups, channels_first, channels_first)


@jd.op(
    f"nn::conv_transpose({_START}, int[1] padding=0, int[1] output_padding=0, int groups=1,"
    " int[1] dilation=1, *, bool channels_first=False) -> Float",
    composite=True,
)
@functools.partial(jax.jit, static_argnames=(*_SETTINGS, "output_padding"), inline=True)
def conv_transpose(
    input: Array, weight: Array, bias: Array | None, stride: Ints, padding: Ints,
    output_padding: Ints, groups: int, dilation: Ints, *, channels_first: bool,
) -> Array:  # fmt: skip
    """The transpose of `conv` with the same weight and settings, as PyTorch's `conv_transpose2d`.

    `input` thus has a channel for each filter of `weight`. With a stride, several image sizes
    convolve to the size of `input`: the result has the smallest, plus `output_padding`.
    """
    op = "nn::conv_transpose"
    pixels, size = _sizes(op, input, weight, channels_first)
    rank = len(size)
    stride, dilation = (
        per_axis(op, "stride", stride, rank),
        per_axis(op, "dilation", dilation, rank),
    )
    extra, sides = (
        per_axis(op, "output_padding", output_padding, rank, 0),
        sides_of(op, padding, rank),
    )
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation)):
        raise jd.ArgumentError(
            f"{op}: `output_padding` must be smaller than `stride` or `dilation`"
        )
    image = tuple(
        (n - 1) * s + (k - 1) * d + 1 - sum(side) + e
        for n, s, k, d, side, e in zip(pixels, stride, size, dilation, sides, extra)
    )
    if any(isinstance(n, int) and n < 1 for n in (*image, *pixels)):
        raise jd.ShapeError(f"{op}: {list(pixels)} pixels would become {list(image)}")
    window = Window(image, size, stride, sides, dilation, (1,) * rank).with_output(pixels)
    filters, depth = weight.shape[:2] if channels_first else weight.shape[:-3:-1]
    given = input.shape[-rank - 1 if channels_first else -1]
    if given != filters or groups < 1 or filters % groups:
        raise jd.ShapeError(
            f"{op}: `input` has {given} channels, and `weight` {filters} filters in {groups} groups"
        )
    c = Convolution(
        window.in_three_axes(), input.shape[: -rank - 1], depth * groups, filters, groups,
        channels_first, channels_first,
    )  # fmt: skip
    added = added_axes(input, rank, channels_first)
    weight = _weight_in_three_axes(weight, channels_first)
    return input_gradient(jnp.expand_dims(input, added), weight, c, bias).squeeze(tuple(added))
