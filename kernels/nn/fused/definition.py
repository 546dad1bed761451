"""A convolution or a matrix product, with the per-channel arithmetic and activation after it."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd
from jdispatch.simd import task_count

from ..depthwise.definition import depthwise_conv2d
from ..shared.rows import host_kernel
from ..shared.window import Ints, slide

_EPILOGUE = "float[2] clip, bool gated"


def _clipped(y: Array, low: float, high: float) -> Array:
    """The slope at a bound is 0, as in PyTorch and Paddle."""
    y = y if low == -math.inf else jnp.where(y <= low, low, y)
    return y if high == math.inf else jnp.where(y >= high, high, y)


def _finish(y: Array, affine: Array, residual: Any, clip: Sequence[float], gated: bool) -> Array:
    a, b, c, d = jnp.expand_dims(affine, range(1, y.ndim))
    y = _clipped(y * a + b if residual is None else y * a + b + residual, *clip)
    return (y * _clipped(y * (1 / 6) + 0.5, 0, 1) if gated else y) * c + d


def _check_clip(clip: Sequence[float]) -> None:
    if len(clip) != 2 or not clip[0] <= clip[1]:
        raise jd.ArgumentError(f"`clip` must be a low and a high bound, not {list(clip)}")


@jd.op(
    "nn::fused_conv2d(Float<*b h w c> x, Float<o i kh kw> filter, Float<4 o> affine, "
    f"int[2] strides, int[4] paddings, int[2] dilations, int groups, {_EPILOGUE}) "
    "-> Float<*b _ _ o>",
    traits=[jd.traits.Batched],
)
def fused_conv2d(
    x: Array, filter: Array, affine: Array, strides: Ints, paddings: Ints, dilations: Ints,
    groups: int, clip: Sequence[float], gated: bool,
) -> Array:  # fmt: skip
    """`activation(conv2d(x, filter) * a + b) * c + d` on channels-last images.

    `affine` holds `a`, `b`, `c` and `d`; `paddings` is top, bottom, left and right. The activation
    clips to the bounds `clip`, and then applies hardswish if `gated`.
    """
    result = _convolved(x, filter, affine, strides, paddings, dilations, groups, clip, gated)
    x, filter, affine = (array.astype(result.dtype) for array in (x, filter, affine))
    if 1 < groups == x.shape[-1]:
        y = depthwise_conv2d(
            x, jnp.moveaxis(filter[:, 0], 0, -1), None, strides, paddings, dilations
        )
    else:
        images = x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])
        edges, layout = list(zip(paddings[::2], paddings[1::2])), ("NHWC", "OIHW", "NHWC")
        y = lax.conv_general_dilated(
            images, filter, strides, edges, None, dilations, layout, groups
        )
    return _finish(y.reshape(result.shape), affine, None, clip, gated)


@fused_conv2d.register_shape_rule
def _convolved(
    x: Any, filter: Any, affine: Any, strides: Ints, paddings: Ints, dilations: Ints, groups: int,
    clip: Sequence[float], gated: bool,
) -> jax.ShapeDtypeStruct:  # fmt: skip
    """The kernel checks no index, so this must refuse all that would lead it astray."""
    if not filter.size or x.shape[-1] != filter.shape[1] * groups or filter.shape[0] % groups:
        raise jd.ShapeError(
            f"a filter of shape {list(filter.shape)} in {groups} groups does not fit "
            f"{x.shape[-1]} channels"
        )
    if (len(strides), len(paddings), len(dilations)) != (2, 4, 2) or min(paddings) < 0:
        raise jd.ArgumentError("`strides` and `dilations` must be two sizes, and `paddings` four")
    _check_clip(clip)
    geometry = x.shape[-3:-1], filter.shape[2:], strides, paddings, dilations
    pixels = slide("nn::fused_conv2d", *geometry).output
    dtype = jnp.result_type(x.dtype, filter.dtype, affine.dtype)
    return jax.ShapeDtypeStruct((*x.shape[:-3], *pixels, filter.shape[0]), dtype)


@jd.op(
    "nn::fused_linear(Float<*b k> x, Float<_ _> weight, Float<4 n> affine, Float<*b n>? residual, "
    f"bool transposed, {_EPILOGUE}) -> Float<*b n>",
    traits=[jd.traits.Batched],
)
def fused_linear(
    x: Array, weight: Array, affine: Array, residual: Array | None, transposed: bool,
    clip: Sequence[float], gated: bool,
) -> Array:  # fmt: skip
    """`activation(x @ weight * a + b + residual) * c + d`, with the rest as in `fused_conv2d`.

    `weight` is `[k, n]`, or `[n, k]` if `transposed`, as `torch.nn.Linear` keeps it.
    """
    dtype = _multiplied(x, weight, affine, residual, transposed, clip, gated).dtype
    contraction = ((x.ndim - 1,), (int(transposed),)), ((), ())
    y = lax.dot_general(x.astype(dtype), weight.astype(dtype), contraction)
    residual = None if residual is None else residual.astype(dtype)
    return _finish(y, affine.astype(dtype), residual, clip, gated)


@fused_linear.register_shape_rule
def _multiplied(
    x: Any, weight: Any, affine: Any, residual: Any, transposed: bool, clip: Sequence[float],
    gated: bool,
) -> jax.ShapeDtypeStruct:  # fmt: skip
    expected = (x.shape[-1], affine.shape[1])[:: -1 if transposed else 1]
    if weight.shape != expected:
        raise jd.ShapeError(f"`weight` must be {list(expected)}, but is {list(weight.shape)}")
    _check_clip(clip)
    dtype = jnp.result_type(*(a.dtype for a in (x, weight, affine, residual) if a is not None))
    return jax.ShapeDtypeStruct((*x.shape[:-1], affine.shape[1]), dtype)


def _convolution_flops(x: Any, filter: Any, *others: Any) -> int:
    return 2 * _convolved(x, filter, *others).size * math.prod(filter.shape[1:])


def _product_flops(x: Any, weight: Any, affine: Any, *others: Any) -> int:
    return 2 * x.size * affine.shape[1]


def _are_singles(*arrays: Any) -> bool:
    return all(array is None or array.dtype == np.float32 for array in arrays)


def _dense_or_depthwise(x: Any, filter: Any, affine: Any, *attributes: Any) -> bool:
    strides, paddings, dilations, groups, *_ = attributes
    # The kernel copies padded rows, and computes positions in them that must not overflow.
    modest = x.size > 0 and max(*strides, *paddings, *dilations) <= 256
    suits = groups == 1 or groups == x.shape[-1] == filter.shape[0]
    return bool(_are_singles(x, filter, affine) and modest and suits)


def _large_3x3(x: Any, filter: Any, affine: Any, *attributes: Any) -> bool:
    strides, _, dilations, groups, *_ = attributes
    plain = (filter.shape[2:], strides, dilations, groups) == ((3, 3), (1, 1), (1, 1), 1)
    # Below these sizes the transforms cost more than they save.
    large = x.shape[-1] >= 32 and x.shape[-2] >= 7 and x.size * filter.shape[0] >= 1 << 21
    return bool(plain and large and _dense_or_depthwise(x, filter, affine, *attributes))


def _has_many_rows(x: Any, weight: Any, affine: Any, residual: Any, *attributes: Any) -> bool:
    """Few rows don't repay the copying of the weights, and XLA fuses a small product well."""
    large = x.size >= 16 * x.shape[-1] and _product_flops(x, weight, affine) >= 1 << 20
    return bool(_are_singles(x, weight, affine, residual) and large)


