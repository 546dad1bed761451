"""Derivatives by `register_finite_differences`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from checks import assert_close, normal

import jdispatch as jd


def differenced(ns, schema, fn, *traits, step=None):
    op = jd.op(f"{ns}::f{schema}", traits)(jd.numpy_kernel(fn))
    op.register_finite_differences(step)
    return op


def both_modes(f, *args):
    """A gradient and a directional derivative, with weights that differ from place to place."""
    results, pull = jax.vjp(f, *args)
    weights = jax.tree.map(lambda y: normal(*y.shape, seed=5).astype(y.dtype), results)
    return pull(weights), jax.jvp(f, args, tuple(normal(*x.shape, seed=6) for x in args))[1]


@pytest.mark.parametrize(
    ("traits", "second"),
    [((), "Float<*b>"), ([jd.traits.Batched], "Float<*b>"), ([jd.traits.Batched("s")], "Float<>")],
)
def test_both_modes_with_broadcast_and_shared_arguments(ns, traits, second):
    def f(xp, x, shift, w):
        y = xp.sin(x * w + shift).cumsum(-1)
        return y, (y * y).sum(None if second == "Float<>" else -1)

    schema = f"(Float<*b n> x, Float<*#b n> shift, Float<n> w) -> (Float<*b n> y, {second} s)"
    op = differenced(ns, schema, lambda *args: f(np, *args), *traits)
    args = 2 + normal(2, 3, 2) / 4, 1 + normal(3, 2, seed=1) / 4, 1 + normal(2, seed=2) / 4
    found, wanted = (
        jax.jit(both_modes, static_argnums=0)(fn, *args)
        for fn in (lambda *xs: tuple(op(*xs)), lambda *xs: f(jnp, *xs))
    )
    assert_close(found, wanted, 2e-3)


def test_an_elementwise_operator_takes_two_evaluations_an_argument_in_one_call(ns):
    sizes = []
    schema = "(Float<*b> x, Float<*b> y) -> Float<*b>"
    op = differenced(ns, schema, lambda x, y: sizes.append(x.size) or x * y, jd.traits.Elementwise)
    x, y = 3 + normal(100) / 2, 3 + normal(100, seed=1) / 2
    assert_close(jax.grad(lambda *xs: op(*xs).sum(), (0, 1))(x, y), (y, x), 1e-4)
    assert_close(jax.jvp(op, (x, y), (y, x))[1], x * x + y * y, 1e-4)
    assert sizes == [100, 400] * 2


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-3), ("float64", 1e-7)])
def test_the_step_suits_the_dtype_and_the_size(ns, dtype, tolerance):
    schema = "(Float<*b> x, Float<*b> y) -> (Float<*b>, Float<*b>)"
    op = differenced(ns, schema, lambda x, y: (np.log(x), np.exp(y)), jd.traits.Elementwise)
    with jax.enable_x64(dtype == "float64"):
        x, y = jnp.array([1e-4, 1, 1e3, 1e9], dtype), jnp.array([0, 1e-20, -1e-3, 2], dtype)
        found = jax.grad(lambda *xs: sum(op(*xs)).sum(), (0, 1))(x, y)
        assert_close(found, (1 / x, jnp.exp(y)), tolerance, scale=0.0)


def test_a_fixed_step_second_derivatives_and_opcheck(ns):
    op = differenced(ns, "(Float<n> x) -> Float<>", lambda x: (x**3).sum(), step=0.5)
    x = jnp.array([1.0, 2.0])
    assert_close(jax.grad(op)(x), 3 * x**2 + 0.25)
    op.register_finite_differences()
    assert_close(jax.hessian(op)(x), jnp.diag(6 * x), 1e-2)
    assert "forward against reverse mode" in jd.opcheck(op, (x,)).passed


def test_a_large_jacobian_is_taken_in_parts(ns, monkeypatch):
    monkeypatch.setattr("jdispatch.primitive.autodiff.differences._MOST_ELEMENTS", 40)
    op, x = differenced(ns, "(Float<n> x) -> Float<>", lambda x: x @ x), jnp.arange(1.0, 8)
    assert_close(jax.grad(op)(x), 2 * x, 1e-3)


def test_they_supply_what_a_rule_leaves_out(ns):
    kv = differenced(ns, "(Float<> v, Float<> x) -> Float<>", lambda v, x: scipy.special.kv(v, x))
    kv.register_vjp(lambda g, y, v, x: (None, 7 * g))
    v, x = jnp.float32(0.5), jnp.float32(1)
    assert jax.grad(kv, 1)(v, x) == 7
    by_order = np.sqrt(np.pi / 2) * np.e * scipy.special.exp1(2)
    assert_close(jax.grad(kv)(v, x), jnp.float32(by_order), 1e-4)


def test_sharded_rows(ns):
    schema = "(Float<*b n> x) -> Float<*b>"
    op = differenced(ns, schema, lambda x: (x * x).sum(-1), jd.traits.Batched)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), devices=jax.devices("cpu"))):
        x = jax.device_put(np.arange(1, 9, dtype="f").reshape(4, 2), jax.P("a"))
        found = jax.jit(jax.grad(lambda x: op(x).sum()))(x)
        assert jax.typeof(found) == jax.typeof(x)
        assert_close(found, 2 * x, 1e-3)


def test_what_is_refused(ns):
    op = jd.op(f"{ns}::g(Inexact<> x) -> Inexact<>")(jd.numpy_kernel(lambda x: x))
    with pytest.raises(jd.DerivativeError, match="register_finite_differences"):
        jax.grad(op)(1.0)
    for step in (0, -1.0, np.nan, "1e-3", True):
        with pytest.raises(jd.RegistrationError, match="positive number"):
            op.register_finite_differences(step)
    op.register_finite_differences()
    with pytest.raises(jd.DerivativeError, match="complex"):
        jax.jvp(op, (1j,), (1j,))
    with pytest.raises(jd.RegistrationError, match="side effects"):
        differenced(ns, "(Float<> x) -> Float<>", lambda x: x, jd.traits.SideEffect)
