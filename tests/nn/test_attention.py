"""`nn::attention`. Each mix of ranks and absent arguments compiles anew, so few are used."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_within, in_float64
from jax._src.cudnn import fused_attention_stablehlo
from row_samples import (
    assert_higher_derivatives_agree,
    assert_splits,
    floats,
    kernels_of,
)
from vision_samples import nn, pinned, with_gradients

import jdispatch as jd
from jdispatch_kernels.nn import flax_attention

stock = jax.nn.dot_product_attention


def heads(rng, b, t, s, n, k, h, specials=0):
    """The result's gradient, queries, keys and values. One of the four holds the `specials`."""
    shapes = [(b, t, n, h)] * 2 + [(b, s, k, h)] * 2
    chosen = rng.integers(4)
    return [floats(rng, *x, specials=specials * (i == chosen)) for i, x in enumerate(shapes)]


def masked(fn, **options):
    """`(mask, grad, query, key, value, bias) -> (result, *gradients)`."""
    return lambda mask, *args: with_gradients(functools.partial(fn, mask=mask, **options))(*args)


def using(kernel, fn):
    return pinned({nn.attention: kernel, nn.attention_backward: kernel}, fn)


@pytest.mark.parametrize(
    ("sizes", "is_causal", "kernels"),
    [
        ((2, 70, 70, 4, 2, 40), False, ["strips", "strips"]),
        ((1, 37, 150, 3, 1, 7), True, ["strips", "strips"]),
        ((1, 130, 19, 2, 2, 80), True, ["strips", "strips"]),
        ((3, 1, 131, 4, 2, 24), False, ["few_queries", "default"]),
    ],
)
def test_kernels_agree_with_stock_jax(sizes, is_causal, kernels):
    ours, theirs = (
        jax.jit(with_gradients(functools.partial(fn, is_causal=is_causal)))
        for fn in (nn.attention, stock)
    )
    for seed in range(30):
        args = heads(np.random.default_rng(seed), *sizes, specials=seed % 3)
        assert_within(ours(*args), theirs(*args))
    assert kernels_of(ours, *args) == kernels


@pytest.mark.parametrize(
    ("sizes", "bias_shape", "mask_shape", "is_causal"),
    [
        ((2, 45, 75, 4, 2, 24), (2, 4, 45, 75), (2, 1, 1, 75), False),
        ((2, 70, 70, 2, 2, 16), (1, 2, 1, 70), (1, 1, 70, 70), True),
        ((2, 9, 33, 2, 1, 17), (2, 1, 9, 33), (2, 2, 9, 1), False),
        ((2, 3, 70, 2, 1, 17), (1, 2, 3, 70), (2, 1, 1, 70), True),
    ],
)
def test_bias_and_mask_agree_with_stock_jax(sizes, bias_shape, mask_shape, is_causal):
    ours, theirs = (
        jax.jit(masked(fn, scale=0.3, is_causal=is_causal)) for fn in (nn.attention, stock)
    )
    for seed in range(40):
        rng = np.random.default_rng(seed)
        arrays = heads(rng, *sizes, specials=int(seed % 4 == 1))
        bias = floats(rng, *bias_shape, specials=int(seed % 4 == 2))
        bias[..., rng.integers(2, 200) :] = rng.choice([-np.inf, -1e9, np.finfo("f").min])
        # Some queries see every key, some a few at the start, and some none.
        mask = rng.random(mask_shape) < rng.choice([0.1, 0.9, 1])
        mask &= np.arange(mask_shape[-1]) < rng.integers(80, size=(mask_shape[0], 1, 1, 1))
        assert_within(ours(mask, *arrays, bias), theirs(mask, *arrays, bias), 4e-5)
    assert kernels_of(ours, mask, *arrays, bias)[0] != "default"


def test_a_query_that_sees_no_key_gets_the_mean_of_the_values():
    _, query, key, value = heads(np.random.default_rng(0), 1, 40, 70, 2, 2, 8)
    bias, mask = np.zeros((1, 1, 1, 1), np.float32), np.arange(40).reshape(1, 1, 40, 1) != 3
    out = nn.attention(query, key, value, bias, mask, scale=1.0, is_causal=True)
    assert_within(out[:, 3], value.mean(1))


def test_the_blocked_kernel_agrees_with_stock_jax():
    rng = np.random.default_rng(0)
    mask = rng.random((1, 1, 270, 260)) < 0.5
    args = mask, *heads(rng, 1, 270, 260, 2, 1, 8), floats(rng, 1, 2, 1, 260)
    ours = using("blocked", masked(nn.attention, is_causal=True))
    assert_within(ours(*args), jax.jit(masked(stock, is_causal=True))(*args))


