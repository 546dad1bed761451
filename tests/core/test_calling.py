"""Defining an operator, calling it, and choosing its kernel by platform."""

import inspect
import pickle
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal, run_python
from jaxtyping import Array, Float

import jdispatch as jd
from jdispatch.base import compat

X = normal(2, 4)


@pytest.fixture
def scale(ns):
    @jd.op(f"{ns}::scale(Float<*b n> x, Float<n> w, float by=2, *, int[2] pad=0) -> Float<*b n>")
    def scale(x, w, by, *, pad):
        """Scales the rows."""
        return x * w * by + sum(pad)

    return scale


def test_one_equation_under_its_own_name(scale, ns):
    (eqn,) = jax.make_jaxpr(lambda x: scale(x, x[0], pad=1))(X).eqns[-1:]
    assert eqn.primitive is scale.primitive and jd.operator_of(eqn.primitive) is scale
    assert eqn.params["by"] == 2 and eqn.params["pad"] == (1, 1)
    assert f"= {ns}::scale[by=2.0 pad=(1, 1)] " in str(eqn)


def test_the_same_program_as_inline_code(scale):
    def text(f):
        compiled = jax.jit(lambda x, w: f(x, w).sum(0)).lower(X, X[0]).compile().as_text()
        return re.findall(r"= \S+ (\w+)\(", compiled)

    assert text(scale) == text(lambda x, w: x * w * 2.0 + 0)


def test_the_catch_all_is_traced_once(ns):
    traces = []
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: traces.append(x.shape) or x + 1)
    op(X), jax.jit(op)(X), jax.jit(lambda x: op(x) * 2)(X)
    assert traces == [X.shape]


@pytest.mark.parametrize("name", ["dims", "axis", "operands", "primals", "cotangents", "self"])
def test_an_attribute_may_have_any_name(ns, name):
    op = jd.op(f"{ns}::f(Tensor x, int {name}) -> Tensor")(lambda x, by: x * by)
    op.register_kernel("cpu")(lambda x, by: by * x)
    f = lambda x: op(x, 3)  # noqa: E731
    assert_close(jax.vmap(jax.grad(lambda x: f(x).sum()))(X), jnp.full_like(X, 3))
    assert_close(jax.linear_transpose(f, X)(X)[0], X * 3)


def test_the_shape_rule_objects_before_the_catch_all_runs(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: x.reshape(3))

    @op.register_shape_rule
    def _(x):
        raise jd.ShapeError("`x` needs three elements")

    with pytest.raises(jd.ShapeError, match="three elements"):
        op(X)


def test_every_spelling_of_a_call(scale):
    w, wanted = X[0], X * X[0] * 3 + 2
    for _ in range(2):
        assert_close(scale(X, w, 3, pad=1), wanted)
        assert_close(scale(pad=[2, 0], by=np.float32(3), w=np.asarray(w), x=X), wanted)
        assert_close(scale(X, w, by=jnp.float32(3), pad=np.array([1, 1])), wanted)
        with jax.disable_jit():
            assert_close(scale(X, w, 3, pad=1), wanted)


def test_equal_attributes_that_differ_are_not_confused(ns):
    divide = jd.op(f"{ns}::f(Tensor x, float[] by) -> Tensor")(lambda x, by: x / by[0])
    kind = jd.op(f"{ns}::g(Any v) -> str")(lambda v: repr(v))
    count = jd.op(f"{ns}::h(Tensor x, int[] n) -> Tensor")(lambda x, n: x * n[0])
    for f in (lambda x: (divide(x, [0.0]), divide(x, [-0.0])),) * 2:
        assert f(1.0) == jax.jit(f)(1.0) == (np.inf, -np.inf)
    assert [kind(v) for v in [(1,), (1.0,), (True,)]] == ["(1,)", "(1.0,)", "(True,)"]
    sizes = [2]
    assert count(1, sizes) == 2
    sizes[0] = 3
    assert (count(1, sizes), count(1.0, [2])) == (3, 2)
    with pytest.raises(jd.ArgumentError):
        count(1, [2.5])


