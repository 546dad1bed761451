"""`nn::conv` and `nn::conv_transpose` against a loop over taps, XLA's convolution and PyTorch's.

Each mix of dtype, method and bias is a compilation of a Numba kernel, so few are used.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_within, normal
from jax import lax
from row_samples import kernels_of
from vision_samples import assert_equal, by_taps, integers, nn, pinned, with_gradients

import jdispatch as jd


def settings(rank, stride=1, padding=1, dilation=1, groups=1, input_dilation=1):
    def spread(value, count=rank):
        return (value,) * count if isinstance(value, int) else value

    return {
        "stride": spread(stride), "padding": spread(padding, 2 * rank), "groups": groups,
        "dilation": spread(dilation), "input_dilation": spread(input_dilation),
    }  # fmt: skip


def convolution(channels_first, **options):
    """`nn.conv` in either layout, as a function of arrays with the channels last."""

    def conv(x, w):
        if not channels_first:
            return nn.conv(x, w, **options)
        x, w = jnp.moveaxis(x, -1, 1), jnp.moveaxis(w, (-1, -2), (0, 1))
        return jnp.moveaxis(nn.conv(x, w, **options, channels_first=True), 1, -1)

    return conv


def check(image, weight, channels_first=False, dtype="float32", is_strewn=False, **options):
    """Sums of small integers are exact. Returns the names of the kernels."""
    options, rng = settings(len(weight) - 2, **options), np.random.default_rng(0)
    conv = convolution(channels_first, **options)
    x, w = integers(rng, image, dtype), integers(rng, weight, dtype)
    grad, fn = integers(rng, jax.eval_shape(conv, x, w).shape, dtype), with_gradients(conv)
    expected = [a.astype(dtype) for a in by_taps(grad, x, w, **options)]
    jitted = jax.jit(fn)
    assert_equal(jitted(grad, x, w), expected)
    if is_strewn:
        x.flat[[0, x.size // 2, -1]] = np.nan, -np.inf, np.inf
        expected = [a.astype(dtype) for a in by_taps(grad, x, w, **options)]
        assert_equal(jitted(grad, x, w), expected)
    return lambda: set(kernels_of(fn, grad, x, w))


@pytest.mark.parametrize("seed", range(24))
def test_any_geometry(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1

    def ints(low, high, count=rank):
        return tuple(rng.integers(low, high + 1, count).tolist())

    groups, depth, inner = [
        (1, 3, 25), (1, 1, 1), (3, 1, 1), (40, 1, 1), (3, 5, 9), (1, 20, 70), (4, 1, 2), (12, 1, 1),
    ][seed // 3]  # fmt: skip
    image = (2, *ints(9, 11, rank - 1), int(rng.integers(10, 80)), groups * depth)
    steps = {"stride": ints(1, 3), "input_dilation": ints(1, 3)} if seed % 2 else {}
    # `strips` is compiled for each width of a window, so it gets one that other tests use too.
    window = (*ints(1, 4, rank - 1), 5) if groups == 40 else ints(1, 4)
    check(
        image, (*window, depth, groups * inner), seed % 4 > 1, padding=ints(-1, 4, 2 * rank),
        dilation=ints(1, 2), groups=groups, **steps,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("image", "weight", "options", "kernels"),
    [
        ((3, 19, 21, 35), (3, 3, 35, 53), {}, {"winograd", "winograd_by_pixels"}),
        (
            (3, 5, 7, 130),
            (3, 3, 130, 150),
            {"padding": (0, 2, 1, 1)},
            {"winograd", "winograd_by_filters"},
        ),
        ((2, 5, 7, 200), (2, 2, 200, 170), {"stride": 2}, {"tiles", "by_filters"}),
        ((1, 90, 700), (5, 700, 3), {"padding": 0}, {"tiles", "exchanged", "by_pixels"}),
        (
            (2, 9, 21, 32),
            (2, 3, 32, 3),
            {"stride": (2, 1)},
            {"strips", "tiles", "exchanged", "by_pixels"},
        ),
        (
            (2, 9, 21, 32),
            (2, 3, 32, 2),
            {"channels_first": True},
            {"strips", "tiles", "rearranged", "exchanged", "by_pixels"},
        ),
        ((1, 40_000, 1), (33, 1, 1), {"padding": 0}, {"planes", "tiles", "by_pixels"}),
        (
            (2, 70, 300, 1),
            (3, 4, 1, 1),
            {"dilation": (2, 3), "channels_first": True},
            {"planes", "by_pixels"},
        ),
        (
            (1, 1200, 1),
            (600, 1, 1),
            {"padding": (3, -2), "channels_first": True},
            {"planes", "by_pixels"},
        ),
        ((2, 30, 1100), (1, 1100, 70), {}, {"tiles", "by_pixels"}),
        ((1, 600, 19), (5, 1, 19), {"groups": 19}, {"strips", "by_pixels"}),
        (
            (3, 500, 40),
            (4, 1, 40),
            {"groups": 40, "channels_first": True},
            {"planes", "by_filters"},
        ),
        ((1, 70, 60, 72), (5, 5, 1, 72), {"groups": 72}, {"strips", "by_pixels"}),
    ],
)
def test_work_split_into_tasks(image, weight, options, kernels):
    pytest.importorskip("numba")
    assert check(image, weight, **options)() == kernels


WINOGRAD = {
    "strided": ((3, 43, 38, 70), (3, 3, 70, 72), {"stride": 2}),
    "transposed": ((3, 23, 20, 70), (4, 5, 70, 50), {"input_dilation": (2, 3), "padding": 2}),
    "dilated": ((2, 41, 47, 49), (3, 2, 49, 48), {"dilation": (3, 2), "padding": (4, 0, -1, 3)}),
    "grouped": ((2, 21, 23, 57), (3, 3, 19, 60), {"groups": 3, "channels_first": True}),
    "volumes": ((2, 7, 9, 11, 16), (3, 4, 3, 16, 24), {"padding": (1, 2, 2, 1, 0, 3)}),
    "planes apart": ((1, 5, 21, 20, 32), (1, 3, 3, 32, 32), {"stride": (2, 1, 1)}),
    "signal": ((1, 1501, 80), (9, 80, 72), {"padding": (8, 0)}),
    "wide window": ((1, 39, 41, 17), (7, 9, 17, 33), {"stride": (2, 3), "padding": 5}),
    "many weights": ((1, 9, 9, 300), (3, 3, 300, 260), {"channels_first": True}),
}


@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd_takes_any_geometry_and_keeps_infinities_to_their_readers(name):
    pytest.importorskip("numba")
    image, weight, options = WINOGRAD[name]
    kernels = check(image, weight, **options, is_strewn=True)()
    assert "winograd" in kernels and {"winograd_by_pixels", "winograd_by_filters"} & kernels


def test_float64_and_half_precision():
    with jax.enable_x64():
        check((2, 6, 7, 5), (3, 3, 5, 19), dtype="float64")
    x, w = jnp.ones((4, 300, 1), jnp.bfloat16), jnp.ones((300, 1, 1), jnp.bfloat16)
    assert_equal(nn.conv(x, w), jnp.full((4, 1, 1), 300, jnp.bfloat16))


@pytest.mark.parametrize("kernel", ["chosen", "default"])
@pytest.mark.parametrize(
    ("image", "weight", "groups"),
    [
        ((2, 200, 200, 2), (3, 3, 2, 3), 1),
        ((1, 200, 200, 4), (3, 3, 1, 4), 4),
        ((1, 3, 3, 20_000), (3, 3, 20_000, 2), 1),
        ((2, 24, 24, 64), (3, 3, 64, 32), 1),
    ],
    ids=["many pixels", "depthwise", "many channels", "winograd"],
)
def test_long_offset_and_infinite_input(image, weight, groups, kernel):
    options = settings(2, groups=groups)
    x, w = np.array(normal(*image)) + 100, np.array(normal(*weight, seed=1)) + 1
    grad = np.full((*image[:-1], weight[-1]), 0.1, np.float32)
    pins = {nn.conv3d: kernel, nn.conv3d_weight_backward: kernel} if kernel == "default" else {}
    fn = pinned(pins, with_gradients(convolution(False, **options)))
    terms = by_taps(grad, np.abs(x), np.abs(w), **options)
    x[0, 2, 2, 0], x[-1, 0, -1, 1] = np.inf, np.nan
    # The catch-all is XLA's convolution, which adds up a long sum in few parts.
    tolerance = 2e-4 if kernel == "default" else 2e-6
    assert_within(fn(grad, x, w), by_taps(grad, x, w, **options), tolerance, terms)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_transpose_matches_pytorch(rank):
    torch = pytest.importorskip("torch")
    arrays = normal(2, 4, *[3] * rank), normal(4, 3, *[2] * rank, seed=1), normal(6)
    options = 3, 1, 2, 2, 2
    tensors = [torch.tensor(np.asarray(a)) for a in arrays]
    expected = getattr(torch, f"conv_transpose{rank}d")(*tensors, *options).numpy()
    with jd.use_kernel(nn.conv3d, "default"):
        assert_close(nn.conv_transpose(*arrays, *options, channels_first=True), expected)
        x, w = jnp.moveaxis(arrays[0], 1, -1), jnp.moveaxis(arrays[1], (0, 1), (-1, -2))
        assert_close(nn.conv_transpose(x, w, arrays[2], *options), np.moveaxis(expected, 1, -1))


def stock(x, w, groups=1):
    return lax.conv_general_dilated(
        x, w, (2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups
    )


def ours(x, w, groups=1):
    return nn.conv(x, w, None, (2, 1), "SAME", groups=groups)


def test_forward_mode_and_second_order():
    def derivatives(conv, *point):
        gradient = jax.grad(lambda *args: jnp.sin(conv(*args)).sum(), (0, 1))
        forward = jax.jvp(conv, point, point)[1], jax.jvp(gradient, point, point)[1]
        return *forward, jax.vjp(gradient, *point)[1](point)

    point, run = (
        (normal(2, 6, 5, 3), normal(3, 3, 3, 4) / 4),
        jax.jit(derivatives, static_argnums=0),
    )
    assert_close(run(ours, *point), run(stock, *point))


@pytest.mark.parametrize(
    ("kernel", "groups", "width", "channels"),
    [
        ("default", 1, 1, None), ("default", 1, 6, None), ("default", 2, 6, None),
        ("default", 4, 6, None), ("default", 2, 6, "channels"), ("shifted", 4, 6, None),
        (None, 1, 1, None), (None, 2, 6, "channels"),
    ],
)  # fmt: skip
def test_gradients_are_right_when_image_and_filters_are_sharded(kernel, groups, width, channels):
    """JAX 0.10's own convolution fails this wherever `channels` is `None`."""
    rng = np.random.default_rng(0)
    shapes = (1, 4, width, 4), (1, 8, width, 4), (3, 3, 4 // groups, 4)
    arrays = [integers(rng, shape) for shape in shapes]
    mesh = jax.make_mesh((2, 2), ("rows", "channels"), (jax.sharding.AxisType.Auto,) * 2)
    specs = [jax.P(None, "rows", None, axis) for axis in ("channels", channels)]
    specs.append(jax.P(None, None, None, "channels"))
    split = [jax.device_put(a, jax.NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs)]
    if kernel:
        pins = {nn.conv3d: kernel, nn.conv3d_weight_backward: kernel}
        fn = pinned(pins, with_gradients(lambda x, w: ours(x, w, groups)))
    else:
        fn = jax.jit(jd.accelerate(with_gradients(lambda x, w: stock(x, w, groups))))
    expected = by_taps(*arrays, **settings(2, (2, 1), (0, 1, 1, 1), groups=groups))
    assert_equal(fn(*split), list(map(np.float32, expected)))


def test_other_devices_get_xlas_convolution_of_the_same_rank():
    traced = jax.jit(with_gradients(ours)).trace(
        normal(2, 3, 5, 4), normal(2, 6, 5, 3), normal(3, 3, 3, 4)
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "[b, 0, 1, f]x[0, 1, i, o]" in text and "custom_call" not in text


@pytest.mark.parametrize(
    ("weight", "options", "text"),
    [
        ((3, 4), {}, "`weight` must have 3 to 5 axes"),
        ((3, 3, 3, 5), {}, "reads 3 channels, but `input` has 4"),
        ((3, 3, 2, 5), {"groups": 2}, "5 filters do not fall into 2 groups"),
        ((3, 3, 4, 5), {"groups": 0}, "into 0 groups"),
        ((7, 3, 4, 5), {}, "spans 7 rows"),
        ((3, 3, 4, 5), {"bias": np.ones(4)}, "`bias` has 4 values for 5 filters"),
        ((3, 3, 4, 5), {"stride": (1, 1, 1)}, "`stride` must be one int or one for each of 2 axes"),
        ((3, 3, 4, 5), {"padding": "full"}, "'SAME' or 'VALID'"),
    ],
)
def test_bad_arguments(weight, options, text):
    with pytest.raises(jd.DispatchError, match=text):
        nn.conv(np.ones((6, 6, 4)), np.ones(weight), **options)
