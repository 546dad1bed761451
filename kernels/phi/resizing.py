"""Resizing of images. Places are worked out in float32, as Paddle's rounding picks the pixels."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

from ._common import MAX_SIDE, Ints, aten, channels_last, composite, in_format, positive_pair

_OPTIONS = 'str data_layout="NCHW", bool align_corners=True'


def _resized(
    x: Array,
    size: Ints,
    scale: Sequence[float],
    data_layout: str,
    align_corners: bool,
    sample: Callable[[Array, int, np.ndarray, np.float32], Array],
) -> Array:
    """`sample` gets an axis, the new pixels' numbers, and how many old pixels apart they are."""
    x = channels_last(x, data_layout)
    if len(scale) > 2 or not all(1 / MAX_SIDE <= factor <= MAX_SIDE for factor in scale):
        raise jd.ArgumentError(
            f"`scale` is {list(scale)}, but must be 1 or 2 factors from 1/{MAX_SIDE} to {MAX_SIDE}"
        )
    factors = np.array([scale[0], scale[-1]] if scale else [], np.float32)
    scaled = [int(np.float32(n) * factor) for n, factor in zip(x.shape[1:3], factors)]
    size = positive_pair("size", size or scaled)
    if size == x.shape[1:3]:
        return in_format(x, data_layout)
    for axis, count in enumerate(size, 1):
        length = x.shape[axis]
        if align_corners:
            step = np.float32(length - 1) / np.float32(max(count - 1, 1))
        else:
            step = 1 / factors[axis - 1] if scale else np.float32(length) / np.float32(count)
        x = sample(x, axis, np.arange(count, dtype=np.float32), step)
    return in_format(x, data_layout)


def _take(x: Array, places: np.ndarray, axis: int) -> Array:
    places = np.minimum(places.astype(np.int32), x.shape[axis] - 1)
    times = len(places) // x.shape[axis]
    if np.array_equal(places, np.arange(x.shape[axis]).repeat(times)):
        return jnp.repeat(x, times, axis)  # A broadcast, which XLA fuses with what follows.
    return aten.index_select(x, axis, places)


@composite(f"interpolate_nearest(Tensor x, int[] size=[], float[] scale=[], {_OPTIONS}) -> Tensor")
def interpolate_nearest(
    x: Array, size: Ints, scale: Sequence[float], data_layout: str, align_corners: bool
) -> Array:
    """Resizes to `size`, or else by `scale`: one factor, or one for rows and one for columns."""

    def sample(x: Array, axis: int, pixels: np.ndarray, step: np.float32) -> Array:
        return _take(x, (step * pixels).astype(np.float64) + 0.5 * align_corners, axis)

    return _resized(x, size, scale, data_layout, align_corners, sample)


@composite(
    f"interpolate_bilinear(Tensor x, int[] size=[], float[] scale=[], {_OPTIONS}, "
    "int align_mode=1) -> Tensor"
)
def interpolate_bilinear(
    x: Array, size: Ints, scale: Sequence[float], data_layout: str, align_corners: bool, mode: int
) -> Array:
    """As `interpolate_nearest`. With `align_mode=0`, a pixel's value stands at its centre."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise jd.ShapeError(f"`x` must be floating-point, but is {x.dtype}")

    def sample(x: Array, axis: int, pixels: np.ndarray, step: np.float32) -> Array:
        half = np.float32(0.5 * (mode == 0 and not align_corners))
        places = np.maximum(step * (pixels + half) - half, 0) * (len(pixels) > 1)
        weights = (places - np.floor(places)).reshape(-1, *[1] * (3 - axis)).astype(x.dtype)
        below, above = (_take(x, np.floor(places) + offset, axis) for offset in (0, 1))
        return aten.add(aten.mul(below, 1 - weights), aten.mul(above, weights))

    return _resized(x, size, scale, data_layout, align_corners, sample)


@composite(f"interpolate_nearest_raw(Tensor x, int out_h=0, int out_w=0, {_OPTIONS}) -> Tensor")
def interpolate_nearest_raw(x: Array, out_h: int, out_w: int, layout: str, corners: bool) -> Array:
    """`interpolate_nearest` with the size as two attributes."""
    return interpolate_nearest(x, [out_h, out_w], [], layout, corners)


@composite(
    f"interpolate_bilinear_raw(Tensor x, int out_h=0, int out_w=0, {_OPTIONS}, int align_mode=1) "
    "-> Tensor"
)
def interpolate_bilinear_raw(
    x: Array, out_h: int, out_w: int, layout: str, corners: bool, mode: int
) -> Array:
    """`interpolate_bilinear` with the size as two attributes."""
    return interpolate_bilinear(x, [out_h, out_w], [], layout, corners, mode)
