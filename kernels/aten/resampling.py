"""Resizing images, and sampling them at given points."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import Ints, along, one_of, require_rank
from .dtypes import FLOAT, cast, category, inexact, require, require_same, widen, working

# Each neighbour's offset from the point below, and its weight, given the point's fraction.
Taps = Callable[[Any], list[tuple[int, Any]]]


def _linear(t: Any) -> list[tuple[int, Any]]:
    return [(0, 1 - t), (1, t)]


def _cubic(t: Any) -> list[tuple[int, Any]]:
    """Keys' cubic convolution, with a = -0.75."""

    def near(d: Any) -> Any:
        return (1.25 * d - 2.25) * d * d + 1

    def far(d: Any) -> Any:
        return ((3.75 - 0.75 * d) * d - 6) * d + 3

    return [(-1, far(t + 1)), (0, near(t)), (1, near(1 - t)), (2, far(2 - t))]


def _targets(
    x: Array, rank: int, size: Ints | None, scales: Sequence[float] | None
) -> list[tuple[int, int, float]]:
    """For each spatial axis: the axis, its new length, and input pixels per output pixel."""
    require_rank("input", x, rank + 2)
    if (size is None) == (scales is None) or len(size or scales or ()) != rank:
        raise jd.ArgumentError(f"give either `output_size` or `scale_factors`, as {rank} numbers")
    old = x.shape[2:]
    new = size or [int(n * scale) for n, scale in zip(old, scales or ())]
    if min(*old, *new) < 1:
        raise jd.ShapeError(f"an image of size {old} can't be resized to {tuple(new)}")
    steps = [1 / scale for scale in scales] if scales else [n / m for n, m in zip(old, new)]
    return list(zip(range(2, x.ndim), new, steps))


def _resize_nearest(x: Array, size: Ints | None, scales: Any, *, rank: int) -> Array:
    targets = _targets(x, rank, size, scales)
    # PyTorch's kernel for small images ignores the scale where it keeps or doubles a length.
    is_small = rank == 2 and sum(length for _, length, _ in targets) <= 128
    for axis, length, step in targets:
        if is_small and length in (x.shape[axis], 2 * x.shape[axis]):
            step = x.shape[axis] / length
        source = np.arange(length, dtype=np.float32) * np.float32(step)  # Rounded as PyTorch's is.
        x = x.take(source.astype(np.int32), axis, mode="clip")
    return x


def _resize(
    x: Array, size: Ints | None, align_corners: bool, scales: Any, *, rank: int, taps: Taps
) -> Array:
    if x.dtype != np.uint8:
        require("`input`", x.dtype, FLOAT)
    real = working(inexact(x.dtype))
    out = cast(x, real)
    for axis, length, step in _targets(x, rank, size, scales):
        old, points = x.shape[axis], np.arange(length, dtype=real)
        if length == old and taps is _linear:
            continue
        if align_corners:
            source = points * real.type((old - 1) / (length - 1) if length > 1 else 0)
        else:
            source = (points + 0.5) * real.type(step) - 0.5
        if taps is _linear:
            source = np.maximum(source, 0)
        below = np.floor(source)
        terms = (
            out.take(np.clip(below + offset, 0, old - 1).astype(np.int32), axis, mode="clip")
            * along(weight, axis, x.ndim)
            for offset, weight in taps(source - below)
        )
        out = functools.reduce(jnp.add, terms)
    return cast(out if category(x.dtype) == FLOAT else jnp.clip(out + 0.5, 0, 255), x.dtype)


for _rank in (1, 2, 3):
    jd.op(
        f"aten::upsample_nearest{_rank}d.vec(Tensor input, SymInt[]? output_size, "
        "float[]? scale_factors) -> Tensor"
    )(functools.partial(_resize_nearest, rank=_rank))
for _name, _rank, _taps in (
    ("linear1d", 1, _linear),
    ("bilinear2d", 2, _linear),
    ("trilinear3d", 3, _linear),
    ("bicubic2d", 2, _cubic),
):
    jd.op(
        f"aten::upsample_{_name}.vec(Tensor input, SymInt[]? output_size, bool align_corners, "
        "float[]? scale_factors) -> Tensor"
    )(functools.partial(_resize, rank=_rank, taps=_taps))


