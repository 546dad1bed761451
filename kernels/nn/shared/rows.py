"""What the definitions of several operators share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

FLOATS = ("float32", "float64")


def widened(x: jax.Array) -> jax.Array:
    """`x` in at least float32, in which sums are taken."""
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def larger(a: jax.Array, b: jax.Array) -> jax.Array:
    """`maximum`, for reductions. JAX 0.10 hands a plain one to a CPU library that loses NaN."""
    return -jnp.minimum(-a, -b) if jnp.issubdtype(a.dtype, jnp.floating) else jnp.maximum(a, b)


def have_one_dtype(*arrays: Any) -> bool:
    """Whether the arrays agree in dtype. `None` stands for an absent one."""
    return len({array.dtype for array in arrays if array is not None}) == 1


def host_kernel(
    name: str, tasks: Callable[..., int], dtypes: tuple[str, ...] = ("float32",), **options: Any
) -> Any:
    """The Numba kernel `"module:function"` of this package, which writes all of its results."""
    return jd.numba_kernel(
        f"jdispatch_kernels.nn.{name}",
        tasks=tasks,
        dtypes=dtypes,
        zeroed=False,
        boundscheck=False,
        **options,
    )
