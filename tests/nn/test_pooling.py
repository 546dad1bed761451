"""Max pooling against a loop over pixels and against PyTorch."""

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

POOL = functools.partial(nn.max_pool2d, kernel_size=3, stride=2, padding=(1, 1, 1, 1))
needs_numba = pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs Numba")


def using(kernel, fn):
    return pinned({nn.max_pool3d: kernel, nn.max_pool3d_backward: kernel}, fn)


@np.errstate(invalid="ignore")
def by_pixels(grad, x, kernel_size, **settings):
    x, grad = flushed(x), flushed(grad)
    y, winners, dx = np.full_like(grad, -np.inf), np.full(grad.shape, -1), np.zeros_like(x)
    taps = list(window_pixels(x.shape[1:3], kernel_size, output=grad.shape[1:3], **settings))
    for number, (position, _, pixel) in enumerate(taps):
        value, best, winner = x[:, *pixel], y[:, *position], winners[:, *position]
        wins = (winner < 0) | (value > best) | np.isnan(value)
        winner[wins] = number
        best[...] = np.where(wins | ((value == best) & np.signbit(best)), value, best)
    for number, (position, _, pixel) in enumerate(taps):
        dx[:, *pixel] += np.where(winners[:, *position] == number, grad[:, *position], 0)
    return y, dx


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("kernel", "calls"), [("default", 1), pytest.param("segments", 6, marks=needs_numba)]
)
def test_kernels_agree_with_a_loop(kernel, calls, dtype):
    for seed in range(2, 2 + calls):
        rng = np.random.default_rng([seed, np.dtype(dtype).itemsize])
        limits = {"kernel_size": (1, 6, 2), "stride": (1, 4, 2), "dilation": (1, 3, 2)}
        limits["padding"] = 0, 4, 4
        settings = {name: tuple(rng.integers(*limit).tolist()) for name, limit in limits.items()}
        pool = functools.partial(nn.max_pool2d, **settings, ceil_mode=seed % 2 == 1)
        shape = (4, *rng.integers(9, 15, 2), [5, 16, 21, 40, 1][seed % 5])
        with precision(dtype):
            x = strewn(rng, shape, dtype, share=[0.02, 0.5, 1][seed % 3])
            x[0] = np.where(np.isnan(x[0]) | (x[0] > 0), -np.inf, x[0])
            grad = strewn(rng, jax.eval_shape(pool, x).shape, dtype)
            actual = using(kernel, with_gradients(pool))(grad, x)
        (y, dx), (expected_y, _) = actual, (expected := by_pixels(grad, x, **settings))
        # Where a window has one pixel, XLA copies a denormal instead of flushing it.
        assert_equal((flushed(np.asarray(y)), dx), expected)
        assert_equal(np.signbit(y)[expected_y == 0], np.signbit(expected_y)[expected_y == 0])


@pytest.mark.parametrize(
    ("shape", "size", "stride", "ceil_mode"),
    [
        ((1, 90, 40, 64), (2, 2), (2, 2), False),
        ((1, 91, 40, 64), (2, 2), (2, 2), False),
        ((1, 91, 40, 24), (2, 2), (2, 2), True),
        ((2, 11, 12, 17), (2, 1), (3, 2), False),
        # One channel and a stride of 2: whole vectors, a ragged end, and less than a vector.
        ((40, 4, 32, 1), (2, 2), (2, 2), False),
        ((9, 5, 1045, 1), (2, 2), (2, 2), False),
        ((9, 7, 21, 1), (3, 2), (3, 2), True),
        ((9, 7, 7, 1), (2, 2), (2, 2), False),
    ],
)
def test_windows_that_do_not_overlap(shape, size, stride, ceil_mode):
    rng = np.random.default_rng(0)
    pool = functools.partial(nn.max_pool2d, kernel_size=size, stride=stride, ceil_mode=ceil_mode)
    x = flushed(strewn(rng, shape, share=0.005))
    grad = integers(rng, jax.eval_shape(pool, x).shape)
    expected = by_pixels(grad, x, size, stride=stride, padding=(0,) * 4, dilation=(1, 1))
    assert_equal(jax.jit(with_gradients(pool))(grad, x), expected)


def test_a_gradient_that_is_written_past_the_cache():
    rng, pool = np.random.default_rng(0), functools.partial(nn.max_pool2d, kernel_size=2)
    arrays = integers(rng, (1, 4, 4, 64)), integers(rng, (1, 8, 8, 64))
    run, copies = jax.jit(with_gradients(pool)), (800, 1, 1, 1)
    actual = run(*(np.tile(x, copies) for x in arrays))
    assert_equal(actual, [np.tile(x, copies) for x in run(*arrays)])


@pytest.mark.parametrize("channels", [72, 15])
def test_tasks_share_one_image(channels):
    rng = np.random.default_rng(0)
    grad, x = integers(rng, (1, 50, 20, channels)), integers(rng, (1, 100, 40, channels))
    expected = by_pixels(grad, x, (3, 3), stride=(2, 2), padding=(1,) * 4, dilation=(1, 1))
    assert_equal(jax.jit(with_gradients(POOL))(grad, x), expected)


