"""SGD on 1,000 of an embedding table's 1,000,000 rows: row-sparse against dense."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from benchmarks.harness import Result, check_close, race, report
from jdispatch.legacy import SelectedRows

HEIGHT, TOUCHED, WIDTH, RATE = 1_000_000, 1_000, 64, 0.1


def _stepper(update: Callable[..., jax.Array], gradients: list[Any]) -> Callable[[], jax.Array]:
    """Each call updates a donated table of its own with the next of `gradients`."""
    step, table, calls = jax.jit(update, donate_argnums=0), jnp.ones((HEIGHT, WIDTH)), 0

    def run() -> jax.Array:
        nonlocal table, calls
        table, calls = step(table, gradients[calls % len(gradients)]), calls + 1
        return table

    return run


def run() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    values = jnp.asarray(rng.standard_normal((TOUCHED, WIDTH), np.float32))
    # Fresh rows each step, so that the sparse update does not find its own in the cache.
    rows = rng.integers(HEIGHT, size=(1_000, TOUCHED), dtype=np.int32)
    gradients = [SelectedRows(each, values, HEIGHT) for each in rows]
    # The dense update is given its gradient ready made.
    dense = _stepper(lambda table, gradient: table - RATE * gradient, [gradients[0].to_dense()])
    sparse = _stepper(lambda table, gradient: jd.ops.phi.sgd_sr(table, RATE, gradient), gradients)
    check_close(sparse()[rows[0]], dense()[rows[0]], 1e-6)
    seconds = race({"dense": dense, "sparse": sparse})
    yield Result(
        f"sparse SGD, {TOUCHED:,} of {HEIGHT:,} rows of {WIDTH}, against dense",
        seconds["dense"] / seconds["sparse"],
        at_least=50,
        detail=f"{seconds['sparse'] * 1e6:.0f} µs against {seconds['dense'] * 1e3:.1f} ms",
    )


if __name__ == "__main__":
    report(run())
