"""`nn::depthwise_conv2d` against a loop over pixels, XLA's convolution and PyTorch's."""

import functools
import importlib.util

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
    window_pixels,
    with_gradients,
)

import jdispatch as jd

# Every other type of argument would cost the Numba kernels another compilation.
SAME = functools.partial(nn.depthwise_conv2d, padding=(1, 1, 1, 1))
needs_numba = pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs Numba")


def using(kernel, fn):
    backward = kernel if kernel == "shifted" else "by_pixels"
    return pinned({nn.conv3d: kernel, nn.conv3d_weight_backward: backward}, fn)


@np.errstate(invalid="ignore")
def by_pixels(grad, x, w, bias, **settings):
    grad, x, w, bias = map(flushed, (grad, x, w, bias))
    y, dx, dw = np.zeros_like(grad) + bias, np.zeros_like(x), np.zeros_like(w)
    geometry = {"image": x.shape[1:3], "size": w.shape[:2], "output": grad.shape[1:3]}
    for position, tap, pixel in window_pixels(**geometry, **settings):
        y[:, *position] += x[:, *pixel] * w[tap]
        dx[:, *pixel] += grad[:, *position] * w[tap]
        dw[tap] += (grad[:, *position] * x[:, *pixel]).sum(0)
    return y, dx, dw, grad.sum((0, 1, 2))


def random_call(seed, counts, most_stride, taps, column_stride, column_dilation, dtype):
    rng = np.random.default_rng([seed, taps])
    size, channels = (int(rng.integers(1, 5)), taps), rng.choice(counts)
    settings = {
        "stride": (int(rng.integers(1, most_stride + 1)), column_stride),
        "padding": tuple(rng.integers(0, 6, 4).tolist()),
        "dilation": (int(rng.integers(1, 3)), column_dilation),
    }
    image = [
        max((size[k] - 1) * settings["dilation"][k] + 1 - sum(settings["padding"][2 * k :][:2]), 1)
        + rng.choice([0, 6, 17])
        for k in (0, 1)
    ]
    x = strewn(rng, (rng.integers(2, 4), *image, channels), dtype, 0.002)
    w, bias = strewn(rng, (*size, channels), dtype), strewn(rng, channels, dtype)
    conv = functools.partial(nn.depthwise_conv2d, **settings)
    arguments = strewn(rng, jax.eval_shape(conv, x, w).shape, dtype, 0.002), x, w, bias
    return with_gradients(conv), arguments, by_pixels(*arguments, **settings)


@pytest.mark.parametrize(
    ("kernel", "calls", "columns"),
    [
        ("shifted", 1, (2, 3, 2, "float32")),
        pytest.param("tiles", 2, (3, 1, 1, "float32"), marks=needs_numba),
        pytest.param("strips", 3, (3, 1, 1, "float32"), marks=needs_numba),
        pytest.param("tiles", 2, (4, 3, 2, "float32"), marks=needs_numba),
    ],
)
def test_kernels_agree_with_a_loop(kernel, calls, columns):
    with precision(columns[-1]):
        for seed in range(calls):
            limits = ([16, 19, 40], 1) if kernel == "strips" else ([7, 16, 19, 40], 3)
            fn, arguments, expected = random_call(seed, *limits, *columns)
            # A pixel whose window lies in the padding is a copy of the bias, denormal or not.
            assert_equal([flushed(np.asarray(x)) for x in using(kernel, fn)(*arguments)], expected)


def test_a_large_window_is_looped_over():
    rng = np.random.default_rng(0)
    arguments = [integers(rng, s) for s in ((1, 3, 3, 2), (1, 11, 12, 2), (9, 9, 2), (2,))]
    settings = {"stride": (1, 2), "padding": (0, 0, 1, 0), "dilation": (1, 1)}
    fn = using("shifted", with_gradients(functools.partial(nn.depthwise_conv2d, **settings)))
    assert_equal(fn(*arguments), by_pixels(*arguments, **settings))
    assert "stablehlo.while" in fn.lower(*arguments).as_text()


