"""Layer, RMS, group and batch normalization."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import Ints, along, require_shape
from .dtypes import FLOAT, cast, require, widen, working

Triple = tuple[Array, Array, Array]
_TRIPLE = "(Tensor, Tensor, Tensor)"
_AFFINE = "Tensor? weight, Tensor? bias"


def _moments(x: Array, axes: Ints) -> tuple[Array, Array]:
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(jnp.square(x - mean), axes, keepdims=True)


def _parameter_type(x: Array, weight: Array | None) -> np.dtype:
    return x.dtype if weight is None else weight.dtype


def _saved(x: Array, weight: Array | None, *statistics: Array) -> list[Array]:
    """Statistics as PyTorch hands them to a backward pass: constants, in the parameters' type."""
    return [cast(lax.stop_gradient(s), _parameter_type(x, weight)) for s in statistics]


def _input_gradient(grad: Array, normalized: Array, rstd: Array, axes: Ints) -> Array:
    """The gradient of the input, given that of `normalized = (input - mean) * rstd`."""
    mean = jnp.mean(grad, axes, keepdims=True)
    return rstd * (grad - mean - normalized * jnp.mean(grad * normalized, axes, keepdims=True))


def _trailing_axes(x: Array, shape: Ints, **parameters: Array | None) -> tuple[int, ...]:
    require("`input`", x.dtype, FLOAT)
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise jd.ShapeError(f"`input` {x.shape} does not end in `normalized_shape` {list(shape)}")
    for name, parameter in parameters.items():
        require_shape(name, parameter, shape)
    return tuple(range(x.ndim - len(shape), x.ndim))


def _over_rows(
    op: Any, x: Array, shape: Ints, parameters: list[tuple[Any, int]], eps: float
) -> Any:
    """An `nn` operator over the flattened `shape`; an absent parameter takes its neutral value."""
    length = math.prod(shape)
    vectors = [
        jnp.full(length, neutral, x.dtype) if given is None else given.reshape(length)
        for given, neutral in parameters
    ]
    rows = x.reshape(*x.shape[: x.ndim - len(shape)], length)
    return cast(op(rows, *vectors, eps=eps), x.dtype).reshape(x.shape)


@jd.op(
    "aten::layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
    "Tensor? bias=None, float eps=1e-05, bool cudnn_enable=True) -> Tensor",
    composite=True,
)
def layer_norm(x: Array, shape: Ints, weight: Any, bias: Any, eps: float, cudnn: bool) -> Array:
    _trailing_axes(x, shape, weight=weight, bias=bias)
    return _over_rows(jd.ops.nn.layer_norm, x, shape, [(weight, 1), (bias, 0)], eps)


@jd.op(
    "aten::rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None)"
    " -> Tensor",
    composite=True,
)
def rms_norm(x: Array, shape: Ints, weight: Array | None, eps: float | None) -> Array:
    _trailing_axes(x, shape, weight=weight)
    eps = float(jnp.finfo(working(x.dtype)).eps) if eps is None else eps
    return _over_rows(jd.ops.nn.rms_norm, x, shape, [(weight, 1)], eps)


@jd.op(
    f"aten::native_layer_norm(Tensor input, SymInt[] normalized_shape, {_AFFINE}, float eps)"
    f" -> {_TRIPLE}",
    composite=True,
)
def native_layer_norm(x: Array, shape: Ints, weight: Any, bias: Any, eps: float) -> Any:
    mean, variance = _moments(widen(x), _trailing_axes(x, shape))
    mean = mean if math.prod(shape) else jnp.zeros_like(mean)
    out = layer_norm(x, shape, weight, bias, eps, True)
    return out, *_saved(x, weight, mean, lax.rsqrt(variance + eps))


