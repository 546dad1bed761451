"""`nn::embedding_bag` against a loop over bags and against PyTorch."""

import importlib.util
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import precision
from checks import assert_close, normal
from vision_samples import (
    assert_equal,
    assert_runs_per_shard,
    flushed,
    integers,
    nn,
    pinned,
    strewn,
    with_gradients,
)

import jdispatch as jd

# The mode, the table's dtype and width, and whether there are offsets and a padding index.
# Each is a compilation of the Numba kernels, so the other tests keep to the same ones.
VARIANTS = [
    ("sum", "float32", 21, True),
    ("mean", "float32", 16, False),
    ("max", "float64", 259, True),
]
needs_numba = pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs Numba")


def using(fast, mode, fn):
    kernels = {
        nn.embedding_bag: "registers",
        nn.embedding_bag_backward: "by_columns" if mode == "max" else "by_rows",
        nn.embedding_bag_sample_backward: "dots",
    }
    return pinned(kernels if fast else dict.fromkeys(kernels, "default"), fn)


@np.errstate(invalid="ignore")
def by_bags(grad, table, scales, input, offsets, mode, include_last_offset, padding_idx):
    grad, table, scales = map(flushed, (grad, table, scales))
    y, dtable, dscales = np.zeros_like(grad), np.zeros_like(table), np.zeros_like(scales)
    for row, indices in enumerate(input):
        edges = [0] if offsets is None else offsets[row]
        edges = [*np.maximum.accumulate(np.clip(edges, 0, len(indices))), len(indices)]
        for bag, span in enumerate(itertools.pairwise(edges[: len(edges) - include_last_offset])):
            at = (row,) if offsets is None else (row, bag)
            entries = [e for e in range(*span) if 0 <= indices[e] < len(table)]
            entries = [e for e in entries if indices[e] != padding_idx]
            rows = table[indices[entries]]
            if entries and mode == "max":
                y[at] = rows.max(0)
                dtable[indices[entries][rows.argmax(0)], range(rows.shape[1])] += grad[at]
            elif entries:
                divisor = len(entries) if mode == "mean" else 1
                y[at] = (rows * scales[row, entries, None]).sum(0) / divisor
                np.add.at(dtable, indices[entries], grad[at] * scales[row, entries, None] / divisor)
                dscales[row, entries] = (rows * grad[at]).sum(1)
    return y, dtable, dscales


@pytest.mark.parametrize(("mode", "dtype", "width", "has_offsets"), VARIANTS)
@pytest.mark.parametrize(
    ("fast", "seeds"), [(False, [2]), pytest.param(True, range(4), marks=needs_numba)]
)
def test_kernels_agree_with_a_loop(fast, seeds, mode, dtype, width, has_offsets):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        rows, shape = [40, 1, 300][seed % 3], [(3, 50), (90, 2 - has_offsets), (30, 400)][seed % 3]
        input = rng.integers(-1, rows + 1, shape, np.int32)
        input.flat[:2] = np.iinfo(np.int32).min, np.iinfo(np.int32).max
        offsets = np.sort(rng.integers(-2, shape[1] + 3, (shape[0], 5), np.int32))
        offsets[0] = rng.permutation(offsets[0])
        offsets = offsets if has_offsets else None
        options = {"mode": mode, "include_last_offset": has_offsets and seed % 2 == 1}
        options["padding_idx"] = 3 if has_offsets and rows > 3 else None if not has_offsets else 0
        table = strewn(rng, (rows, width), dtype, 0.01)
        scales = strewn(rng, shape, dtype, 0.002) if mode == "sum" else np.ones(shape, dtype)

        def bag(table, scales, input=input, offsets=offsets, options=options):
            scales = scales if mode == "sum" else None
            return nn.embedding_bag(input, table, offsets, per_sample_weights=scales, **options)

        with precision(dtype):
            grad = strewn(rng, jax.eval_shape(bag, table, scales).shape, dtype, 0.002)
            actual = using(fast, mode, with_gradients(bag))(grad, table, scales)
        expected = by_bags(grad, table, scales, input, offsets, **options)
        for ours, theirs in list(zip(actual, expected))[: 3 if mode == "sum" else 2]:
            # Sums of integers are exact, but a mean's parts are rounded.
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=2e-5 * (mode == "mean"))


def test_the_catch_all_keeps_nan_in_a_large_maximum():
    table = np.ones((100, 64), np.float32)
    table[50] = np.nan
    input = np.tile(np.arange(100), (64, 1))
    assert np.isnan(
        using(False, "max", lambda t: nn.embedding_bag(input, t, mode="max"))(table)
    ).all()


@pytest.mark.parametrize(("mode", "width"), [("sum", 21), ("max", 8)])
@pytest.mark.parametrize("fast", [False, pytest.param(True, marks=needs_numba)])
def test_long_sums_of_one_sign_stay_accurate(fast, mode, width):
    """One bag is long, and the many others all use the same row."""
    n = 100_000
    input, table = np.zeros((1, 2 * n), np.int32), np.full((3, width), 0.1, "float32")
    offsets, scales = np.arange(n, dtype=np.int32)[None], np.ones(input.shape, "float32")
    grad = np.full((1, n, width), 0.1, "float32")

    # As constants, the indices would keep XLA's compiler busy for seconds.
    def run(grad, table, input, offsets, scales):
        options = {"mode": mode, "padding_idx": 1, "per_sample_weights": scales}
        fn = with_gradients(lambda table: nn.embedding_bag(input, table, offsets, **options))
        return fn(grad, table)

    scales = scales if mode == "sum" else None
    y, dtable = using(fast, mode, run)(grad, table, input, offsets, scales)
    last = n + 1 if mode == "sum" else 1
    np.testing.assert_allclose(y[0, -1], 0.1 * last, rtol=1e-5)
    np.testing.assert_allclose(dtable[:, 0], [0.1 * (n - 1 + last), 0, 0], rtol=1e-5)


