"""`array::searchsorted`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from jdispatch.simd import GRAIN, task_count

from ..shared.rows import comparisons, converted, cpu_kernel, has_rows, is_convertible, one_program

Array = jax.Array
# A search through a tree saves as much time as it takes to build this many keys into one.
KEYS_A_SEARCH = 64


@jd.op(
    'array::searchsorted(Tensor sorted, Tensor values, str side="left") -> Tensor', composite=True
)
@one_program("side")
def searchsorted(sorted: Array, values: Array, side: str = "left") -> Array:
    """Where each of `values` would go in the vector `sorted`, as `jnp.searchsorted`."""
    if side not in ("left", "right"):
        raise jd.ArgumentError(f'array::searchsorted: `side` is {side!r}, not "left" or "right"')
    dtype = jnp.result_type(sorted, values)
    return count_before(jnp.asarray(sorted, dtype), jnp.asarray(values, dtype), side == "right")


@jd.op(
    "array::count_before(Tensor<n> sorted, Tensor<*b> values, bool right=False) -> Int<*b>",
    traits=[jd.traits.Batched],
)
def count_before(sorted: Array, values: Array, right: bool = False) -> Array:
    """How many of `sorted` are less than each value; with `right`, less or equal."""
    return jnp.searchsorted(sorted, values, "right" if right else "left")


def _search_tasks(sorted: Any, values: Any, right: bool) -> int:
    if KEYS_A_SEARCH * values.size < sorted.size:
        return task_count(64 * values.size, values.size)
    # Every task builds a tree of its own, so a long table makes for fewer of them.
    return task_count(8 * values.size, values.size, max(GRAIN, 2 * sorted.size))


def _are_convertible(sorted: Any, values: Any, right: bool) -> bool:
    return sorted.dtype == values.dtype and is_convertible(values)


@count_before.register_kernel("cpu", name="converted", when=_are_convertible)
def _(sorted: Array, values: Array, right: bool) -> Array:
    return count_before(converted(sorted), converted(values), right)


def _is_searched(sorted: Any, values: Any, right: bool) -> bool:
    return sorted.dtype == values.dtype and sorted.size > 1 and has_rows(sorted) and values.size > 0


count_before.register_kernel("cpu", name="vector_tree", when=_is_searched)(
    cpu_kernel("searchsorted.cpu:searchsorted", _search_tasks)
)


# So short a search costs less than a call of a kernel, or than XLA's loop.
@count_before.register_kernel(
    "cpu", name="unrolled", when=lambda sorted, values, _: max(sorted.size, values.size) <= 16
)
def _(sorted: Array, values: Array, right: bool) -> Array:
    return jnp.searchsorted(sorted, values, "right" if right else "left", method="scan_unrolled")


count_before.register_interface(
    jd.interfaces.Cost, lambda sorted, values, _: comparisons(values.size, sorted.size)
)


@count_before.register_sampler
def _(rng: np.random.Generator, sorted: Any, values: Any, right: bool) -> tuple[Any, ...]:
    table, queries = (rng.uniform(0, 100, x.shape).astype(x.dtype) for x in (sorted, values))
    return np.sort(table), queries, right
