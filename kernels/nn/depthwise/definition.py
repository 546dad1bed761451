"""`nn::depthwise_conv2d` and the operators of its backward pass."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jdispatch as jd
from jdispatch.simd import task_count

from ..shared.rows import have_one_dtype, widened
from ..shared.window import FLOATS, Ints, Window, check_gradient, image_rows, slide

Array = jax.Array
Convolve = Callable[[Array, Array, Window], Array]
_NAME = "nn::depthwise_conv2d"
# Larger windows would make long programs: the catch-all loops, and the CPU kernels step aside.
_MOST_UNROLLED = 64


def _repeated(input: Array, weight: Array) -> Array:
    """`input` with one channel for each filter."""
    if weight.shape[-1] == input.shape[-1]:
        return input
    return jnp.repeat(input, weight.shape[-1] // input.shape[-1], axis=-1)


def _sum_taps(input: Array, weight: Array, window: Window) -> Array:
    """Adds up a shifted copy of the image for each tap, which XLA fuses into one loop."""
    input, weight = widened(input), widened(weight)
    padded = jnp.pad(
        _repeated(input, weight), [(0, 0)] * (input.ndim - 3) + [*window.padding, (0, 0)]
    )

    def term(number: Any) -> Array:
        tap = divmod(number, window.size[1])
        patch, inside = padded, jnp.ones((1,) * input.ndim, bool)
        for k, axis in enumerate((input.ndim - 3, input.ndim - 2)):
            start, count, step = tap[k] * window.dilation[k], window.output[k], window.stride[k]
            patch = lax.dynamic_slice_in_dim(patch, start, (count - 1) * step + 1, axis)
            patch = lax.slice_in_dim(patch, 0, None, step, axis)
            at = start - window.padding[k][0] + step * jnp.arange(count)
            others = [other for other in range(input.ndim) if other != axis]
            inside &= jnp.expand_dims((at >= 0) & (at < input.shape[axis]), others)
        return jnp.where(inside, patch * jnp.expand_dims(weight[tap], range(input.ndim - 1)), 0)

    step = jax.checkpoint(lambda number, total: total + term(number), prevent_cse=False)
    return lax.fori_loop(1, window.taps, step, term(0), unroll=window.taps <= _MOST_UNROLLED)


def _group_convolution(input: Array, weight: Array, window: Window) -> Array:
    images = input.reshape(math.prod(input.shape[:-3]), *input.shape[-3:])
    result = lax.conv_general_dilated(
        images,
        weight[:, :, None],
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=input.shape[-1],
    )
    return result.reshape(*input.shape[:-3], *result.shape[1:])


def _forward(
    convolve: Convolve, input: Array, weight: Array, bias: Array | None, *settings: Any
) -> Array:
    dtype = _result_type(input, weight, bias, *settings).dtype
    window = slide(_NAME, input.shape[-3:-1], weight.shape[:2], *settings)
    result = convolve(input.astype(dtype), weight.astype(dtype), window)
    if bias is not None:
        result += jnp.expand_dims(bias.astype(result.dtype), range(result.ndim - 1))
    return result.astype(dtype)


def _input_gradient(
    convolve: Convolve, grad: Array, weight: Array, input_size: Ints, *settings: Any
) -> Array:
    result = _input_type(grad, weight, input_size, *settings)
    input = jnp.zeros_like(grad, result.dtype, shape=result.shape)
    _, pull = jax.vjp(lambda input: _forward(convolve, input, weight, None, *settings), input)
    return pull(grad.astype(result.dtype))[0]


def _weight_gradient(
    convolve: Convolve, grad: Array, input: Array, kernel_size: Ints, *settings: Any
) -> tuple[Array, Array]:
    zeros = [
        jnp.zeros(x.shape, x.dtype) for x in _weight_types(grad, input, kernel_size, *settings)
    ]
    result, pull = jax.vjp(lambda *both: _forward(convolve, input, *both, *settings), *zeros)
    return pull(grad.astype(result.dtype))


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
    return _forward(_sum_taps, input, weight, bias, stride, padding, dilation)


@jd.op(
    "nn::depthwise_conv2d_input_backward(Float<*b oh ow c> grad, Float<kh kw c> weight,"
    " int[2] input_size, int[2] stride, int[2] padding, int[2] dilation) -> Float<*b _ _ c>",
    traits=[jd.traits.Batched],
)
def input_backward(
    grad: Array, weight: Array, input_size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> Array:
    """The gradient of a `depthwise_conv2d` input of (height, width) pixels, given the result's."""
    return _input_gradient(_sum_taps, grad, weight, input_size, stride, padding, dilation)


