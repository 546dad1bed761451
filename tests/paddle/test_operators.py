"""Every operator and attribute, against Paddle's own kernels."""

import jax
import numpy as np
import pytest

import jdispatch as jd
from jdispatch import paddle

from .cases import CASES


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    writers = {name: build() for name, build in CASES.items()}
    return folder, {name: (w.save(folder / name), w.inputs) for name, w in writers.items()}


@pytest.fixture(scope="module")
def answers(ask_paddle, jobs):
    return ask_paddle(*jobs)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_paddle(name, answers, jobs):
    prefix, inputs = jobs[1][name]
    apply, params = paddle.load(prefix)
    outputs = apply(params, *inputs)
    for number, (ours, theirs) in enumerate(zip(outputs, answers[name], strict=True)):
        expected = theirs.astype(jax.dtypes.canonicalize_dtype(theirs.dtype))
        where = f"output {number}"
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), where
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(ours, expected, rtol=0, atol=3e-6 * scale, err_msg=where)
        else:
            np.testing.assert_array_equal(ours, expected, err_msg=where)


def test_nan_survives_a_long_maximum():
    """JAX 0.10's `max` loses it from about 4,096 elements on."""
    x = np.ones((1, 4, 64, 64), np.float32)
    x[..., 32, 1] = np.nan
    phi = jd.ops.phi
    assert np.isnan(phi.pool2d(x, [1, 1], "max", global_pooling=True)).all()
    assert np.isnan(phi.softmax(x.reshape(4, -1))).all()
