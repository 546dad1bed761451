"""`nn::max_pool2d` and its backward pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdispatch as jd
from jdispatch.simd import VECTOR_BYTES, task_count

from ..shared.rows import have_one_dtype, host_kernel, widened
from ..shared.window import FLOATS, Ints, Window, check_gradient, image_rows, larger, slide

Array = jax.Array
# The CPU kernels number a window's pixels in the lanes of a float32 vector.
_MOST_TAPS = 1 << 24
_LEAST_COMPARISONS = 64


def _window(input: Any, kernel_size: Ints, stride: Ints | None, *settings: Any) -> Window:
    stride = kernel_size if stride is None else stride
    return slide("nn::max_pool2d", input.shape[-3:-1], kernel_size, stride, *settings)


def _reduce_windows(operands: Any, identities: Any, combine: Any, window: Window) -> Any:
    batch = jax.tree.leaves(operands)[0].ndim - 3

    def for_each_axis(setting: Any, neutral: Any) -> tuple[Any, ...]:
        return (*[neutral] * batch, *setting, neutral)

    return lax.reduce_window(
        operands,
        identities,
        combine,
        for_each_axis(window.size, 1),
        for_each_axis(window.stride, 1),
        for_each_axis(window.padding, (0, 0)),
        window_dilation=for_each_axis(window.dilation, 1),
    )


def _lowest(dtype: Any) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    infinite = np.array(-np.inf, dtype)  # Some 8-bit formats have no infinity.
    return infinite if infinite < 0 else np.array(jnp.finfo(dtype).min, dtype)


@jd.op(
    "nn::max_pool2d(Real<*b h w c> input, int[2] kernel_size, int[2]? stride=None,"
    " int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> Real<*b _ _ c>",
    traits=[jd.traits.Batched],
)
def max_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
) -> Array:
    """The largest value in each window, as `torch.nn.functional.max_pool2d` with channels last.

    `input` is (..., height, width, channels). `kernel_size`, `stride` and `dilation` are one int or
    (rows, columns); `padding` may also be (top, bottom, left, right). `stride` defaults to
    `kernel_size`. `ceil_mode` keeps a last window that hangs over the edge, unless it would start
    after the image. A window that covers only padding gives the dtype's lowest value.

    NaN wins, and 0.0 is above -0.0. As in PyTorch, a window's whole gradient goes to one pixel: its
    last NaN, or else the first that equals the maximum.
    """
    window = _window(input, kernel_size, stride, padding, dilation, ceil_mode)
    return _reduce_windows(input, _lowest(input.dtype), larger, window)


def _better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Of two (value, pixel) pairs, the one that gets the gradient."""
    (value, pixel), (rival, rival_pixel) = a, b
    among_numbers = (rival > value) | ((rival == value) & (rival_pixel < pixel))
    wins = jnp.where(jnp.isnan(rival), ~jnp.isnan(value) | (rival_pixel > pixel), among_numbers)
    return jnp.where(wins, rival, value), jnp.where(wins, rival_pixel, pixel)


@jd.op(
    "nn::max_pool2d_backward(Float<*b oh ow c> grad, Float<*b h w c> input, int[2] kernel_size,"
    " int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode) -> Float<*b h w c>",
    traits=[jd.traits.Batched],
)
def max_pool2d_backward(grad: Array, input: Array, *settings: Any) -> Array:
    """The gradient of `max_pool2d`'s input, given that of its result."""
    dtype = _gradient_type(grad, input, *settings).dtype
    *batch, height, width, channels = input.shape
    pixels = jnp.arange(height * width, dtype=np.int32).reshape(height, width, 1)
    operands = widened(lax.stop_gradient(input)), jnp.broadcast_to(pixels, input.shape)
    nobody = _lowest(operands[0].dtype), np.int32(np.iinfo(np.int32).max)
    _, winners = _reduce_windows(operands, nobody, _better, _window(input, *settings))

    def add_up(grad: Array, winners: Array) -> Array:
        return jnp.zeros_like(grad, shape=height * width).at[winners].add(grad, mode="drop")

    shape = (math.prod(batch), math.prod(grad.shape[-3:-1]), channels)
    each_plane = jax.vmap(jax.vmap(add_up, 1, 1))
    result = each_plane(widened(grad.astype(dtype)).reshape(shape), winners.reshape(shape))
    return result.reshape(input.shape).astype(dtype)


@max_pool2d.register_shape_rule
def _pooled(input: Any, *settings: Any) -> Any:
    shape = (*input.shape[:-3], *_window(input, *settings).output, input.shape[-1])
    return jax.ShapeDtypeStruct(shape, input.dtype)


@max_pool2d_backward.register_shape_rule
def _gradient_type(grad: Any, input: Any, *settings: Any) -> Any:
    check_gradient(max_pool2d_backward.name, grad, input.shape[-3:-1], *settings)
    return jax.ShapeDtypeStruct(input.shape, jnp.result_type(grad, input))


def _comparisons(input: Any, *settings: Any) -> Any:
    return _pooled(input, *settings).size * _window(input, *settings).taps


def _fits(input: Any, *settings: Any) -> bool:
    is_worth_a_call = _comparisons(input, *settings) >= _LEAST_COMPARISONS
    return is_worth_a_call and _window(input, *settings).taps <= _MOST_TAPS


def _forward_tasks(input: Any, *settings: Any) -> int:
    return task_count(_comparisons(input, *settings) // 2, image_rows(_pooled(input, *settings)))


def _backward_tasks(grad: Any, input: Any, kernel_size: Ints, *settings: Any) -> int:
    # Two tasks both look at the windows across their border, so each should span several.
    pieces = max(image_rows(input) // (4 * kernel_size[0]), math.prod(input.shape[:-3]))
    return task_count(_comparisons(input, kernel_size, *settings), pieces)


def _block(input: Any, kernel_size: Ints, *_: Any) -> tuple[int, int, bool]:
    """The pixels that the forward kernel unrolls, and whether each is narrower than a vector."""
    is_narrow = input.shape[-1] * input.dtype.itemsize < VECTOR_BYTES
    return min(kernel_size[0], 3), min(kernel_size[-1], 3), is_narrow


# With one channel, all lanes but one would idle.
max_pool2d.register_kernel(
    "cpu",
    name="channels",
    when=lambda input, *settings: input.shape[-1] > 1 and _fits(input, *settings),
)(host_kernel("pooling.cpu:forward", _forward_tasks, FLOATS, specialize=_block))
max_pool2d_backward.register_kernel(
    "cpu",
    name="channels",
    when=lambda grad, input, *settings: have_one_dtype(grad, input) and _fits(input, *settings),
)(host_kernel("pooling.cpu:backward", _backward_tasks, FLOATS))
max_pool2d.register_interface(jd.interfaces.Cost, _comparisons)
max_pool2d_backward.register_interface(
    jd.interfaces.Cost, lambda grad, *others: grad.size + _comparisons(*others)
)


@max_pool2d.register_vjp
def _(
    grad: Array, output: Array, input: Array, kernel_size: Ints, stride: Ints | None, *others: Any
) -> tuple[Array]:
    return (max_pool2d_backward(grad, input, kernel_size, stride or kernel_size, *others),)
