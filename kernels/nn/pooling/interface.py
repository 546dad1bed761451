"""`nn::max_pool`, which takes one to three dimensions, and its forms for two."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jdispatch as jd

from ...windows import Ints, Window, check_gradient, slide
from .definition import backward, max_pool3d, settings_of

_SETTINGS = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "channels_first"


def _pool(input: Array, window: Window, channels_first: bool) -> Array:
    """With the channels first, each of them is an image of its own."""
    first = input.ndim - len(window.size) - (not channels_first)
    added = (*range(first, first + 3 - len(window.size)), *[first + 3] * channels_first)
    return max_pool3d(jnp.expand_dims(input, added), *settings_of(window)).squeeze(added)


@jd.op(
    "nn::max_pool(Real input, int[] kernel_size, int[1]? stride=None, Union(int[1], str) padding=0,"
    " int[1] dilation=1, bool ceil_mode=False, *, bool channels_first=False) -> Real",
    composite=True,
)
@functools.partial(jax.jit, static_argnames=_SETTINGS, inline=True)
def max_pool(
    input: Array, kernel_size: Ints, stride: Ints | None, padding: Ints | str, dilation: Ints,
    ceil_mode: bool, *, channels_first: bool,
) -> Array:  # fmt: skip
    """The largest value in each window, in one, two or three dimensions.

    `input` is (..., *image, channels), or (..., *image) with `channels_first`. `kernel_size` has a
    size for each dimension. The other settings are as in `conv`, and `stride` defaults to
    `kernel_size`. `ceil_mode` keeps a last window that hangs over the edge, unless it would start
    after the image. A window that covers only padding gives the dtype's lowest value.

    NaN wins, and 0.0 is above -0.0. As in PyTorch, a window's whole gradient goes to one pixel: its
    last NaN, or else the first that equals the maximum.
    """
    rank, end = len(kernel_size), input.ndim - (not channels_first)
    if not 1 <= rank <= min(3, end):
        raise jd.ShapeError(
            f"nn::max_pool: `kernel_size` {kernel_size} must have a size for each of 1 to 3 "
            f"dimensions of `input`, which is {list(input.shape)}"
        )
    settings = kernel_size, stride, padding, dilation, ceil_mode
    return _pool(
        input, _window("nn::max_pool", input.shape[end - rank : end], *settings), channels_first
    )


def _window(
    op: str, image: Any, size: Ints, stride: Ints | None, padding: Ints | str, dilation: Ints,
    ceil_mode: bool,
) -> Window:  # fmt: skip
    stride = size if stride is None else stride
    return slide(op, image, size, stride, padding, dilation, ceil_mode=ceil_mode)


@jd.op(
    "nn::max_pool2d(Real<*b h w c> input, int[2] kernel_size, int[2]? stride=None,"
    " int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> Real<*b _ _ c>",
    traits=[jd.traits.Batched],
)
def max_pool2d(input: Array, *settings: Any) -> Array:
    """`max_pool` on (..., height, width, channels), where `kernel_size` may be one int too."""
    return _pool(input, _window("nn::max_pool2d", input.shape[-3:-1], *settings), False)


@jd.op(
    "nn::max_pool2d_backward(Float<*b oh ow c> grad, Float<*b h w c> input, int[2] kernel_size,"
    " int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode) -> Float<*b h w c>",
    traits=[jd.traits.Batched],
)
def _backward(grad: Array, input: Array, *settings: Any) -> Array:
    """The gradient of `max_pool2d`'s input, given that of its result."""
    window = _window("nn::max_pool2d_backward", input.shape[-3:-1], *settings)
    check_gradient("nn::max_pool2d_backward", grad.shape[-3:-1], window)
    images = (jnp.expand_dims(x, -4) for x in (grad, input))
    return backward(*images, *settings_of(window)).squeeze(-4)