def test_a_scalar_is_traced_and_an_attribute_is_not(ns):
    traces = []
    op = jd.op(f"{ns}::f(Tensor x, Scalar a, int n=1) -> Tensor")(
        lambda x, a, n: (traces.append(n), x * a)[1]
    )
    assert op(X.astype(jnp.bfloat16), 2.0).dtype == jnp.bfloat16
    before = len(traces)
    op(X.astype(jnp.bfloat16), 3.0)
    assert len(traces) == before
    with pytest.raises(jd.ArgumentError, match=r"`n`.*Scalar"):
        jax.jit(op)(X, 1.0, 2)


def test_a_python_integer_passes_for_a_float(ns):
    op = jd.op(f"{ns}::f(Float<n> x, Float<> y) -> (Float<n>, Float<>)")(lambda x, y: (x * y, y))
    assert [r.dtype for r in op(X[0], 2)] == [jnp.float32, jnp.float32]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_errors_name_the_argument(scale, wrap):
    with pytest.raises(jd.ShapeError, match=r"`w` is float32\[3\].*n = 4 \(from `x`"):
        wrap(scale)(X, X[0, :3])
    with pytest.raises(jd.ArgumentError, match=r"`w` must be"):
        wrap(lambda x: scale(x, "ones"))(X)
    with pytest.raises(jd.ArgumentError, match="missing argument `w`"):
        wrap(scale)(X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("platform", [None, "cpu"])
@pytest.mark.parametrize(
    "wrong", [lambda x: x[:1], lambda x: x.astype(jnp.float16), lambda x: (x, x), lambda x: None]
)
def test_a_wrong_result_names_the_kernel(ns, wrap, platform, wrong):
    op = jd.define(f"{ns}::f(Float<*b> x) -> Float<*b>")
    op.register_kernel(platform)(wrong)
    with pytest.raises(jd.ShapeError, match=f"{ns}::f.*kernel `{platform or 'default'}`"):
        wrap(op)(X)


def test_from_annotations(ns):
    @jd.op(f"{ns}::head")
    def head(x: Float[Array, "*b n"], k: "int" = 1) -> Float[Array, "*b k"]:
        """The first columns."""
        return x[..., :k]

    @jd.op
    def bare(x: jax.Array) -> jax.Array:
        return -x

    assert str(head.schema) == f"{ns}::head(Float<*b n> x, int k=1) -> Float<*b k>"
    assert list(inspect.signature(head).parameters) == ["x", "k"]
    assert "The first columns." in head.__doc__
    assert_close(head(X, 2), X[:, :2])
    assert bare.name.endswith("test_calling::bare")
    assert_close(jd.call(bare.name, [X]), -X)


def test_the_platform_picks_the_kernel_and_no_other_is_traced(ns):
    traced = []
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: jnp.sin(x))
    for platform, fn in [(" CPU", jnp.cos), ("gpu", jnp.tanh), ("cuda", jnp.exp)]:
        op.register_kernel(platform)(lambda x, fn=fn: (traced.append(fn), fn(x))[1])
    assert_close(op(X), jnp.cos(X))
    assert traced == [jnp.cos]
    for platform, name in [("cuda", "exponential"), ("rocm", "tanh"), ("tpu", "sine")]:
        text = jax.jit(op).trace(X).lower(lowering_platforms=(platform,)).as_text()
        assert re.findall(r"stablehlo\.(\w+)", text) == [name]
    op.remove_kernel("cpu")
    assert_close(op(X), jnp.sin(X))
    with pytest.raises(jd.KernelNotFoundError, match="`gpu`"):
        op.remove_kernel("cpu")


def test_no_kernel(ns):
    op = jd.define(f"{ns}::f(Float<*b> x) -> Float<*b>")
    op.register_kernel("tpu")(lambda x: x)
    with pytest.raises(jd.KernelNotFoundError, match=f"{ns}::f.*on cpu.*with a kernel: tpu"):
        op(X)
    with pytest.raises(jd.KernelNotFoundError, match="with a kernel: none"):
        jd.define(f"{ns}::g(Tensor x) -> Tensor")(X)


