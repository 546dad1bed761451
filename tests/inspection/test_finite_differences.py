"""The error bound must hold on awkward functions, and be tight on ordinary ones."""

import numpy as np
import pytest

from jdispatch.inspection.opcheck.finite_differences import slope


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


ORDINARY = {
    "exp": np.exp,
    "sum": lambda x: np.tanh(x).sum(keepdims=True),
    "softmax": softmax,
    "normalize": lambda x: (x - x.mean()) / x.std(),
    "relu": lambda x: np.maximum(x, 0),
    "sort": np.sort,
    "reciprocal": lambda x: 1 / x,
}
AWKWARD = {
    "sum of kinks": lambda x: np.abs(x).sum(keepdims=True),
    "ripple": lambda x: np.sin(300 * x),
    "steps": lambda x: np.floor(3 * x) + x,
    "cancellation": lambda x: (x + 1000) - 1000,
    "small values": lambda x: 1e-20 * x * x,
}


@pytest.mark.parametrize("name", [*ORDINARY, *AWKWARD])
def test_float32_against_a_short_step_in_float64(name):
    fn, rng = {**ORDINARY, **AWKWARD}[name], np.random.default_rng(0)
    broken, tight = [], []
    for _ in range(20):
        x = rng.standard_normal(50).astype(np.float32).astype(float)
        v = rng.uniform(-1, 1, 50)
        truth = (fn(x + 1e-8 * v) - fn(x - 1e-8 * v)) / 2e-8
        found = slope(
            lambda h, x=x, v=v: fn((x + h * v).astype(np.float32)).astype(float),
            np.full(truth.size, np.finfo(np.float32).eps, float),
        )
        size = np.abs(truth) + np.abs(truth).mean()
        broken += [np.abs(found.value - truth) > found.error + 1e-3 * size]
        tight += [found.error < 0.005 * size]
    assert not np.any(broken)
    assert name in AWKWARD or np.mean(tight) > 0.9
