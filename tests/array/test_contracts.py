"""What every `array` operator promises: `opcheck`, sharding, a cost, and life without Numba."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import assert_identical
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jdispatch as jd

array = jd.ops.array
rng = np.random.default_rng(0)
ROWS = rng.permutation(np.linspace(-2, 2, 4 * 33, dtype=np.float32)).reshape(4, 33)
COLUMNS = rng.uniform(-1, 1, (4, 8, 3)).astype(np.float32)
BINS = rng.integers(0, 6, (4, 33), np.int32)
TABLE = np.linspace(-1, 1, 7, dtype=np.float32)
CALLS = {
    "sort": (ROWS,),
    "argsort": (ROWS,),
    "median": (ROWS,),
    "top_k": (ROWS, 3),
    "unique_rows": (ROWS, 5),
    "searchsorted": (TABLE, ROWS),
    "bincount": (BINS, 5, ROWS),
    "cumsum": (COLUMNS, 1),
    "cumprod": (COLUMNS, 1),
    "quantile": (ROWS, np.float32([0.3, 0.9])),
    "linear_recurrence": (COLUMNS, COLUMNS[::-1].copy(), 1),
}


def on_batches(name):
    """The operator as a function of the arguments that have batch axes, and those."""
    args = CALLS[name]
    batches = {i: x for i, x in enumerate(args) if np.ndim(x) > 1}

    def call(*arrays):
        return getattr(array, name)(*(dict(enumerate(args)) | dict(zip(batches, arrays))).values())

    return call, list(batches.values())


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("cumprod", "quantile")])
def test_opcheck(name):
    assert jd.opcheck(getattr(array, name), CALLS[name]).passed


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_batch_axes_shard_with_no_communication(axis_type):
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,))
    calls, batches = zip(*map(on_batches, CALLS))
    run = jax.jit(lambda batches: [call(*arrays) for call, arrays in zip(calls, batches)])
    expected = run(batches)
    sharded = jax.device_put(batches, NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        compiled = run.lower(sharded).compile()
    assert "all-gather" not in compiled.as_text()
    assert compiled.as_text().count('custom_call_target="jdispatch') == len(CALLS)
    assert_identical(compiled(sharded), expected)


def test_flattening_gathers_a_sharded_second_axis():
    def flat(x):
        return array.unique(x, 5), array.sort(x, None), array.argmax(x, None), array.nonzero(x, 3)

    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))):
        results = jax.jit(flat)(jax.device_put(ROWS.T, PartitionSpec(None, "batch")))
    assert_identical(results, jax.jit(flat)(ROWS.T))


def test_a_scan_shards_over_axes_that_follow_its_own():
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))
    x = COLUMNS.transpose(1, 2, 0).round()
    with jax.set_mesh(mesh):
        sums = array.cumsum(jax.device_put(x, PartitionSpec(None, None, "batch")), 0)
    assert sums.sharding.spec == PartitionSpec(None, None, "batch")
    np.testing.assert_array_equal(sums, x.cumsum(0))


@pytest.mark.parametrize(
    "name, flops",
    [
        *((name, ROWS.size * 6) for name in ("sort", "argsort", "unique_rows")),
        *((name, ROWS.size * 2) for name in ("median", "top_k")),
        ("searchsorted", ROWS.size * 3),
        ("bincount", ROWS.size),
        ("cumsum", COLUMNS.size),
        ("linear_recurrence", COLUMNS.size * 2),
    ],
)
def test_cost(name, flops):
    call, batches = on_batches(name)
    assert jd.cost(call, *batches).flops == flops


def test_exports_with_a_symbolic_batch():
    calls, batches = zip(*map(on_batches, CALLS))
    run = jax.jit(lambda batches: [call(*arrays) for call, arrays in zip(calls, batches)])
    exported = jax.export.export(run)(jax.export.symbolic_args_specs((batches,), "b, ...")[0])
    for ours, theirs in zip(*map(jax.tree.leaves, (exported.call(batches), run(batches)))):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_works_without_numba():
    script = """
import sys
sys.modules["numba"] = None
import jax, jdispatch as jd
array = jd.ops.array
def run(x):
    scans = array.cumsum(x)[-1], array.linear_recurrence(0.0, x, 0)[-1]
    picks = array.sort(x)[0], array.median(x), array.top_k(x, 1)[0][0], array.unique(x, 2)[1]
    order = array.argsort(x)
    return *scans, *picks, order[0], array.searchsorted(x[::-1], 2), array.bincount(order, 1)[0]
print(*map(int, jax.jit(run)(jax.numpy.arange(41.0, 0, -1))))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert output.stdout.split() == ["861", "1", "1", "21", "41", "2", "40", "1", "1"], (
        output.stderr
    )


def test_scatter_drops_positions_outside_the_row():
    values, positions = jnp.array([[1.0, 2, 4, 8, 16]]), jnp.array([[-1, 2, 3, 2, 2**31 - 1]])
    np.testing.assert_array_equal(array.scatter_rows(values, positions, 3), [[0, 0, 10]])
    with jd.use_kernel(array.scatter_rows, "default"):
        np.testing.assert_array_equal(array.scatter_rows(values, positions, 3), [[0, 0, 10]])
