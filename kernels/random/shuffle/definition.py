"""`random::shuffle`."""

from typing import Any

import jax

import jdispatch as jd
from jdispatch.simd import task_count

Array = jax.Array
_LEAST_LENGTH = 512


@jd.op(
    "random::shuffle(UInt32<*b n> bits, Int32<*b n> x) -> Int32<*b n>", traits=[jd.traits.Batched]
)
def shuffle(bits: Array, x: Array) -> Array:
    """`x` in the stable order of `bits`: one round of `jax.random.permutation`.

    It is fastest if the bits are random.
    """
    return jax.lax.sort_key_val(bits, x)[1]


def _tasks(bits: Any, x: Any) -> int:
    # Each part of a row reads all of its bits, so a row has few parts.
    length = x.shape[-1]
    parts = 1 + (length >= 1 << 13) + 2 * (length >= 1 << 16) + 4 * (length >= 1 << 20)
    return task_count(16 * x.size, x.size // length * parts)


shuffle.register_kernel(
    "cpu", name="radix", when=lambda bits, x: x.size and _LEAST_LENGTH <= x.shape[-1] < 2**31
)(
    jd.numba_kernel(
        f"{__package__}.cpu:shuffle", tasks=_tasks, flat_batch=True, zeroed=False, boundscheck=False
    )
)
shuffle.register_interface(jd.interfaces.Cost, lambda bits, x: 20 * x.size)