@jd.op(
    "nn::depthwise_conv2d_weight_backward(Float<*b oh ow c> grad, Float<*b h w c> input,"
    " int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation)"
    " -> (Float<_ _ c> dweight, Float<c> dbias)",
    traits=[jd.traits.Batched(summed=("dweight", "dbias"))],
)
def weight_backward(
    grad: Array, input: Array, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> tuple[Array, Array]:
    """The gradients of `depthwise_conv2d`'s weight and bias, given that of its result."""
    return _weight_gradient(_sum_taps, grad, input, kernel_size, stride, padding, dilation)


@depthwise_conv2d.register_shape_rule
def _result_type(input: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    channels, filters = input.shape[-1], weight.shape[-1]
    if filters != channels and (filters == 0 or channels == 0 or filters % channels != 0):
        raise jd.ShapeError(
            f"{_NAME}: `weight` has {filters} filters, which is no multiple of the {channels} "
            "channels of `input`; both have their channels last"
        )
    window = slide(_NAME, input.shape[-3:-1], weight.shape[:2], *settings)
    dtype = jnp.result_type(input, weight, *jax.tree.leaves(bias))
    return jax.ShapeDtypeStruct((*input.shape[:-3], *window.output, filters), dtype)


@input_backward.register_shape_rule
def _input_type(grad: Any, weight: Any, input_size: Ints, *settings: Any) -> Any:
    check_gradient(input_backward.name, grad, input_size, weight.shape[:2], *settings)
    shape = (*grad.shape[:-3], *input_size, grad.shape[-1])
    return jax.ShapeDtypeStruct(shape, jnp.result_type(grad, weight))


@weight_backward.register_shape_rule
def _weight_types(grad: Any, input: Any, kernel_size: Ints, *settings: Any) -> Any:
    check_gradient(weight_backward.name, grad, input.shape[-3:-1], kernel_size, *settings)
    shape = (kernel_size[0], kernel_size[-1], grad.shape[-1])
    dtype = jnp.result_type(grad, input)
    return jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[2:], dtype)


class _Sizes(NamedTuple):
    """What choosing, splitting and costing need to know of a call of any of the three."""

    arrays: tuple[Any, ...]
    window: tuple[int, int]
    outputs: Any
    """The number of elements in the convolution's result."""
    rows: Any
    """The rows of pixels that tasks may share."""


def _forward_sizes(input: Any, weight: Any, bias: Any, *settings: Any) -> _Sizes:
    result = _result_type(input, weight, bias, *settings)
    return _Sizes((input, weight, bias), weight.shape[:2], result.size, image_rows(result))


def _input_sizes(grad: Any, weight: Any, *_: Ints) -> _Sizes:
    return _Sizes((grad, weight), weight.shape[:2], grad.size, image_rows(grad))


def _weight_sizes(grad: Any, input: Any, kernel_size: Ints, *_: Ints) -> _Sizes:
    # Each task has its own sums to clear and to add up, which takes as long as many pixels do.
    pieces = min(image_rows(grad), math.prod(grad.shape[:-1]) // 128)
    return _Sizes((grad, input), (kernel_size[0], kernel_size[-1]), grad.size, pieces)


def _register(
    op: Any, sizes: Callable[..., _Sizes], in_jax: Any, in_numba: str, least: int
) -> None:
    """Gives `op` its cost model and its kernels; the CPU's runs from `least` products up."""

    def constants(*arguments: Any) -> tuple[int, int, int]:
        stride, _, dilation = arguments[-3:]
        return sizes(*arguments).window[1], stride[-1], dilation[-1]

    def products(*arguments: Any) -> Any:
        call = sizes(*arguments)
        return call.outputs * math.prod(call.window)

    def fits(*arguments: Any) -> bool:
        first, second, *_ = arrays = sizes(*arguments).arrays
        return (
            have_one_dtype(*arrays)
            and first.shape[-1] == second.shape[-1]
            and max(constants(*arguments)[:2]) <= _MOST_UNROLLED
            and products(*arguments) >= least
        )

    def tasks(*arguments: Any) -> int:
        return task_count(products(*arguments) // 4, sizes(*arguments).rows)

    kernel = jd.numba_kernel(
        f"{__package__}.cpu:{in_numba}", tasks=tasks, specialize=constants,
        dtypes=FLOATS, zeroed=False, boundscheck=False,
    )  # fmt: skip
    op.register_kernel("cpu", name="strips", when=fits)(kernel)
    for platform in ("gpu", "tpu"):
        op.register_kernel(platform)(functools.partial(in_jax, _group_convolution))
    op.register_interface(jd.interfaces.Cost, lambda *arguments: 2 * products(*arguments))


# XLA's CPU convolution takes the channels one at a time, each as a tiny matrix product.
_register(depthwise_conv2d, _forward_sizes, _forward, "forward", least=128)
_register(input_backward, _input_sizes, _input_gradient, "input_gradient", least=1)
_register(weight_backward, _weight_sizes, _weight_gradient, "weight_gradient", least=1)
depthwise_conv2d.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.LOWER)


@depthwise_conv2d.register_kernel(
    "cpu", name="repeated", when=lambda input, weight, *_: input.shape[-1] != weight.shape[-1]
)
def _(input: Array, weight: Array, *others: Any) -> Array:
    return depthwise_conv2d(_repeated(input, weight), weight, *others)


@depthwise_conv2d.register_vjp
def _(
    grad: Array, output: Array, input: Array, weight: Array, bias: Array | None, *settings: Any
) -> tuple[Array, Array, Array | None]:
    repeated, unrepeat = jax.vjp(lambda input: _repeated(input, weight), input)
    dinput = input_backward(grad, weight, input.shape[-3:-1], *settings)
    dweight, dbias = weight_backward(grad, repeated, weight.shape[:2], *settings)
    (dinput,) = unrepeat(dinput.astype(input.dtype))
    return dinput, dweight.astype(weight.dtype), None if bias is None else dbias.astype(bias.dtype)