@pytest.mark.parametrize("mask_shape", [(), (4, 5), (2, 4, 5)])
def test_masks_with_few_axes_and_no_batch(mask_shape):
    rng = np.random.default_rng(0)
    arrays = [x[0] for x in heads(rng, 1, 4, 5, 2, 1, 3)[1:]]
    args = *arrays, floats(rng, *mask_shape), np.asarray(rng.random(mask_shape) < 0.7)
    assert_within(jax.jit(nn.attention)(*args), jax.jit(stock)(*args))


@pytest.mark.parametrize(
    ("t", "s", "has_bias", "options"),
    [
        (9, 12, True, {"query_seq_lengths": [9, 4], "key_value_seq_lengths": [7, 12]}),
        (9, 12, False, {"query_seq_lengths": [0, 4], "local_window_size": 2}),
        (12, 9, False, {"key_value_seq_lengths": [3, 9], "local_window_size": (1, 0)}),
        (333, 333, False, {"local_window_size": (20, 7)}),
        (
            333,
            333,
            False,
            {"local_window_size": 30, "is_causal": True, "query_seq_lengths": [9, 333]},
        ),
    ],
)
def test_windows_and_lengths_agree_with_stock_jax(t, s, has_bias, options):
    rng = np.random.default_rng(0)
    args = heads(rng, 2, t, s, 2, 1, 8) + [floats(rng, t, s)] * has_bias
    options = {name: np.int32(x) if isinstance(x, list) else x for name, x in options.items()}
    ours = using("default", with_gradients(functools.partial(nn.attention, **options)))
    assert_within(ours(*args), jax.jit(with_gradients(functools.partial(stock, **options)))(*args))


def test_a_window_makes_the_work_linear():
    def flops(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), np.float32)
        return jd.cost(functools.partial(nn.attention, local_window_size=32), x, x, x).flops

    assert flops(4096) <= 2.1 * flops(2048)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_it_serves_as_flaxs_attention_fn(dropout):
    try:
        from flax import linen, nnx
    except (ImportError, AttributeError):
        pytest.skip("needs a Flax that works with this JAX")
    x = floats(np.random.default_rng(0), 2, 6, 8)
    mask = linen.make_causal_mask(x[..., 0])

    @functools.partial(jax.jit, static_argnums=0)
    def run(function):
        options = {"dropout_rate": dropout, "deterministic": False, "precision": "highest"}
        old = linen.MultiHeadAttention(
            2, attention_fn=function or linen.dot_product_attention, **options
        )
        new = nnx.MultiHeadAttention(
            2, 8, attention_fn=function or nnx.dot_product_attention, decode=False,
            rngs=nnx.Rngs(0), **options,
        )  # fmt: skip
        return old.init_with_output(jax.random.key(0), x, mask=mask)[0], new(x, is_causal=True)

    assert_within(run(flax_attention), run(None))
    assert ("nn::attention" in str(jax.make_jaxpr(lambda: run(flax_attention))())) == (not dropout)


def test_several_batch_axes_broadcast():
    rng = np.random.default_rng(0)
    arrays = heads(rng, 6, 2, 50, 2, 2, 8)[1:]
    mask = rng.random((3, 1, 2, 50)) < 0.5
    out = nn.attention(*(x.reshape(2, 3, *x.shape[1:]) for x in arrays), mask=mask)
    expected = jax.jit(stock)(*arrays, mask=np.tile(mask, (2, 1, 1, 1)))
    assert_within(out.reshape(expected.shape), expected)


@pytest.mark.parametrize(
    "sizes", [(0, 3, 3, 2, 1, 4), (1, 0, 3, 2, 1, 4), (1, 3, 0, 2, 1, 4), (1, 3, 3, 2, 1, 0)]
)
def test_empty_axes_give_zeros(sizes):
    args = heads(np.random.default_rng(0), *sizes)
    assert_within(jax.jit(with_gradients(nn.attention))(*args), [0 * x for x in args])


@pytest.mark.parametrize(
    ("t", "s", "kernels"),
    [
        (1, 100_000, ("few_queries", "default")),
        (8, 50_000, ("strips", "strips")),
        (20_000, 8, ("strips", "strips")),
        (256, 3000, ("blocked", "blocked")),
    ],
)
def test_long_rows_with_a_large_mean_are_accurate(t, s, kernels):
    grad, query, key, value = heads(np.random.default_rng(0), 1, t, s, 1, 1, 8)
    arrays = grad + np.float32(1), query, key, value + np.float32(100)
    fn = with_gradients(nn.attention)
    exact = in_float64(using("default", fn), *arrays)
    y, dquery, dkey, dvalue = pinned(dict(zip((nn.attention, nn.attention_backward), kernels)), fn)(
        *arrays
    )
    assert_within((y, dvalue), (exact[0], exact[3]), 5e-6)
    # These two are differences of terms that are as large as the values.
    scales = 800, 800 * np.abs(exact[3]).max(-1, keepdims=True)
    assert_within((dquery, dkey), exact[1:3], 5e-6, scales)


