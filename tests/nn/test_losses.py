"""`nn::cross_entropy`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from checks import assert_within, in_float64
from row_samples import (
    assert_higher_derivatives_agree,
    assert_splits,
    floats,
    kernels_of,
)
from vision_samples import nn, pinned

import jdispatch as jd
from jdispatch_kernels.nn.cross_entropy import definition as losses


def stock(logits, labels):
    is_class = (labels >= 0) & (labels < logits.shape[-1])
    logits = jnp.where(is_class[..., None], logits, 0)
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1, mode="clip")
    return jnp.where(is_class, -picked[..., 0], jnp.nan)


def with_gradient(fn):
    def run(grad, logits, labels):
        loss, pull = jax.vjp(lambda logits: fn(logits, labels), logits)
        return loss, *pull(grad)

    return run


def arguments(rng, shape, specials=0):
    labels = rng.integers(max(shape[-1], 1), size=shape[:-1], dtype=np.int32)
    return floats(rng, *shape[:-1]), floats(rng, *shape, specials=specials), labels


@pytest.mark.parametrize("shape", [(515, 9), (70, 531), (4, 2065)])
def test_kernels_agree_with_the_catch_all_and_stock_jax(shape):
    fn = with_gradient(nn.cross_entropy)
    catch_all = pinned({nn.cross_entropy: "default", nn.cross_entropy_backward: "default"}, fn)
    ours, theirs = jax.jit(fn), with_gradient(stock)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        grad, logits, labels = arguments(rng, shape, specials=seed % 5)
        logits *= rng.choice([1, 50])
        logits[0] = rng.choice([0, -np.inf, 1e30, -1e30])
        logits[1, labels[1]] = rng.choice([0, -np.inf])
        labels[2] = rng.choice([0, -1, -100, shape[-1], -(2**31), 2**31 - 1])
        expected = in_float64(theirs, grad, logits, labels)
        # A loss is a difference of logits, and the gradient at the label one of probabilities.
        scale = 1, np.where(np.arange(shape[-1]) == labels[:, None], np.abs(grad[:, None]), 1e-30)
        assert_within(ours(grad, logits, labels), expected, scale=scale)
        assert_within(catch_all(grad, logits, labels), expected, scale=scale)
    assert kernels_of(fn, grad, logits, labels) == ["rows", "rows"]


@pytest.mark.parametrize("shape", [(5,), (2, 3, 1), (0, 8)])
def test_small_and_empty_arrays(shape):
    args = arguments(np.random.default_rng(0), shape)
    assert_within(*(jax.jit(with_gradient(fn))(*args) for fn in (nn.cross_entropy, stock)))


def test_no_label_is_right_without_classes():
    assert np.isnan(nn.cross_entropy(np.ones((3, 0), np.float32), np.zeros(3, np.int32))).all()


@pytest.mark.parametrize("rows", [4, 512], ids=["catch-all", "kernel"])
def test_padding_can_be_left_out(rows):
    _, logits, labels = arguments(np.random.default_rng(0), (rows, 9))
    labels[::2] = -100
    logits[0], logits[2, :2] = -np.inf, [np.nan, np.inf]

    def total(logits):
        return jnp.where(labels >= 0, nn.cross_entropy(logits, labels), 0).sum()

    loss, gradient = jax.jit(jax.value_and_grad(total))(logits)
    assert_within(loss, jax.jit(stock)(logits[1::2], labels[1::2]).sum())
    np.testing.assert_array_equal(np.any(np.asarray(gradient) != 0, -1), labels >= 0)
    _, curvature = jax.jit(lambda x: jax.jvp(jax.grad(total), [x], [jnp.ones_like(x)]))(logits)
    np.testing.assert_array_equal(curvature[::2], 0)


@pytest.mark.parametrize(
    ("dtype", "good", "bad"), [("int8", 127, -1), ("uint32", 299, 2**32 - 1), ("int64", 5, 2**32)]
)
def test_labels_of_other_dtypes(dtype, good, bad):
    with jax.enable_x64():
        loss = nn.cross_entropy(np.zeros((2, 300), np.float32), np.array([good, bad], dtype))
    np.testing.assert_allclose(loss, [np.log(300), np.nan], rtol=1e-6)


@pytest.mark.parametrize("kernel", ["rows", "default"])
def test_long_rows_with_a_large_mean_are_accurate(kernel):
    # They are long enough for the gradient to be written past the cache, too.
    grad, logits, labels = arguments(np.random.default_rng(0), (4, 800_000))
    logits += np.float32(1e4)
    pins = {nn.cross_entropy: kernel, nn.cross_entropy_backward: kernel}
    loss, gradient = pinned(pins, with_gradient(nn.cross_entropy))(grad, logits, labels)
    exact = scipy.special.log_softmax(logits.astype(np.float64), -1)
    np.testing.assert_allclose(loss, -exact[range(4), labels], rtol=3e-7)
    exact = np.exp(exact)
    exact[range(4), labels] -= 1
    np.testing.assert_allclose(gradient, exact * grad[:, None], rtol=2e-6)


def test_half_precision_is_summed_in_float32():
    loss = nn.cross_entropy(np.zeros((1, 70_000), np.float16), np.zeros(1, np.int32))
    np.testing.assert_array_equal(loss, np.float16([np.log(70_000)]), strict=True)


def test_forward_mode_and_second_derivatives():
    _, logits, labels = arguments(np.random.default_rng(0), (64, 77))
    assert_higher_derivatives_agree(
        lambda x: nn.cross_entropy(x, labels), lambda x: stock(x, labels), logits
    )


def test_splits_over_devices():
    assert_splits(with_gradient(nn.cross_entropy), arguments(np.random.default_rng(0), (256, 77)))


def test_opcheck():
    jd.opcheck(nn.cross_entropy, arguments(np.random.default_rng(0), (64, 77))[1:])


def test_pallas_is_opt_in_and_lowers_for_cuda():
    args = arguments(np.random.default_rng(0), (4, 2048))
    fn = with_gradient(nn.cross_entropy)
    pins = {nn.cross_entropy: "pallas", nn.cross_entropy_backward: "pallas"}
    for run, calls in ((jax.jit(fn), False), (pinned(pins, fn), True)):
        text = run.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        assert ("mosaic_gpu" in text) == calls


def test_pallas_in_the_interpreter():
    from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode

    grad, logits, labels = arguments(np.random.default_rng(0), (5, 384))
    logits[0, :200], logits[1], logits[2, 300], logits[3, 5] = -np.inf, -np.inf, np.inf, np.nan

    def run(grad, logits, labels):
        summary = losses._summarize_in_one_pass(logits)
        return losses._loss(logits, labels, *summary), losses._gradient(
            grad, logits, labels, *summary
        )

    with force_gpu_interpret_mode():
        result = jax.jit(run)(grad, logits, labels)
    assert_within(result, jax.jit(with_gradient(stock))(grad, logits, labels))
