"""A convolution together with the per-channel arithmetic and the activation that follow it."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

import jdispatch as jd

from .._tuning import task_count
from ._common import Ints, aten, pads, positive_pair
from .activation import hardswish
from .convolution import convolve


@jd.op(
    "phi::fused_conv2d(Float<*b h w c> x, Float<o i kh kw> filter, Float<4 o> affine, "
    "int[2] strides, int[4] paddings, int[2] dilations, int groups, float[2] clip, bool gated) "
    "-> Float<*b _ _ o>",
    traits=[jd.traits.Batched],
)
def fused_conv2d(
    x: Array,
    filter: Array,
    affine: Array,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int,
    clip: Sequence[float],
    gated: bool,
) -> Array:
    """`activation(conv2d(x, filter) * a + b) * c + d` on channels-last images.

    `affine` holds `a`, `b`, `c` and `d`; `paddings` is top, bottom, left and right. The activation
    clips to the bounds `clip`, and then applies hardswish if `gated`.
    """
    amounts = pads("EXPLICIT", paddings, (), (), ())
    images = x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])
    y = convolve(images, filter, strides, amounts, dilations, groups)
    y = aten.add(aten.mul(y, affine[0]), affine[1])
    if tuple(clip) != (-math.inf, math.inf):
        y = aten.hardtanh(y, *clip)
    y = aten.add(aten.mul(hardswish(y) if gated else y, affine[2]), affine[3])
    return y.reshape(*x.shape[:-3], *y.shape[1:])


@fused_conv2d.register_shape_rule
def _result(
    x: Any, filter: Any, affine: Any, strides: Ints, paddings: Ints, dilations: Ints, groups: int,
    clip: Sequence[float], gated: bool,
) -> jax.ShapeDtypeStruct:  # fmt: skip
    """The kernel checks no index, so this must refuse all that would lead it astray."""
    if not filter.size or x.shape[-1] != filter.shape[1] * groups or filter.shape[0] % groups:
        raise jd.ShapeError(
            f"a filter of shape {list(filter.shape)} in {groups} groups does not fit "
            f"{x.shape[-1]} channels"
        )
    if len(paddings) != 4 or len(clip) != 2 or not clip[0] <= clip[1]:
        raise jd.ArgumentError("`paddings` must be four sizes, and `clip` a low and a high bound")
    settings = positive_pair("strides", strides), positive_pair("dilations", dilations)
    amounts = pads("EXPLICIT", paddings, (), (), ())
    sizes = [
        (size + sum(amount) - dilation * (length - 1) - 1) // stride + 1
        for size, amount, length, stride, dilation in zip(
            x.shape[-3:-1], amounts, filter.shape[2:], *settings
        )
    ]
    if any(size < 1 for size in sizes):
        raise jd.ShapeError(
            f"a filter of shape {list(filter.shape)} exceeds images of {list(x.shape[-3:-1])}"
        )
    dtype = jax.numpy.result_type(x.dtype, filter.dtype, affine.dtype)
    return jax.ShapeDtypeStruct((*x.shape[:-3], *sizes, filter.shape[0]), dtype)


def _flops(x: Any, filter: Any, *others: Any) -> int:
    return 2 * _result(x, filter, *others).size * math.prod(filter.shape[1:])


def _dense_or_depthwise(x: Any, filter: Any, affine: Any, *attributes: Any) -> bool:
    strides, paddings, dilations, groups, *_ = attributes
    singles = x.dtype == filter.dtype == affine.dtype == np.float32
    # The kernel copies padded rows, and computes positions in them that must not overflow.
    modest = x.size > 0 and max(*strides, *paddings, *dilations) <= 256
    return bool(singles and modest and (groups == 1 or groups == x.shape[-1] == filter.shape[0]))


def _tasks(x: Any, filter: Any, *others: Any) -> int:
    # Each task transposes weights and copies a border of its own, so there are only two a core;
    # a power of two divides evenly among the usual numbers of cores.
    most = 2 * (os.cpu_count() or 1)
    count = task_count(_flops(x, filter, *others) + 64 * x.size, most, grain=1 << 21)
    return 1 << count.bit_length() - 1


def _large_3x3(x: Any, filter: Any, affine: Any, *attributes: Any) -> bool:
    strides, _, dilations, groups, *_ = attributes
    plain = (filter.shape[2:], strides, dilations, groups) == ((3, 3), (1, 1), (1, 1), 1)
    # Below these sizes the transforms cost more than they save.
    large = x.shape[-1] >= 32 and x.shape[-2] >= 14 and x.size * filter.shape[0] >= 1 << 21
    return bool(plain and large and _dense_or_depthwise(x, filter, affine, *attributes))


def _kernel(module: str) -> Any:
    source = f"{__package__}.{module}:convolve"
    return jd.numba_kernel(source, tasks=_tasks, flat_batch=True, zeroed=False, boundscheck=False)


fused_conv2d.register_interface(jd.interfaces.Cost, _flops)
fused_conv2d.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.LOWER)

# XLA writes each convolution's result and reads it back for the activation. These finish every
# tile while it is still in registers.
fused_conv2d.register_kernel("cpu", name="tiles", when=_dense_or_depthwise)(_kernel("_fused_numba"))
fused_conv2d.register_kernel("cpu", name="winograd", when=_large_3x3)(_kernel("_winograd_numba"))