@jd.op(
    "aten::native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape, "
    f"Tensor mean, Tensor rstd, {_AFFINE}, bool[3] output_mask) -> {_TRIPLE}"
)
def native_layer_norm_backward(
    grad: Array, x: Array, shape: Ints, mean: Array, rstd: Array, weight: Any, bias: Any, mask: Any
) -> Triple:
    axes = _trailing_axes(x, shape, weight=weight, bias=bias)
    batch = tuple(range(axes[0]))
    mean, rstd = (widen(s).reshape(x.shape[: axes[0]] + (1,) * len(axes)) for s in (mean, rstd))
    grad, normalized = widen(grad), (widen(x) - mean) * rstd
    scaled = grad if weight is None else grad * widen(weight)
    dtype = _parameter_type(x, weight)
    return (
        cast(_input_gradient(scaled, normalized, rstd, axes), x.dtype),
        cast(jnp.sum(grad * normalized, batch), dtype),
        cast(jnp.sum(grad, batch), dtype),
    )


def _per_channel(x: Array, **vectors: Array | None) -> list[Any]:
    """Each vector shaped to broadcast along the channels of `x`, in its working type."""
    require("`input`", x.dtype, FLOAT)
    if x.ndim < 2:
        raise jd.ShapeError(f"`input` needs batch and channel dimensions, but has shape {x.shape}")
    for name, vector in vectors.items():
        require_shape(name, vector, x.shape[1:2])
    dtype = working(x.dtype)
    return [None if v is None else along(cast(v, dtype), 1, x.ndim) for v in vectors.values()]


def _affine(x: Array, normalized: Array, weight: Array | None, bias: Array | None) -> Array:
    weight, bias = _per_channel(x, weight=weight, bias=bias)
    out = normalized if weight is None else normalized * weight
    return cast(out if bias is None else out + bias, x.dtype)


def _grouped(x: Array, batch: int, channels: int, pixels: int, groups: int) -> Array:
    if groups < 1 or channels % groups or x.size != batch * channels * pixels:
        raise jd.ShapeError(f"{x.shape} does not hold {channels} channels in {groups} equal groups")
    return widen(x).reshape(batch, groups, channels // groups * pixels)


_GROUPS = "SymInt N, SymInt C, SymInt HxW, int group"


@jd.op(f"aten::native_group_norm(Tensor input, {_AFFINE}, {_GROUPS}, float eps) -> {_TRIPLE}")
def native_group_norm(
    x: Array, weight: Any, bias: Any, n: int, c: int, pixels: int, groups: int, eps: float
) -> Any:
    rows = _grouped(x, n, c, pixels, groups)
    mean, variance = _moments(rows, [2])
    rstd = lax.rsqrt(variance + eps)
    out = _affine(x, ((rows - mean) * rstd).reshape(x.shape), weight, bias)
    return out, *(cast(s[..., 0], _parameter_type(x, weight)) for s in (mean, rstd))


@jd.op(
    "aten::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-05, bool cudnn_enabled=True) -> Tensor",
    composite=True,
)
def group_norm(x: Array, groups: int, weight: Any, bias: Any, eps: float, cudnn: bool) -> Array:
    _per_channel(x)
    n, c, *pixels = x.shape
    return native_group_norm(x, weight, bias, n, c, math.prod(pixels), groups, eps)[0]


@jd.op(
    "aten::native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, "
    f"Tensor? weight, {_GROUPS}, bool[3] output_mask) -> {_TRIPLE}"
)
def native_group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    n: int,
    c: int,
    pixels: int,
    groups: int,
    mask: Any,
) -> Triple:
    mean, rstd = (widen(s).reshape(n, groups, 1) for s in (mean, rstd))
    normalized = (_grouped(x, n, c, pixels, groups) - mean) * rstd
    grad = widen(grad).reshape(n, c, pixels)
    scaled = _affine(grad, grad, weight, None).reshape(normalized.shape)
    dtype = _parameter_type(x, weight)
    return (
        cast(_input_gradient(scaled, normalized, rstd, [2]), x.dtype).reshape(x.shape),
        cast(jnp.sum(grad * normalized.reshape(grad.shape), (0, 2)), dtype),
        cast(jnp.sum(grad, (0, 2)), dtype),
    )


