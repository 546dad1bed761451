"""Trains an embedding table of a million rows, touching only the rows that each batch names."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from jdispatch.legacy import SelectedRows

HEIGHT, WIDTH, BATCH, STEPS = 1_000_000, 16, 1_000, 300


def loss(vectors: jax.Array, ids: jax.Array) -> jax.Array:
    """How far each id's vector is from the one that it should learn."""
    return jnp.sum((vectors - jnp.sin(ids[:, None] * jnp.arange(1, WIDTH + 1))) ** 2)


# Donating the table lets XLA update it in place; without that, every step copies it.
@functools.partial(jax.jit, donate_argnums=0)
def step(table: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The gradient with respect to the rows looked up, not the table, has one row for each id.
    value, rows = jax.value_and_grad(loss)(table[ids], ids)
    gradient = SelectedRows(ids, rows, len(table))
    return jd.ops.phi.sgd_sr(table, 0.05, gradient), value / len(ids)


def main() -> None:
    rng = np.random.default_rng(0)
    words = rng.choice(HEIGHT, 5_000, replace=False)  # A batch repeats some; their rows add up.
    batches = rng.choice(words, (STEPS + 1, BATCH)).astype(np.int32)
    table, first = jax.block_until_ready(step(jnp.zeros((HEIGHT, WIDTH)), batches[0]))
    start = time.perf_counter()
    for ids in batches[1:]:
        table, last = step(table, ids)
    print(f"loss {first:.3f} -> {last:.5f} in {STEPS} steps")
    print(f"{(time.perf_counter() - start) / STEPS * 1e6:.0f} µs a step on {HEIGHT:,} rows")


if __name__ == "__main__":
    main()
