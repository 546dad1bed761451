"""`array::bincount` and `nonzero`."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from jdispatch.simd import task_count

from ..shared.rows import (
    FLOATS,
    NUMBERS,
    by_row,
    cpu_kernel,
    flattened,
    has_rows,
    one_program,
    part_tasks,
    row_tasks,
)

Array = jax.Array
_INTEGERS = ("uint8", "int32", "int64")
_TERMS = 256
TESTS = ("lt", "le", "gt", "ge", "eq", "ne")


@jd.op(
    "array::bincount(Tensor<*b n> x, int length, Tensor<*b n>? weights=None) -> Tensor<*b length>",
    traits=[jd.traits.Batched],
)
def bincount(x: Array, length: int, weights: Array | None = None) -> Array:
    """How often each of `range(length)` occurs in each row, or the sum of its `weights`.

    As in `jnp.bincount`, a negative element counts as 0 and one past the end is dropped.
    """
    if x.dtype.kind not in "biu":
        raise jd.ArgumentError(f"array::bincount: `x` is {x.dtype}, but it must hold integers")
    count = functools.partial(jnp.bincount, length=length)
    n, run = x.shape[-1], max(_TERMS, length)
    is_long = not jax.export.is_symbolic_dim(n) and n > run
    if weights is None or not jnp.issubdtype(weights.dtype, jnp.inexact) or not is_long:
        return by_row(count, x, weights)
    # XLA adds a bin's terms one after the other, so a long row is counted in short runs.
    whole, runs = n - n % run, (*x.shape[:-1], n // run, run)
    sums = by_row(count, x[..., :whole].reshape(runs), weights[..., :whole].reshape(runs))
    return sums.sum(-2) + by_row(count, x[..., whole:], weights[..., whole:])


def _count_tasks(x: Any, length: int, weights: None) -> int:
    # Tasks that share a row add their bins atomically, which must stay a small part of the work.
    return task_count(x.size, max(x.shape[0], x.size // (16 * length)))


def _is_counted(x: Any, length: int, weights: Any) -> bool:
    return weights is None and length > 0 and has_rows(x)


def _is_weighed(x: Any, length: int, weights: Any) -> bool:
    return weights is not None and weights.dtype in FLOATS and length > 0 and has_rows(x)


bincount.register_kernel("cpu", name="counted", when=_is_counted)(
    cpu_kernel("counting.cpu:count_bins", _count_tasks, dtypes=_INTEGERS, zeroed=True)
)
bincount.register_kernel("cpu", name="weighed", when=_is_weighed)(
    cpu_kernel("counting.cpu:weigh_bins", row_tasks(1), dtypes=_INTEGERS)
)
bincount.register_interface(jd.interfaces.Cost, lambda x, *_: x.size)


@bincount.register_sampler
def _(rng: np.random.Generator, x: Any, length: int, weights: Any) -> tuple[Any, ...]:
    if weights is not None:
        weights = rng.uniform(0, 4, x.shape).astype(weights.dtype)
    return rng.integers(0, max(length, 1), x.shape).astype(x.dtype), length, weights


@jd.op("array::nonzero(Tensor x, int size, Scalar? fill_value=None) -> Tensor[]", composite=True)
@one_program("size")
def nonzero(x: Array, size: int, fill_value: Any = None) -> list[Array]:
    """Where the first `size` elements that are not zero stand, as `jnp.nonzero`.

    There is one array of indices for each axis. If there are fewer such elements, `fill_value`
    pads the arrays, or else 0.
    """
    if size < 0:
        raise jd.ArgumentError(f"array::nonzero: `size` is {size}, but it can't be negative")
    if not jnp.ndim(x):
        raise jd.ShapeError("array::nonzero: `x` has no axes, so it has no indices")
    flat, count = passing_rows(flattened(x != 0).astype(jnp.uint8), jnp.uint8(0), "ne", size)
    indices = []
    for length in x.shape[:0:-1]:
        divisor = jnp.asarray(max(length, 1), flat.dtype)
        indices.append(jax.lax.rem(flat, divisor))
        flat = jax.lax.div(flat, divisor)
    indices = [flat, *reversed(indices)]
    if fill_value is None:
        return indices
    return [jnp.where(jnp.arange(size) < count, index, fill_value) for index in indices]


@jd.op(
    "array::passing_rows(Real<*b n> x, Real<*b> bound, str test, int size)"
    " -> (Int<*b size> positions, Int32<*b> count)",
    traits=[jd.traits.Batched],
)
def passing_rows(x: Array, bound: Array, test: str, size: int) -> tuple[Array, Array]:
    """`nonzero` of each row compared with its `bound`, padded with 0, and how many are not padding.

    `test` names the comparison: "lt", "le", "gt", "ge", "eq" or "ne".
    """
    if test not in TESTS:
        raise jd.ArgumentError(f"array::passing_rows: `test` is {test!r}, not one of {TESTS}")
    passes = getattr(operator, test)(x, bound[..., None])
    positions = by_row(lambda row: jnp.nonzero(row, size=size)[0], passes)
    return positions, jnp.minimum(passes.sum(-1, dtype=jnp.int32), size)


def _is_packed(x: Any, bound: Any, test: str, size: int) -> bool:
    return size > 0 and has_rows(x) and x.dtype == bound.dtype


# XLA takes two running sums and a scatter.
passing_rows.register_kernel("cpu", name="packed", when=_is_packed)(
    cpu_kernel(
        "counting.cpu:passing",
        part_tasks(1, 1 << 18),
        dtypes=["uint8", *NUMBERS],
        specialize=lambda x, bound, test, size: (test,),
    )
)
passing_rows.register_interface(jd.interfaces.Cost, lambda x, *_: x.size)
