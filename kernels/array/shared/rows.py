"""What the `array` operators share: axes, and the terms on which their CPU kernels run."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd
from jdispatch.simd import task_count

FLOATS = ("float32", "float64")
NUMBERS = (*FLOATS, "int32", "int64")
_PLAIN = {*NUMBERS, "bool", "bfloat16", "float16", "complex64", "complex128", "int8", "int16"}
_PLAIN |= {"uint8", "uint16", "uint32", "uint64"}
_LONGEST_ROW = 2**31 - 1
_MOST_PARTS = 4


def flattened(x: jax.Array) -> jax.Array:
    """`jnp.ravel`, which by itself refuses an array that is sharded on a later axis."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec[1:]):
        x = jax.sharding.reshard(x, sharding.update(spec=jax.P()))
    return jnp.ravel(x)


def resolve_axis(operator: str, x: jax.Array, axis: int | None) -> tuple[jax.Array, int]:
    """The array and the axis as a count from the front. As in NumPy, `None` flattens."""
    if axis is None:
        return flattened(x), 0
    if not -x.ndim <= axis < x.ndim:
        raise jd.ShapeError(f"array::{operator}: `axis` is {axis}, but the array has {x.ndim} axes")
    return x, axis % x.ndim


def reduced_rows(
    operator: str, x: jax.Array, axes: Sequence[int] | None
) -> tuple[jax.Array, tuple[int, ...]]:
    """`x` with `axes`, or all of them, merged into the last; and its shape with 1 for each."""
    if axes is None:
        rows, kept = flattened(x), (1,) * x.ndim
    else:
        found = [resolve_axis(operator, x, axis)[1] for axis in axes]
        if len(set(found)) < len(found):
            raise jd.ArgumentError(f"array::{operator}: `axis` is {axes}, which repeats an axis")
        others = x.ndim - len(found)
        rows = jnp.moveaxis(x, found, range(others, x.ndim))
        rows = rows.reshape(*rows.shape[:others], math.prod(rows.shape[others:]))
        kept = tuple(1 if axis in found else size for axis, size in enumerate(x.shape))
    if not rows.shape[-1]:
        raise jd.ShapeError(f"array::{operator}: the axis to reduce of {x.shape} is empty")
    return rows, kept


def one_program(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Jits a composite's body, whose eager steps would each cost as much as the operator."""
    return functools.partial(jax.jit, static_argnames=static, inline=True)


def has_rows(x: Any, *_: Any, **__: Any) -> bool:
    """A `when`: the kernels take at least one element, and positions that fit in 32 bits."""
    return bool(x.size and x.shape[-1] <= _LONGEST_ROW)


def rows_of_at_least(length: int) -> Callable[..., bool]:
    """A `when` that leaves shorter rows to XLA: here each costs as much as a whole vector."""
    return lambda x, *_: has_rows(x) and x.shape[-1] >= length


def many_rows_of_at_most(length: int) -> Callable[..., bool]:
    """A `when` for kernels that put a row in each lane."""
    return lambda x, *_: 2 <= x.shape[-1] <= length and x.size >= 64 * x.shape[-1]


def is_convertible(x: Any, *_: Any, **__: Any) -> bool:
    """A `when` for the dtypes that the kernels lack and that `converted` maps to one of theirs."""
    lacked = x.dtype.itemsize < 4 or x.dtype.kind == "u"
    return bool(lacked and x.size >= 256 and x.size <= _LONGEST_ROW)


def converted(x: jax.Array) -> jax.Array:
    """Numbers in the same order as `x`, in a dtype of `NUMBERS`."""
    if x.dtype.itemsize < 4:
        return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)
    bits = 8 * x.dtype.itemsize
    return (x ^ x.dtype.type(1 << bits - 1)).view(f"int{bits}")


def row_tasks(steps: int) -> Callable[..., int]:
    """A `tasks` that shares out rows on which each element takes about `steps` simple steps."""

    def tasks(x: Any, *_: Any, **__: Any) -> int:
        return task_count(steps * x.size, x.shape[0])

    return tasks


def parts_of(work: int) -> int:
    """Among how many tasks to split a result, if each has to look through the whole input.

    Unlike other counts of tasks it follows the cores, so it must not affect the result.
    """
    return task_count(work, min(os.cpu_count() or 1, _MOST_PARTS))


def part_tasks(steps: int, length: int) -> Callable[..., int]:
    """As `row_tasks`, but a single row of at least `length` elements is split into parts."""

    def tasks(x: Any, *_: Any) -> int:
        is_split = x.shape[0] == 1 and x.size >= length
        return parts_of(steps * x.size) if is_split else row_tasks(steps)(x)

    return tasks


def cpu_kernel(name: str, tasks: Callable[..., int], **options: Any) -> Any:
    """The Numba kernel `"folder.module:function"` of `array`, which keeps within its arrays.

    It and `tasks` see exactly one batch axis.
    """
    options = {"dtypes": NUMBERS, "zeroed": False, "flat_batch": True, **options}
    return jd.numba_kernel(
        f"jdispatch_kernels.array.{name}", tasks=tasks, boundscheck=False, **options
    )


def by_row(fn: Callable[..., jax.Array], x: jax.Array, *others: Any) -> jax.Array:
    """Maps a function of vectors over the leading axes."""
    for _ in x.shape[:-1]:
        fn = jax.vmap(fn)
    return fn(x, *others)


def take(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Elements of each row, at positions that are known to be in it."""
    return jnp.take_along_axis(
        x, positions, -1, mode="promise_in_bounds", wrap_negative_indices=False
    )


def comparisons(count: Any, among: Any) -> Any:
    """The cost of placing `count` elements among `among` others by bisection."""
    return count * max(1, math.ceil(math.log2(among + 1)))


def is_plain(x: jax.Array) -> bool:
    """Whether a route may take `x`: it is not empty, and holds neither keys nor tiny formats."""
    return bool(x.size and x.dtype.name in _PLAIN)


def sizes_like(*_: Any, result: Any = None) -> list[dict[str, int]]:
    """A pattern's `options`, where the argument `size` is that of the result."""
    return [{"size": 5 if result is None else result.size}]
