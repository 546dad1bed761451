"""Selection, scans and sparse products, written as plain JAX code."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .array_ordering import label
from .case import Case, accelerated, normal, torch

Shapes = tuple[tuple[int, ...], ...]


def _sized(
    operator: str, shapes: Shapes, plain: Any, data: Any = normal, **fields: Any
) -> Iterator[Case]:
    """A small, a medium and a large case on one array."""
    for size, shape in zip(("small", "medium", "large"), shapes):
        arguments = functools.partial(lambda shape, rng: [data(rng, *shape)], shape)
        yield accelerated(f"array::{operator}", size, label(shape), arguments, plain, **fields)


def _nearly_sorted(rng: np.random.Generator, n: int) -> np.ndarray:
    """One element in a hundred is out of place."""
    return np.where(rng.random(n) < 0.01, normal(rng, n), np.sort(normal(rng, n)))


def _selection() -> Iterator[Case]:
    for name, axis, shapes in (
        ("argmax of rows", 1, ((64, 256), (1024, 1000), (256, 32000))),
        ("argmax of columns", 0, ((64, 256), (1000, 1024), (2048, 2048))),
    ):

        def argmax(x: Any, axis: int = axis) -> Any:
            return x.argmax(axis)

        yield from _sized(name, shapes, argmax, torch={"argmax": argmax}, numpy={"argmax": argmax})
    yield from _sized(
        "quantile",
        ((16, 256), (32, 2000), (128, 4000)),
        lambda x: jnp.quantile(x, 0.9, 1),
        torch={"quantile": lambda x: x.quantile(0.9, 1)},
        numpy={"quantile": lambda x: np.quantile(x, 0.9, 1)},
        gradient=(0,),
    )
    yield from _sized(
        "partition",
        ((16, 256), (64, 1024), (128, 4000)),
        lambda x: jnp.partition(x, x.shape[1] // 3),
        numpy={"partition": lambda x: np.partition(x, x.shape[1] // 3)},
        compared=lambda leaves: np.sort(leaves[0]),
    )
    yield from _sized(
        "sort of nearly sorted data",
        ((4096,), (1 << 16,), (1 << 20,)),
        jnp.sort,
        _nearly_sorted,
        numpy={"stable": functools.partial(np.sort, stable=True), "sort": np.sort},
    )
    yield from _sized(
        "lexsort",
        ((2, 2000), (2, 30_000), (2, 300_000)),
        jnp.lexsort,
        lambda rng, *shape: rng.integers(0, 1000, shape, np.int32),
        numpy={"lexsort": np.lexsort},
    )
    yield from _sized(
        "nonzero",
        ((1 << 14,), (1 << 20,), (1 << 22,)),
        lambda x: jnp.flatnonzero(x > 1, size=x.size // 5),
        torch={"nonzero": lambda x: (x > 1).nonzero()[:, 0]},
        numpy={"nonzero": lambda x: np.flatnonzero(x > 1)},
    )


def _scans() -> Iterator[Case]:
    shapes = (64, 256), (1024, 192), (512, 2048)
    yield from _sized(
        "cummax",
        shapes,
        lambda x: jax.lax.cummax(x, 1),
        numpy={"accumulate": lambda x: np.maximum.accumulate(x, 1)},
    )
    yield from _sized(
        "cumprod",
        shapes,
        lambda x: jnp.cumprod(x, 1),
        lambda rng, *shape: 1 + normal(rng, *shape) / 100,
        torch={"cumprod": lambda x: x.cumprod(1)},
        numpy={"cumprod": lambda x: x.cumprod(1)},
    )
    yield from _sized(
        "cumlogsumexp",
        shapes,
        lambda x: jax.lax.cumlogsumexp(x, 1),
        torch={"logcumsumexp": lambda x: x.logcumsumexp(1)},
    )


def _csr(x: np.ndarray, weights: np.ndarray, edges: np.ndarray) -> tuple[Any, np.ndarray]:
    import scipy.sparse

    return scipy.sparse.csr_array((weights, edges.T), (len(x), len(x))), x


def _sparse(size: str, nodes: int, d: int) -> Iterator[Case]:
    def graph(rng: np.random.Generator) -> list[np.ndarray]:
        edges = rng.integers(0, nodes, (10 * nodes, 2), np.int32)
        return [normal(rng, nodes, d), normal(rng, 10 * nodes), edges]

    def matrix(rng: np.random.Generator) -> list[np.ndarray]:
        x, weights, edges = graph(rng)
        return [x, weights, edges[np.lexsort(edges.T[::-1])]]

    def product(x: jax.Array, weights: jax.Array, edges: jax.Array) -> jax.Array:
        from jax.experimental import sparse

        return sparse.BCOO((weights, edges), shape=(nodes, nodes)) @ x

    def messages(x: jax.Array, weights: jax.Array, edges: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x[edges[:, 1]] * weights[:, None], edges[:, 0], nodes)

    def index_add(x: Any, weights: Any, edges: Any) -> Any:
        terms = x.index_select(0, edges[:, 1]) * weights[:, None]
        return torch.zeros_like(x).index_add(0, edges[:, 0], terms)

    shape = f"{10 * nodes} edges, {nodes} x {d}"
    yield accelerated(
        "array::sparse product", size, shape, matrix, product,
        numpy={"csr": lambda matrix, x: matrix @ x}, to_numpy=_csr,
    )  # fmt: skip
    yield accelerated(
        "array::message passing", size, shape, graph, messages, gradient=(0, 1),
        torch={"index_add": index_add},
        to_torch=lambda x, weights, edges: (x, weights, edges.long()),
    )  # fmt: skip


def cases() -> Iterator[Case]:
    yield from _selection()
    yield from _scans()
    for size, nodes, d in (("small", 300, 16), ("medium", 3000, 64), ("large", 30_000, 32)):
        yield from _sparse(size, nodes, d)
