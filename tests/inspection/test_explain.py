"""`explain` and `cost`: what they report is what lowering does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

Cost = jd.interfaces.Cost
X = np.ones((8, 4), np.float32)


@pytest.fixture
def op(ns):
    """Each kernel adds a number of its own, so a result tells which one ran."""
    op = jd.op(f"{ns}::f(Float<*b n> x, int k=0) -> Float<*b n>", traits=[jd.traits.Batched])(
        lambda x, k: x + 1
    )
    op.register_kernel("gpu")(lambda x, k: x + 2)
    op.register_kernel("cpu", name="big", when=lambda x, k: x.size >= 32)(
        jd.numpy_kernel(lambda x, k: x + 3)
    )
    op.register_interface(Cost, lambda x, k: 10 * x.size)
    return op


def only(fn, *args, **options):
    (call,) = jd.explain(fn, *args, **options).calls
    return call


def test_a_call_has_its_shapes_cost_kernel_and_each_losers_reason(op):
    call = only(op, X[:2], k=np.int64(5))
    assert (call.op, call.arguments, call.shapes) == (op.name, "float32[2,4], 5", ((2, 4),))
    assert (call.kernel, call.count, call.cost) == ("default", 1, Cost(80, 64))
    assert call.rejected == {"big": "its `when` says no", "gpu": "it does not run on cpu"}
    report = jd.explain(op, X)
    assert "not default  the catch-all comes last" in str(report)
    assert "float32[8,4]" in report._repr_html_()


@pytest.mark.parametrize(("platform", "kernel"), [(" GPU", "gpu"), ("tpu", "default")])
def test_any_platform_with_abstract_arrays(op, platform, kernel):
    assert only(op, jax.ShapeDtypeStruct((8, 4), np.float32), platform=platform).kernel == kernel


def test_an_unknown_platform(op):
    with pytest.raises(jd.ArgumentError, match="'cuda'"):
        jd.explain(op, X, platform="npu")


def test_counts_through_jit_scan_and_checkpoint(op):
    def fn(x):
        step = jax.checkpoint(lambda x, _: (jax.jit(op)(op(x)), None))
        return jax.lax.fori_loop(0, 2, lambda _, x: jax.lax.scan(step, x, length=3)[0], x)

    call = only(fn, X)
    assert (call.count, call.cost.flops) == (12, 12 * 320)
    assert jd.cost(fn, X).flops == 12 * 320


def test_cond_counts_as_its_dearest_branch_and_while_as_one_iteration(op):
    def branching(flag, x):
        return jax.lax.cond(flag, lambda: op(op(x)), lambda: op(x))

    def looping(flag, x):
        return jax.lax.while_loop(lambda x: flag, op, x)

    flag = np.array(True)
    assert (jd.cost(branching, flag, X).flops, jd.cost(looping, flag, X).flops) == (640, 320)
    assert "`cond`" in only(branching, flag, X).notes[0]
    assert "`while_loop`" in only(looping, flag, X).notes[0]


def test_platform_dependent_follows_the_platform(op):
    def fn(x):
        return jax.lax.platform_dependent(x, tpu=lambda x: op(x, 1), default=op)

    assert only(fn, X, platform="tpu").arguments.endswith("1")
    assert only(fn, X).arguments.endswith("0")


def test_vmap_folded_mapped_and_by_rule(op, ns):
    assert (only(jax.vmap(op), X).kernel, jax.vmap(op)(X)[0, 0]) == ("big", 4)
    plain = jd.op(f"{ns}::g(Tensor x) -> Tensor")(lambda x: x * x)
    call = only(jax.vmap(jax.vmap(plain)), X)
    assert (call.shapes, call.count, call.cost) == (((),), 32, Cost(32, 256))
    plain.register_vmap(lambda n, batched, x: (op(x), True))
    outer, inner = jd.explain(jax.vmap(plain), X).calls
    assert (outer.kernel, inner.kernel, inner.within) == (None, "big", (plain.name,))


def test_calls_that_kernels_make_are_listed_and_counted_once(op, ns):
    outer = jd.op(f"{ns}::g(Tensor x) -> Tensor")(lambda x: op(op(x)))
    calls = jd.explain(outer, X).calls
    assert [(c.op, c.count, c.within) for c in calls] == [
        (outer.name, 1, ()),
        (op.name, 2, (outer.name,)),
    ]
    assert jd.cost(outer, X) == Cost(640, 256)


def test_derivatives(op, ns):
    backward = jd.op(f"{ns}::b(Tensor g) -> Tensor")(lambda g: g)
    op.register_vjp(lambda g, out, x, k: (backward(g),))

    def listed(fn):
        return [call.op for call in jd.explain(fn, X).calls]

    assert listed(jax.value_and_grad(lambda x: op(x).sum())) == [op.name, backward.name]
    assert listed(jax.grad(lambda x: op(x).sum())) == [backward.name]
    assert jd.explain(jax.grad(lambda x: op(x).sum()), X).unused == (op.name,)
    op.register_jvp(lambda t, out, x, k: backward(t[0]))
    assert listed(lambda x: jax.jvp(op, (x,), (x,))) == [op.name, backward.name]


def test_an_operator_with_only_a_catch_all_is_listed_under_grad(ns):
    op = jd.op(f"{ns}::g(Tensor x) -> Tensor")(lambda x: jnp.sin(x))
    jitted = jax.jit(op)
    fn = jax.value_and_grad(lambda x: jitted(x).sum())
    jax.make_jaxpr(fn)(X)
    assert only(fn, X).kernel == "default"


def test_a_call_with_no_kernel_is_reported(op, ns):
    bare = jd.define(f"{ns}::g(Float<*b> x) -> Float<*b>")
    bare.register_kernel("tpu")(lambda x: x)
    call = only(bare, X)
    assert (call.kernel, call.rejected) == (None, {"tpu": "it does not run on cpu"})
    with jd.use_kernel(op, "big"):
        assert only(op, X).reason == "pinned"
        assert only(op, X[:1]).rejected["big"] == "its `when` says no"


def test_nothing_is_compiled(op):
    op.register_kernel("cuda")(jd.cuda_kernel("this is not CUDA", "handler"))
    assert only(op, X, platform="cuda").kernel == "cuda"


@pytest.mark.parametrize("how", ["explicit", "shard_map", "auto"])
def test_a_sharded_call_is_chosen_for_its_shard(op, how):
    kind = jax.sharding.AxisType.Explicit if how == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((4,), ("i",), (kind,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("i")))
    fn = op
    if how == "shard_map":
        fn = jax.shard_map(op, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    call = only(fn, x)
    np.testing.assert_array_equal(jax.jit(fn)(x), X + 1)
    if how == "auto":
        assert "chosen again for the shard" in call.notes[0]
    else:
        assert (call.kernel, call.shapes, len(call.notes)) == ("default", ((2, 4),), 1)


def test_symbolic_shapes(op):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), np.float32)
    report = jd.explain(op, x)
    assert "can't be decided" in report.calls[0].rejected["big"]
    assert "40*b" in str(report)


def test_a_cost_model_may_give_the_bytes_too(op):
    op.register_interface(Cost, lambda x, k: Cost(k, 7))
    assert jd.cost(op, X, 3) == Cost(3, 7)


def test_the_cost_of_jaxs_own_operations():
    assert jd.cost(lambda x: x.T @ x, X).flops == 2 * 4 * 8 * 4
    assert jd.cost(lambda x: jnp.sin(x).sum(), X) == Cost(64, 256 + 132)
    image, window = np.ones((1, 3, 6, 6), np.float32), np.ones((5, 3, 2, 2), np.float32)
    assert jd.cost(jax.lax.conv, image, window, (1, 1), "VALID").flops == 2 * 125 * 12


def test_a_differentiated_catch_all_is_reported_once(ns):
    op = jd.op(f"{ns}::f(Float<n> x) -> Float<>")(lambda x: (jnp.sort(x) * x).sum())
    report = jd.explain(jax.grad(op), jnp.ones(5000))
    assert report.differentiated == (op.name,) and "never run" not in str(report)
    assert any(finding.replaced for finding in report.findings) and not report.offers


def test_a_line_of_a_library_is_shown_with_its_package(tmp_path):
    (tmp_path / "solvers/ode").mkdir(parents=True)
    for folder in ("solvers", "solvers/ode"):
        (tmp_path / folder / "__init__.py").touch()
    sort = eval(compile("lambda x: jnp.sort(x)", tmp_path / "solvers/ode/steps.py", "eval"))
    assert " at solvers/ode/steps.py:1" in str(jd.explain(sort, jnp.ones(5000)))
