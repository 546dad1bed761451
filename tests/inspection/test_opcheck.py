"""One planted bug of each kind, and operators that must raise no alarm."""

import ctypes
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

X = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)
W = np.linspace(0.5, 1.5, 5, dtype=np.float32)
REVERSE = "reverse mode against finite differences"
FORWARD = "forward mode against finite differences"


def unary(ns, fn, *traits):
    return jd.op(f"{ns}::f(Float<*b n> x) -> Float<*b n>", traits=traits)(lambda x: fn(x))


def failures(op, *args, **options):
    with pytest.raises(jd.OpCheckError) as raised:
        jd.opcheck(op, args, **options)
    report = raised.value.report
    assert all(name in str(raised.value) for name in report.failed)
    return report.failed


def test_a_sound_operator_passes_and_the_report_says_what_was_skipped(ns):
    @jd.op(
        f"{ns}::f(Float<*b n> x, Float<n> w, *, float eps=0.1) -> Float<*b n>",
        traits=[jd.traits.Batched, jd.traits.Linear("w")],
    )
    def op(x, w, *, eps):
        return jnp.tanh(x + eps) * w

    op.register_kernel("cpu")(jd.numpy_kernel(lambda x, w, *, eps: np.tanh(x + eps) * w))
    op.register_kernel("tpu")(lambda x, w, *, eps: x)
    op.register_kernel(name="big", when=lambda x, w, *, eps: x.size > 99)(lambda x, w, *, eps: x)

    @op.register_vjp
    def _(g, out, x, w, *, eps):
        t = jnp.tanh(x + eps)
        return g * w * (1 - t * t), (g * t).reshape(-1, w.size).sum(0)

    report = jd.opcheck(f"{ns}::f", (X, W), {"eps": 0.5})
    assert report.skipped == {
        "kernel `tpu`": "it does not run on cpu",
        "kernel `big`": "its `when` says no",
    }
    assert {"kernel `cpu`", REVERSE, FORWARD, "vmap against a loop", "trait Batched"} < {
        *report.passed
    }
    assert "its `when` says no" in str(report)
    assert "<table" in report._repr_html_()


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: jnp.sin(x) * 1.001, "against `default`"),
        (lambda x: jnp.sin(x).at[2, 4].set(0), "at [2, 4]"),
        (lambda x: jnp.sin(x)[0], "returned float32[5]"),
        (jd.numpy_kernel(lambda x: np.sin(x).astype(np.int32)), "int32"),
        (jd.numpy_kernel(lambda x: 1 // 0), "ZeroDivisionError"),
        (
            jd.numpy_kernel(lambda x, out: np.copyto(out[1:], np.sin(x[1:])), zeroed=False),
            "unwritten",
        ),
    ],
)
def test_a_wrong_kernel(ns, kernel, text):
    op = unary(ns, jnp.sin)
    op.register_kernel(name="planted", opt_in=True)(kernel)
    ((name, why),) = failures(op, X).items()
    assert name == "kernel `planted`"
    assert text in why


def test_tolerances_follow_the_scale_and_can_be_set(ns):
    op = unary(ns, lambda x: x * 1e-12)
    op.register_kernel(name="rough", opt_in=True)(lambda x: x * 1.01e-12)
    assert failures(op, X).keys() == {"kernel `rough`"}
    assert "kernel `rough`" in jd.opcheck(op, (X,), rtol=0.02).passed


def test_a_catch_all_that_breaks_its_schema(ns):
    assert failures(unary(ns, jnp.sum), X).keys() == {"declared types"}


def test_a_kernel_that_writes_to_its_input(ns):
    op = unary(ns, jnp.sin)

    @op.register_kernel("cpu")
    @jd.numpy_kernel
    def _(x):
        result = np.sin(x)
        ctypes.memset(x.ctypes.data, 0, 4)
        return result

    x = jnp.array(X)
    assert failures(op, x) == {"kernel `cpu`": "it wrote to its input `x`"}
    np.testing.assert_array_equal(x, X)


