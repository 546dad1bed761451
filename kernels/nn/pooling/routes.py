"""Sends JAX's windowed maximum and minimum, and their derivatives, to `nn`."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import jdispatch as jd

from ...windows import Window
from ..shared.patterns import is_better_in_a_region
from .definition import backward, max_pool3d, settings_of, tangent_of

# Steps that keep the order of pixels, and the least number with which they do. Numbers this far
# from the ends of float32 make no NaN of an infinity.
_HUGE = 1e30
_ORDERLY = dict.fromkeys(("max", "min", "add", "sub"), -_HUGE) | {"mul": 1e-30, "div": 1e-30}


def _pooled(
    op: Any, *arrays: Array, is_minimum: bool, window_dimensions: Any, window_strides: Any,
    padding: Any, base_dilation: Any = (1,), window_dilation: Any = None, **_: Any,
) -> Any:  # fmt: skip
    """`op` of `arrays`, the last of which is pooled.

    Axes before those that the window slides along become the batch, and those after them channels.
    """
    *others, input = arrays
    dilation = window_dilation or (1,) * input.ndim
    settings = window_dimensions, window_strides, tuple(map(tuple, padding)), dilation
    axes = [axis for axis, each in enumerate(zip(*settings)) if each[:3] != (1, 1, (0, 0))]
    is_float = input.dtype.name in ("bfloat16", "float16", "float32", "float64")
    if not is_float or not axes or axes[-1] - axes[0] > 2 or not input.size:
        return NotImplemented
    start, stop = axes[0], axes[-1] + 1
    spanned: list[Any] = [tuple(setting[start:stop]) for setting in (input.shape, *settings)]
    window = Window(*spanned, input_dilation=(1,) * (stop - start))  # type: ignore[misc]
    if max(base_dilation) > 1 or min(window.flat_padding) < 0 or min(window.output) < 1:
        return NotImplemented

    def arranged(x: Array) -> Array:
        x = lax.collapse(x[..., None], stop)
        x = x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)
        return jnp.expand_dims(x, range(start, start + 3 - (stop - start)))

    images = map(arranged, (*others, -input if is_minimum else input))
    result = op(*images, *settings_of(window), *[True] * len(others))
    result = -result if is_minimum and not others else result
    shape = (*result.shape[:start], *result.shape[start - stop - 1 : -1], *input.shape[stop:])
    return result.reshape(shape).astype(input.dtype)


def _keeps_order(site: Any) -> tuple[Any, float] | None:
    """The array and the number of a step that never puts two pixels in the opposite order."""
    if site is None or site.primitive not in _ORDERLY:
        return None
    orders = (
        [site.operands]
        if site.primitive in ("sub", "div")
        else [site.operands, site.operands[::-1]]
    )
    for pixels, other in orders:
        number = other.number
        if number is not None and pixels.shape == site.results[0].shape:
            return (pixels, number) if _ORDERLY[site.primitive] < number < _HUGE else None
    return None


def _forward(input: Array, *, site: Any, **params: Any) -> Any:
    [pixels], [result], size, later = site.operands, site.results, params["window_dimensions"], []
    # A step such as a ReLU gives the same after the pooling, where it has fewer pixels to work on.
    # That takes a pixel in every window.
    has_pixels = all(max(sides) < k for sides, k in zip(params["padding"], size))
    if has_pixels and max(params["window_dilation"], default=1) == 1 and input.dtype.itemsize >= 4:
        while pixels.sole_reader and (found := _keeps_order(pixels.producer)):
            later.append((getattr(lax, pixels.producer.primitive), found[1]))
            pixels = found[0]
    # Windows that don't overlap read each pixel once, so XLA computes it right where it is read.
    is_tiled = all(map(operator.le, size, params["window_strides"]))
    if is_tiled and pixels.sole_reader and is_better_in_a_region(pixels, result):
        return NotImplemented
    is_minimum = site.primitive == "reduce_window_min"
    pooled = _pooled(max_pool3d, pixels.array, is_minimum=is_minimum, **params)
    for step, number in () if pooled is NotImplemented else reversed(later):
        pooled = step(pooled, jnp.asarray(number, input.dtype))
    return pooled


def _derivative(op: Any, values: Array, input: Array, *, select_prim: Any, **params: Any) -> Any:
    if select_prim not in (lax.ge_p, lax.le_p) or values.dtype != input.dtype:
        return NotImplemented
    if op is tangent_of and any(map(any, params["padding"])):
        # XLA then visits a window's pixels in an order of its own, which decides the ties.
        return NotImplemented
    return _pooled(op, values, input, is_minimum=select_prim is lax.le_p, **params)


for _primitive, _route in {
    "reduce_window_max": _forward,
    "reduce_window_min": _forward,
    "select_and_scatter_add": functools.partial(_derivative, backward),
    "select_and_gather_add": functools.partial(_derivative, tangent_of),
}.items():
    jd.route(_primitive, platform="cpu")(_route)
