"""Normalization, as it acts at inference."""

import math

from jax import Array

import jdispatch as jd

from ._common import aten, axis_index, composite, is_channels_last
from .arithmetic import align


@composite(
    "batch_norm(Tensor x, Tensor mean, Tensor variance, Tensor? scale=None, Tensor? bias=None, "
    'float epsilon=1e-5, str data_layout="NCHW") -> (Tensor y)'
)
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: float,
    data_layout: str,
) -> Array:
    """Normalizes each channel by the given statistics."""
    axis = x.ndim - 1 if is_channels_last(data_layout) else 1
    vectors = [vector for vector in (mean, variance, scale, bias) if vector is not None]
    if x.ndim < 2 or any(vector.shape != (x.shape[axis],) for vector in vectors):
        raise jd.ShapeError(
            f"statistics and weights of shapes {[list(vector.shape) for vector in vectors]} "
            f"don't match the channels of {data_layout} {list(x.shape)}"
        )
    # Folded into two vectors, so that the pass over `x` is one multiply and one add.
    gain = aten.rsqrt(aten.add(variance, epsilon))
    gain = gain if scale is None else aten.mul(gain, scale)
    shift = aten.mul(mean, gain)
    shift = aten.neg(shift) if bias is None else aten.sub(bias, shift)
    y = aten.add(aten.mul(x, align(gain, x.ndim, axis)), align(shift, x.ndim, axis))
    return y.astype(x.dtype)


@composite(
    "layer_norm(Tensor x, Tensor? scale=None, Tensor? bias=None, float epsilon=1e-5, "
    "int begin_norm_axis=1) -> (Tensor y)"
)
def layer_norm(
    x: Array, scale: Array | None, bias: Array | None, epsilon: float, begin_norm_axis: int
) -> Array:
    """Normalizes over the axes from `begin_norm_axis` on; `scale` and `bias` are flat."""
    begin = axis_index("begin_norm_axis", begin_norm_axis, x.ndim)
    size = math.prod(x.shape[begin:])
    rows = x.reshape(*x.shape[:begin], size)
    return aten.layer_norm(rows, [size], scale, bias, epsilon).reshape(x.shape)
