"""`accelerate` and routes, under each of JAX's transformations."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jdispatch as jd

X = np.linspace(0.1, 1.0, 4, dtype=np.float32)
SIN, COS = np.sin(X) + 100, np.cos(X) + 1000
sin = jd.accelerate(jnp.sin)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def hlo(fn, *args, platform="cpu"):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.sub(r"@jit_\w+|jax.result_info = \S+", "", text)


@jax.custom_jvp
def with_jvp(x):
    return jnp.sin(x)


@jax.custom_vjp
def with_vjp(x):
    return jnp.sin(x)


with_jvp.defjvp(lambda xs, ts: (with_jvp(*xs), jnp.cos(*xs) * ts[0]))
with_vjp.defvjp(lambda x: (with_vjp(x), x), lambda x, g: (jnp.cos(x) * g,))


def sharded(fn):
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("i"), out_specs=P("i"))


PLACES = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "scan": lambda f: lambda x: jax.lax.map(f, x),
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, jnp.negative, x),
    "checkpoint": jax.checkpoint,
    "checkpoint in scan": lambda f: lambda x: jax.lax.map(jax.checkpoint(f), x),
    "shard_map": lambda f: jax.jit(sharded(f)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("inside", [True, False])
def test_values_and_derivatives_are_routed(marked, place, inside):
    f = PLACES[place](sin) if inside else jd.accelerate(PLACES[place](jnp.sin))

    @jax.jit
    def run(x):
        value, pull = jax.vjp(f, x)
        return f(x), value, *pull(jnp.ones(4)), jax.jvp(f, (x,), (jnp.ones(4),))[1]

    close(run(X), [SIN, SIN, COS, COS])


@pytest.mark.parametrize("f", [with_jvp, with_vjp, jax.checkpoint(jnp.sin)])
def test_custom_derivatives(marked, f):
    total = lambda x: f(x).sum()  # noqa: E731
    close(jd.accelerate(f)(X), SIN)
    close(jax.grad(jd.accelerate(total))(X), COS)
    close(jd.accelerate(jax.grad(total))(X), COS)


def test_while_loop_and_second_derivative(marked):
    loop = lambda x: jax.lax.while_loop(lambda y: y[0] < 50, jnp.sin, x)  # noqa: E731
    close(jd.accelerate(loop)(X), SIN)
    close(jax.vmap(jax.grad(jax.grad(sin)))(X), -SIN)
    double = jd.accelerate(lambda t: t * jnp.cos(X))
    close(*jax.linear_transpose(double, X)(np.ones(4, np.float32)), COS)


def test_the_hlo_is_unchanged_where_nothing_gains(marked):
    def f(x):
        return jax.lax.scan(lambda c, y: (c + jnp.tanh(x), y), x, None, 2)[0] * jnp.exp(x)

    large = np.ones(100_000, np.float32)
    assert hlo(jd.accelerate(f), large) == hlo(f, large)
    assert hlo(jd.accelerate(f), X, platform="tpu") == hlo(f, X, platform="tpu")
    close(jax.export.export(jax.jit(sin))(X).call(X), np.sin(X))


def test_unused_results_and_arguments_are_dropped():
    f = jd.accelerate(lambda x, y: (jnp.exp(x), jnp.tanh(y)))
    assert "tanh" not in hlo(lambda x, y: f(x, y)[0], X, X)


def test_effects_keep_their_order(marked):
    seen = []

    @jd.accelerate
    def f(x):
        jax.debug.callback(seen.append, jnp.sin(x), ordered=True)
        jax.jit(lambda y: jax.debug.callback(seen.append, jnp.cos(y), ordered=True))(x)
        return x.sum()

    jax.jit(jax.grad(f))(X)
    jax.effects_barrier()
    close(seen, [SIN, COS])


def test_refs(marked):
    given, captured = jax.new_ref(jnp.zeros(4)), jax.new_ref(jnp.zeros(4))

    @jd.accelerate
    def f(ref, x):
        own = jax.new_ref(x)
        ref[...] = jnp.sin(own[...])
        captured[...] += jnp.cos(x)

    f(given, X)
    close([given[...], captured[...]], [SIN, COS])


def test_checkify_sees_inside():
    error, _ = checkify.checkify(jd.accelerate(jnp.log), checkify.float_checks)(-X)
    assert "nan" in error.get()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_and_donation_are_kept(marked, kind):
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("i",), (kind,))):
        x = jax.device_put(X, NamedSharding(mesh, P("i")))
        y = jax.jit(sin, donate_argnums=0)(x)
    close(y, SIN)
    assert y.sharding.spec == P("i") and x.is_deleted()


def test_other_arguments_arrive_as_they_are():
    class Options:
        scale = 2

    f = jd.accelerate(lambda x, n, options, *, mode: (x[:n] * options.scale, mode, type(n)))
    options = Options()
    assert f(X, 1, options, mode="a")[1:] == ("a", int)
    options.scale = 3
    close(f(X, 2, options, mode="a")[0], X[:2] * 3)
    same = jd.accelerate(lambda x: repr(x))
    assert [same(x) for x in (1, 1.0, True, 0.0, -0.0)] == ["1", "1.0", "True", "0.0", "-0.0"]


def test_it_traces_once_and_takes_closed_over_tracers(marked):
    calls = []
    f = jd.accelerate(lambda x: calls.append(1) or x + 1)
    f(X), f(X + 1)
    assert len(calls) == 1
    close(jax.grad(lambda x: jd.accelerate(lambda: jnp.sin(x).sum())())(X), COS)


def test_assignments_to_attributes_reach_the_caller():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Counter:
        total: jax.Array

    @jd.accelerate
    def add(counter, x):
        counter.total += x

    add(counter := Counter(jnp.zeros(4)), X), add(counter, X)
    close(counter.total, 2 * X)


def test_a_change_of_routes_reaches_compiled_functions(ns):
    f = jax.jit(jd.accelerate(jnp.tan))
    close(f(X), np.tan(X))
    with jd.Library(ns) as lib:
        lib.route("tan", lambda x, **_: x + 1)
        lib.route("tan", lambda x, **_: NotImplemented)
        close(f(X), X + 1)
    close(f(X), np.tan(X))


def test_a_pin_of_the_catch_all_drops_the_route(marked):
    with jd.use_kernel(marked.sin, "default"):
        close(sin(X), np.sin(X))
    close(sin(X), SIN)


def test_a_route_sees_its_neighbours(lib):
    table = np.arange(4, dtype=np.float32)

    @lib.route("tan")
    def fused(x, *, site, **_):
        before, after = site.operands[0].producer, site.results[0].sole_reader
        if not (before and after and before.primitive == "neg" and after.primitive == "mul"):
            return NotImplemented
        assert after.operands[1].constant == 3 and site.in_loop
        return {after.results[0]: before.operands[0].array + table}

    def loop(body):
        return jd.accelerate(lambda x: jax.lax.map(body, x[None])[0])(X)

    close(loop(lambda x: jnp.tan(-x) * 3), X + table)
    close(loop(lambda x: (y := jnp.tan(-x)) * 3 + y), np.tan(-X) * 4)


def test_wide_integers_with_x64_off(lib):
    lib.route("population_count", lambda x, **_: x + jnp.ones_like(x))

    @jd.accelerate
    def f(x):
        with jax.enable_x64(True):
            return (jax.lax.population_count(x.astype(jnp.int64) << 40) >> 40).astype(jnp.int32)

    assert f(np.int32([5])) == 5


def test_mistakes(lib):
    with pytest.raises(jd.ArgumentError, match="takes a function"):
        jd.accelerate(3)
    with pytest.raises(jd.RegistrationError, match="takes a JAX primitive"):
        jd.route(jnp.sort)
    lib.route("tan", lambda x, **_: x[:2])
    with pytest.raises(jd.ShapeError, match=r"route of `tan`.*float32\[2\] in place of float32\[4"):
        jd.accelerate(jnp.tan)(X)


class TestCatchAlls:
    def test_values_derivatives_and_maps_are_routed(self, lib, marked):
        op = lib.define("wave(Tensor x) -> Tensor", lambda x: jnp.sin(x))
        close([op(X), jax.vmap(op)(X), jax.vmap(jax.grad(op))(X)], [SIN, SIN, COS])
        with jd.use_kernel(op, "default"):
            found = [op(X), jax.vmap(op)(X), jax.vmap(jax.grad(op))(X)]
        close(found, [np.sin(X), np.sin(X), np.cos(X)])

    @pytest.mark.parametrize("rule", ["jvp", "vjp"])
    def test_rules_are_routed(self, lib, marked, rule):
        op = lib.define("wave(Tensor x) -> Tensor", lambda x: x)
        if rule == "jvp":
            op.register_jvp(lambda tangents, y, x: tangents[0] * jnp.cos(x))
        else:
            op.register_vjp(lambda g, y, x: (g * jnp.cos(x),))
        close([jax.vmap(jax.grad(op))(X), jax.jvp(op, (X,), (X / X,))[1]], [COS, COS])
        with jd.use_kernel(op, "default"):
            close(jax.vmap(jax.grad(op))(X), np.cos(X))

    def test_explain_shows_what_was_replaced(self, lib, marked):
        op = lib.define(
            "wave(Tensor x) -> Tensor", lambda x: jnp.sin(x) + jnp.cos(jnp.tile(x, 99))[:4]
        )
        taken, left = sorted(jd.explain(op, X).findings, key=lambda x: -x.replaced)
        assert (taken.what, taken.text) == ("sin(float32[4])", f"{lib.ns}::sin")
        assert not left.replaced and "`when` says no" in left.text and __file__ in left.line

    def test_none_is_routed_back_to_its_operator(self, lib):
        for name, factor in (("double", 2), ("triple", 3)):
            op = lib.define(f"{name}(Tensor x) -> Tensor", lambda x, *, _k=factor: _k * jnp.tan(x))
            lib.route("tan", lambda x, op=op, **_: op(x))
        close([jd.accelerate(jnp.tan)(X), op(X), jax.vmap(op)(X)], [6 * np.tan(X)] * 3)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.__call__, functools.partial])
def test_a_callable_argument_that_changes_is_not_remembered(wrap):
    class Model:
        scale = 2

        def __call__(self, x):
            return x * self.scale

    model, run = Model(), jd.accelerate(lambda fn, x: fn(x))
    fn = wrap(model)
    close(run(fn, X), X * 2)
    model.scale = 3
    close(run(fn, X), X * 3)
