"""`nn::depthwise_conv2d` and its gradients: `nn::conv3d` with a group for each channel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jdispatch as jd

from ...windows import Ints, check_gradient, slide
from ..shared.rows import widened
from .definition import input_gradient, weight_backward
from .interface import convolve
from .traced import Convolution

_NAME = "nn::depthwise_conv2d"


@jd.op(
    "nn::depthwise_conv2d(Float<*b h w c> input, Float<kh kw m> weight, Float<m>? bias=None,"
    " int[2] stride=1, int[2] padding=0, int[2] dilation=1) -> Float<*b _ _ m>",
    traits=[jd.traits.Batched],
)
def depthwise_conv2d(
    input: Array, weight: Array, bias: Array | None, stride: Ints, padding: Ints, dilation: Ints
) -> Array:
    """Filters each channel on its own, as `torch.nn.functional.conv2d(..., groups=channels)`.

    `input` is (..., height, width, channels). `weight` is (rows, columns, filters), which is
    PyTorch's `weight[:, 0].permute(1, 2, 0)`. With `k` filters a channel, filter `i` reads channel
    `i // k`. `stride` and `dilation` are one int or (rows, columns); `padding` may also be (top,
    bottom, left, right). A window larger than the padded image is an error.

    On a CPU, padding adds nothing even under an infinite or NaN weight, and half precision is
    summed in float32. GPUs and TPUs run XLA's own convolution.
    """
    channels, filters = input.shape[-1], weight.shape[-1]
    if filters != channels and (filters == 0 or channels == 0 or filters % channels != 0):
        raise jd.ShapeError(
            f"{_NAME}: `weight` has {filters} filters, which is no multiple of the {channels} "
            "channels of `input`; both have their channels last"
        )
    window = slide(_NAME, input.shape[-3:-1], weight.shape[:2], stride, padding, dilation)
    weight = weight[:, :, None] if channels else weight.reshape(*window.size, 0, 0)
    return convolve(input, weight, bias, window, channels or 1, False, False)


def _convolution(op: str, grad: Any, image: Ints, *settings: Any) -> Convolution:
    if len(image) != 2:
        raise jd.ArgumentError(f"{op}: `input_size` must be (height, width), not {image}")
    window, channels = slide(op, image, *settings), grad.shape[-1]
    check_gradient(op, grad.shape[-3:-1], window)
    return Convolution(
        window.in_three_axes(), grad.shape[:-3], channels, channels, channels or 1, False, False
    )


@jd.op(
    "nn::depthwise_conv2d_input_backward(Float<*b oh ow c> grad, Float<kh kw c> weight,"
    " int[2] input_size, int[2] stride, int[2] padding, int[2] dilation) -> Float<*b _ _ c>",
    traits=[jd.traits.Batched],
)
def _input_backward(grad: Array, weight: Array, input_size: Ints, *settings: Any) -> Array:
    """The gradient of `depthwise_conv2d`'s input, of `input_size` pixels, given its result's."""
    c = _convolution(f"{_NAME}_input_backward", grad, input_size, weight.shape[:2], *settings)
    weight = weight.reshape(*c.window.size, c.depth, c.filters)
    return input_gradient(jnp.expand_dims(grad, -4), weight, c).squeeze(-4)


@jd.op(
    "nn::depthwise_conv2d_weight_backward(Float<*b oh ow c> grad, Float<*b h w c> input,"
    " int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation)"
    " -> (Float<_ _ c> dweight, Float<c> dbias)",
    traits=[jd.traits.Batched(summed=("dweight", "dbias"))],
)
def _weight_backward(grad: Array, input: Array, *settings: Any) -> tuple[Array, Array]:
    """The gradients of `depthwise_conv2d`'s weight and bias, given that of its result."""
    c = _convolution(f"{_NAME}_weight_backward", grad, input.shape[-3:-1], *settings)
    images = jax.tree.map(lambda x: jnp.expand_dims(x, -4), (grad, input))
    dweight = weight_backward(*images, c.window.size, *c.settings)
    dbias = widened(grad).sum(range(grad.ndim - 1)).astype(dweight.dtype)
    return dweight.reshape(*c.window.size[1:], c.filters), dbias


depthwise_conv2d.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.LOWER)