def _triangle(d: np.ndarray) -> np.ndarray:
    return np.maximum(1 - d, 0)


def _keys(d: np.ndarray) -> np.ndarray:
    """Keys' cubic convolution, with Pillow's a = -0.5."""
    far = np.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0)
    return np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, far)


def _resize_antialiased(
    x: Array, size: Ints | None, align_corners: bool, scales: Any, *, curve: Any, reach: int
) -> Array:
    """The filter is stretched by as much as the image shrinks, and cut off at the border."""
    if x.dtype != np.uint8:
        require("`input`", x.dtype, FLOAT)
    real = working(inexact(x.dtype))
    out = cast(x, real)
    for axis, length, step in reversed(_targets(x, 2, size, scales)):
        old = x.shape[axis]
        if length == old:
            continue
        if align_corners:
            step = (old - 1) / (length - 1) if length > 1 else 0
        centres, stretch = real.type(step) * (np.arange(length)[:, None] + 0.5), max(step, 1)
        first = np.maximum(centres - reach * stretch + 0.5, 0).astype(np.int32)
        pixels = first + np.arange(2 * math.ceil(reach * stretch) + 1, dtype=np.int32)
        weights = curve(np.abs(pixels - centres + 0.5) / stretch) * (pixels < old)
        weights = (weights / np.where(weights.any(1), weights.sum(1), 1)[:, None]).astype(real)
        weights = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
        out = jnp.where(weights != 0, out.take(pixels, axis, mode="clip") * weights, 0).sum(
            axis + 1
        )
        if x.dtype == np.uint8:  # PyTorch rounds after each axis.
            out = jnp.floor(jnp.clip(out + 0.5, 0, 255))
    return cast(out, x.dtype)


for _name, _curve, _reach in (("bilinear2d", _triangle, 1), ("bicubic2d", _keys, 2)):
    jd.op(
        f"aten::_upsample_{_name}_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, "
        "float[]? scale_factors) -> Tensor"
    )(functools.partial(_resize_antialiased, curve=_curve, reach=_reach))


_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _bring_inside(point: Array, length: int, padding: int, align_corners: bool) -> Array:
    if padding == _ZEROS:
        return point
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == _REFLECTION and span > 0:
        phase = (point - low) % (2 * span)
        point = low + jnp.where(phase > span, 2 * span - phase, phase)
    return jnp.where(point > 0, jnp.where(point < length - 1, point, length - 1), 0)


def _neighbours(
    coordinate: Array, length: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Array, Any]]:
    """The pixels along one axis that a coordinate in [-1, 1] reads, with their weights."""
    inside = functools.partial(
        _bring_inside, length=length, padding=padding, align_corners=align_corners
    )
    point = (coordinate + 1) * ((length - 1) / 2 if align_corners else length / 2)
    point = point if align_corners else point - 0.5
    if mode == _NEAREST:
        return [(jnp.round(inside(point)), 1)]
    if mode == _BILINEAR:
        point = inside(point)
        below = jnp.floor(point)
        return [(below + offset, weight) for offset, weight in _linear(point - below)]
    below = jnp.floor(point)
    return [(inside(below + offset), weight) for offset, weight in _cubic(point - below)]


@jd.op(
    "aten::grid_sampler_2d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, "
    "bool align_corners) -> Tensor"
)
def grid_sampler_2d(x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    require("`input`", x.dtype, FLOAT)
    require_same(input=x, grid=grid)
    require_rank("input", x, 4)
    if grid.ndim != 4 or (grid.shape[0], grid.shape[3]) != (x.shape[0], 2):
        raise jd.ShapeError(f"`grid` must have shape ({x.shape[0]}, h, w, 2), not {grid.shape}")
    options = (
        one_of("interpolation_mode", mode, range(3)),
        one_of("padding_mode", padding, range(3)),
    )

    def sample(image: Array, points: Array) -> Array:
        rows = _neighbours(points[..., 1], x.shape[2], *options, align_corners)
        columns = _neighbours(points[..., 0], x.shape[3], *options, align_corners)
        terms = []
        for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
            place = image.at[:, cast(row, np.int32), cast(column, np.int32)]
            pixels = place.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            terms.append(pixels * (row_weight * column_weight))
        return functools.reduce(lax.add, terms)

    return cast(jax.vmap(sample)(widen(x), widen(grid)), x.dtype)
