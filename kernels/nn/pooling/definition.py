"""`nn::max_pool3d`, which every max pooling of `nn` comes down to, and its derivatives."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd
from jdispatch.simd import task_count

from ...windows import Window, check_gradient, slide
from ..shared.rows import FLOATS, have_one_dtype, host_kernel, larger, widened

_IMAGES = "Float<*b d h w c> input"
_SETTINGS = "int[3] kernel_size, int[3] stride, int[6] padding, int[3] dilation"
_LEAST_COMPARISONS = 64
# The CPU kernels keep offsets within an image in 32 bits, and list a window's taps.
_MOST_OFFSET, _MOST_TAPS = 1 << 29, 1 << 20


def settings_of(window: Window) -> tuple[Any, ...]:
    """The arguments of these operators that stand for a window of any rank."""
    w = window.in_three_axes()
    return w.size, w.stride, w.flat_padding, w.dilation


def _window(input: Any, *settings: Any) -> Window:
    if tuple(map(len, settings[:4])) != (3, 3, 6, 3):
        raise jd.ArgumentError("nn::max_pool3d: `padding` must be six ints, and the others three")
    return slide("nn::max_pool3d", input.shape[-4:-1], *settings[:4])


def _lowest(dtype: Any) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    infinite = np.array(-np.inf, dtype)  # Some 8-bit formats have no infinity.
    return infinite if infinite < 0 else np.array(jnp.finfo(dtype).min, dtype)


@jd.op(
    f"nn::max_pool3d(Real<*b d h w c> input, {_SETTINGS}) -> Real<*b _ _ _ c>",
    traits=[jd.traits.Batched],
)
def max_pool3d(input: Array, *settings: Any) -> Array:
    """`max_pool` in three dimensions, with every setting spelled out. It has the kernels."""
    return _window(input, *settings).reduce(input, _lowest(input.dtype), larger, input.ndim - 4, 1)


def _better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Of two (value, pixel) pairs, the one that gets the gradient."""
    (value, pixel), (rival, rival_pixel) = a, b
    among_numbers = (rival > value) | ((rival == value) & (rival_pixel < pixel))
    wins = jnp.where(jnp.isnan(rival), ~jnp.isnan(value) | (rival_pixel > pixel), among_numbers)
    return jnp.where(wins, rival, value), jnp.where(wins, rival_pixel, pixel)


def _pick(values: Array, input: Array, *settings: Any) -> Array:
    """The one of `values` that lies at each window's winning pixel."""
    window, input, batch = _window(input, *settings), lax.stop_gradient(input), input.ndim - 4
    if settings[-1]:
        start = np.array(-np.inf, values.dtype)
        edges = [(0, 0, 0)] * batch + [(*sides, 0) for sides in window.padding] + [(0, 0, 0)]
        bare = dataclasses.replace(window, image=window.padded, padding=((0, 0),) * 3)

        def pool(x: Array) -> Array:
            return bare.reduce(lax.pad(x, start, edges), start, lax.max, batch, 1)

        return jax.jvp(pool, [input.astype(values.dtype)], [values])[1]
    pixels = jnp.arange(math.prod(window.image), dtype=np.int32).reshape(*window.image, 1)
    operands = widened(input), jnp.broadcast_to(pixels, input.shape)
    nobody = _lowest(operands[0].dtype), np.int32(np.iinfo(np.int32).max)
    _, winners = window.reduce(operands, nobody, _better, batch, 1)
    values, places = (lax.collapse(x, batch, batch + 3) for x in (values, winners))
    return jnp.take_along_axis(values, places, -2, mode="fill", fill_value=0).reshape(winners.shape)


@jd.op(
    f"nn::max_pool3d_backward(Float<*b _ _ _ c> grad, {_IMAGES}, {_SETTINGS}, bool like_lax=False)"
    " -> Float<*b d h w c>",
    traits=[jd.traits.Batched],
)
def backward(grad: Array, input: Array, *settings: Any) -> Array:
    """The gradient of `max_pool3d`'s input, given that of its result.

    With `like_lax` the winners are those of `jax.lax.reduce_window`'s gradient. They differ only
    in a window that holds NaN, or nothing above minus infinity.
    """
    dtype = _gradient_type(grad, input, *settings).dtype
    grad = widened(grad.astype(dtype))
    _, pull = jax.vjp(lambda x: _pick(x, input, *settings), jnp.zeros_like(input, grad.dtype))
    return pull(grad)[0].astype(dtype)


