"""`nn::cross_entropy`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from jdispatch.simd import task_count

from ..shared.rows import have_one_dtype, host_kernel, widened

Array = jax.Array


def _summarize(logits: Array) -> tuple[Array, Array]:
    """Each row's peak and the sum of `exp(row - peak)`, with an axis of size 1 for the classes."""
    logits = widened(logits)
    peak = jax.lax.stop_gradient(jnp.max(logits, -1, keepdims=True, initial=-jnp.inf))
    return peak, jnp.sum(jnp.exp(logits - peak), -1, keepdims=True)


def _classes(labels: Array, n: int) -> Array:
    """The labels with an axis added, and negative where they name no class."""
    labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
    return jnp.where((labels >= 0) & (labels < n), labels.astype(jnp.int32), -1)[..., None]


def _loss(logits: Array, labels: Array, peak: Array, total: Array) -> Array:
    classes = _classes(labels, logits.shape[-1])
    picked = jnp.take_along_axis(logits, classes, -1, mode="clip") if logits.shape[-1] else peak
    loss = jnp.log(total) - (widened(picked) - peak)
    return jnp.where(classes >= 0, loss, jnp.nan)[..., 0].astype(logits.dtype)


def _gradient(grad: Array, logits: Array, labels: Array, peak: Array, total: Array) -> Array:
    classes = _classes(labels, logits.shape[-1])
    # A row that is left out may hold anything, and none of it may reach a derivative.
    weight, shifted = (
        jnp.where(classes >= 0, x, 0) for x in (grad[..., None], widened(logits) - peak)
    )
    weight, total = weight.astype(total.dtype), jnp.where(classes >= 0, total, 1)
    dlogits = jnp.exp(shifted) * (weight / total)
    is_label = classes == jax.lax.broadcasted_iota(np.int32, logits.shape, logits.ndim - 1)
    return jnp.where(is_label, dlogits - weight, dlogits).astype(jnp.result_type(grad, logits))


@jd.op(
    "nn::cross_entropy(Float<*b n> logits, Integer<*b> labels) -> Float<*b>",
    traits=[jd.traits.Batched],
)
def cross_entropy(logits: Array, labels: Array) -> Array:
    """The loss of each row, `-log_softmax(logits)[label]`, with the classes on the last axis.

    A label outside `range(n)`, negative ones included, has the loss NaN and passes no gradient
    back, whatever its logits are. So `jnp.where(labels >= 0, loss, 0)` leaves out padding that is
    labelled -1 or -100.

    A logit of `-inf` rules its class out. A row with NaN, with `inf` or with nothing but `-inf` has
    the loss NaN. Half-precision rows are worked on in float32.

    The CUDA kernel `"pallas"` takes a multiple of 128 classes. It has not been run on a GPU, so it
    is used only when pinned or tuned.
    """
    return _loss(logits, labels, *_summarize(logits))


@jd.op(
    "nn::cross_entropy_backward(Float<*b> grad, Float<*b n> logits, Integer<*b> labels)"
    " -> Float<*b n>",
    traits=[jd.traits.Batched],
)
def cross_entropy_backward(grad: Array, logits: Array, labels: Array) -> Array:
    """The gradient of `cross_entropy`'s logits, given that of its result."""
    logits = jnp.where(_classes(labels, logits.shape[-1]) >= 0, logits, 0)
    return _gradient(grad, logits, labels, *_summarize(logits))


def _is_worth_a_call(logits: Any, labels: Any) -> bool:
    return bool(logits.size >= 4096 and logits.shape[-1] >= 8)


def _tasks(logits: Any, labels: Any) -> int:
    return task_count(4 * logits.size, labels.size)


# XLA writes out the exponentials, and reads everything three times. These read a row once.
cross_entropy.register_kernel("cpu", name="rows", when=_is_worth_a_call)(
    host_kernel("cross_entropy.cpu:forward", _tasks, flat_batch=True)
)
cross_entropy_backward.register_kernel(
    "cpu",
    name="rows",
    when=lambda grad, logits, labels: (
        have_one_dtype(grad, logits) and _is_worth_a_call(logits, labels)
    ),
)(host_kernel("cross_entropy.cpu:backward", lambda grad, *args: _tasks(*args), flat_batch=True))


def _suits_pallas(logits: Any, labels: Any) -> bool:
    return bool(logits.size and logits.shape[-1] % 128 == 0 and logits.dtype.itemsize in (2, 4))


def _summarize_in_one_pass(logits: Array) -> tuple[Array, Array]:
    from .gpu import summarize  # Pallas is slow to import.

    return summarize(logits)


@cross_entropy.register_kernel("cuda", name="pallas", when=_suits_pallas, opt_in=True)
def _(logits: Array, labels: Array) -> Array:
    return _loss(logits, labels, *_summarize_in_one_pass(logits))


@cross_entropy_backward.register_kernel(
    "cuda", name="pallas", when=lambda grad, *args: _suits_pallas(*args), opt_in=True
)
def _(grad: Array, logits: Array, labels: Array) -> Array:
    return _gradient(grad, logits, labels, *_summarize_in_one_pass(logits))


cross_entropy.register_interface(jd.interfaces.Cost, lambda logits, labels: 4 * logits.size)
cross_entropy_backward.register_interface(
    jd.interfaces.Cost, lambda grad, logits, labels: 5 * logits.size
)
cross_entropy.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.FLOAT32)


@cross_entropy.register_sampler
def _sample(rng: np.random.Generator, logits: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    n = min(max(logits.shape[-1], 1), np.iinfo(labels.dtype).max)
    return (
        rng.standard_normal(logits.shape).astype(logits.dtype),
        rng.integers(n, size=labels.shape, dtype=labels.dtype),
    )


@cross_entropy_backward.register_sampler
def _(rng: np.random.Generator, grad: Any, logits: Any, labels: Any) -> tuple[np.ndarray, ...]:
    return np.ones(grad.shape, grad.dtype), *_sample(rng, logits, labels)


@cross_entropy.register_vjp
def _(grad: Array, output: Array, logits: Array, labels: Array) -> tuple[Array, None]:
    return cross_entropy_backward(grad, logits, labels), None