@pytest.mark.parametrize(
    "settings",
    [(2,), (3, 2, 1, 1, True), ((2, 3), (2, 1), (1, 0), (1, 2), True), (1, 3, 0, 1, True)],
)
def test_matches_pytorch(settings):
    torch = pytest.importorskip("torch")
    x = strewn(np.random.default_rng(0), (1, 5, 6, 3), share=0.1)
    x, tensor = flushed(x), torch.tensor(flushed(x), requires_grad=True)
    y = torch.nn.functional.max_pool2d(tensor.permute(0, 3, 1, 2), *settings).permute(0, 2, 3, 1)
    grad = integers(np.random.default_rng(1), y.shape)
    expected = y.detach().numpy(), torch.autograd.grad(y, tensor, torch.tensor(grad))[0].numpy()
    fn = using("default", with_gradients(lambda x: nn.max_pool2d(x, *settings)))
    assert_equal(fn(grad, x), expected)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 700), (2, 5, 7, 6, 9)])
def test_other_ranks_match_pytorch(shape, channels_first):
    torch, rank, rng = pytest.importorskip("torch"), len(shape) - 2, np.random.default_rng(0)
    x, settings = flushed(strewn(rng, shape)), ((3,) * rank, 2, 1, 1, True)
    tensor = torch.tensor(x, requires_grad=True)
    y = getattr(torch.nn.functional, f"max_pool{rank}d")(tensor, *settings)
    grad = integers(rng, y.shape)
    expected = y.detach().numpy(), torch.autograd.grad(y, tensor, torch.tensor(grad))[0].numpy()

    def pool(x):
        if channels_first:
            return nn.max_pool(x, *settings, channels_first=True)
        return jnp.moveaxis(nn.max_pool(jnp.moveaxis(x, 1, -1), *settings), -1, 1)

    assert_equal(jax.jit(with_gradients(pool))(grad, x), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bfloat16", "float8_e4m3fn"])
def test_padding_never_wins(dtype):
    x = jnp.asarray([[[-5], [-3]], [[-4], [-6]]]).astype(dtype)
    assert_equal(POOL(x), x[:1, 1:])


def test_forward_mode_and_second_order():
    def stock(x):
        padding = (0, 0), (1, 1), (1, 1), (0, 0)
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    def derivatives(pool, x, tangent):
        gradient = jax.grad(lambda x: jnp.sin(pool(x)).sum())
        second = jax.grad(lambda x: jnp.vdot(gradient(x), tangent))
        return jax.jvp(pool, [x], [tangent])[1], jax.jvp(gradient, [x], [tangent])[1], second(x)

    arguments, run = (
        (normal(2, 7, 8, 5), normal(2, 7, 8, 5, seed=1)),
        jax.jit(derivatives, static_argnums=0),
    )
    assert_close(run(POOL, *arguments), run(stock, *arguments))


def test_shards_over_the_batch():
    x = integers(np.random.default_rng(0), (8, 8, 8, 16))
    assert_runs_per_shard(lambda x: with_gradients(POOL)(x[:, :4, :4], x), x)


@pytest.mark.parametrize("shape", [(0, 2, 2, 3), (1, 2, 2, 0), (1, 1, 1, 1)])
def test_empty_and_tiny(shape):
    x = np.ones(shape, np.float32)
    y, dx = jax.jit(with_gradients(POOL))(x[:, :1, :1], x)
    assert_equal((y, dx), (x[:, :1, :1], x))


def test_bad_arguments():
    with pytest.raises(jd.ShapeError, match="spans 5 columns, but the padded image has 4"):
        nn.max_pool2d(np.ones((8, 4, 2)), 3, dilation=2)
    with pytest.raises(jd.ShapeError, match="a size for each of 1 to 3 dimensions"):
        nn.max_pool(np.ones((8, 4)), (2, 2))
    with pytest.raises(jd.ArgumentError, match="`stride` must be"):
        nn.max_pool2d(np.ones((8, 4, 2)), 2, [])
    with pytest.raises(jd.ShapeError, match=r"`grad` has \(3, 3\) pixels"):
        nn.max_pool2d_backward(np.ones((3, 3, 2)), np.ones((4, 4, 2)), 2, 2, 0, 1, False)


def test_opcheck():
    jd.opcheck(nn.max_pool2d, (normal(2, 7, 8, 5),), POOL.keywords)


def test_a_pooling_right_after_elementwise_work_is_left_to_xla():
    pytest.importorskip("numba")

    def pool(x):
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    x = jax.ShapeDtypeStruct((16, 32, 32, 64), np.float32)
    assert jd.explain(jd.accelerate(pool), x).calls
    assert not jd.explain(jd.accelerate(lambda x: pool(x * -2 + 1)), x).calls


@pytest.mark.parametrize(
    ("step", "padding", "moves"),
    [
        (lambda x: jax.nn.relu6(0.5 * x - 1) / 4, 1, True),
        (jax.nn.relu, 2, False),
        (lambda x: 1 - x, 1, False),
        (lambda x: x * 0, 1, False),
        (lambda x: x + np.inf, 1, False),
    ],
)
@needs_numba
def test_steps_that_keep_the_order_move_behind_a_pooling(step, padding, moves):
    def fn(x):
        edges = (0, 0), (padding, 0), (0, padding), (0, 0)
        return jax.lax.reduce_window(
            step(x), -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), edges
        )

    x = flushed(strewn(np.random.default_rng(0), (2, 9, 9, 16), share=0.3))
    lowered = jax.jit(jd.accelerate(fn)).lower(x)
    before, _ = lowered.as_text().split("stablehlo.custom_call @jdispatch_numba")
    assert any(f"stablehlo.{name}" in before for name in ("add", "sub", "mul", "max")) != moves
    assert_equal(lowered.compile()(x), jax.jit(fn)(x))
