"""A convolution or a matrix product, with the per-channel arithmetic and activation after it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd
from jdispatch.simd import task_count

from ...windows import Ints, Window, slide
from ..convolution.choices import fits_tiles, forward_tasks, method_of, suits_strips, suits_winograd
from ..convolution.interface import convolve
from ..convolution.traced import Convolution
from ..shared.epilogue import finish_array
from ..shared.rows import host_kernel, widened

_EPILOGUE = "float[2] clip, bool gated"
_WEIGHTS = np.dtype(np.float32), np.dtype(jnp.bfloat16)


def _finish(y: Array, affine: Array, residual: Any, clip: Sequence[float], gated: bool) -> Array:
    a, b, c, d = jnp.expand_dims(affine.astype(y.dtype), range(1, y.ndim))
    shift = b if residual is None else b + residual.astype(y.dtype)
    return finish_array(y, (a, shift, c, d), (*clip, gated))


def _check_clip(clip: Sequence[float]) -> None:
    if len(clip) != 2 or not clip[0] <= clip[1]:
        raise jd.ArgumentError(f"`clip` must be a low and a high bound, not {list(clip)}")


@jd.op(
    "nn::fused_conv2d(Float<*b h w c> x, Float<_ _ _ _> filter, Float<4 o> affine, "
    f"int[2] strides, int[4] paddings, int[2] dilations, int groups, {_EPILOGUE}, "
    "Float<*b _ _ o>? residual=None, bool filters_first=True) -> Float<*b _ _ o>",
    traits=[jd.traits.Batched],
)
def fused_conv2d(
    x: Array, filter: Array, affine: Array, strides: Ints, paddings: Ints, dilations: Ints,
    groups: int, clip: Sequence[float], gated: bool, residual: Array | None, filters_first: bool,
) -> Array:  # fmt: skip
    """`activation(conv2d(x, filter) * a + b + residual) * c + d` on channels-last images.

    `affine` holds `a`, `b`, `c` and `d`; `paddings` is top, bottom, left and right. The activation
    clips to the bounds `clip`, and then applies hardswish if `gated`. `filter` is (filters,
    channels / groups, rows, columns), or (rows, columns, channels / groups, filters) if not
    `filters_first`.
    """
    settings = strides, paddings, dilations, groups, clip, gated
    dtype = _convolved(x, filter, affine, *settings, residual, filters_first).dtype
    window = _window(x, filter, filters_first, strides, paddings, dilations)
    y = convolve(x.astype(dtype), filter.astype(dtype), None, window, groups, False, filters_first)
    return _finish(y, affine, residual, clip, gated)


def _window(x: Any, filter: Any, filters_first: bool, *settings: Ints) -> Window:
    size = filter.shape[2:] if filters_first else filter.shape[:2]
    return slide("nn::fused_conv2d", x.shape[-3:-1], size, *settings)


@fused_conv2d.register_shape_rule
def _convolved(
    x: Any, filter: Any, affine: Any, strides: Ints, paddings: Ints, dilations: Ints, groups: int,
    clip: Sequence[float], gated: bool, residual: Any, filters_first: bool,
) -> jax.ShapeDtypeStruct:  # fmt: skip
    """The kernel checks no index, so this must refuse all that would lead it astray."""
    filters, depth = filter.shape[:2] if filters_first else filter.shape[:1:-1]
    if filters != affine.shape[1]:
        raise jd.ShapeError(f"`affine` has {affine.shape[1]} columns for {filters} filters")
    if not filter.size or x.shape[-1] != depth * groups or filters % groups:
        raise jd.ShapeError(
            f"a filter of shape {list(filter.shape)} in {groups} groups does not fit "
            f"{x.shape[-1]} channels"
        )
    if (len(strides), len(paddings), len(dilations)) != (2, 4, 2) or min(paddings) < 0:
        raise jd.ArgumentError("`strides` and `dilations` must be two sizes, and `paddings` four")
    _check_clip(clip)
    pixels = _window(x, filter, filters_first, strides, paddings, dilations).output
    shape = (*x.shape[:-3], *pixels, filters)
    if residual is not None and residual.shape != shape:
        raise jd.ShapeError(f"`residual` must be {list(shape)}, but is {list(residual.shape)}")
    dtype = jnp.result_type(*(a.dtype for a in (x, filter, affine, residual) if a is not None))
    return jax.ShapeDtypeStruct(shape, dtype)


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

    `weight` is `[k, n]`, or `[n, k]` if `transposed`, as `torch.nn.Linear` keeps it. The CPU
    kernels read a bfloat16 `weight` without converting all of it, and sum in float32.
    """
    dtype = _multiplied(x, weight, affine, residual, transposed, clip, gated).dtype
    contraction = ((x.ndim - 1,), (int(transposed),)), ((), ())
    y = lax.dot_general(x.astype(dtype), weight.astype(dtype), contraction)
    return _finish(y, affine, residual, clip, gated)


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


