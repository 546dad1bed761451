"""An eager call finds its program by its attributes, and never takes one value for another."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

ALIKE = [
    ("Union(bool, int, float)", [1, 1.0, True]),
    ("float", [0.0, -0.0, 2.0, float("nan")]),
    ("Union(int, float)[]", [(1,), (1.0,), [2]]),
    ("int?", [2, np.array(3), None]),
]


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("type_", "values"), ALIKE)
def test_values_that_compare_equal_or_not_at_all(ns, type_, values, wrap, by_keyword):
    def code(value):
        return sum(map(ord, str(tuple(value) if isinstance(value, list) else value)))

    for start in range(2):
        op = jd.op(f"{ns}::f{start}(Tensor x, {type_} k) -> Tensor")(lambda x, k: x + code(k))
        for value in itertools.chain(values[start:], values):

            def call(x, op=op, value=value):
                return op(x, k=value) if by_keyword else op(x, value)

            assert wrap(call)(jnp.int32(0)) == code(value)


def test_a_value_of_the_wrong_type_is_refused_after_an_equal_one_was_taken(ns):
    op = jd.op(f"{ns}::f(Tensor x, int k) -> Tensor")(lambda x, k: x + k)
    assert op(1, 1) == op(1, k=1) == 2
    for call in (lambda: op(1, 1.0), lambda: op(1, k=1.0), lambda: op(1, k=True)):
        with pytest.raises(jd.ArgumentError, match="must be `int`"):
            call()
