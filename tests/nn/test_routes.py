"""JAX's convolutions and window reductions under `jd.accelerate`, against themselves without it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from vision_samples import assert_equal, flushed, integers, strewn, with_gradients

import jdispatch as jd

pytest.importorskip("numba")
NHWC = "NHWC", "HWIO", "NHWC"


def check(fn, *arrays, gone="stablehlo.convolution"):
    lowered = jax.jit(jd.accelerate(fn)).lower(*arrays)
    assert gone not in lowered.as_text()
    assert_equal(lowered.compile()(*arrays), jax.jit(fn)(*arrays))


def check_with_gradients(fn, *shapes):
    rng = np.random.default_rng(0)
    arrays = [integers(rng, shape) for shape in shapes]
    check(with_gradients(fn), integers(rng, jax.eval_shape(fn, *arrays).shape), *arrays)


def conv(strides, padding, layout=None, **options):
    return functools.partial(
        lax.conv_general_dilated, window_strides=strides, padding=padding,
        dimension_numbers=layout, **options,
    )  # fmt: skip


def in_a_loop(x, w):
    return lax.scan(lambda x, _: (conv((1, 1), "SAME", NHWC)(x, w) % 3, None), x, length=2)[0]


CONVOLUTIONS = {
    "strided": (conv((2, 1), "SAME", NHWC), (2, 9, 8, 5), (3, 2, 5, 7)),
    "grouped": (conv((1,), [(3, -1)], rhs_dilation=(2,), feature_group_count=3),
                (2, 6, 40), (9, 2, 3)),
    "depthwise": (conv((1, 2), "SAME", NHWC, feature_group_count=6), (2, 7, 9, 6), (3, 3, 1, 6)),
    "volumes": (conv((1, 2, 1), "VALID"), (2, 3, 5, 6, 7), (4, 3, 2, 2, 3)),
    "any layout": (conv((1, 1), "SAME", ("WNHC", "OWIH", "CHNW")), (8, 2, 9, 5), (7, 2, 5, 3)),
    "transposed": (lambda x, w: lax.conv_transpose(x, w, (2, 3), "SAME"),
                   (2, 5, 6, 9), (3, 2, 9, 8)),
    "batch groups": (conv((1,), "VALID", batch_group_count=2), (6, 5, 30), (4, 5, 9)),
    "signal": (jnp.convolve, (300,), (40,)),
    "image": (functools.partial(jax.scipy.signal.convolve2d, mode="same"), (20, 60), (3, 5)),
    "ensemble": (jax.vmap(conv((1, 1), "SAME", NHWC)), (3, 2, 6, 5, 4), (3, 3, 3, 4, 5)),
    "loop": (in_a_loop, (2, 6, 5, 4), (3, 3, 4, 4)),
}  # fmt: skip


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(name):
    check_with_gradients(*CONVOLUTIONS[name])


def test_a_gradient_for_each_example():
    def loss(w, x):
        return (conv((1, 1), "SAME", NHWC)(x, w) ** 2).sum()

    rng = np.random.default_rng(0)
    check(
        jax.vmap(jax.grad(loss), (None, 0)),
        integers(rng, (3, 3, 4, 5)),
        integers(rng, (3, 2, 6, 5, 4)),
    )


def test_the_preferred_dtype_is_kept_and_integers_are_left_alone():
    x, w = np.full((2, 4, 300), 3), np.full((4, 4, 101), 5)
    wide = conv((1,), "VALID", preferred_element_type=np.float32)
    check(wide, x.astype(jnp.bfloat16), w.astype(jnp.bfloat16))
    check(conv((1,), "VALID"), np.int32(x), np.int32(w), gone="custom_call")


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding", "smallest"),
    [
        ((3, 9, 10, 20), (1, 3, 3, 1), (1, 2, 2, 1), "SAME", False),
        ((2, 3, 12, 41), (1, 1, 2, 2), (1, 1, 2, 2), "VALID", False),
        ((30, 40), (3, 4), (1, 1), [(1, 3), (4, 0)], True),
        ((5, 6, 7, 2, 3), (2, 1, 3, 1, 1), (1, 2, 3, 1, 1), "VALID", True),
    ],
)
def test_pooling_keeps_ties_nan_and_infinities(shape, window, strides, padding, smallest):
    def pool(x):
        start, combine = (np.inf, lax.min) if smallest else (-np.inf, lax.max)
        return lax.reduce_window(x, start, combine, window, strides, padding)

    def derivatives(grad, x, tangent):
        forward = jax.jvp(pool, [x], [tangent])[1] if padding == "VALID" else ()
        return with_gradients(pool)(grad, x), forward

    rng = np.random.default_rng(0)
    x = flushed(strewn(rng, shape, share=0.3))
    x.flat[: x.size // 4] = np.inf if smallest else -np.inf
    arrays = integers(rng, jax.eval_shape(pool, x).shape), x, integers(rng, shape)
    check(derivatives, *arrays, gone="window_dimensions")
