"""`array::gather_scatter`, and `gather_dot` for its gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from jdispatch.simd import task_count

from ..shared.rows import FLOATS, cpu_kernel, parts_of

Array = jax.Array
# XLA fuses fewer products than this with their neighbours.
_WORTH_A_CALL = 2048


def _rows_at(x: Array, positions: Array) -> Array:
    if not x.shape[0]:
        return jnp.zeros((*positions.shape, x.shape[1]), x.dtype)
    return x.at[positions].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _each_graph(fn: Any, rank: int) -> Any:
    return functools.reduce(lambda fn, _: jax.vmap(fn), range(rank), fn)


@jd.op(
    "array::gather_scatter(Float<*b n d> x, Int<*b e> sources, Int<*b e> targets, int size,"
    " Float<*b e>? weights=None) -> Float<*b size d>",
    traits=[jd.traits.Batched],
)
def gather_scatter(
    x: Array, sources: Array, targets: Array, size: int, weights: Array | None = None
) -> Array:
    """`size` rows of zeros, after `result[targets[i]] += weights[i] * x[sources[i]]` for each `i`.

    This is a sparse matrix times `x`, or a round of messages along the edges of a graph. No array
    with a row for each edge is made. As in `jax.ops.segment_sum`, the terms are added one after the
    other, and a target that is negative or too large is dropped. Such a source reads zeros.
    """

    def one(x: Array, sources: Array, targets: Array, weights: Array | None) -> Array:
        terms = _rows_at(x, sources)
        terms = terms if weights is None else weights[:, None] * terms
        return jax.ops.segment_sum(terms, targets, size)

    return _each_graph(one, x.ndim - 2)(x, sources, targets, weights)


@jd.op(
    "array::gather_dot(Float<*b n d> x, Float<*b m d> y, Int<*b e> sources, Int<*b e> targets)"
    " -> Float<*b e>",
    traits=[jd.traits.Batched],
)
def gather_dot(x: Array, y: Array, sources: Array, targets: Array) -> Array:
    """`x[sources[i]] @ y[targets[i]]` for each `i`. A row outside its array reads zeros."""

    def one(x: Array, y: Array, sources: Array, targets: Array) -> Array:
        return (_rows_at(x, sources) * _rows_at(y, targets)).sum(-1)

    return _each_graph(one, x.ndim - 2)(x, y, sources, targets)


def _is_worth_a_call(x: Any, sources: Any, other: Any) -> bool:
    is_uniform = other is None or other.dtype == x.dtype
    return bool(is_uniform and x.size and sources.size * x.shape[-1] >= _WORTH_A_CALL)


def _is_scattered(x: Any, sources: Any, targets: Any, size: int, weights: Any) -> bool:
    """The kernel compares the indices with the numbers of rows, and keeps them in 32 bits."""
    fits = all(
        rows <= min(np.iinfo(indices.dtype).max, 2**31 - 1)
        for indices, rows in ((sources, x.shape[-2]), (targets, size))
    )
    return size > 0 and fits and _is_worth_a_call(x, sources, weights)


def _scatter_tasks(x: Any, sources: Any, *_: Any) -> int:
    work = sources.size * (4 + x.shape[-1])
    return parts_of(work) if x.shape[0] == 1 else task_count(work, x.shape[0])


def _dot_tasks(x: Any, y: Any, sources: Any, targets: Any) -> int:
    return task_count(sources.size * (4 + x.shape[-1]), sources.size)


# XLA writes out a row for each edge, and then adds them on one thread.
gather_scatter.register_kernel("cpu", name="one_pass", when=_is_scattered)(
    cpu_kernel("sparse.cpu:gather_scatter", _scatter_tasks, dtypes=FLOATS)
)
gather_dot.register_kernel(
    "cpu",
    name="one_pass",
    when=lambda x, y, sources, _: y.size > 0 and _is_worth_a_call(x, sources, y),
)(cpu_kernel("sparse.cpu:gather_dot", _dot_tasks, dtypes=FLOATS))


@gather_scatter.register_vjp
def _(
    cotangent: Array,
    output: Array,
    x: Array,
    sources: Array,
    targets: Array,
    size: int,
    weights: Any,
) -> tuple[Any, ...]:
    dx = gather_scatter(cotangent, targets, sources, x.shape[-2], weights).astype(x.dtype)
    if weights is None:
        return dx, None, None, None
    return dx, None, None, gather_dot(x, cotangent, sources, targets).astype(weights.dtype)


@gather_dot.register_vjp
def _(
    cotangent: Array, output: Array, x: Array, y: Array, sources: Array, targets: Array
) -> tuple[Any, ...]:
    dx = gather_scatter(y, targets, sources, x.shape[-2], cotangent)
    dy = gather_scatter(x, sources, targets, y.shape[-2], cotangent)
    return dx.astype(x.dtype), dy.astype(y.dtype), None, None


def _sample(rng: np.random.Generator, like: Any, stop: int | None = None) -> Any:
    values = rng.standard_normal(like.shape) if stop is None else rng.random(like.shape) * stop
    return values.astype(like.dtype)


@gather_scatter.register_sampler
def _(
    rng: np.random.Generator, x: Any, sources: Any, targets: Any, size: int, weights: Any
) -> tuple[Any, ...]:
    edges = _sample(rng, sources, x.shape[-2]), _sample(rng, targets, size)
    return _sample(rng, x), *edges, size, None if weights is None else _sample(rng, weights)


@gather_dot.register_sampler
def _(rng: np.random.Generator, x: Any, y: Any, sources: Any, targets: Any) -> tuple[Any, ...]:
    edges = _sample(rng, sources, x.shape[-2]), _sample(rng, targets, y.shape[-2])
    return _sample(rng, x), _sample(rng, y), *edges


gather_scatter.register_interface(
    jd.interfaces.Cost, lambda x, sources, *_: 2 * sources.size * x.shape[-1]
)
gather_dot.register_interface(
    jd.interfaces.Cost, lambda x, y, sources, _: 2 * sources.size * x.shape[-1]
)