def test_without_array_arguments(ns):
    ones = jd.op(f"{ns}::ones(int n) -> Float32<n>")(jd.numpy_kernel(lambda n: np.ones(n, "f")))
    total = jd.op(f"{ns}::total(Tensor[] xs) -> Tensor")(lambda xs: sum(xs, 0.0))
    unknown = jd.op(f"{ns}::unknown(int n) -> Tensor")(jd.numpy_kernel(lambda n: np.ones(n, "f")))
    assert ones(2).tolist() == jax.jit(lambda: ones(2))().tolist() == [1, 1]
    assert total([]) == 0
    with pytest.raises(jd.ShapeError, match=r"unknown.*register_shape_rule"):
        unknown(2)
    unknown.register_shape_rule(lambda n: jax.ShapeDtypeStruct((n,), jnp.float32))
    assert unknown(3).tolist() == [1, 1, 1]


def test_kinds_of_result(ns):
    @jd.op(f"{ns}::f(Tensor x) -> (Tensor low, Tensor[] parts, int rank, str[] names)")
    def f(x):
        return x.min(), tuple(x), x.ndim, ["a"]

    results = f(X)
    assert (results.low, results.rank, results.names) == (X.min(), 2, ["a"])
    assert_close(results.parts, list(X))
    assert jax.jit(lambda x: jnp.zeros(f(x).rank))(X).shape == (2,)
    assert jd.op(f"{ns}::nothing(Tensor x) -> ()")(lambda x: None)(X) is None
    with pytest.raises(jd.ShapeError, match="declare that result as `Scalar`"):
        jd.op(f"{ns}::count(Tensor x) -> int")(lambda x: (x > 0).sum())(X)


def test_a_variadic_schema_passes_its_extras(ns):
    op = jd.op(f"{ns}::f(str how, ...) -> ...")(lambda how, *rest: (rest[0] * rest[1], how))
    product, how = jd.call(f"{ns}::f", ["times", X, 3])
    assert how == "times"
    assert_close(product, X * 3)
    assert (jax.grad(lambda x: op("", x, 3)[0].sum())(X) == 3).all()


def test_a_jaxpr_pass_may_bind_the_primitive(scale):
    w = X[0]
    (eqn,) = jax.make_jaxpr(scale)(X, w).eqns
    assert_close(eqn.primitive.bind(X, w, **{**eqn.params, "by": 5.0}), [X * w * 5])
    assert_close(scale.primitive.bind(X, w, by=3.0, pad=(0, 0)), [X * w * 3])


@pytest.mark.parametrize(
    ("register", "complaint"),
    [
        (lambda op: op.register_kernel("cpu")(lambda x: x), r"it takes +\(x\)"),
        (lambda op: op.register_kernel("npu"), "unknown platform"),
        (lambda op: op.register_kernel(lambda x: x), "parentheses"),
        (lambda op: op.register_kernel("cpu", when=print)(print), "needs a `name`"),
        (lambda op: op.register_kernel("cpu", name="default")(print), "catch-all"),
        (lambda op: op.register_kernel("cuda")(jd.numpy_kernel(print)), "can't run on cuda"),
        (lambda op: op.register_vjp(lambda x, w: x), "cotangent, output"),
    ],
)
def test_a_bad_registration_leaves_nothing(scale, register, complaint):
    before = str(scale)
    with pytest.raises(jd.RegistrationError, match=complaint):
        register(scale)
    assert str(scale) == before


def test_a_composite_expands_at_the_call(ns, scale):
    @jd.op(f"{ns}::tiled(Tensor x, Scalar times) -> Tensor", composite=True)
    def tiled(x, times):
        return jnp.tile(scale(x, x[0]), times)

    scale.register_vjp(lambda g, y, x, w, by, *, pad: (g * 7, 0 * w))
    assert tiled.primitive is None
    assert "tiled" not in str(jax.make_jaxpr(lambda x: tiled(x, 2))(X))
    assert (jax.grad(lambda x: tiled(x, 2).sum())(X) == 14).all()
    with pytest.raises(jd.RegistrationError, match="composite"):
        tiled.register_kernel("cpu")(lambda x, times: x)


