"""What the Mosaic GPU kernels share. They have run only in Pallas's interpreter."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

Array = jax.Array
THREADS = 128


def launch(body: Callable[..., None], out: Any, grid: tuple[int, int]) -> Any:
    """Runs `body(i, j, *refs)` on a block of `THREADS` threads for each point of the grid."""

    def block(*refs: Any) -> None:
        number = jax.lax.axis_index("block")
        width = jnp.asarray(grid[1], number.dtype)
        body(jax.lax.div(number, width), jax.lax.rem(number, width), *refs)

    # A second axis would be CUDA's y, which ends at 65,535.
    return plgpu.kernel(block, out_type=out, grid=(math.prod(grid),), grid_names=("block",))


def padded(x: Array, multiples: tuple[int, ...], value: Any = 0) -> Array:
    return jnp.pad(
        x, [(0, -size % m) for size, m in zip(x.shape, multiples)], constant_values=value
    )
