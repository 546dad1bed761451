"""The tiled kernel of `nn::fused_conv2d`, against the definition written out in NumPy."""

import math

import jax
import numpy as np
import pytest
from checks import assert_within

import jdispatch as jd

ANY = (-math.inf, math.inf)


@np.errstate(invalid="ignore")
def reference(x, filter, affine, strides, paddings, dilations, groups, clip, gated, residual=0):
    padded = np.pad(np.float64(x), [(0, 0), paddings[:2], paddings[2:], (0, 0)])
    reach = [(size - 1) * step + 1 for size, step in zip(filter.shape[2:], dilations)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    windows = windows.reshape(*windows.shape[:3], groups, *filter.shape[1:])
    y = np.einsum("nhwgikl,goikl->nhwgo", windows, filter.reshape(groups, -1, *filter.shape[1:]))
    y = np.clip(y.reshape(*y.shape[:3], -1) * affine[0] + affine[1] + residual, *clip)
    return (y * np.clip(y / 6 + 0.5, 0, 1) if gated else y) * affine[2] + affine[3]


def arguments(
    shape, channels, window, strides=(1, 1), paddings=(0,) * 4, dilations=(1, 1), groups=1
):
    rng = np.random.default_rng(0)
    shapes = shape, (channels, shape[-1] // groups, *window), (4, channels)
    return [
        *(rng.standard_normal(s, np.float32) for s in shapes),
        strides,
        paddings,
        dilations,
        groups,
    ]


def check(*arguments, kernel="tiles"):
    with jd.use_kernel(jd.ops.nn.fused_conv2d, kernel):
        actual = jd.ops.nn.fused_conv2d(*arguments)
    sizes = (np.abs(np.nan_to_num(x, posinf=0)) for x in arguments[:3])
    terms = reference(*sizes, *arguments[3:7], ANY, False)
    assert_within(actual, reference(*arguments), 1e-6, terms)


@pytest.fixture
def with_numba():
    pytest.importorskip("numba")


@pytest.mark.parametrize("seed", range(0, 24, 3))
def test_any_geometry(seed, with_numba):
    rng = np.random.default_rng(seed)

    def ints(low, high, count):
        return tuple(rng.integers(low, high + 1, count).tolist())

    channels = [1, 3, 8, 9, 16, 17, 24, 25, 33, 48, 49, 100][seed // 2]
    depth, groups = (channels, channels) if seed % 2 else (int(rng.integers(1, 20)), 1)
    shape = (*ints(1, 3, 1), *ints(7, 12, 2), depth)
    paddings = ints(0, 3, 4) if seed % 3 else (0,) * 4
    given = arguments(
        shape, channels, ints(1, 4, 2), ints(1, 3, 2), paddings, ints(1, 2, 2), groups
    )
    check(*given, *[(ANY, False), (ANY, True), ((0.0, 6.0), False)][rng.integers(3)])


@pytest.mark.parametrize(
    "given",
    [
        ((3, 67, 71, 20), 50, (1, 1)),
        ((2, 45, 130, 40), 17, (3, 3), (1, 1), (1, 1, 1, 1)),
        ((3, 61, 90, 72), 72, (5, 5), (2, 1), (2, 2, 2, 2), (1, 1), 72),
        ((1, 3, 5, 500), 700, (1, 1)),
    ],
)
def test_work_split_into_tasks_and_bands(given, with_numba):
    check(*arguments(*given), ANY, True)


@pytest.mark.parametrize(
    ("shape", "channels", "paddings"),
    [
        ((1, 14, 14, 128), 88, (0, 0, 0, 0)),
        ((2, 15, 171, 37), 24, (1, 1, 1, 1)),
        ((3, 17, 16, 48), 101, (3, 0, 0, 5)),
        ((1, 8, 8, 300), 203, (1, 1, 1, 1)),
        ((5, 40, 23, 131), 70, (1, 1, 1, 1)),
    ],
)
def test_winograd(shape, channels, paddings, with_numba):
    check(*arguments(shape, channels, (3, 3), paddings=paddings), ANY, True, kernel="winograd")


def test_strips(with_numba):
    given = arguments((2, 9, 21, 27), 27, (2, 3), (2, 1), (1, 0, 2, 1), groups=27)
    check(*given, (-1.0, 6.0), True, kernel="strips")


@pytest.mark.parametrize("kernel", ["tiles", "winograd"])
@pytest.mark.parametrize("activation", [((0.0, 6.0), False), (ANY, True)])
def test_nan_and_infinity_reach_just_the_pixels_that_read_them(activation, kernel, with_numba):
    given = arguments((1, 14, 14, 128), 88, (3, 3), paddings=(1, 1, 1, 1))
    given[0][0, 2, 3, 1], given[0][0, 10, 13, 0] = np.nan, np.inf
    check(*given, *activation, kernel=kernel)


def test_a_residual_is_added_before_the_activation(with_numba):
    given = arguments((2, 9, 8, 5), 21, (3, 3))
    residual = np.random.default_rng(1).standard_normal((2, 7, 6, 21), np.float32)
    check(*given, (0.0, math.inf), False, residual)
    check(*given, (0.0, math.inf), False, residual, kernel="default")
    x, filter, *others = *given, ANY, False, residual
    turned = jd.ops.nn.fused_conv2d(x, filter.transpose(2, 3, 1, 0), *others, filters_first=False)
    np.testing.assert_array_equal(turned, jd.ops.nn.fused_conv2d(x, filter, *others))
    with pytest.raises(jd.ShapeError, match=r"`residual` must be \[2, 7, 6, 21\]"):
        jd.ops.nn.fused_conv2d(*given, ANY, False, residual[:, 1:])


@pytest.mark.parametrize("kernel", ["tiles", "default"])
def test_any_groups(kernel, with_numba):
    check(
        *arguments((2, 6, 7, 6), 4, (3, 2), (2, 1), (0, 1, 2, 0), groups=2),
        (-1.0, 2.0),
        True,
        kernel=kernel,
    )


def test_it_passes_opcheck():
    given = arguments((2, 5, 4, 3), 4, (3, 3), paddings=(1, 1, 1, 1))
    jd.opcheck(jd.ops.nn.fused_conv2d, (*given, ANY, False))


def test_no_images_give_no_images():
    given = arguments((0, 5, 4, 3), 4, (3, 3))
    assert jd.ops.nn.fused_conv2d(*given, ANY, False).shape == (0, 3, 2, 4)


@pytest.mark.parametrize(
    ("index", "value", "text"),
    [
        (1, np.ones((4, 2, 3, 3), np.float32), "does not fit"),
        (1, np.ones((4, 3, 6, 3), np.float32), "the window spans 6 rows"),
        (3, (0, 1), "`stride"),
        (4, (0, -1, 0, 0), "`paddings`"),
        (4, (1, 1), "`paddings`"),
        (5, (1, 1, 1), "`dilation"),
        (6, 0, "in 0 groups"),
        (7, (1.0, 0.0), "`clip`"),
    ],
)
def test_what_would_lead_the_kernel_astray_is_refused(index, value, text):
    given = [*arguments((2, 5, 4, 3), 4, (3, 3)), ANY, False]
    given[index] = value
    with pytest.raises(jd.DispatchError, match=text):
        jax.eval_shape(lambda: jd.ops.nn.fused_conv2d(*given))
