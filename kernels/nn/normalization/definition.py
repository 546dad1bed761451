"""`nn::rms_norm` and `nn::layer_norm`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd
from jdispatch.simd import task_count

from ..shared.rows import have_one_dtype, host_kernel, widened

Array = jax.Array


def _normalize(x: Array, weight: Array, bias: Array | None, eps: float) -> Array:
    dtype = jnp.result_type(x, weight, *(() if bias is None else (bias,)))
    x = widened(x.astype(dtype))
    if bias is not None:
        # A large mean is rounded by as much as the row varies. The second one is that error.
        x = x - jax.lax.stop_gradient(jnp.mean(x, -1, keepdims=True))
        x = x - jnp.mean(x, -1, keepdims=True)
    y = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * _along_rows(weight, x)
    return (y if bias is None else y + _along_rows(bias, x)).astype(dtype)


def _along_rows(vector: Array, x: Array) -> Array:
    return jnp.expand_dims(vector.astype(x.dtype), range(x.ndim - 1))


@jd.op(
    "nn::rms_norm(Float<*b n> x, Float<n> weight, float eps=1e-6) -> Float<*b n>",
    traits=[jd.traits.Batched],
)
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, with the mean over the last axis.

    Half-precision rows are worked on in float32. A NaN makes its whole row NaN. An infinity becomes
    NaN and makes the rest of its row 0.
    """
    return _normalize(x, weight, None, eps)


@jd.op(
    "nn::layer_norm(Float<*b n> x, Float<n> weight, Float<n> bias, float eps=1e-5) -> Float<*b n>",
    traits=[jd.traits.Batched],
)
def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last axis.

    The variance divides by `n`, and keeps its digits in rows with a large mean. Half-precision rows
    are worked on in float32. A NaN or an infinity makes its whole row NaN.
    """
    return _normalize(x, weight, bias, eps)


def _pull_back(grad: Array, x: Array, weight: Array, centered: bool, eps: float) -> Any:
    dtype = jnp.result_type(grad, x, weight)
    x, weight = x.astype(dtype), weight.astype(dtype)
    bias = jnp.zeros_like(weight) if centered else None
    _, pull_back = jax.vjp(functools.partial(_normalize, eps=eps), x, weight, bias)
    return pull_back(grad.astype(dtype))


@jd.op(
    "nn::rms_norm_backward(Float<*b n> grad, Float<*b n> x, Float<n> weight, float eps)"
    " -> (Float<*b n> dx, Float<n> dweight)",
    traits=[jd.traits.Batched(summed=("dweight",))],
)
def rms_norm_backward(grad: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    """The gradients of `rms_norm`'s arguments, given that of its result."""
    return _pull_back(grad, x, weight, False, eps)[:2]


@jd.op(
    "nn::layer_norm_backward(Float<*b n> grad, Float<*b n> x, Float<n> weight, float eps)"
    " -> (Float<*b n> dx, Float<n> dweight, Float<n> dbias)",
    traits=[jd.traits.Batched(summed=("dweight", "dbias"))],
)
def layer_norm_backward(grad: Array, x: Array, weight: Array, eps: float) -> tuple[Array, ...]:
    """The gradients of `layer_norm`'s arguments, given that of its result."""
    return _pull_back(grad, x, weight, True, eps)


def _is_worth_a_call(x: Any, *others: Any) -> bool:
    *arrays, _ = others
    return have_one_dtype(x, *arrays) and x.size >= 4096 and x.shape[-1] >= 8


def _forward_tasks(x: Any, *others: Any) -> int:
    return task_count(2 * x.size, x.size // x.shape[-1])


def _backward_tasks(grad: Any, *others: Any) -> int:
    # Each task has its own weight gradient to clear and to add, which takes a few rows' time.
    return task_count(2 * grad.size, grad.size // grad.shape[-1] // 64)


# XLA passes over all the data once for each sum. These finish a row while it is in the cache.
for _op, _name, _tasks, _flops in (
    (rms_norm, "rms_norm", _forward_tasks, 4),
    (layer_norm, "layer_norm", _forward_tasks, 7),
    (rms_norm_backward, "rms_norm_backward", _backward_tasks, 11),
    (layer_norm_backward, "layer_norm_backward", _backward_tasks, 16),
):
    _kernel = host_kernel(
        f"normalization.cpu:{_name}", _tasks, ("float32", "float64"), flat_batch=True
    )
    _op.register_kernel("cpu", name="rows", when=_is_worth_a_call)(_kernel)
    _op.register_interface(jd.interfaces.Cost, lambda x, *_, flops=_flops: flops * x.size)

rms_norm.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.FLOAT32)
layer_norm.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.FLOAT32)


@rms_norm.register_vjp
def _(grad: Array, output: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    dx, dweight = rms_norm_backward(grad, x, weight, eps)
    return dx.astype(x.dtype), dweight.astype(weight.dtype)


@layer_norm.register_vjp
def _(
    grad: Array, output: Array, x: Array, weight: Array, bias: Array, eps: float
) -> tuple[Array, Array, Array]:
    dx, dweight, dbias = layer_norm_backward(grad, x, weight, eps)
    return dx.astype(x.dtype), dweight.astype(weight.dtype), dbias.astype(bias.dtype)
