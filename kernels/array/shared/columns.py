"""Operators that run along any axis see it as the second to last: down the columns of matrices."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from jdispatch.simd import share, task_count

Array = jax.Array
# Tasks share out columns in strips this wide, long enough for the processor to prefetch.
_STRIP = 256
RUN = 4 * _STRIP
"""The most columns that a kernel works on at once."""


def down_columns(fn: Callable[..., Array], axis: int, *arrays: Array) -> Array:
    """Runs `fn` along `axis` with the axes after it merged into one, which copies nothing."""
    shape = arrays[0].shape
    if any(any(jax.typeof(x).sharding.spec[axis + 1 :]) for x in arrays):
        # Axes that are split over devices must be batch axes, and those come first.
        rows = (jnp.moveaxis(x, axis, -1)[..., None] for x in arrays)
        return jnp.moveaxis(fn(*rows)[..., 0], -1, axis)
    matrices = (*shape[: axis + 1], math.prod(shape[axis + 1 :]))
    result = fn(*(x.reshape(matrices) for x in arrays))
    return result.reshape(*result.shape[:-1], *shape[axis + 1 :])


def before(h: Array, first: float = 0) -> Array:
    """Each line's predecessor, and `first` for the first line."""
    return jnp.concatenate([jnp.full_like(h[..., :1, :], first), h[..., :-1, :]], -2)


def strip_tasks(x: Any, *_: Any, steps: int = 1) -> int:
    return task_count(steps * x.size, x.shape[0] * -(-x.shape[-1] // _STRIP))


def has_steps(x: Any, *_: Any) -> bool:
    """A `when`: XLA fuses fewer steps into one loop with their neighbours."""
    return bool(x.size > 0 and x.shape[-2] >= 8)


@jd.numba_helper
def task_columns(task: int, n_tasks: int, x: np.ndarray) -> tuple[int, int]:
    """A task's share of the columns of all the matrices, numbered through, in whole strips."""
    c = x.shape[-1]
    strips = -(-c // _STRIP)
    first, stop = share(task, n_tasks, len(x) * strips)
    return (
        first // strips * c + first % strips * _STRIP,
        stop // strips * c + stop % strips * _STRIP,
    )


@jd.numba_helper
def next_run(x: np.ndarray, column: int, stop: int) -> tuple[int, int]:
    """The position of `column`'s first element, and how many columns to take along with it."""
    n, c = x.shape[-2:]
    return column // c * n * c + column % c, min(stop - column, c - column % c, RUN)


@jd.numba_helper(inline=True)
def next_line(x: np.ndarray, start: int, width: int, t: int, reverse: bool) -> tuple[int, int]:
    """The position of a run's line `t`, and how many elements from there a scan may write.

    They include the lines that it is yet to write, since many processors store part of a vector
    slowly.
    """
    n, c = x.shape[-2:]
    if reverse:
        return start + (n - 1 - t) * c, width
    return start + t * c, (n - t) * c if width == c else width
