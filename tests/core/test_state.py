"""Handles as run-time values: arguments of `jit`, and results of operators."""

import gc
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close

import jdispatch as jd
from jdispatch.registry import tokens

B = jnp.array([8.0, 16.0])


@pytest.fixture
def lu(ns):
    """A diagonal solver, with a record of its instances and of the traces of `solve`."""
    lib, alive, made, traces = jd.Library(ns), weakref.WeakSet(), [], []

    @lib.class_
    class Factors:
        def __init__(self, diagonal):
            self.diagonal, self.gate = diagonal, None
            alive.add(self)
            made.append(1)

        def solve(self, b):
            return solve(self, b)

    def divide(factors, b):
        return (not factors.gate or factors.gate.wait()) and b / factors.diagonal

    factor = lib.define(f"factor(Float<n> a) -> {ns}.Factors", jd.numpy_kernel(Factors))
    solve = lib.define(f"solve({ns}.Factors f, Float<*b> b) -> Float<*b>", jd.numpy_kernel(divide))
    solve.register_shape_rule(lambda f, b: traces.append(1) or b)
    solve.register_vjp(lambda g, x, f, b: (solve(f, g),))
    return types.SimpleNamespace(**locals())


def test_a_new_instance_compiles_nothing_and_is_freed(lu):
    jitted = jax.jit(lambda f, b: jax.grad(lambda b: f.solve(b).sum())(b) * b)
    for call in (lu.solve, jitted):
        call(lu.Factors(1), B)
        before = len(lu.traces)
        assert [call(lu.Factors(k), B)[0] for k in (2, 4, 8)] == [4, 2, 1]
        assert len(lu.traces) == before
    gc.collect()
    assert not lu.alive


def test_an_instance_outlives_the_runs_that_were_given_it(lu):
    factors, gate = lu.Factors(2), threading.Event()
    factors.gate, x = gate, jnp.ones((300, 300))
    jitted = jax.jit(lambda f, x: lu.solve(f, x @ x))
    running = [jitted(factors, x), jitted(lu.Factors(3), x), jitted(lu.Factors(4), x)]
    del factors
    gc.collect()
    gate.set()
    assert [y[0, 0] for y in running] == [150, 100, 75]


def test_a_freed_handle_is_never_read(lu):
    leaves, tree = jax.tree.flatten(lu.Factors(2))
    leaves = [jnp.array(np.array(leaf)) for leaf in leaves]
    gc.collect()
    with pytest.raises(jax.errors.JaxRuntimeError, match="has been freed"):
        lu.solve(tree.unflatten(leaves), B).block_until_ready()


def test_a_handle_comes_out_of_jit_as_itself(lu):
    factors = lu.Factors(2)
    assert (
        jax.jit(lambda f: {"f": f})(factors)["f"] is jax.tree.map(lambda x: x, factors) is factors
    )
    for factor in (lu.factor, jax.jit(lu.factor)):
        made = factor(B)
        assert type(made) is lu.Factors and made.diagonal.tolist() == [8, 16]
        assert lu.solve(made, B).tolist() == [1, 1]
    del factors, made
    gc.collect()
    assert not lu.alive


def test_factor_once_and_solve_in_a_scan(lu):
    @jax.jit
    def run(a, b):
        def step(carry, _):
            factors, x = carry
            return (factors, lu.solve(factors, x)), None

        return jax.lax.scan(step, (lu.factor(a), b), length=3)[0][1]

    a = jnp.array([2.0, 4.0])
    assert (run(a, B).tolist(), len(lu.made)) == ([1, 0.25], 1)
    assert_close(jax.grad(lambda b: run(a, b).sum())(B), a**-3)
    for _ in range(200):
        run(a, B).block_until_ready()
    assert len(lu.alive) <= 8
    with pytest.raises(jd.DerivativeError, match=r"through a Factors.*stop_gradient"):
        jax.grad(lambda a: run(a, B).sum())(a)


def test_more_handles_than_are_kept_are_made_again(lu):
    a = jnp.arange(1.0, 41).reshape(20, 2)
    run = jax.jit(jax.vmap(lambda a: lu.solve(lu.factor(a), B)))
    for _ in range(3):
        before = len(lu.made)
        assert_close(run(a), B / a)
    assert len(lu.made) - before == 20 and len(lu.alive) <= 20 + tokens._LEAST_KEPT


def test_a_handle_among_several_results_and_opcheck(lu):
    schema = f"both(Float<n> a, Scalar k) -> ({lu.ns}.Factors f, Float<> det)"
    both = lu.lib.define(schema, jd.numpy_kernel(lambda a, k: (lu.Factors(a * k), a.prod())))
    found = jax.jit(lambda a: (lambda r: lu.solve(r.f, B) + r.det)(both(a, 2)))(B)
    assert found.tolist() == [128.5] * 2
    assert "eager against jit" in jd.opcheck(both, (B, 2)).passed
    assert "vmap against a loop" in jd.opcheck(lu.solve, (lu.Factors(2), B)).passed


def test_traced_code_that_reads_a_handle_needs_the_instance(lu):
    op = lu.lib.define(
        f"copy({lu.ns}.Factors f) -> Tensor", jd.numpy_kernel(lambda f: np.ones(f.diagonal))
    )
    op.register_shape_rule(lambda f: jax.ShapeDtypeStruct((f.diagonal,), np.float32))
    assert [op(lu.Factors(n)).shape for n in (1, 2)] == [(1,), (2,)]
    assert jax.jit(op, static_argnums=0)(lu.Factors(3)).shape == (3,)
    for read in (op, bool, lambda f: f == 1, lambda f: getattr(f, "gate", None)):
        with pytest.raises(jd.ArgumentError, match="static_argnums"):
            jax.jit(read)(lu.Factors(1))


def test_only_an_instance_from_outside_may_be_changed(lu):
    double = lu.lib.define(
        f"double({lu.ns}.Factors f) -> ()",
        jd.numpy_kernel(lambda f: setattr(f, "diagonal", f.diagonal * 2)),
        [jd.traits.SideEffect],
    )
    factors = lu.Factors(1)
    jax.jit(lambda f: jax.lax.fori_loop(0, 3, lambda *_: double(f), None))(factors)
    jax.effects_barrier()
    assert factors.diagonal == 8
    with pytest.raises(jd.ArgumentError, match="Make the instance outside"):
        jax.jit(lambda a: double(lu.factor(a)))(B)


def test_a_handle_beside_sharded_rows(lu):
    schema = f"rows({lu.ns}.Factors f, Float<*b n> b) -> Float<*b n>"
    rows = lu.lib.define(schema, jd.numpy_kernel(lu.divide), [jd.traits.Batched])
    with jax.set_mesh(jax.make_mesh((4,), ("a",), devices=jax.devices("cpu"))):
        b = jax.device_put(np.full((8, 2), 6, "f"), jax.P("a"))
        assert (rows(lu.Factors(2), b) == 3).all()
        assert (jax.jit(lambda b: rows(lu.factor(jnp.full(2, 3.0)), b))(b) == 2).all()