@jd.op(
    f"nn::max_pool3d_tangent(Float<*b d h w c> tangent, {_IMAGES}, {_SETTINGS},"
    " bool like_lax=False) -> Float<*b _ _ _ c>",
    traits=[jd.traits.Batched],
)
def tangent_of(tangent: Array, input: Array, *settings: Any) -> Array:
    """The tangent of `max_pool3d`'s result, given that of its input."""
    dtype = jnp.result_type(tangent, input)
    return _pick(widened(tangent.astype(dtype)), input, *settings).astype(dtype)


@max_pool3d.register_shape_rule
def _pooled(input: Any, *settings: Any) -> Any:
    shape = (*input.shape[:-4], *_window(input, *settings).output, input.shape[-1])
    return jax.ShapeDtypeStruct(shape, input.dtype)


@backward.register_shape_rule
def _gradient_type(grad: Any, input: Any, *settings: Any) -> Any:
    window = _window(input, *settings)
    check_gradient(backward.name, grad.shape[-4:-1], window)
    if settings[-1] and max(window.dilation) > 1:
        raise jd.ArgumentError(f"{backward.name}: lax has no gradient of a dilated window")
    return jax.ShapeDtypeStruct(input.shape, jnp.result_type(grad, input))


@tangent_of.register_shape_rule
def _(tangent: Any, input: Any, *settings: Any) -> Any:
    return jax.ShapeDtypeStruct(_pooled(input, *settings).shape, jnp.result_type(tangent, input))


def _comparisons(input: Any, *settings: Any) -> Any:
    return _pooled(input, *settings).size * _window(input, *settings).taps


def _fits(input: Any, *settings: Any) -> bool:
    window = _window(input, *settings)
    return bool(
        _comparisons(input, *settings) >= _LEAST_COMPARISONS
        and window.taps <= _MOST_TAPS
        and 0 < math.prod(input.shape[-4:]) <= _MOST_OFFSET
        and max(*window.stride, *window.dilation, *window.flat_padding) <= _MOST_TAPS
    )


def _tasks(input: Any, *settings: Any) -> int:
    return task_count(_comparisons(input, *settings) // 2, _pooled(input, *settings).size // 512)


def _backward_tasks(grad: Any, input: Any, *settings: Any) -> int:
    # Two tasks both look at the windows across their border, so each should span several.
    window = _window(input, *settings)
    spans = next((n // (8 * k) for n, k in zip(window.image, window.extent) if n > 1), 1)
    count = task_count(_comparisons(input, *settings), math.prod(input.shape[:-4]) * max(spans, 1))
    return 1 << count.bit_length() - 1


max_pool3d.register_kernel("cpu", name="segments", when=_fits)(
    host_kernel("pooling.cpu:forward", _tasks, FLOATS, flat_batch=True)
)
max_pool3d.register_interface(jd.interfaces.Cost, _comparisons)
for _op, _name, _count in (
    (backward, "backward", _backward_tasks),
    (tangent_of, "tangent", lambda _, *others: _tasks(*others)),
):
    _kernel = host_kernel(f"pooling.cpu:{_name}", _count, FLOATS, flat_batch=True)
    _op.register_kernel(
        "cpu", name="segments", when=lambda x, *rest: have_one_dtype(x, rest[0]) and _fits(*rest)
    )(_kernel)
    _op.register_interface(jd.interfaces.Cost, lambda _, *others: _comparisons(*others))


@max_pool3d.register_vjp
def _(grad: Array, output: Array, input: Array, *settings: Any) -> tuple[Array]:
    return (backward(grad, input, *settings),)


@max_pool3d.register_jvp
def _(tangents: Any, output: Array, input: Array, *settings: Any) -> Array:
    return tangent_of(tangents[0], input, *settings)
