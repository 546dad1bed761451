"""The norms, cross-entropy and attention."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from .case import SIZES, Case, normal, torch


def cases() -> Iterator[Case]:
    for size, shape in zip(SIZES, [(1, 8), (32, 256), (512, 768), (4096, 1024)]):
        yield _rms_norm(size, shape)
        yield _layer_norm(size, shape)
    for size, shape in zip(SIZES, [(1, 8), (64, 100), (512, 1000), (128, 32000)]):
        yield _cross_entropy(size, shape)
    for size, shape in zip(
        SIZES, [(1, 2, 1, 4), (1, 32, 4, 32), (2, 256, 8, 64), (1, 2048, 4, 64)]
    ):
        yield _attention(size, shape)
    for data in ("constant", "skewed"):
        yield _rms_norm("medium", (512, 768), data)
        yield _layer_norm("medium", (512, 768), data)
        yield _cross_entropy("medium", (512, 1000), data)
        yield _attention("medium", (2, 256, 8, 64), data)


def _values(rng: np.random.Generator, shape: tuple[int, ...], data: str) -> np.ndarray:
    """Skewed rows have a large mean, and most of their softmax underflows."""
    if data == "constant":
        return np.ones(shape, np.float32)
    return normal(rng, *shape) if data == "random" else np.exp(2 + normal(rng, *shape) / 2)


def _label(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _rms_norm(size: str, shape: tuple[int, int], data: str = "random") -> Case:
    return Case(
        "nn::rms_norm",
        size,
        _label(shape),
        lambda rng: (_values(rng, shape, data), normal(rng, shape[-1])),
        lambda x, w: jd.ops.nn.rms_norm(x, w),
        {"jnp": lambda x, w: x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w},
        {"eager": lambda x, w: torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)},
        gradient=(0, 1),
        data=data,
        compile_torch=size != "small",
    )


def _layer_norm(size: str, shape: tuple[int, int], data: str = "random") -> Case:
    def standardized(algorithm: str, x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5, algorithm=algorithm) * w + b

    return Case(
        "nn::layer_norm",
        size,
        _label(shape),
        lambda rng: (_values(rng, shape, data), normal(rng, shape[-1]), normal(rng, shape[-1])),
        lambda x, w, b: jd.ops.nn.layer_norm(x, w, b),
        {name: functools.partial(standardized, name) for name in ("stable", "fast")},
        {"eager": lambda x, w, b: torch.nn.functional.layer_norm(x, w.shape, w, b)},
        gradient=(0, 1, 2),
        data=data,
    )


def _cross_entropy(size: str, shape: tuple[int, int], data: str = "random") -> Case:
    def picked(x: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, labels[:, None], -1)[:, 0]

    return Case(
        "nn::cross_entropy",
        size,
        _label(shape),
        lambda rng: (_values(rng, shape, data), rng.integers(shape[1], size=shape[0], dtype="i4")),
        lambda x, labels: jd.ops.nn.cross_entropy(x, labels),
        {
            "logsumexp": lambda x, labels: jax.nn.logsumexp(x, -1) - picked(x, labels),
            "log_softmax": lambda x, labels: -picked(jax.nn.log_softmax(x), labels),
        },
        {"eager": lambda x, y: torch.nn.functional.cross_entropy(x, y, reduction="none")},
        gradient=(0,),
        data=data,
        to_torch=lambda x, labels: (x, labels.long()),
    )


def _attention(size: str, shape: tuple[int, int, int, int], data: str = "random") -> Case:
    def flash(*arrays: Any) -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in arrays), is_causal=True
        )
        return out.transpose(1, 2)

    return Case(
        "nn::attention",
        size,
        f"{_label(shape)}, causal",
        lambda rng: [_values(rng, shape, data) for _ in range(3)],
        lambda q, k, v: jd.ops.nn.attention(q, k, v, is_causal=True),
        {"jax.nn": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True)},
        {"flash": flash},
        gradient=(0, 1, 2),
        data=data,
        tolerance=1e-3 if data == "skewed" else 1e-4,
    )
