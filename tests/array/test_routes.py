"""Plain JAX code reaches the `array` kernels under `jd.accelerate`, and means what it did."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import accelerated, assert_identical, awkward_rows
from checks import assert_close, normal

import jdispatch as jd

ROWS = awkward_rows("float32", 100)
BINS = np.random.default_rng(0).integers(-3, 14, 5000, np.int32)


def with_ties(x):
    return jnp.floor(x), (x > 0).astype(int), x


def pulled_back(fn):
    return lambda x: jax.vjp(fn, x)[1](jnp.arange(x.size, dtype=x.dtype).reshape(x.shape))


EXACT = {
    "sort": (lambda x: jnp.sort(x, 0, descending=True), "sort_rows"),
    "argsort": (lambda x: jnp.argsort(x, descending=True), "argsort_rows"),
    "two keys": (lambda x: jax.lax.sort(with_ties(x), num_keys=2), "argsort_rows"),
    "lexsort": (lambda x: jnp.lexsort(with_ties(x)[:2], 0), "argsort_rows"),
    "unstable": (lambda x: jnp.argsort(x, stable=False), ""),
    "gradient of sort": (pulled_back(jnp.sort), "argsort_rows"),
    "mapped top_k": (jax.vmap(lambda x: jax.lax.top_k(x, 3), 1, 1), "top_k"),
    "partition": (lambda x: (jnp.partition(x, 40), jnp.argpartition(x, 7)), "top_k ends_rows"),
    "greatest": (lambda x: jax.lax.top_k(x, 20, axis=0)[0], "ends_rows"),
    "argmax": (lambda x: (x.argmax(), x.argmin(0), jnp.nanargmax(x, 1)), "extreme_columns"),
    "short rows": (lambda x: (x[:, :3].argmax(1), x[:, :3].sort(), x[:, :3].cumsum(1)), ""),
    "cummax": (lambda x: jax.lax.cummax(x.view("int32").astype("float32"), 1), "cummax_columns"),
}


@pytest.mark.parametrize("name", EXACT)
def test_bit_for_bit(name):
    fn, calls = EXACT[name]
    assert_identical(*accelerated(fn, ROWS, calls=calls))


def test_a_partition_takes_one_sort_even_of_a_row_that_tasks_share():
    def partitions(x):
        return [jnp.partition(x, kth) for kth in (40, 30_000)]

    x = awkward_rows("float32", 33_001)[-15]
    assert jd.explain(jd.accelerate(lambda x: jnp.partition(x, 40)), x).calls[0].count == 1
    assert_identical(*accelerated(partitions, x, calls="ends_rows"))


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_counts(mode):
    def counts(x):
        return jnp.bincount(x, length=10), jnp.ones(9).at[x].add(
            1, mode=mode, wrap_negative_indices=False
        )

    assert_identical(*accelerated(counts, BINS, calls="bincount"))


def test_scans():
    def scans(x):
        logs = jax.lax.cumlogsumexp(x, 1, reverse=True)
        return pulled_back(lambda x: x.cumsum(0))(x), jnp.cumprod(x, 1), logs

    calls = "cumsum_columns cumprod_columns cumlogsumexp_columns"
    assert_close(*accelerated(scans, normal(9, 20), calls=calls))


TABLE = np.sort(ROWS[0])
PATTERNS = {
    "median": (lambda x: jnp.median(x[:9], 1), "ranked_rows"),
    "flat median": (lambda x: jnp.median(x[:6]), "ranked_rows"),
    "percentiles": (
        lambda x: jnp.percentile(x[:6], jnp.array([5.0, 50]), 1),
        "ranked_rows",
    ),
    "quantile": (lambda x: jnp.quantile(x[:6], 2 / 99, 1), "ranked_rows"),
    "searchsorted": (lambda x: jnp.searchsorted(TABLE, x.ravel(), "right"), "count_before"),
    "searchsorted rows": (lambda x: jnp.searchsorted(TABLE, x), "count_before"),
    "searchsorted integers": (
        lambda x: jnp.searchsorted(jnp.arange(99), BINS + x.size),
        "count_before",
    ),
    "unique": (lambda x: jnp.unique(x, size=300), "unique_rows"),
    "filled unique": (lambda x: jnp.unique(x[7].astype(int), size=9, fill_value=7), "unique_rows"),
    "nonzero": (lambda x: jnp.flatnonzero(x > 1, size=700), "passing_rows"),
    "filled nonzero": (lambda x: jnp.where(-x[0] > 1, size=50, fill_value=-1)[0], "passing_rows"),
    "argwhere": (lambda x: jnp.argwhere(x > 1, size=2000), "passing_rows"),
    "nonzero of floats": (lambda x: jnp.flatnonzero(x, size=x.size), "passing_rows"),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name):
    fn, calls = PATTERNS[name]
    ours, theirs = accelerated(fn, ROWS, calls=calls)
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours, theirs, 1e-6 if "ile" in name else 0)