def test_one_image_is_shared_by_tasks_and_its_sums_stay_accurate():
    x, w, bias = normal(1, 300, 300, 8) + 100, normal(3, 3, 8, seed=1), normal(8, seed=2)
    grad = np.full(x.shape, 0.1, np.float32)
    y, _, dw, dbias = jax.jit(with_gradients(SAME))(grad, x, w, bias)
    padded = np.pad(np.asarray(x[0], float), [(1, 1), (1, 1), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
    assert_close(y[0], np.float32(np.einsum("hwcij,ijc->hwc", patches, w) + np.asarray(bias)))
    np.testing.assert_allclose(dw, 0.1 * patches.sum((0, 1)).transpose(1, 2, 0), rtol=2e-6)
    np.testing.assert_allclose(dbias, 9000, rtol=2e-6)


def test_matches_pytorch_with_three_filters_a_channel():
    torch = pytest.importorskip("torch")
    arrays = normal(2, 9, 11, 4), normal(4, 3, 12, seed=1), normal(12)
    x, w, bias = tensors = [torch.tensor(np.asarray(a), requires_grad=True) for a in arrays]
    filters = w.permute(2, 0, 1)[:, None]
    y = torch.conv2d(x.permute(0, 3, 1, 2), filters, bias, (2, 1), (2, 1), (2, 1), groups=4)
    y = y.permute(0, 2, 3, 1)
    grad = normal(*y.shape, seed=3)
    expected = y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(np.asarray(grad)))
    fn = with_gradients(lambda *args: nn.depthwise_conv2d(*args, (2, 1), (2, 2, 1, 1), (2, 1)))
    assert_close(jax.jit(fn)(grad, *arrays), tuple(t.numpy() for t in expected))


def test_forward_mode_and_second_order():
    def stock(x, w, bias):
        layout = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, w[:, :, None], (1, 1), "SAME", None, None, layout, 3)
        return y + bias

    def derivatives(conv, *point):
        gradient = jax.grad(lambda *args: jnp.sin(conv(*args)).sum(), (0, 1, 2))
        return jax.jvp(conv, point, point)[1], jax.jvp(gradient, point, point)[1]

    point = normal(2, 4, 5, 3), normal(3, 3, 3, seed=1), normal(3, seed=2)
    run = jax.jit(derivatives, static_argnums=0)
    assert_close(run(SAME, *point), run(stock, *point))


def test_shards_over_the_batch():
    rng = np.random.default_rng(0)
    x, w, bias = integers(rng, (8, 5, 5, 4)), integers(rng, (3, 3, 4)), integers(rng, 4)
    assert_runs_per_shard(lambda x, *others: with_gradients(SAME)(x, x, *others), x, w, bias)


def test_half_precision_is_summed_in_float32():
    x, w = jnp.ones((1, 300, 2), jnp.bfloat16), jnp.ones((1, 300, 2), jnp.bfloat16)
    assert_equal(nn.depthwise_conv2d(x, w), jnp.full((1, 1, 2), 300, jnp.bfloat16))


@pytest.mark.parametrize("shape", [(0, 4, 4, 2), (1, 4, 4, 0), (1, 1, 1, 1)])
def test_empty_and_tiny(shape):
    x, w = np.ones(shape, np.float32), np.ones((3, 3, shape[-1]), np.float32)
    settings = {"stride": (1, 1), "padding": (1, 1, 1, 1), "dilation": (1, 1)}
    arguments = x, x, w, w[0, 0]
    assert_equal(jax.jit(with_gradients(SAME))(*arguments), by_pixels(*arguments, **settings))


def test_other_devices_get_xlas_convolution():
    arguments = normal(2, 4, 4, 3), normal(2, 4, 4, 3), normal(3, 3, 3), normal(3)
    traced = jax.jit(with_gradients(SAME)).trace(*arguments)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.convolution") >= 3


@pytest.mark.parametrize(
    ("weight", "settings", "error", "text"),
    [
        ((3, 3, 5), {}, jd.ShapeError, "5 filters, which is no multiple of the 4 channels"),
        ((7, 3, 4), {}, jd.ShapeError, "spans 7 rows, but the padded image has 6"),
        ((0, 3, 4), {}, jd.ArgumentError, "`kernel_size` must be one int or one for each"),
        ((3, 3, 4), {"stride": 0}, jd.ArgumentError, "`stride` must be"),
        ((3, 3, 4), {"dilation": (1, 1, 1)}, jd.ArgumentError, "`dilation` must be"),
        ((3, 3, 4), {"padding": -1}, jd.ArgumentError, "must not be negative"),
    ],
)
def test_bad_arguments(weight, settings, error, text):
    with pytest.raises(error, match=text):
        nn.depthwise_conv2d(np.ones((6, 6, 4)), np.ones(weight), **settings)


def test_the_backward_operators_give_the_gradients():
    rng = np.random.default_rng(0)
    grad, x, w, bias = (integers(rng, s) for s in ((2, 3, 7, 4), (2, 6, 7, 4), (3, 3, 4), (4,)))
    settings = {"stride": (2, 1), "padding": (1, 1, 1, 1), "dilation": (1, 1)}
    dx = nn.depthwise_conv2d_input_backward(grad, w, (6, 7), **settings)
    dw, dbias = nn.depthwise_conv2d_weight_backward(grad, x, 3, **settings)
    assert_equal((dx, dw, dbias), by_pixels(grad, x, w, bias, **settings)[1:])


def test_a_gradient_of_the_wrong_size_is_refused():
    with pytest.raises(jd.ShapeError, match=r"`grad` has \(5, 5\) pixels"):
        nn.depthwise_conv2d_input_backward(np.ones((5, 5, 4)), np.ones((3, 3, 4)), (6, 6), 1, 0, 1)


def test_opcheck():
    arguments = normal(2, 4, 5, 3), normal(3, 3, 3, seed=1), normal(3, seed=2)
    jd.opcheck(nn.depthwise_conv2d, arguments, SAME.keywords)
