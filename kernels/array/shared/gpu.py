"""What the Mosaic GPU kernels share. They have run only in Pallas's interpreter."""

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
        body(jax.lax.axis_index("i"), jax.lax.axis_index("j"), *refs)

    return plgpu.kernel(block, out_type=out, grid=grid, grid_names=("i", "j"))


def padded(x: Array, multiples: tuple[int, ...], value: Any = 0) -> Array:
    return jnp.pad(
        x, [(0, -size % m) for size, m in zip(x.shape, multiples)], constant_values=value
    )
