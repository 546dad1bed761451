"""`nn::write_cache`, which adds keys or values to the cache that attention reads."""

from typing import Any

import jax
import numpy as np
from jax import Array

import jdispatch as jd


# It takes any axis, since XLA would copy a cache that is reshaped on its way in and out.
@jd.op(
    "nn::write_cache(Float<...>(a!) cache, Integer<t> positions, Float<...> rows, int axis) -> ()"
)
def write_cache(cache: Array, positions: Array, rows: Array, axis: int) -> Array:
    """Writes `rows` at `positions` along `axis`, leaving out those below 0 or past the end."""
    places = cache.at[(*[slice(None)] * (axis % cache.ndim), positions)]
    return places.set(rows, mode="drop", wrap_negative_indices=False)


@write_cache.register_shape_rule
def _(cache: Any, positions: Any, rows: Any, axis: int) -> jax.ShapeDtypeStruct:
    if not -cache.ndim <= axis < cache.ndim:
        raise jd.ArgumentError(f"`axis` is {axis}, but `cache` has {cache.ndim} axes")
    shape = list(cache.shape)
    shape[axis] = positions.shape[0]
    if (rows.dtype, list(rows.shape)) != (cache.dtype, shape):
        found = f"{rows.dtype}{list(rows.shape)}"
        raise jd.ShapeError(f"`rows` must be {cache.dtype}{shape}, but is {found}")
    return jax.ShapeDtypeStruct(cache.shape, cache.dtype)


@write_cache.register_kernel("cpu", name="in_place")
@jd.numba_kernel(half_as_bits=True, boundscheck=False)
def _(
    cache: np.ndarray, positions: np.ndarray, rows: np.ndarray, axis: int, out: np.ndarray
) -> None:
    axis, heads, width = axis % out.ndim, 1, 1
    for other in range(out.ndim):
        heads *= out.shape[other] if other < axis else 1
        width *= out.shape[other] if other > axis else 1
    for head in range(heads):
        for row, position in enumerate(positions):
            if 0 <= position < out.shape[axis]:
                source = (head * positions.size + row) * width
                target = (head * out.shape[axis] + np.int64(position)) * width
                for j in range(width):
                    out.flat[target + j] = rows.flat[source + j]