def _convolution(x: Any, filter: Any, affine: Any, *attributes: Any) -> Convolution:
    groups, filters_first = attributes[3], attributes[-1]
    window = _window(x, filter, filters_first, *attributes[:3]).in_three_axes()
    return Convolution(
        window, x.shape[:-3], x.shape[-1], affine.shape[1], groups, False, filters_first
    )


def _product(x: Any, weight: Any, affine: Any, *others: Any) -> Convolution:
    """A matrix product is a convolution of images with one pixel."""
    point = Window((), (), (), (), (), ()).in_three_axes()
    return Convolution(point, x.shape[:-1], x.shape[-1], affine.shape[1], 1, False, False)


def _are_singles(*arrays: Any) -> bool:
    return all(array is None or array.dtype == np.float32 for array in arrays)


def _reads_weight(x: Any, weight: Any, affine: Any, residual: Any, *others: Any) -> bool:
    is_large = _product(x, weight, affine).products >= 1 << 16
    return bool(_are_singles(x, affine, residual) and weight.dtype in _WEIGHTS and is_large)


def _has_many_rows(*arguments: Any) -> bool:
    """Few rows don't repay the copying of the weights, unless XLA would convert those anyway."""
    c, is_half = _product(*arguments), arguments[1].dtype == jnp.bfloat16
    return _reads_weight(*arguments) and (is_half or (c.pixels >= 16 and c.products >= 1 << 19))


def _has_few_rows(*arguments: Any) -> bool:
    c, transposed = _product(*arguments), arguments[4]
    return bool(_reads_weight(*arguments) and transposed and c.pixels <= 8 and c.channels >= 64)


def _few_row_tasks(*arguments: Any) -> int:
    c = _product(*arguments)
    return task_count(c.products // 2, c.filters // 32)


def _register_convolution(name: str, suits: Callable[[Convolution], bool]) -> None:
    def when(*arguments: Any) -> bool:
        return _are_singles(*arguments[:3], arguments[-2]) and suits(_convolution(*arguments))

    kernel = host_kernel(
        "fused.cpu:conv2d", lambda *arguments: forward_tasks(name, _convolution(*arguments)),
        specialize=lambda *arguments: (method_of(name, _convolution(*arguments)),), flat_batch=True,
    )  # fmt: skip
    fused_conv2d.register_kernel("cpu", name=name, when=when)(kernel)


for _op, _describe in ((fused_conv2d, _convolution), (fused_linear, _product)):
    _op.register_interface(jd.interfaces.Cost, lambda *args, of=_describe: 2 * of(*args).products)
    _op.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.LOWER)

# XLA writes each product and reads it back for the activation. These finish every tile while it
# is still in the cache.
_register_convolution("tiles", fits_tiles)
_register_convolution("strips", suits_strips)
_register_convolution("winograd", suits_winograd)
fused_linear.register_kernel("cpu", name="tiles", when=_has_many_rows)(
    host_kernel(
        "fused.cpu:linear", lambda *arguments: forward_tasks("tiles", _product(*arguments), 4),
        flat_batch=True, half_as_bits=True,
    )
)  # fmt: skip
fused_linear.register_kernel("cpu", name="few_rows", when=_has_few_rows)(
    host_kernel(
        "fused.cpu_few_rows:linear", _few_row_tasks, flat_batch=True, half_as_bits=True,
        specialize=lambda x, weight, *_: (bool(weight.dtype == jnp.bfloat16),),
    )
)  # fmt: skip


def _needs_widening(x: Any, weight: Any, affine: Any, residual: Any, *others: Any) -> bool:
    dtypes = {array.dtype for array in (x, weight, affine, residual) if array is not None}
    is_large = _product(x, weight, affine).products >= 1 << 16
    return bool(dtypes <= {*_WEIGHTS} and not _are_singles(x, affine, residual) and is_large)


@fused_linear.register_kernel("cpu", name="widened", when=_needs_widening)
def _(x: Array, weight: Array, affine: Array, residual: Array | None, *others: Any) -> Array:
    """Only the weights are large, and the other kernels read those in bfloat16."""
    dtype = _multiplied(x, weight, affine, residual, *others).dtype
    x, affine, residual = jax.tree.map(widened, (x, affine, residual))
    return fused_linear(x, weight, affine, residual, *others).astype(dtype)
