"""Programs about points in a few dimensions. Each takes the points and some centres."""

from typing import Any

import jax
import jax.numpy as jnp


def distances(points: Any, centres: Any) -> Any:
    return ((points[:, None] - centres) ** 2).sum(-1)


def k_means(points: Any, centres: Any) -> Any:
    def step(_: Any, centres: Any) -> Any:
        labels, count = distances(points, centres).argmin(1), len(centres)
        sizes = jnp.maximum(jnp.bincount(labels, length=count), 1)
        return jax.ops.segment_sum(points, labels, count) / sizes[:, None]

    return jax.lax.fori_loop(0, 10, step, centres)


def mixture(points: Any, centres: Any) -> Any:
    def step(_: Any, centres: Any) -> Any:
        shares = jax.nn.softmax(-distances(points, centres))
        return shares.T @ points / shares.sum(0)[:, None]

    return jax.lax.fori_loop(0, 10, step, centres)


def forces(points: Any, centres: Any) -> Any:
    return jax.grad(lambda x: jax.lax.rsqrt(distances(x, centres) + 1).sum())(points)


PROGRAMS = distances, k_means, mixture, forces
SIZES = (500, 10, 2), (5000, 24, 3), (50_000, 12, 8)
"""Points, centres and dimensions."""