def test_half_precision_keeps_its_dtype_beside_a_float32_bias():
    rng = np.random.default_rng(0)
    arrays = [x.astype(jnp.bfloat16) for x in heads(rng, 1, 20, 20, 2, 2, 8)]
    args = *arrays, floats(rng, 1, 1, 20, 20)
    results = jax.jit(with_gradients(nn.attention))(*args)
    assert [x.dtype for x in results] == [x.dtype for x in args]
    assert_within(results, jax.jit(with_gradients(stock))(*map(np.float32, args)), 2e-2)


@pytest.mark.parametrize("kernel", ["strips", "blocked"])
def test_temporary_memory_is_linear_and_a_tenth_of_stock(kernel):
    def temporary(fn, length):
        args = [jax.ShapeDtypeStruct((1, length, 4, 64), np.float32)] * 4
        return fn.lower(*args).compile().memory_analysis().temp_size_in_bytes

    ours = using(kernel, with_gradients(nn.attention))
    assert temporary(ours, 4096) <= 2.1 * temporary(ours, 2048)
    assert temporary(ours, 2048) <= temporary(jax.jit(with_gradients(stock)), 2048) / 10


def test_forward_mode_and_second_derivatives():
    x = floats(np.random.default_rng(0), 1, 24, 2, 8)
    ours, theirs = (
        lambda x, fn=fn: fn(x, x[:, ::-1, :1], x[:, :, 1:], is_causal=True)
        for fn in (nn.attention, stock)
    )
    assert_higher_derivatives_agree(ours, theirs, x)


def test_splits_over_devices():
    rng = np.random.default_rng(0)
    batched = rng.random((4, 1, 1, 24)) < 0.8, *heads(rng, 4, 24, 24, 2, 1, 8)
    assert_splits(masked(nn.attention, scale=0.3), batched, [floats(rng, 1, 2, 24, 24)])


def test_opcheck():
    arrays = heads(np.random.default_rng(0), 2, 24, 24, 2, 1, 8)[1:]
    jd.opcheck(nn.attention, arrays, {"is_causal": True})


def test_bad_arguments():
    grad, query, key, value = heads(np.random.default_rng(0), 1, 4, 5, 3, 2, 8)
    with pytest.raises(jd.ShapeError, match="3 heads, which is not a multiple of the 2"):
        nn.attention(query, key, value)
    key = value = key[:, :, :1]
    with pytest.raises(jd.DispatchError, match="`mask`"):
        nn.attention(query, key, value, mask=np.ones((4, 6), bool))
    with pytest.raises(jd.DispatchError, match="`mask`"):
        nn.attention(query, key, value, mask=np.ones((1, 4, 5), np.float32))
    with pytest.raises(jd.ShapeError, match="`bias_keys` is 2"):
        nn.attention_backward(grad, query, key, value, np.ones((1, 4, 5), "f"), None, bias_keys=2)


def test_cudnn_is_opt_in_and_lowers_for_cuda(monkeypatch):
    # JAX asks the driver for these while it traces.
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(
        fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda _: False
    )
    args = [x.astype(jnp.bfloat16) for x in heads(np.random.default_rng(0), 2, 64, 64, 4, 2, 64)]
    bias = jnp.zeros((4, 1, 64), jnp.bfloat16)
    fn = with_gradients(functools.partial(nn.attention, bias=bias, is_causal=True))
    for run, calls in ((jax.jit(fn), False), (using("cudnn", fn), True)):
        text = run.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        assert ("fmhaScaleBiasSoftmaxBackward" in text) == calls

    one = jnp.zeros((2, 1, 4, 64), jnp.bfloat16)
    for_cuda = functools.partial(jd.explain, nn.attention, platform="cuda")
    with jd.use_kernel(nn.attention, "cudnn"):
        assert for_cuda(one, *args[2:]).calls[0].kernel == "cudnn"
        with pytest.raises(jd.KernelNotFoundError):  # cuDNN refuses one query with one key.
            jax.jit(nn.attention).trace(one, one, one).lower(lowering_platforms=("cuda",))
