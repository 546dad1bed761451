"""`random::threefry` and `threefry_bits`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

import jdispatch as jd
from jdispatch.simd import LANES, task_count

Array = jax.Array
_STEPS = 120


def _hashes(key: Array, start: Array, count: int) -> list[Array]:
    if not 0 <= count < 2**32:
        raise jd.ArgumentError(f"random::threefry: `count` is {count}, not in range(2**32)")
    counters = start[..., None] + jax.lax.broadcast_to_rank(
        jnp.arange(count, dtype="uint32"), key.ndim
    )
    operands = jnp.broadcast_arrays(key[..., :1], key[..., 1:], jnp.zeros_like(counters), counters)
    return list(threefry2x32_p.bind(*operands))


@jd.op(
    "random::threefry(UInt32<*b 2> key, UInt32<*b> start, int count) -> UInt32<*b count 2>",
    traits=[jd.traits.Batched],
)
def threefry(key: Array, start: Array, count: int) -> Array:
    """Both words of the Threefry hash of `count` numbers from `start` on.

    `key` is what `jax.random.key_data` gives. The result is the data of the keys from
    `jax.random.split` if `start` is 0, and that of `fold_in(key, start)` if `count` is 1.
    """
    return jnp.stack(_hashes(key, start, count), -1)


@jd.op(
    "random::threefry_bits(UInt32<*b 2> key, int count) -> UInt32<*b count>",
    traits=[jd.traits.Batched],
)
def threefry_bits(key: Array, count: int) -> Array:
    """What `jax.random.bits` gives for the key with this data.

    `uniform`, `normal`, `bernoulli` and the other samplers of `jax.random` start from these bits.
    """
    first, second = _hashes(key, jnp.zeros_like(key[..., 0]), count)
    return first ^ second


def _size(key: Any, *others: Any) -> Any:
    return key.size // 2 * others[-1]


def _tasks(*arguments: Any) -> int:
    return task_count(8 * _size(*arguments), -(-_size(*arguments) // LANES))


# On a CPU, XLA loops over the rounds and writes out every array in each of them.
for _operator, _function in ((threefry, "words"), (threefry_bits, "bits")):
    _operator.register_kernel("cpu", name="vectors", when=lambda *call: 0 < _size(*call) < 2**32)(
        jd.numba_kernel(
            f"{__package__}.cpu:{_function}",
            tasks=_tasks,
            flat_batch=True,
            zeroed=False,
            boundscheck=False,
        )
    )
    _operator.register_interface(jd.interfaces.Cost, lambda *call: _STEPS * _size(*call))
