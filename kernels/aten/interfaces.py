"""Cost models, and the autocast policies that PyTorch has for accelerators."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

Autocast = jd.interfaces.Autocast

_POLICIES = {
    Autocast.LOWER: "addmm baddbmm bmm convolution linear matmul mm scaled_dot_product_attention",
    Autocast.FLOAT32: (
        "_cdist_forward _pdist_forward acos asin cosh cross_entropy_loss cumsum exp expm1 "
        "group_norm layer_norm linalg_vector_norm log log10 log1p log2 log_softmax.int "
        "native_layer_norm pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int "
        "reciprocal rms_norm rsqrt sinh softmax.int softplus sum.dim_IntList tan "
        "upsample_bicubic2d.vec upsample_bilinear2d.vec upsample_linear1d.vec "
        "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec "
        "upsample_trilinear3d.vec"
    ),
    Autocast.PROMOTE: "atan2 grid_sampler_2d index_put scatter_add",
}


def _product(x: Any, other: Any) -> int:
    return 2 * x.shape[-1] * jax.eval_shape(jnp.matmul, x, other).size


def _scaled_product(addend: Any, x: Any, other: Any, **scales: Any) -> int:
    return _product(x, other) + math.prod(x.shape[:-1]) * other.shape[-1]


def _linear(x: Any, weight: Any, bias: Any) -> int:
    outputs = math.prod(x.shape[:-1]) * math.prod(weight.shape[:-1])
    return outputs * (2 * x.shape[-1] + (bias is not None))


def _convolution(x: Any, weight: Any, bias: Any, *geometry: Any) -> int:
    out = jax.eval_shape(lambda x, w: jd.ops.aten.convolution(x, w, None, *geometry), x, weight)
    transposed = geometry[3]
    products = (x if transposed else out).size * math.prod(weight.shape[1:])
    return 2 * products + (0 if bias is None else out.size)


def _convolution_backward(grad: Any, x: Any, weight: Any, bias_sizes: Any, *rest: Any) -> int:
    *geometry, (for_input, for_weight, for_bias) = rest
    return (for_input + for_weight) * _convolution(
        x, weight, None, *geometry
    ) + for_bias * grad.size


_COSTS: dict[str, Callable[..., int]] = {
    "addmm": _scaled_product,
    "baddbmm": _scaled_product,
    "bmm": _product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "linear": _linear,
    "matmul": _product,
    "mm": _product,
}

for _policy, _names in _POLICIES.items():
    for _name in _names.split():
        jd.ops[f"aten::{_name}"].register_interface(Autocast, _policy)
for _name, _cost in _COSTS.items():
    jd.ops[f"aten::{_name}"].register_interface(jd.interfaces.Cost, _cost)
