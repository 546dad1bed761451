import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

X = jnp.ones(2)


def overloads(ns, signatures, **options):
    """Each overload returns its own name."""
    for name, signature in signatures:
        jd.op(f"{ns}::f.{name}({signature}) -> str", **options)(lambda v, name=name: name)
    return getattr(jd.ops, ns).f


SIGNATURES = [("tensor", "Tensor v"), ("scalar", "Scalar v"), ("sizes", "int[2] v")]


@pytest.mark.parametrize("order", list(itertools.permutations(SIGNATURES)))
def test_exact_before_converted_in_any_order(ns, order):
    f = overloads(ns, [*order, ("tensors", "Tensor[] v")], composite=True)
    for _ in range(2):
        values = [X, X[0], np.ones(2), 2.0, 2, [1, 2], [X], (X, X)]
        wanted = ["tensor"] * 3 + ["scalar"] * 2 + ["sizes", "tensors", "tensors"]
        assert [f(value) for value in values] == [f(v=value) for value in values] == wanted


def test_dtypes_and_ranks_pick_an_overload(ns):
    f = overloads(ns, [("floats", "Float<n> v"), ("ints", "Int<n> v"), ("grid", "Float<m n> v")])
    assert [f(X), f(X.astype(int)), f(X[None])] == ["floats", "ints", "grid"]


def test_no_fit_lists_each_reason(ns):
    with pytest.raises(jd.ArgumentError) as caught:
        overloads(ns, SIGNATURES)("text")
    for name, signature in SIGNATURES:
        assert f"f.{name}({signature})" in str(caught.value)
        assert f"must be `{signature.split()[0]}`" in str(caught.value)


def test_a_tie_is_an_error_unless_one_is_preferred(ns):
    f = overloads(ns, [("a", "Tensor v"), ("b", "Tensor v")])
    with pytest.raises(jd.ArgumentError, match=r"(?s)ambiguous.*f\.a.*f\.b"):
        f(X)
    assert overloads(ns, [("b", "Tensor v")], preferred=True)(X) == "b"


@pytest.mark.parametrize("newcomer", [("exact", "int v"), ("other", "int v")])
def test_a_new_or_changed_overload_reaches_jitted_functions(ns, newcomer):
    f = overloads(ns, [("scalar", "Scalar v"), ("other", "str v")])
    length = jax.jit(lambda: len(f(1)))
    assert length() == len("scalar")
    overloads(ns, [newcomer])
    assert length() == len(newcomer[0])


def test_calling_by_name(ns):
    f = overloads(ns, SIGNATURES)
    assert jd.call(f"{ns}::f.tensor", [2.0]) == "tensor"
    assert jd.call(f"{ns}::f", kwargs={"v": 2.0}) == "scalar"
    with pytest.raises(jd.NotRegisteredError, match="pick one of"):
        f.register_vjp(print)


def test_a_family(ns):
    members = jd.op_family(f"{ns}::f.{{T}}({{T}} a) -> {{T}}", T=["int", "str"])(lambda a: a * 2)
    assert [member.name for member in members] == [f"{ns}::f.int", f"{ns}::f.str"]
    assert [jd.call(f"{ns}::f", [value]) for value in (2, "a")] == [4, "aa"]
    with pytest.raises(jd.SchemaError, match="name of its own"):
        jd.op_family(f"{ns}::g({{T}} a) -> ()", T=["int", "str"])(print)
