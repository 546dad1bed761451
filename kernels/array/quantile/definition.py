"""`array::median` and `quantile`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from ..shared.rows import (
    FLOATS,
    cpu_kernel,
    has_rows,
    many_rows_of_at_most,
    one_program,
    reduced_rows,
    row_tasks,
    take,
)
from ..sorting.definition import argsort_rows, scatter_rows

Array = jax.Array
Pair = tuple[Array, Array]
METHODS = ("linear", "lower", "higher", "midpoint", "nearest")
# The kernel looks through the row for each rank, so for more than these a sort is faster.
_MOST_RANKS = 32
_are_short = many_rows_of_at_most(28)


def _floating(operator: str, x: Array) -> Array:
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise jd.ArgumentError(f"array::{operator}: `x` is {x.dtype}, which has no order")
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


@jd.op("array::median(Tensor x, int[1]? axis=-1, *, bool keepdims=False) -> Tensor", composite=True)
@one_program("axis", "keepdims")
def median(x: Array, axis: Sequence[int] | None = (-1,), *, keepdims: bool = False) -> Array:
    """The middle element along one or more axes, or the mean of the middle two, as `jnp.median`.

    Unlike there, the default is the last axis. `axis=None` takes all the elements.
    """
    rows, kept = reduced_rows("median", _floating("median", x), axis)
    result = median_rows(rows)[0]
    return result.reshape(kept) if keepdims else result


@jd.op(
    'array::quantile(Tensor x, Tensor q, int[1]? axis=-1, *, str method="linear",'
    " bool keepdims=False) -> Tensor",
    composite=True,
)
@one_program("axis", "method", "keepdims")
def quantile(
    x: Array,
    q: Array,
    axis: Sequence[int] | None = (-1,),
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """The value that a fraction `q` of the elements lie below, as `jnp.quantile`.

    `q` is a number, or a vector that becomes the first axis of the result. `method` says what to
    take between two elements: "linear", "lower", "higher", "midpoint" or "nearest".

    Unlike in `jnp`, the default is the last axis. `axis=None` takes all the elements.
    """
    if method not in METHODS:
        raise jd.ArgumentError(f"array::quantile: `method` is {method!r}, not one of {METHODS}")
    q = _floating("quantile", q)
    if q.ndim > 1:
        raise jd.ShapeError(f"array::quantile: `q` has shape {q.shape}, but at most one axis fits")
    rows, kept = reduced_rows("quantile", _floating("quantile", x), axis)
    last = jnp.asarray(rows.shape[-1], q.dtype) - 1
    place = q.ravel() * last
    ranks = jnp.clip(jnp.stack([jnp.floor(place), jnp.ceil(place)], -1).ravel(), 0, last)
    pairs = ranked_rows(rows, ranks.astype(jnp.int32))[0]
    low, high = pairs[..., ::2], pairs[..., 1::2]
    weight = jnp.broadcast_to(place - jnp.floor(place), low.shape)
    result = {
        "linear": lambda: low.astype(q.dtype) * (1 - weight) + high.astype(q.dtype) * weight,
        "lower": lambda: low,
        "higher": lambda: high,
        "midpoint": lambda: (low + high) * 0.5,
        "nearest": lambda: jnp.where(weight <= 0.5, low, high),
    }[method]()
    shape = *q.shape, *(kept if keepdims else rows.shape[:-1])
    return jnp.moveaxis(result, -1, 0).reshape(shape).astype(rows.dtype)


@jd.op(
    "array::ranked_rows(Float<*b n> x, Int32<k> ranks)"
    " -> (Float<*b k> values, Int32<*b k> positions)",
    traits=[jd.traits.Batched],
)
def ranked_rows(x: Array, ranks: Array) -> Pair:
    """The elements that a stable sort of each row puts at `ranks`, and where they stand now.

    Ranks are clipped to the row. A row that holds a NaN gives NaN, at the position `n`.
    """
    return _by_sorting(x, ranks)


def _by_sorting(x: Array, ranks: Array) -> Pair:
    n = x.shape[-1]
    positions = argsort_rows(x).astype(jnp.int32)[..., jnp.clip(ranks, 0, n - 1)]
    has_nan = jnp.isnan(x).any(-1, keepdims=True)
    return jnp.where(has_nan, jnp.nan, take(x, positions)), jnp.where(has_nan, n, positions)


def _is_worth_a_call(x: Any) -> bool:
    return has_rows(x) and (x.shape[-1] >= 5 or _are_short(x)) and x.dtype in FLOATS


ranked_rows.register_kernel(
    "cpu", name="selection", when=lambda x, ranks: _is_worth_a_call(x) and ranks.size <= _MOST_RANKS
)(cpu_kernel("quantile.cpu:ranked", row_tasks(4)))
ranked_rows.register_kernel("cpu", name="all_pairs", when=_are_short)(
    cpu_kernel("quantile.cpu:ranked_short", row_tasks(8), dtypes=FLOATS)
)


def _picked(tangent: Array, positions: Array) -> Array:
    return jnp.take_along_axis(tangent, positions, -1, mode="fill", fill_value=0)


@ranked_rows.register_jvp
def _(tangents: Pair, output: Pair, x: Array, ranks: Array) -> tuple[Array, None]:
    return _picked(tangents[0], output[1]), None


@ranked_rows.register_vjp
def _(cotangent: Pair, output: Pair, x: Array, ranks: Array) -> tuple[Array, None]:
    return scatter_rows(cotangent[0], output[1], x.shape[-1]), None


@jd.op(
    "array::median_rows(Float<*b n> x) -> (Float<*b> median, Int32<*b 2> positions)",
    traits=[jd.traits.Batched],
)
def median_rows(x: Array) -> Pair:
    """`median` of each row, and where its middle two stand: at `n` if the row holds a NaN."""
    return _median_by(_by_sorting, x)


@median_rows.register_kernel("cpu", name="bisection", when=_is_worth_a_call)
def _(x: Array) -> Pair:
    return _median_by(ranked_rows, x)


def _median_by(ranked: Callable[..., Pair], x: Array) -> Pair:
    n = x.shape[-1]
    middle, positions = ranked(x, jnp.array([(n - 1) // 2, n // 2], np.int32))
    return (middle[..., 0] + middle[..., 1]) * 0.5, positions


@median_rows.register_jvp
def _(tangents: tuple[Array], output: Pair, x: Array) -> tuple[Array, None]:
    return _picked(tangents[0], output[1]).sum(-1) * 0.5, None


@median_rows.register_vjp
def _(cotangent: Pair, output: Pair, x: Array) -> tuple[Array]:
    halves = jnp.stack([0.5 * cotangent[0]] * 2, -1)
    return (scatter_rows(halves, output[1], x.shape[-1]),)


for _operator in (ranked_rows, median_rows):
    _operator.register_interface(jd.interfaces.Cost, lambda x, *_: 2 * x.size)
