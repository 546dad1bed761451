"""The Mosaic GPU kernel of `nn::cross_entropy`. A block of threads reads a row, once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Array = jax.Array
THREADS = 128


def _chunks(n: int) -> tuple[int, int]:
    """The size and the number of a row's chunks: up to 8 elements for each thread."""
    size = math.gcd(n, 8 * THREADS)
    return size, n // size


def _summarize(logits_ref: Any, row: Array) -> tuple[Array, Array]:
    """A row's peak and the sum of `exp(row - peak)`. Each lane keeps its own until the end."""
    size, count = _chunks(logits_ref.shape[1])

    def chunk(number: Any) -> Array:
        return logits_ref[row, pl.ds(number * size, size)].astype(jnp.float32)

    def step(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (peaks, sums), x = carry, chunk(number)
        higher = jnp.maximum(peaks, x)
        return higher, sums * jnp.exp(peaks - higher) + jnp.exp(x - higher)

    # A finite floor keeps a lane that starts with -inf from becoming NaN.
    first = chunk(0)
    peaks = jnp.maximum(first, jnp.finfo(jnp.float32).min)
    peaks, sums = jax.lax.fori_loop(1, count, step, (peaks, jnp.exp(first - peaks)))
    peak = jnp.max(peaks)
    return peak, jnp.sum(sums * jnp.exp(peaks - peak))


def summarize(logits: Array) -> tuple[Array, Array]:
    """Each row's peak and the sum of `exp(row - peak)`, with an axis of size 1 for the classes."""

    def body(logits_ref: Any, peak_ref: Any, total_ref: Any) -> None:
        row = jax.lax.axis_index("row")
        peak_ref[row], total_ref[row] = _summarize(logits_ref, row)

    rows = logits.reshape(-1, logits.shape[-1])
    result = jax.ShapeDtypeStruct(rows.shape[:1], jnp.float32)
    call = plgpu.kernel(body, out_type=(result, result), grid=rows.shape[:1], grid_names=("row",))
    peak, total = call(rows)
    return peak.reshape(*logits.shape[:-1], 1), total.reshape(*logits.shape[:-1], 1)
