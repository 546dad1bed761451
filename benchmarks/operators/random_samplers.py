"""The samplers of `jax.random`. Of other libraries' numbers, the moments are checked."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import random

from .case import Case, accelerated, normal, torch

_GENERATOR = np.random.default_rng(0)


def _moments(leaves: list[np.ndarray]) -> np.ndarray:
    """Scaled down so that the tolerance passes sampling noise, but no other distribution."""
    x = leaves[0].astype(float)
    return np.array([1, 0.01 * x.mean() / x.std(), 0.001 * np.log(x.std())])


def _sized(
    name: str, counts: tuple[int, ...], draw: Any, scale: float = 1, **fields: Any
) -> Iterator[Case]:
    """Each form gets an array of positive numbers of the result's size, and a key's data."""

    def arguments(n: int, rng: np.random.Generator) -> list[np.ndarray]:
        return [scale * (1 + normal(rng, n) ** 2), np.array([0, 7], np.uint32)]

    for size, n in zip(("small", "medium", "large"), counts):
        yield accelerated(
            f"random::{name}", size, str(n), functools.partial(arguments, n), draw,
            compared=_moments, tolerance=2e-3, **fields,
        )  # fmt: skip


def cases() -> Iterator[Case]:
    counts = 1 << 13, 1 << 18, 1 << 22
    yield from _sized(
        "uniform",
        counts,
        lambda x, key: random.uniform(key, x.shape),
        torch={"rand": lambda x, key: torch.rand(x.shape)},
        numpy={"random": lambda x, key: _GENERATOR.random(x.shape, np.float32)},
    )
    yield from _sized(
        "normal",
        counts,
        lambda x, key: random.normal(key, x.shape),
        torch={"randn": lambda x, key: torch.randn(x.shape)},
    )
    yield from _sized(
        "dropout",
        counts,
        lambda x, key: jnp.where(random.bernoulli(key, 0.9, x.shape), x / 0.9, 0),
        torch={"dropout": lambda x, key: torch.nn.functional.dropout(x, 0.1)},
    )
    # JAX's permutation is a few sorts by random keys, so it races stock JAX alone.
    yield from _sized(
        "permutation",
        (2000, 30_000, 200_000),
        lambda x, key: random.permutation(key, len(x)),
        target=10,
    )
    yield from _sized(
        "gamma",
        (2000, 30_000, 200_000),
        lambda a, key: random.gamma(key, a),
        numpy={"gamma": lambda a, key: _GENERATOR.standard_gamma(a, dtype=np.float32)},
    )
    yield from _sized(
        "poisson",
        (2000, 30_000, 200_000),
        lambda rate, key: random.poisson(key, rate),
        scale=5,
        numpy={"poisson": lambda rate, key: _GENERATOR.poisson(rate)},
    )
