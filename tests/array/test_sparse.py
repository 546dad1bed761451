"""`gather_scatter` and its gradients, called directly and reached from plain JAX code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import accelerated, kernels_of
from checks import assert_close, assert_within, normal
from jax.experimental import sparse

import jdispatch as jd

array = jd.ops.array
NODES, EDGES = 50, 2500


def indices(seed, *shape):
    """Some are negative, and some too large."""
    return np.random.default_rng(seed).integers(-2, NODES + 2, shape, np.int32)


def by_definition(x, sources, targets, weights):
    rows = np.where(((sources >= 0) & (sources < NODES))[:, None], x[sources % NODES], 0)
    result, kept = np.zeros(x.shape), (targets >= 0) & (targets < NODES)
    with np.errstate(invalid="ignore"):
        np.add.at(result, targets[kept], (weights[:, None].astype(float) * rows)[kept])
    return result


@pytest.mark.parametrize("graphs, edges, d", [(1, 30_000, 1), (1, 4000, 119), (3, 1100, 16)])
@pytest.mark.parametrize("kernel", ["one_pass", "default"])
def test_against_float64(kernel, graphs, edges, d):
    x, weights = np.array(normal(graphs, NODES, d)) + 100, np.array(normal(graphs, edges, seed=1))
    x[0, 3, -1], weights[0, :3] = np.inf if d == 119 else 0, (np.nan, np.inf, 0)
    sources, targets = indices(0, graphs, edges), indices(1, graphs, edges)
    targets[:, :900].sort()
    with jd.use_kernel(array.gather_scatter, kernel):
        actual = array.gather_scatter(x, sources, targets, NODES, weights)
    exact, scale = (
        np.stack([by_definition(*graph) for graph in zip(a, sources, targets, b)])
        for a, b in ((x, weights), (abs(x), abs(weights)))
    )
    assert_within(actual, exact, 1e-6, scale)


def test_opcheck():
    arguments = normal(2, NODES, 20), indices(0, 2, 60), indices(1, 2, 60), 40, normal(2, 60)
    assert kernels_of(lambda x: array.gather_scatter(x, *arguments[1:]), arguments[0]) == {
        "one_pass"
    }
    assert jd.opcheck(array.gather_scatter, arguments).passed


SOURCES, TARGETS = indices(0, EDGES), indices(1, EDGES)
MESSAGES = {
    "weighted": lambda x, w: jax.ops.segment_sum(x[SOURCES] * w[:, None], TARGETS, NODES),
    "onto": lambda x, w: x.at[TARGETS].add(w[:, None] * x[SOURCES], mode="clip"),
    "filled": lambda x, w: jax.ops.segment_sum(
        x.at[SOURCES].get(mode="fill", fill_value=3), TARGETS, NODES
    ),
    "vector": lambda x, w: jax.ops.segment_sum(x[:, 0][SOURCES] * w, TARGETS, NODES),
}


def with_gradients(fn):
    return jax.value_and_grad(lambda x, w: jnp.sin(fn(x, w) / 8).sum(), (0, 1))


@pytest.mark.parametrize("name", MESSAGES)
def test_messages_are_routed(name):
    step = with_gradients(MESSAGES[name])
    calls = "gather_scatter" + " gather_dot" * (name in ("weighted", "onto"))
    assert_close(*accelerated(step, normal(NODES, 5), normal(EDGES), calls=calls), 1e-4)


def scores(x, w):
    return (x[SOURCES] * jnp.take(x, TARGETS, 0, fill_value=2)).sum(1) * w


@pytest.mark.parametrize("fn", [MESSAGES["weighted"], scores])
def test_no_rows_are_saved_for_a_derivative_from_outside(fn):
    fast, arguments = jax.jit(with_gradients(jd.accelerate(fn))), (normal(NODES, 20), normal(EDGES))
    assert f"f32[{EDGES},20]" not in fast.lower(*arguments).compile().as_text()
    assert_close(fast(*arguments), jax.jit(with_gradients(fn))(*arguments), 1e-4)


def test_a_factor_for_each_column_is_no_weight():
    def scaled(x, w):
        return jax.ops.segment_sum(x[SOURCES] * w, TARGETS, NODES)

    assert_close(*accelerated(scaled, normal(NODES, 5), normal(5), calls=""))


@pytest.mark.parametrize("shape", [(NODES,), (NODES, 5)])
def test_sparse_products_are_routed(shape):
    def product(x, data):
        return sparse.BCOO((data, np.stack([TARGETS, SOURCES], 1)), shape=(NODES + 1, NODES)) @ x

    calls = "gather_scatter gather_dot"
    results = accelerated(with_gradients(product), normal(*shape), normal(EDGES), calls=calls)
    assert_close(*results, 1e-4)
