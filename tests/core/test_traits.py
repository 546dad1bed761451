"""Traits, interfaces and autocast."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jdispatch as jd

Autocast = jd.interfaces.Autocast
X = jnp.ones(2)


class Square(jd.traits.Trait):
    def verify_schema(self, schema):
        if len(schema.arguments) != 1:
            raise jd.RegistrationError("one argument")

    def verify_call(self, schema, arguments):
        if len(set(arguments[0].shape)) != 1:
            raise jd.ShapeError("not square")


class Inverse:
    """An interface."""


def test_info(ns):
    op = jd.op(f"{ns}::f.g(Tensor x, int n, *, str s) -> Tensor", [jd.traits.Elementwise])(
        lambda x, n, *, s: x
    )
    other = jd.define(f"{ns}::h() -> ()")
    info = op.info
    assert (info.name, info.dialect, info.attribute_names) == (f"{ns}::f.g", ns, ("n", "s"))
    assert info.id != other.info.id and info == op.info
    assert info.has_trait(jd.traits.Elementwise) and not info.has_trait(jd.traits.Linear)
    assert not info.has_interface(Inverse) and info.get_interface(Inverse) is None
    op.register_interface(Inverse, abs)
    assert info.has_interface(Inverse) and info.get_interface(Inverse) is abs
    assert jd.list_operators(ns, interface=Inverse) == [op]
    assert jd.list_operators(ns, trait=jd.traits.Elementwise) == [op]
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.name = "other"


@pytest.mark.parametrize("composite", [False, True])
def test_a_users_trait_verifies_the_schema_and_each_call(ns, composite):
    with pytest.raises(jd.RegistrationError, match="one argument"):
        jd.define(f"{ns}::f() -> ()", [Square])
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor", [Square], composite=composite)(jnp.trace)
    assert op(jnp.eye(2)) == 2
    with pytest.raises(jd.ShapeError, match="not square"):
        op(jnp.ones((2, 3)))


def test_same_operands_and_result_type_supplies_the_result(ns):
    op = jd.op(f"{ns}::f(Tensor a, Tensor b) -> Tensor", [jd.traits.SameOperandsAndResultType])(
        jd.numpy_kernel(lambda a, b: a + b)
    )
    assert op(X, X).tolist() == [2, 2]
    with pytest.raises(jd.ShapeError, match=r"`b` is int32\[2\] and `a` is float32\[2\]"):
        op(X, X.astype(int))


@pytest.mark.parametrize(
    ("schema", "trait"),
    [
        ("(Float<n *b> x) -> Float<n *b>", jd.traits.Batched),
        ("(Float<*b n> x) -> Float<n>", jd.traits.Batched),
        ("(Float<*b n> x) -> Float<n>", jd.traits.Batched(summed="total")),
        ("(Tensor x) -> Tensor", jd.traits.Linear("y")),
        ("(Tensor x) -> int", jd.traits.SameOperandsAndResultType),
        ("(Tensor x) -> Tensor", "Batched"),
    ],
)
def test_a_trait_that_can_not_hold_is_refused(ns, schema, trait):
    with pytest.raises(jd.RegistrationError, match="trait"):
        jd.define(f"{ns}::f{schema}", [trait])


def test_autocast(ns):
    def with_policy(policy):
        op = jd.op(f"{ns}::{policy.name}(Tensor a, Tensor b) -> Tensor")(lambda a, b: a * b)
        op.register_interface(Autocast, policy)
        return op

    lower, full, promote = map(with_policy, Autocast)
    half = X.astype(jnp.bfloat16)
    f = jax.jit(lambda x: (lower(x, x), full(half, half), promote(half, 2.0), promote(half, x)))

    def dtypes():
        return [str(result.dtype) for result in f(X)]

    plain = ["float32", "bfloat16", "bfloat16", "float32"]
    assert dtypes() == plain
    with jd.autocast(jnp.bfloat16):
        assert dtypes() == ["bfloat16", "float32", "bfloat16", "float32"]
        assert lower(X, X).dtype == jnp.bfloat16
        assert lower(X.astype(int), 2).dtype == jnp.int32
        assert jax.grad(lambda x: lower(x, x).sum())(X).dtype == jnp.float32
        with jd.autocast(None):
            assert dtypes() == plain
    assert dtypes() == plain
    with pytest.raises(jd.RegistrationError, match="autocast policy"):
        lower.register_interface(Autocast, "lower")
