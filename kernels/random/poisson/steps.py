"""The parts of `random::poisson` that XLA computes, since its results differ between versions."""

import concurrent.futures
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

import jdispatch as jd
from jdispatch import simd

from ..threefry.keys import for_each_key

Array = jax.Array
LEAST_REJECTED = 10
GREATEST_RATE = 1e5
"""It is also the rate at which JAX runs the rejection for elements that do not need it."""
# For such rates, a greater count is accepted only if its uniform number is zero.
_FACTORIALS = 104_000


def plain(key: Array, rate: Array) -> Array:
    return for_each_key(lambda key, rate: random.poisson(key, rate, dtype="int32"), key, rate)


def terms_of(rate: Array) -> list[Array]:
    """The rates, and the constants of the rejection for each."""
    large = jnp.where(rate < LEAST_REJECTED, GREATEST_RATE, rate)
    b = 0.931 + 2.53 * lax.sqrt(large)
    inverse_alpha, squeeze = 1.1239 + 1.1328 / (b - 3.4), 0.9277 - 3.6224 / (b - 2)
    return [rate, lax.log(large), -0.059 + 0.02483 * b, b, inverse_alpha, squeeze]


@functools.cache
def _from_jax() -> tuple[Any, bool]:
    """XLA's logarithms of the factorials, and whether JAX keeps the last draw that it accepts.

    If it does, an element's draw depends on how many rounds the other elements take.
    """

    def compute() -> tuple[np.ndarray, bool]:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            lgamma = jax.jit(lax.lgamma, compiler_options={"xla_backend_optimization_level": 3})
            table = lgamma(np.arange(1, _FACTORIALS + 1, dtype=np.float32))
            draw = jax.jit(plain, compiler_options={"xla_backend_optimization_level": 0})
            rates = (np.array([50] * 8 + [x] * 120, "f") for x in np.geomspace(10, 1e4, 32))
            found = {np.asarray(draw(np.zeros(2, "uint32"), x))[:8].tobytes() for x in rates}
            return np.asarray(table), len(found) > 1

    # Another thread is outside of every trace and mesh that this one may be in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(compute).result()


def _tasks(key: Any, terms: Any, *_: Any, **__: Any) -> int:
    return simd.task_count(32 * terms[0].size, terms[0].size)


def _parts(terms: Any) -> int:
    return -(-_tasks(None, terms) // terms[0].shape[0])


@jd.op(
    "random::poisson_pass(UInt32<m 2> key, Float32<m n>[] terms, Float32<f> log_factorials,"
    " Int32<m> first, int step, int digits, bool only_rounds) -> (Int32<m n> counts, Int32 rounds)"
)
def poisson_pass(
    key: Array, terms: list[Array], log_factorials: Array, first: Array, step: int, digits: int,
    only_rounds: bool,
) -> tuple[Array, Array]:  # fmt: skip
    """A step of `poisson`: its draws or, for the kernel's next pass, where the rounds end."""
    return plain(key, terms[0]), jnp.zeros((len(key), _parts(terms)), "int32")


poisson_pass.register_kernel("cpu", name="lists", when=lambda *_: bool(simd.xla_log_formula()))(
    jd.numba_kernel(f"{__package__}.cpu:poisson", tasks=_tasks, zeroed=False, boundscheck=False)
)


def draws(key: Array, terms: list[Array]) -> Array:
    table, keeps_the_last = _from_jax()
    digits = 23 if jax.config.values.get("jax_legacy_random_uniform", True) else 24
    run, first = functools.partial(poisson_pass, key, terms, table), jnp.zeros(len(key), "int32")
    if keeps_the_last:
        is_needed = (terms[0] >= LEAST_REJECTED).any()
        first = lax.cond(is_needed, lambda: run(first, 1, digits, True)[1].max(1), lambda: first)
    return run(first, -1 if keeps_the_last else 1, digits, False)[0]
