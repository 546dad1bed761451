"""Reflected operators, `_pair` and its kin, `floordiv`, and `prim`."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

aten = jd.ops.aten
X = np.array([1, 2, 4], np.int32)


@pytest.mark.parametrize("number", [2, 2.0], ids=["int", "float"])
@pytest.mark.parametrize("name", ["mul", "add", "sub", "div", "eq", "ne", "lt", "le", "gt", "ge"])
def test_a_number_on_the_left(name, number):
    expected = getattr(operator, "truediv" if name == "div" else name)(number, X)
    for op in (f"aten::{name}", f"aten::{name}.{type(number).__name__}_Tensor"):
        actual = jd.call(op, (number, X))
        np.testing.assert_array_equal(actual, expected)
        assert actual.dtype.kind == expected.dtype.kind


def test_a_traced_number_on_the_left():
    assert jax.jit(aten.sub)(2, X).tolist() == [1, 0, -2]


def test_reflected_operators_inherit_gradients():
    assert jax.grad(lambda x: aten.div(3, x))(jnp.float32(2)) == -0.75


@pytest.mark.parametrize(
    ("name", "length"), [("_single", 1), ("_pair", 2), ("_triple", 3), ("_quadruple", 4)]
)
@pytest.mark.parametrize("kind", [int, float])
def test_one_number_spreads_and_a_list_passes(name, length, kind):
    op, given = getattr(aten, name), [kind(n) for n in range(length)]
    assert op(kind(3)) == [3] * length
    assert op(given) == given
    assert {type(n) for n in op(kind(3)) + op(given)} == {kind}
    with pytest.raises(jd.ArgumentError, match=f"a list of {length}"):
        op(given * 2)


@pytest.mark.parametrize(
    ("other", "expected", "dtype"),
    [(2, [-4, 3], np.int32), (-2.0, [3, -4], np.float32), (np.int32([2, -3]), [-4, -3], np.int32)],
)
def test_floordiv_rounds_down(other, expected, dtype):
    result = aten.floordiv(np.int32([-7, 7]), other)
    assert (result.tolist(), result.dtype) == (expected, dtype)


def test_prim():
    x = np.arange(24).reshape(2, 3, 4)
    np.testing.assert_array_equal(jd.ops.prim.T(x), x.T)
    assert jax.jit(lambda x: jnp.zeros(jd.ops.prim.ndim(x)))(x).shape == (3,)
