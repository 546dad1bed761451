"""Numba kernels that a factory makes for a few of a call's sizes."""

import numpy as np
import pytest

import jdispatch as jd

pytest.importorskip("numba")
SCHEMA = "(Float<m n> x, *, int power) -> Float<m n>"


def raised_to(exponent):
    def kernel(x, power, out):
        for i in range(x.size):
            out.flat[i] = x.flat[i] ** exponent

    return kernel


def test_each_tuple_gets_its_own_code(ns):
    op = jd.define(f"{ns}::f{SCHEMA}")
    op.register_kernel("cpu")(jd.numba_kernel(raised_to, specialize=lambda x, *, power: (power,)))
    for rows, power in (1, 2), (2, 3), (3, 2):
        np.testing.assert_array_equal(op(np.full((rows, 2), 2.0), power=power), 2**power)


def test_the_made_kernel_must_take_the_arguments(ns):
    op = jd.define(f"{ns}::f{SCHEMA}")
    kernel = jd.numba_kernel(lambda: lambda x: None, specialize=lambda x, *, power: ())
    op.register_kernel("cpu")(kernel)
    with pytest.raises(jd.RegistrationError, match="every argument by position"):
        op(np.ones((1, 1)), power=1)


def test_specialize_must_be_a_function():
    with pytest.raises(jd.RegistrationError, match="`specialize` must be a function"):
        jd.numba_kernel(raised_to, specialize=(2,))
