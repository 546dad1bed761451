"""The patterns of `nn`, on code as its users write it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_within
from jax import lax

import jdispatch as jd

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def called(fn, *args):
    return {call.op for call in jd.explain(fn, *args).calls if not call.within}


def check(fn, *args, op, inside=True):
    """`op` takes the place of `fn`, with its backward operator, and the numbers stay."""

    def loss(*args):
        result = fn(*args)
        return (result * jnp.cos(jnp.arange(result.size).reshape(result.shape))).sum(), result

    def both(loss):
        return jax.grad(loss, tuple(range(len(args))), has_aux=True)

    fast = both(jd.accelerate(loss)) if inside else jd.accelerate(both(loss))
    assert called(fast, *args) == {f"nn::{op}", f"nn::{op}_backward"}
    assert_within(jax.jit(fast)(*args), jax.jit(both(loss))(*args), 1e-4)


Q, K, V = normal(2, 24, 4, 8), normal(2, 32, 4, 8), normal(2, 32, 4, 8)
MASK = (normal(2, 1, 24, 32) > 0) & (np.arange(24) != 3)[:, None]
ROWS, WEIGHT, BIAS = normal(4, 16, 64) + 1, normal(64), normal(64)
LABELS = rng.integers(-3, 64, (4, 16)).astype(np.int32)


def by_hand(q, k, v, mask=MASK, fill=-1e9):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    return jax.nn.softmax(jnp.where(mask, q @ k.swapaxes(-1, -2) / jnp.sqrt(8), fill)) @ v


@pytest.mark.parametrize("inside", [True, False])
def test_attention(inside):
    check(by_hand, Q, K, V, op="attention", inside=inside)

    def with_bias(q, k, v, bias):
        return jax.nn.dot_product_attention(q, k, v, bias, is_causal=True)

    check(with_bias, Q, K, V, normal(1, 4, 24, 32), op="attention", inside=inside)


def test_attention_with_shared_heads_and_other_fills():
    def grouped(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, mask=MASK)

    check(grouped, Q, K[:, :, :2], V[:, :, :2], op="attention")
    assert not called(jd.accelerate(lambda *xs: by_hand(*xs, fill=-5.0)), Q, K, V)
    infinite = lambda *xs: by_hand(*xs, fill=-np.inf)  # noqa: E731
    assert_within(jd.accelerate(infinite)(Q, K, V), jax.jit(infinite)(Q, K, V))


def layer_norm(x, weight, bias):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return weight * (x - mean) / jnp.sqrt(variance + 0.1) + bias


@pytest.mark.parametrize("inside", [True, False])
def test_norms(inside):
    residual = lambda x, *others: jnp.sin(layer_norm(x, *others)) + x  # noqa: E731
    check(residual, ROWS, WEIGHT, BIAS, op="layer_norm", inside=inside)
    rms = lambda x, w: x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 0.1) * w  # noqa: E731
    check(rms, ROWS, WEIGHT, op="rms_norm", inside=inside)
    batch_norm = lambda x: (x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 0.1)  # noqa: E731
    assert not called(jd.accelerate(batch_norm), ROWS)


@pytest.mark.parametrize("inside", [True, False])
def test_cross_entropy(inside):
    def picked(x):
        return jnp.take_along_axis(jax.nn.log_softmax(x), LABELS[..., None], -1)

    def one_hot(x):
        return (jax.nn.one_hot(LABELS, 64) * jax.nn.log_softmax(x)).sum(-1)

    for fn in (picked, one_hot):
        check(fn, ROWS, op="cross_entropy", inside=inside)


def test_large_rows_with_neighbours_are_left_to_the_compiler():
    def loss(x):
        return (jax.nn.softmax(x) * x).sum() + jnp.tanh(layer_norm(x, WEIGHT, BIAS)).sum()

    x = jax.ShapeDtypeStruct((2048, 64), np.float32)
    report = jd.explain(jax.grad(jd.accelerate(loss)), x)
    assert not report.calls and any(finding.replaced for finding in report.findings)
    assert called(jd.accelerate(layer_norm), x, WEIGHT, BIAS) == {"nn::layer_norm"}


def test_equinox_and_optax():
    eqx, optax = pytest.importorskip("equinox"), pytest.importorskip("optax")
    heads = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, 4, 64, key=jax.random.key(0))

    def loss(layers, x):
        heads, norm, rms = layers
        x = jax.vmap(lambda y: jax.vmap(rms)(heads(y, y, jax.vmap(norm)(y))))(x)
        return optax.softmax_cross_entropy_with_integer_labels(x, LABELS).mean()

    layers = heads, eqx.nn.LayerNorm(64), eqx.nn.RMSNorm(64)
    found = called(jax.grad(jd.accelerate(loss), 1), layers, ROWS)
    names = "attention", "layer_norm", "rms_norm", "cross_entropy"
    assert found >= {f"nn::{name}_backward" for name in names}


def test_flax():
    nn = pytest.importorskip("flax.linen", exc_type=(ImportError, AttributeError))

    @nn.compact
    def block(_, x):
        mask = nn.make_causal_mask(x[..., 0])
        return nn.RMSNorm()(nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask))

    model = type("Block", (nn.Module,), {"__call__": block})()
    params = jax.eval_shape(model.init, jax.random.key(0), ROWS)
    found = called(jd.accelerate(model.apply), params, ROWS)
    assert found >= {"nn::attention", "nn::layer_norm", "nn::rms_norm"}


X, MATRIX, GAIN, SHIFT = normal(2, 32, 128), normal(128, 128), normal(128), normal(128)
EPILOGUES = {
    "relu": lambda y, r: jax.nn.relu(y + SHIFT),
    "batch norm": lambda y, r: jax.nn.relu6((y - SHIFT) / (GAIN**2 + 1) * GAIN + 1) * 2 - SHIFT,
    "residual": lambda y, r: jnp.maximum((SHIFT - y).reshape(64, 128) + r.reshape(64, 128), 0.5),
    "hardswish": lambda y, r: jax.nn.hard_swish(y * 0.25) + GAIN,
    "hardtanh": lambda y, r: jnp.where((z := jnp.where(y <= -1, -1, y)) >= 2, 2, z),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_a_product_takes_in_what_follows(name):
    def f(x, w):
        return EPILOGUES[name](x @ w.T, x)

    assert called(jd.accelerate(f), X, MATRIX) == {"nn::fused_linear"}
    compiled = jax.jit(jd.accelerate(f)).lower(X, MATRIX).compile()
    assert not any(f" {word}(" in compiled.as_text() for word in ("maximum", "select", "dot"))
    assert_within(compiled(X, MATRIX), jax.jit(f)(X, MATRIX), 1e-4, scale=4)


@pytest.mark.parametrize(
    "after",
    [
        lambda y: jax.nn.relu(y + SHIFT) + y,
        lambda y: SHIFT / (y * y + 1),
        lambda y: (y + SHIFT) * GAIN[:32, None],
        lambda y: (z := y + SHIFT) * jnp.clip(z / 5 + 0.5, 0, 1),
        lambda y: jnp.where((z := y + SHIFT) <= 0, 1, z),
    ],
)
def test_what_is_no_epilogue_stays(after):
    f = lambda x, w: after(x @ w.T)  # noqa: E731
    assert_within(jd.accelerate(f)(X, MATRIX), jax.jit(f)(X, MATRIX), 1e-4, scale=20)


def test_a_mapped_product_needs_no_transpose():
    f, x = jax.vmap(jax.vmap(lambda row: MATRIX[:96] @ row)), normal(3, 50, 128)
    compiled = jax.jit(jd.accelerate(f)).lower(x).compile()
    assert "f32[96,150]" not in compiled.as_text()
    assert_within(compiled(x), f(x), 1e-4, scale=4)


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
def test_a_convolution_takes_in_what_follows(layout):
    def f(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
        shift = SHIFT[:16] if layout[0] == "NHWC" else SHIFT[:16, None, None]
        return jax.nn.relu(y * 0.5 + shift + x)

    x, w = (
        normal(2, 16, 16, 16),
        normal(*((3, 3, 16, 16) if layout[0] == "NHWC" else (16, 16, 3, 3))),
    )
    assert called(jd.accelerate(f), x, w) == {"nn::fused_conv2d"}
    assert_within(jd.accelerate(f)(x, w), jax.jit(f)(x, w), 1e-4, scale=6)


@pytest.mark.parametrize(("shift", "is_fused"), [((4,), True), ((32, 1), False)])
def test_a_convolution_takes_in_what_follows_a_pixel_shuffle(shift, is_fused):
    def f(x, w, shift):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        y = (y + SHIFT[:16]).reshape(2, 16, 16, 2, 2, 4).swapaxes(2, 3).reshape(2, 32, 32, 4)
        return jnp.maximum(y * SHIFT[:4] + shift, 0)

    arrays = normal(2, 16, 16, 16), normal(3, 3, 16, 16), normal(*shift)
    fast = jax.jit(jd.accelerate(f))
    assert ("stablehlo.maximum" not in fast.lower(*arrays).as_text()) == is_fused
    assert_within(fast(*arrays), jax.jit(f)(*arrays), 1e-4, scale=12)


def test_two_products_that_are_added_are_both_fused():
    def f(x, w):
        bias = 2 * jnp.where(True, jnp.broadcast_to(w[0], (len(x), len(w[0]))), 0)
        return jax.nn.relu((x @ w + bias) + (x @ -w) * w[1])

    x, w = normal(64, 128), normal(128, 128)
    calls = jd.explain(jd.accelerate(f), x, w).calls
    assert sum(call.count for call in calls if call.op == "nn::fused_linear") == 2
    compiled = jax.jit(jd.accelerate(f)).lower(x, w).compile()
    assert "dot(" not in compiled.as_text()
    assert_within(compiled(x, w), f(x, w), 1e-4)