def test_a_jitted_composite_is_checked_once_and_then_runs_no_python(ns):
    checks = []

    class Noting(jd.traits.Trait):
        def verify_call(self, schema, arguments):
            checks.append(arguments[1])

    def composite(schema):
        return jd.op(f"{ns}::{schema}", [Noting], composite=True)(
            jax.jit(jnp.tile, static_argnums=1)
        )

    op = composite("f(Float<n> x, int times) -> Float<n*times>")
    assert [op(X[0], times).size for times in (2, 2, 3, 3)] == [8, 8, 12, 12]
    assert checks == [2, 3]
    with pytest.raises(jd.ShapeError, match="needs 1 axis"):
        op(X, 2)
    assert composite("g(Tensor x, Scalar times) -> Tensor")(X[0], 2).size == 8


def test_importing_is_light():
    source = """
        import sys, jdispatch, jax._src.xla_bridge as bridge
        print(bridge.backends_are_initialized(), {"numba", "lark", "torch"} & set(sys.modules))
    """
    assert run_python(source) == "False set()\n"


def test_profiles_name_the_operator(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(jnp.sin)
    assert f"{ns}::f/sin" in jax.jit(lambda x: op(x)).lower(X).compile().as_text()


def test_named_results_pickle_with_their_names(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> (Tensor low, Tensor high)")(lambda x: (x - 1, x + 1))
    results = pickle.loads(pickle.dumps(op(1)))
    assert (results.low, results.high) == (0, 2) and type(results) is type(op(1))


def test_an_attribute_may_have_the_name_of_any_of_jaxs_parameters(ns):
    modules = "core dispatch interpreters.ad interpreters.batching interpreters.mlir"
    functions = [
        fn
        for module in [*modules.split(), "interpreters.partial_eval"]
        for fn in vars(sys.modules[f"jax._src.{module}"]).values()
        if inspect.isfunction(fn) and fn.__code__.co_flags & inspect.CO_VARKEYWORDS
    ]
    names = {name for fn in functions for name in inspect.signature(fn).parameters}
    names = sorted({*names, "self", "subfuns", "needs_grad", "trace", "name", "jaxpr"})
    declared = ", ".join(f"int {name}" for name in names)
    op = jd.op(f"{ns}::f(Tensor the_x, {declared}) -> Tensor")(lambda x, *ints: x * sum(ints))

    def f(x):
        return jax.lax.scan(lambda x, _: (op(x, *[1] * len(names)), None), x, length=1)[0]

    assert f(1.0) == jax.vmap(jax.grad(f))(jnp.ones(1)) == len(names)
    with jax.disable_jit():
        assert f(1.0) == len(names)
    assert "f[" in str(jax.make_jaxpr(f)(1.0))


@pytest.mark.parametrize("result", ["Float<n>", "Float64<n>", "Tensor"])
@pytest.mark.parametrize("wrap", [lambda f: f, jd.numpy_kernel])
def test_an_explicit_float64_is_kept(ns, result, wrap):
    op = jd.op(f"{ns}::f(Float<n> x, Float<> y) -> {result}")(wrap(lambda x, y: x + y * 2**-40))
    op.register_vjp(lambda g, out, x, y: (g * (1 + 2**-40), None))
    if result == "Tensor":
        op.register_shape_rule(lambda x, y: jax.ShapeDtypeStruct(x.shape, np.float64))
    with compat.explicit_x64_dtypes("allow"):
        x = jnp.ones(1, jnp.float64)
        value, slope = jax.value_and_grad(lambda x: op(x, jnp.float32(1))[0])(x)
        assert value.item() == slope.item() == op(x, 1.0).item() == 1 + 2**-40