def _power_of_two(work: int, for_each_core: int) -> int:
    """A number of tasks that divides evenly among the usual numbers of cores."""
    count = task_count(work, for_each_core * (os.cpu_count() or 1), grain=1 << 21)
    return 1 << count.bit_length() - 1


def _convolution_tasks(x: Any, *others: Any) -> int:
    # Each task transposes weights and copies a border of its own, so there are few.
    return _power_of_two(_convolution_flops(x, *others) + 64 * x.size, 2)


def _product_tasks(*arguments: Any) -> int:
    return _power_of_two(_product_flops(*arguments), 4)


for _op, _flops in ((fused_conv2d, _convolution_flops), (fused_linear, _product_flops)):
    _op.register_interface(jd.interfaces.Cost, _flops)
    _op.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.LOWER)

# XLA writes each product and reads it back for the activation. These finish every tile while it
# is still in registers.
fused_conv2d.register_kernel("cpu", name="tiles", when=_dense_or_depthwise)(
    host_kernel("fused.cpu_convolution:convolve", _convolution_tasks, flat_batch=True)
)
fused_conv2d.register_kernel("cpu", name="winograd", when=_large_3x3)(
    host_kernel("fused.cpu_winograd:convolve", _convolution_tasks, flat_batch=True)
)
fused_linear.register_kernel("cpu", name="tiles", when=_has_many_rows)(
    host_kernel("fused.cpu_linear:multiply", _product_tasks, flat_batch=True)
)
