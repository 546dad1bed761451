"""The kernels of `nn::fused_linear`, against the definition written out in NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_within

import jdispatch as jd

ANY = (-math.inf, math.inf)


def arguments(rows, terms, channels, transposed, residual=True):
    rng = np.random.default_rng(0)
    weight = (channels, terms) if transposed else (terms, channels)
    shapes = (*rows, terms), weight, (4, channels), (*rows, channels)
    *arrays, addend = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return [*arrays, addend if residual else None, transposed]


def check(x, weight, affine, residual, transposed, clip, gated, kernel="tiles"):
    if kernel != "default":
        pytest.importorskip("numba")
    with jd.use_kernel(jd.ops.nn.fused_linear, kernel):
        actual = jd.ops.nn.fused_linear(x, weight, affine, residual, transposed, clip, gated)
    weight = np.float32(weight)
    y = np.float64(x) @ (weight.T if transposed else weight) * affine[0] + affine[1]
    y = y if residual is None else y + residual
    terms = (
        np.abs(x)
        @ np.abs(np.nan_to_num(weight.T if transposed else weight, posinf=0))
        * np.abs(affine[0])
        + 1
    )
    y = np.clip(y, *clip)
    expected = (y * np.clip(y / 6 + 0.5, 0, 1) if gated else y) * affine[2] + affine[3]
    assert_within(actual, expected, 1e-6, np.nan_to_num(terms * np.abs(affine[2])) + 1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "terms", "channels"),
    [
        ((17,), 40001, 3),
        ((3, 7), 5, 5003),
        ((49,), 700, 89),
        ((2, 1003), 67, 57),
        ((130,), 259, 1041),
        ((9001,), 64, 1),
    ],
)
def test_any_sizes(rows, terms, channels, transposed):
    check(*arguments(rows, terms, channels, transposed), ANY, transposed)


@pytest.mark.parametrize("kernel", ["tiles", "default"])
@pytest.mark.parametrize("residual", [False, True])
def test_nan_stays_in_its_row_and_its_channel(kernel, residual):
    given = arguments((50,), 128, 100, True, residual)
    given[0][49, 3] = given[1][99, 127] = np.nan
    check(*given, (0.0, 6.0), False, kernel)


@pytest.mark.parametrize("kernel", ["tiles", "default"])
def test_a_long_sum_of_one_sign_stays_accurate(kernel):
    x, weight, *others = arguments((16,), 200_000, 3, True)
    check(x + np.float32(100), weight + np.float32(3), *others, ANY, False, kernel)


@pytest.mark.parametrize(
    ("kernel", "dtype", "rows", "transposed"),
    [
        ("few_rows", "float32", 3, True),
        ("few_rows", "bfloat16", 1, True),
        ("tiles", "bfloat16", 20, True),
        ("tiles", "bfloat16", 1, False),
    ],
)
@pytest.mark.parametrize(("terms", "channels"), [(67, 2051), (30_000, 5)])
def test_few_rows_and_bfloat16_weights(kernel, dtype, rows, transposed, terms, channels):
    x, weight, *others = arguments((rows,), terms, channels, transposed)
    weight[3, 3] = np.inf
    check(x + np.float32(9), (weight + 1).astype(dtype), *others, (-1e9, 1e9), False, kernel)


def test_bfloat16_weights_are_not_copied():
    pytest.importorskip("numba")
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in arguments((1,), 512, 1024, True)[:4]]
    compiled = (
        jax.jit(lambda *a: jd.ops.nn.fused_linear(*a, True, ANY, False)).lower(*arrays).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < arrays[1].nbytes / 10
    x, weight, (a, b, c, d), residual = (np.asarray(array, float) for array in arrays)
    assert compiled(*arrays).dtype == jnp.bfloat16
    assert_within(compiled(*arrays), (x @ weight.T * a + b + residual) * c + d, 2**-8)


def test_it_passes_opcheck():
    jd.opcheck(jd.ops.nn.fused_linear, (*arguments((2, 3), 4, 5, False), ANY, False))


@pytest.mark.parametrize(
    ("index", "value", "text"),
    [(4, True, r"`weight` must be \[5, 4\]"), (3, np.ones((3, 4)), "`residual`"), (5, [1], "clip")],
)
def test_what_would_lead_the_kernel_astray_is_refused(index, value, text):
    given = [*arguments((3,), 4, 5, False), ANY, False]
    given[index] = value
    with pytest.raises(jd.DispatchError, match=text):
        jax.eval_shape(lambda: jd.ops.nn.fused_linear(*given))