def test_a_table_of_several_blocks_and_tasks():
    rng = np.random.default_rng(0)
    input, grad = rng.integers(-1, 20_002, (500, 4), np.int32), integers(rng, (500, 16))
    input[0] = 0, 10_000, 10_001, 20_000
    table, counted = np.zeros((20_001, 16), np.float32), (input >= 0) & (input < 20_001)
    fn = jax.jit(lambda input: with_gradients(lambda t: nn.embedding_bag(input, t))(grad, table))
    expected, bags = np.zeros_like(table), np.nonzero(counted)[0]
    np.add.at(expected, input[counted], grad[bags] / counted.sum(1)[bags, None])
    np.testing.assert_allclose(fn(input)[1], expected, atol=1e-6)


def test_a_long_bag_with_a_large_mean_stays_accurate():
    table = np.asarray(normal(50, 16)) + 1000
    input = np.random.default_rng(0).integers(0, 50, (1, 300_000))
    expected = np.bincount(input[0]) @ table.astype(float) / input.size
    np.testing.assert_allclose(nn.embedding_bag(input, table)[0], expected, rtol=3e-7)
    table[7] = np.inf
    assert np.isposinf(nn.embedding_bag(input, table)).all()


@pytest.mark.parametrize(
    ("offsets", "options"),
    [
        (None, {}),
        (None, {"mode": "max", "padding_idx": -2}),
        ([0, 3, 3, 7], {"mode": "mean", "padding_idx": 1}),
        ([0, 5, 12], {"mode": "sum", "include_last_offset": True}),
    ],
)
def test_matches_pytorch(offsets, options):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    input = rng.integers(0, 6, 12 if offsets else (3, 4))
    arrays = [integers(rng, (6, 3)), integers(rng, input.shape)][
        : 1 + (options.get("mode") == "sum")
    ]

    def bag(function, array, table, scales=None):
        starts = offsets and array(offsets)
        return function(array(input), table, starts, per_sample_weights=scales, **options)

    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = bag(torch.nn.functional.embedding_bag, torch.tensor, *tensors)
    grad = integers(rng, y.shape)
    expected = y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(grad))
    fn = with_gradients(lambda *args: bag(nn.embedding_bag, np.array, *args))
    assert_close(using(False, None, fn)(grad, *arrays), tuple(t.numpy() for t in expected))


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_forward_mode_and_second_order(mode):
    input = np.array([[0, 2, 2], [1, 3, 0]])

    def ours(table, scales):
        scales = scales if mode == "sum" else None
        return nn.embedding_bag(input, table, mode=mode, per_sample_weights=scales)

    def stock(table, scales):
        return (table[input] * scales[..., None]).sum(1) if mode == "sum" else table[input].max(1)

    def derivatives(bag, *point):
        gradient = jax.grad(lambda *args: jnp.sin(bag(*args)).sum(), (0, 1))
        return jax.jvp(bag, point, point)[1], jax.jvp(gradient, point, point)[1]

    point, run = (normal(4, 5), normal(2, 3, seed=1)), jax.jit(derivatives, static_argnums=0)
    assert_close(run(ours, *point), run(stock, *point))


def test_shards_over_the_batch():
    rng = np.random.default_rng(0)
    batch = integers(rng, (64, 16)), rng.integers(0, 9, (64, 4), np.int32)

    def fn(batch, table):
        return with_gradients(lambda table: nn.embedding_bag(batch[1], table))(batch[0], table)

    assert_runs_per_shard(fn, batch, integers(rng, (9, 16)))


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize(
    ("input", "table", "offsets", "result"),
    [
        ((2, 0), (3, 4), None, (2, 4)),
        ((2, 2), (0, 4), None, (2, 4)),
        (0, (3, 4), 2, (2, 4)),
        (3, (3, 4), 0, (0, 4)),
    ],
)
def test_empty_axes_give_zeros(input, table, offsets, result, mode):
    input, offsets = np.zeros(input, int), None if offsets is None else np.zeros(offsets, int)
    fn = with_gradients(lambda table: nn.embedding_bag(input, table, offsets, mode=mode))
    grad, table = np.ones(result, np.float32), np.ones(table, np.float32)
    assert_equal(jax.jit(fn)(grad, table), (0 * grad, 0 * table))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_narrow_and_unsigned_indices(dtype):
    table, input = np.arange(300, dtype=np.float32)[:, None], np.array([5, 100, -1]).astype(dtype)
    result = nn.embedding_bag(input, table, np.array([0, 2], dtype), mode="sum")
    assert result.tolist() == [[105], [255 if dtype == "uint8" else 0]]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mode": "Sum"}, "`mode` must be one of"),
        ({"per_sample_weights": np.ones(3)}, "needs mode='sum', not 'mean'"),
        ({"padding_idx": 4}, "`padding_idx` is 4, but `weight` has 4 rows"),
        ({"offsets": np.zeros(0, int), "include_last_offset": True}, "at least one offset"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(jd.DispatchError, match=text):
        nn.embedding_bag(np.arange(3), np.ones((4, 2)), **options)


def test_opcheck():
    jd.opcheck(nn.embedding_bag, (np.random.default_rng(0).integers(0, 9, (16, 4)), normal(9, 16)))