def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """The three results of `native_batch_norm`, then the running statistics after this batch."""
    mean, variance = _per_channel(x, running_mean=running_mean, running_var=running_var)
    if not training and (mean is None or variance is None):
        raise jd.ArgumentError("`running_mean` and `running_var` are needed unless `training`")
    if training:
        mean, variance = _moments(widen(x), [0, *range(2, x.ndim)])
    else:
        mean, variance = lax.stop_gradient((mean, variance))
    rstd = lax.rsqrt(variance + eps)
    out = _affine(x, (widen(x) - mean) * rstd, weight, bias)
    if not training:
        nothing = jnp.zeros(0)
        return out, *_saved(x, weight, nothing, nothing), running_mean, running_var

    def update(old: Array | None, new: Array) -> Array | None:
        if old is None or x.size == 0:
            return old
        return cast((1 - momentum) * widen(old) + momentum * lax.stop_gradient(new), old.dtype)

    count = cast(math.prod([x.shape[0], *x.shape[2:]]), variance.dtype)
    unbiased = variance.ravel() * count / (count - 1)
    saved = _saved(x, weight, mean.ravel(), rstd.ravel())
    return out, *saved, update(running_mean, mean.ravel()), update(running_var, unbiased)


_SCHEDULE = "bool training, float momentum, float eps"
_STATISTICS = "Tensor running_mean, Tensor running_var"
_WRITTEN = "Tensor(a!) running_mean, Tensor(b!) running_var"

jd.op(
    f"aten::_native_batch_norm_legit(Tensor input, {_AFFINE}, {_WRITTEN}, {_SCHEDULE}) -> {_TRIPLE}"
)(_batch_norm)
_functional = jd.op(
    f"aten::_native_batch_norm_legit_functional(Tensor input, {_AFFINE}, {_STATISTICS}, "
    f"{_SCHEDULE}) -> (Tensor, Tensor, Tensor, Tensor running_mean_out, Tensor running_var_out)"
)(_batch_norm)


@jd.op(
    f"aten::_native_batch_norm_legit.no_stats(Tensor input, {_AFFINE}, {_SCHEDULE}) -> {_TRIPLE}"
)
def without_statistics(
    x: Array, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Triple:
    return _batch_norm(x, weight, bias, None, None, training, momentum, eps)[:3]


@jd.op(
    f"aten::_native_batch_norm_legit_no_training(Tensor input, {_AFFINE}, {_STATISTICS}, "
    f"float momentum, float eps) -> {_TRIPLE}"
)
def no_training(
    x: Array, weight: Any, bias: Any, mean: Array, variance: Array, momentum: float, eps: float
) -> Triple:
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[:3]


@jd.op(
    f"aten::batch_norm(Tensor input, {_AFFINE}, Tensor? running_mean, Tensor? running_var, "
    f"{_SCHEDULE}, bool cudnn_enabled) -> Tensor",
    composite=True,
)
def batch_norm(x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Array:
    """Running statistics are only read. Pass `jax.Ref`s to have training update them."""
    training, momentum, eps, _ = rest
    if x.size == 0:
        return jnp.asarray(x)
    if training or mean is None or variance is None:
        _per_channel(x, running_mean=mean, running_var=variance)
        return without_statistics(x, weight, bias, training, momentum, eps)[0]
    return no_training(x, weight, bias, mean, variance, momentum, eps)[0]


# PyTorch's `batch_norm` writes to its running statistics, though its schema does not say so.
@jd.op(
    f"aten::batch_norm.refs(Tensor input, {_AFFINE}, {_WRITTEN}, {_SCHEDULE}, bool cudnn_enabled)"
    " -> Tensor",
    composite=True,
)
def batch_norm_on_refs(*arguments: Any) -> Triple:
    out, _, _, mean, variance = _functional(*arguments[:-1])
    return out, mean, variance