def test_a_kernel_that_keeps_state(ns):
    calls = itertools.count()
    op = unary(ns, lambda x: x + next(calls))
    assert "eager against jit" in failures(op, X)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_vjp_that_is_two_percent_off(ns, dtype):
    op = jd.op(f"{ns}::f(Tensor x, Tensor w) -> Tensor")(lambda x, w: jnp.sum(jnp.sin(x) * w))
    op.register_vjp(lambda g, out, x, w: (g * jnp.cos(x) * w, 1.02 * g * jnp.sin(x).sum(0)))
    failed = failures(op, X.astype(dtype), W.astype(dtype))
    assert failed.keys() == {REVERSE, FORWARD}
    assert "by `w`" in failed[REVERSE]


def test_a_jvp_that_disagrees_with_the_vjp(ns):
    op = unary(ns, jnp.sin)
    op.register_vjp(lambda g, out, x: (g * jnp.cos(x),))
    op.register_jvp(lambda t, out, x: (t[0] * jnp.cos(x)).at[1, 1].multiply(1.05))
    assert failures(op, X).keys() == {FORWARD, "forward against reverse mode"}


@pytest.mark.parametrize("gradient", [lambda g: None, lambda g: g * np.nan, lambda g: g[0]])
def test_a_gradient_that_is_missing_nan_or_misshapen(ns, gradient):
    op = unary(ns, jnp.sin)
    op.register_vjp(lambda g, out, x: (gradient(g),))
    assert REVERSE in failures(op, X)


def test_a_vmap_rule_that_forgets_an_unmapped_argument(ns):
    op = jd.op(f"{ns}::f(Tensor x, Tensor w) -> Tensor")(lambda x, w: x * w)
    op.register_vmap(lambda n, batched, x, w: (x * (w if batched[1] else 1), True))
    assert "mapped over `x`" in failures(op, W, W)["vmap against a loop"]


@pytest.mark.parametrize(
    ("fn", "trait"),
    [
        (lambda x: x - x.mean(), jd.traits.Batched),
        (jnp.abs, jd.traits.Linear),
        (lambda x: x + 1, jd.traits.Linear),
    ],
)
def test_a_false_trait(ns, fn, trait):
    assert f"trait {trait.__name__}" in failures(unary(ns, fn, trait), X)


