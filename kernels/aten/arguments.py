"""PyTorch's conventions for axes, sizes and options."""

from collections.abc import Collection, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

T = TypeVar("T")
Ints = Sequence[int]

# The schema text that every factory ends with. Placement is JAX's business, so they are ignored.
PLACEMENT = "Layout? layout=None, Device? device=None, bool? pin_memory=None"
OPTIONS = f"ScalarType? dtype=None, {PLACEMENT}"
LIKE_OPTIONS = f"{OPTIONS}, MemoryFormat? memory_format=None"


def axis_of(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A tensor with no axes accepts 0 and -1."""
    rank = max(ndim, 1)
    if not -rank <= dim < rank:
        raise jd.ShapeError(f"dimension {dim} is out of range: expected {-rank} to {rank - 1}")
    return dim % rank


def axes_of(dims: Ints, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front; none for a tensor that has none."""
    axes = tuple(axis_of(dim, ndim) for dim in dims)
    if len(set(axes)) < len(axes):
        raise jd.ShapeError(f"a dimension appears more than once in {list(dims)}")
    return axes if ndim else ()


def reduced_axes(dims: Ints | None, ndim: int) -> tuple[int, ...]:
    """The axes of a reduction, where an empty list means all of them."""
    return axes_of(dims, ndim) if dims else tuple(range(ndim))


def with_axis(x: Array, dim: int) -> tuple[Array, int]:
    """`x` with at least one axis, and `dim` as an axis of it."""
    return jnp.atleast_1d(x), axis_of(dim, x.ndim)


def along(values: np.ndarray | Array, axis: int, ndim: int) -> Array:
    """A vector shaped to broadcast along `axis` of a tensor with `ndim` axes."""
    return jnp.expand_dims(values, [a for a in range(ndim) if a != axis % ndim])


def spread(name: str, values: Ints, length: int, minimum: int = 1) -> tuple[int, ...]:
    """One number for each spatial axis, from that many or from one."""
    if len(values) not in (1, length) or min(values) < minimum:
        raise jd.ArgumentError(
            f"`{name}` must be one number or {length}, each at least {minimum}, "
            f"but is {list(values)}"
        )
    return tuple(values) * (length // len(values))


def one_of(name: str, value: T, choices: Collection[T]) -> T:
    """`value`, if it is among `choices`."""
    if value not in choices:
        raise jd.ArgumentError(f"`{name}` must be one of {list(choices)}, but is {value!r}")
    return value


def require_rank(name: str, x: Array, *ranks: int) -> None:
    if x.ndim not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise jd.ShapeError(f"`{name}` must have {allowed} dimensions, but has shape {x.shape}")


def require_shape(name: str, x: Array | None, shape: Ints) -> None:
    if x is not None and x.shape != tuple(shape):
        raise jd.ShapeError(f"`{name}` must have shape {tuple(shape)}, but has {x.shape}")


def concrete(x: jax.typing.ArrayLike, why: str) -> np.ndarray:
    """The values of `x`, for an operator that can't do without them."""
    if isinstance(x, jax.core.Tracer):
        x = jax.lax.stop_gradient(x)  # Values are known under an eager `grad`.
    if isinstance(x, jax.core.Tracer):
        raise jd.ArgumentError(
            f"{why}, and values are unknown under `jit`, `vmap`, `scan` and the like. "
            "Call it outside them, or keep shapes fixed with `aten.where`."
        )
    return np.asarray(x)
