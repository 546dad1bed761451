"""Max, average and adaptive pooling over the last dimensions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from ..windows import Window, slide
from .arguments import Ints, along, require_rank, require_shape, spread
from .dtypes import FLOAT, INTEGER, as_index, cast, limits, require, widen
from .gradients import with_gradient_of
from .indexing import NO_WRAP


def _windows(
    x: Array, rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Window:
    require_rank("self", x, rank + 1, rank + 2)
    require("`self`", x.dtype, INTEGER, FLOAT)
    size = spread("kernel_size", size, rank)
    stride = spread("stride", stride or size, rank)
    padding = spread("padding", padding, rank, minimum=0)
    dilation = spread("dilation", dilation, rank)
    if any(pad > k // 2 for pad, k in zip(padding, size)):
        raise jd.ArgumentError(f"`padding` {padding} is more than half of `kernel_size` {size}")
    if 0 in x.shape[-rank:]:
        raise jd.ShapeError(f"`self` {x.shape} is too small for windows of {size}")
    return slide("`self`", x.shape[-rank:], size, stride, padding, dilation, ceil_mode=ceil_mode)


def _planes(x: Array, rank: int) -> Array:
    """`x` with its pooled dimensions flattened, as the indices of a max pooling count them."""
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def _winner(a: Any, b: Any) -> Any:
    """Of two (value, position) pairs: the first largest, or the last NaN, as in PyTorch."""
    (value_a, at_a), (value_b, at_b) = a, b
    larger = (value_b > value_a) | ((value_b == value_a) & (at_b < at_a))
    take_b = larger | ((value_b != value_b) & ((value_a == value_a) | (at_b > at_a)))
    return lax.select(take_b, value_b, value_a), lax.select(take_b, at_b, at_a)


def _max_with_indices(x: Array, *window: Any, rank: int) -> tuple[Array, Array]:
    windows = _windows(x, rank, *window)
    planes, lowest = _planes(x, rank), limits(x.dtype)[0]
    positions = lax.broadcasted_iota(np.int32, planes.shape, planes.ndim - 1).reshape(x.shape)
    start = lowest, np.int32(np.iinfo(np.int32).max)
    _, where = windows.reduce((lax.stop_gradient(x), positions), start, _winner, x.ndim - rank, 0)
    # Gathering gives each window's gradient to its winner alone.
    values = jnp.take_along_axis(planes, _planes(where, rank), -1, fill_value=lowest.item())
    return values.reshape(where.shape), as_index(where)


def _max_pool(x: Array, *window: Any, rank: int) -> Array:
    """With the channels last, as the convolutions around it have them: the transposes cancel."""
    w = _windows(x, rank, *window)
    pooled = jd.ops.nn.max_pool(
        jnp.moveaxis(x, -rank - 1, -1), w.size, w.stride, w.flat_padding, w.dilation
    )
    return jnp.moveaxis(pooled, -1, -rank - 1)


def _window_arguments(rank: int) -> str:
    padding = "[0]" if rank == 1 else "0"
    return f"int[{rank}] kernel_size, int[{rank}] stride=[], int[{rank}] padding={padding}"


def _max_schema(name: str, rank: int, results: str) -> str:
    dilation = f"int[{rank}] dilation={'[1]' if rank == 1 else '1'}"
    arguments = f"Tensor self, {_window_arguments(rank)}, {dilation}, bool ceil_mode=False"
    return f"aten::max_pool{rank}d{name}({arguments}) -> {results}"


for _rank in (1, 2, 3):
    jd.op(_max_schema("", _rank, "Tensor"), composite=True)(
        functools.partial(_max_pool, rank=_rank)
    )
for _rank in (2, 3):
    jd.op(_max_schema("_with_indices", _rank, "(Tensor, Tensor)"))(
        functools.partial(_max_with_indices, rank=_rank)
    )


@jd.op(
    "aten::max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, int[2] kernel_size, "
    "int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices) -> Tensor"
)
def max_pool2d_backward(grad: Array, x: Array, *window_and_indices: Any) -> Array:
    *window, indices = window_and_indices
    shape = x.shape[:-2] + _windows(x, 2, *window).output
    require_shape("grad_output", grad, shape)
    require_shape("indices", indices, shape)
    zeros = _planes(jnp.zeros_like(x), 2)
    return jd.ops.aten.scatter_add(zeros, -1, _planes(indices, 2), _planes(grad, 2)).reshape(
        x.shape
    )


def _average(
    x: Array,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
    *,
    rank: int,
) -> Array:
    if divisor == 0:
        raise jd.ArgumentError("`divisor_override` must not be zero")
    w, wide = _windows(x, rank, size, stride, padding, [1], ceil_mode), widen(x)
    total = w.reduce(wide, wide.dtype.type(0), lax.add, x.ndim - rank, 0)
    extents = []
    for length, k, step, (pad, _), count in zip(w.image, w.size, w.stride, w.padding, w.output):
        starts, margin = np.arange(count) * step - pad, pad * count_padding
        extents.append(np.minimum(starts + k, length + margin) - np.maximum(starts, -margin))
    divisors = divisor or functools.reduce(np.multiply.outer, extents)
    return cast(lax.div(total, jnp.broadcast_to(cast(divisors, wide.dtype), total.shape)), x.dtype)


for _rank in (1, 2, 3):
    jd.op(
        f"aten::avg_pool{_rank}d(Tensor self, {_window_arguments(_rank)}, bool ceil_mode=False, "
        f"bool count_include_pad=True{'' if _rank == 1 else ', int? divisor_override=None'})"
        " -> Tensor"
    )(functools.partial(_average, rank=_rank))


def _pull_back(pool: Any, x: Array, grad: Array) -> Array:
    out, pull_back = jax.vjp(pool, x)
    require_shape("grad_output", grad, out.shape)
    return pull_back(grad)[0]


@jd.op(
    "aten::avg_pool2d_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, "
    "int[2] padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor"
)
def avg_pool2d_backward(grad: Array, x: Array, *window: Any) -> Array:
    return _pull_back(lambda x: _average(x, *window, rank=2), x, grad)


def _adaptive_average_along(x: Array, axis: int, count: int) -> Array:
    length = x.shape[axis]
    if count and length % count == 0:
        return x.reshape(*x.shape[:axis], count, length // count, *x.shape[axis + 1 :]).mean(
            axis + 1
        )
    edges = np.arange(count + 1) * length / max(count, 1)
    starts, stops = np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int)
    members = starts[:, None] + np.arange(np.max(stops - starts, initial=0))
    members = np.where(members < stops[:, None], members, length)
    total = jnp.take(x, members, axis, fill_value=0).sum(axis + 1)
    return total / along(cast(stops - starts, x.dtype), axis, x.ndim)


def _adaptive_average(x: Array, size: Ints, *, rank: int) -> Array:
    require_rank("self", x, rank + 1, rank + 2)
    require("`self`", x.dtype, FLOAT)
    if len(size) != rank or min(size) < 0 or 0 in x.shape[-rank:]:
        raise jd.ShapeError(f"the last {rank} dimensions of {x.shape} can't become {list(size)}")
    out = widen(x)
    for axis, count in enumerate(size, x.ndim - rank):
        out = _adaptive_average_along(out, axis, count)
    return cast(out, x.dtype)


jd.op("aten::adaptive_avg_pool1d(Tensor self, int[1] output_size) -> Tensor")(
    functools.partial(_adaptive_average, rank=1)
)
for _rank in (2, 3):
    _signature = f"adaptive_avg_pool{_rank}d(Tensor self, SymInt[{_rank}] output_size) -> Tensor"
    _core = jd.op(f"aten::_{_signature}")(functools.partial(_adaptive_average, rank=_rank))
    jd.op(f"aten::{_signature}", composite=True)(lambda x, size, core=_core: core(x, size))


@jd.op("aten::_adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self) -> Tensor")
def adaptive_avg_pool2d_backward(grad: Array, x: Array) -> Array:
    return _pull_back(lambda x: _adaptive_average(x, grad.shape[-2:], rank=2), x, grad)


def _max_unpool(x: Array, indices: Array, size: Ints, *settings: Ints, rank: int) -> Array:
    require_rank("self", x, rank + 1, rank + 2)
    require("`self`", x.dtype, FLOAT)
    require("`indices`", indices.dtype, INTEGER)
    if indices.shape != x.shape or len(size) != rank or min(size) < 0:
        raise jd.ShapeError(f"{x.shape} can't be put at {indices.shape} indices into {list(size)}")
    planes, places = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])
    rows, values = jnp.arange(planes)[:, None], x.reshape(planes, places)
    target = jnp.zeros((planes, math.prod(size)), x.dtype).at[rows, indices.reshape(values.shape)]
    # Where windows overlap, one value is written, but PyTorch gives each of them the gradient.
    out = with_gradient_of(
        target.set(lax.stop_gradient(values), **NO_WRAP), target.add(values, **NO_WRAP)
    )
    return out.reshape(*x.shape[:-rank], *size)


jd.op("aten::max_unpool2d(Tensor self, Tensor indices, SymInt[2] output_size) -> Tensor")(
    functools.partial(_max_unpool, rank=2)
)
jd.op(
    "aten::max_unpool3d(Tensor self, Tensor indices, SymInt[3] output_size, int[3] stride, "
    "int[3] padding) -> Tensor"
)(functools.partial(_max_unpool, rank=3))