def test_a_false_elementwise(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor", traits=[jd.traits.Elementwise])(lambda x: x[::-1])
    assert "trait Elementwise" in failures(op, np.arange(4))


def test_a_false_batched_shows_under_vmap_even_with_no_batch(ns):
    op = unary(ns, lambda x: x - x.mean(), jd.traits.Batched)
    assert failures(op, W).keys() == {"vmap against a loop"}


@pytest.mark.parametrize(("reduce", "is_true"), [(jnp.sum, True), (jnp.mean, False)])
def test_summed_results(ns, reduce, is_true):
    schema = f"{ns}::f(Int<*b n> x) -> (Float32<n> total)"
    op = jd.op(schema, traits=[jd.traits.Batched(summed="total")])(
        lambda x: reduce(x.reshape(-1, x.shape[-1]).astype(np.float32), 0)
    )
    x = np.arange(6).reshape(3, 2)
    names = jd.opcheck(op, (x,)).passed if is_true else failures(op, x)
    assert "trait Batched(summed=('total',))" in names


def test_a_users_trait_checks_itself(ns):
    @dataclasses.dataclass(frozen=True)
    class Idempotent(jd.traits.Trait):
        def check(self, op, args, kwargs):
            np.testing.assert_array_equal(op(op(*args)), op(*args))

    op = jd.op(f"{ns}::f(Tensor x) -> Tensor", traits=[Idempotent])(lambda x: x + 1)
    assert failures(op, np.arange(3)).keys() == {"trait Idempotent"}


def test_the_kernels_that_a_composite_and_its_gradient_call(ns):
    inner = unary(ns, jnp.sin)
    backward = jd.op(f"{ns}::b(Tensor g, Tensor x) -> Tensor")(lambda g, x: g * jnp.cos(x))
    inner.register_vjp(lambda g, out, x: (backward(g, x),))
    inner.register_kernel(name="sound", opt_in=True)(lambda x: -jnp.sin(-x))
    backward.register_kernel(name="planted", opt_in=True)(lambda g, x: g)
    outer = jd.op(f"{ns}::g(Tensor x, Scalar n) -> Tensor", composite=True)(
        lambda x, n: inner(x[:n])
    )
    assert list(failures(outer, X, 2)) == [
        f"kernel `planted` of {ns}::b(float32[2,5], float32[2,5])"
    ]


def test_written_arguments_pytrees_integers_and_overloads(ns):
    jd.op(f"{ns}::put.other(str text) -> Tensor")(lambda text: jnp.zeros(1))

    @jd.op(f"{ns}::put.rows(Tensor(a!) cache, Tensor at, Tensor[] rows, Scalar gain) -> ()")
    def _(cache, at, rows, gain):
        return cache.at[at].set(sum(rows) * gain)

    cache = jax.new_ref(jnp.array(X))
    report = jd.opcheck(getattr(jd.ops, ns).put, (cache, 1, [W, W], 2.0))
    assert not report.skipped
    np.testing.assert_array_equal(cache[...], X)


def test_ties_raise_no_alarm(ns):
    report = jd.opcheck(unary(ns, jnp.sort), (np.float32([1, 1, 1, 1, 0, 0, 0]),))
    assert not report.skipped


def test_sharded_arguments_are_checked_on_one_device(ns):
    op = unary(ns, jnp.sin, jd.traits.Batched)
    op.register_kernel(name="whole", when=lambda x: len(x) == 3)(lambda x: x)
    with jax.set_mesh(jax.make_mesh((3,), ("i",))):
        assert "against `default`" in failures(op, jax.device_put(X, jax.P("i")))["kernel `whole`"]


def test_nan_results_agree(ns):
    op = unary(ns, jnp.log)
    op.register_kernel("cpu")(lambda x: jnp.log1p(x - 1))
    assert {"kernel `cpu`", FORWARD, REVERSE} < {*jd.opcheck(op, (X,)).passed}


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1.25, False)])
def test_bfloat16(ns, factor, is_right):
    op = unary(ns, jnp.exp)
    op.register_kernel("cpu")(lambda x: jnp.exp(x / 2) ** 2)
    op.register_vjp(lambda g, out, x: (factor * g * out,))
    x = X.astype(jnp.bfloat16)
    assert REVERSE in (jd.opcheck(op, (x,)).passed if is_right else failures(op, x))


def test_an_opaque_operator_with_no_rule_skips_its_derivatives(ns):
    op = jd.define(f"{ns}::f(Float<*b n> x) -> Float<*b n>")
    op.register_kernel("cpu", opt_in=True)(jd.numpy_kernel(lambda x: np.sin(x)))
    report = jd.opcheck(op, (X,))
    assert "register_vjp" in report.skipped[REVERSE]
    assert "vmap against a loop" in report.passed


def test_a_side_effect_happens_once_for_each_kernel(ns):
    seen = []
    op = jd.define(f"{ns}::log(Tensor x) -> ()", traits=[jd.traits.SideEffect])
    op.register_kernel("cpu")(jd.numpy_kernel(lambda x: seen.append(x.sum())))
    report = jd.opcheck(op, (X,))
    jax.effects_barrier()
    assert (len(seen), report.passed) == (1, ("kernel `cpu`",))
    assert report.skipped["vmap against a loop"] == "it has side effects"


def test_bad_input_is_not_a_finding(ns):
    op = unary(ns, jnp.sin)
    with pytest.raises(jd.ArgumentError, match="tuple"):
        jd.opcheck(op, X)
    with pytest.raises(jd.ShapeError):
        jd.opcheck(op, (np.arange(3),))
    with pytest.raises(jd.KernelNotFoundError):
        jd.opcheck(jd.define(f"{ns}::g(Float<n> x) -> Float<n>"), (W,))
