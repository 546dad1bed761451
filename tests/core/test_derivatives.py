import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal

import jdispatch as jd

X = normal(5)


def opaque(ns, name, fn, traits=()):
    return jd.op(f"{ns}::{name}(Float<*b> x) -> Float<*b>", traits)(jd.numpy_kernel(fn))


def slope(f):
    return jax.grad(lambda x: f(x).sum())(X)


def push(f):
    return jax.jvp(f, (X,), (jnp.ones(5),))[1]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.vmap,
        jax.checkpoint,
        lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
        lambda f: lambda x: jax.lax.cond(x[0] < 99, f, lambda x: x, x),
    ],
)
def test_each_mode_uses_its_own_rule(ns, wrap):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: x * 2)
    op.register_jvp(lambda tangents, output, x: tangents[0] * 3)
    op.register_vjp(lambda cotangent, output, x: (cotangent * 5,))
    assert (push(wrap(op)) == 3).all()
    assert (slope(wrap(op)) == 5).all()


def test_without_a_rule_the_value_still_comes_from_the_fast_kernel(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: x * 2)
    op.register_kernel("cpu")(lambda x: x * 2 + 100)
    assert jax.value_and_grad(op)(1.0) == (102, 2)


def test_the_catch_alls_own_rules_are_respected(ns):
    by_vjp, by_jvp = jax.custom_vjp(lambda x: x * 2), jax.custom_jvp(lambda x: x * 2)
    by_vjp.defvjp(lambda x: (x * 2, None), lambda _, g: (g * 7,))
    by_jvp.defjvp(lambda xs, ts: (xs[0] * 2, ts[0] * 9))
    for fn, wanted in [(by_vjp, 7), (by_jvp, 9)]:
        op = jd.op(f"{ns}::f{wanted}(Tensor x) -> Tensor")(fn)
        assert (slope(op) == wanted).all()
        op.register_kernel("cpu")(jd.numpy_kernel(lambda x: x * 2))
        assert (slope(jax.jit(op)) == wanted).all()


@pytest.mark.parametrize("backward_has_rule", [True, False])
def test_linear_with_a_vjp_gives_every_order(ns, backward_has_rule):
    forward = opaque(ns, "f", lambda x: np.cumsum(x), [jd.traits.Linear])
    backward = opaque(ns, "b", lambda x: np.cumsum(x[::-1])[::-1], [jd.traits.Linear])
    forward.register_vjp(lambda g, y, x: (backward(g),))
    if backward_has_rule:
        backward.register_vjp(lambda g, y, x: (forward(g),))

    def third(f):
        return jax.jacrev(jax.hessian(lambda x: (f(x) ** 4).sum()))(X)

    assert_close(third(forward), third(jnp.cumsum))
    transposed = jax.linear_transpose(forward, X)
    assert_close(transposed(X), jax.linear_transpose(jnp.cumsum, X)(X))
    assert_close(jax.linear_transpose(lambda g: transposed(g)[0], X)(X)[0], jnp.cumsum(X))


@pytest.mark.parametrize("fn", [lambda a, b: a + b, lambda a, b: a * b])
def test_linear_in_several_operands(ns, fn):
    schema = f"{ns}::f(Float<n> a, Float<n> b) -> Float<n>"
    op = jd.op(schema, [jd.traits.Linear])(jd.numpy_kernel(fn))
    assert_close(push(lambda x: op(x, X + 1)), push(lambda x: fn(x, X + 1)))
    assert_close(push(lambda x: op(x, x * 3)), push(lambda x: fn(x, x * 3)))


def test_a_vjp_may_call_an_opaque_operator_on_its_residuals(ns):
    sin, cos = opaque(ns, "sin", lambda x: np.sin(x)), opaque(ns, "cos", lambda x: np.cos(x))
    sin.register_vjp(lambda g, y, x: (g * cos(x),))
    assert_close(push(sin), jnp.cos(X))
    with pytest.raises(jd.DerivativeError, match=f"{ns}::cos.*register_vjp"):
        jax.grad(jax.grad(sin))(1.0)
    cos.register_vjp(lambda g, y, x: (-g * sin(x),))
    assert_close(jax.grad(jax.grad(jax.grad(sin)))(1.0), -jnp.cos(1.0))


def test_an_opaque_backward_kernel(ns):
    sin = opaque(ns, "sin", lambda x: np.sin(x))
    schema = f"{ns}::sin_backward(Float<*b> g, Float<*b> x) -> Float<*b>"
    backward = jd.op(schema)(jd.numpy_kernel(lambda g, x: g * np.cos(x)))
    sin.register_vjp(lambda g, y, x: (backward(g, x),))
    assert_close(slope(sin), jnp.cos(X))
    assert_close(jax.vmap(jax.grad(sin))(X), jnp.cos(X))
    with pytest.raises(jd.DerivativeError, match=f"{ns}::sin:.*register_jvp"):
        push(sin)
    sin.register_kernel()(lambda x: jnp.sin(x))
    assert_close(push(sin), jnp.cos(X))
    assert_close(jax.hessian(lambda x: sin(x).sum())(X), jnp.diag(-jnp.sin(X)))
    assert_close(slope(jax.grad(lambda x: sin(x).sum())), -jnp.sin(X))


@pytest.mark.parametrize("derive", [slope, push, lambda f: slope(jax.vmap(f))])
def test_a_missing_derivative_is_an_error(ns, derive):
    with pytest.raises(jd.DerivativeError, match=f"{ns}::f.*register_vjp"):
        derive(opaque(ns, "f", lambda x: x))
    hidden = jd.op(f"{ns}::g(Tensor x) -> Tensor")(
        lambda x: jax.pure_callback(np.sin, x, x, vmap_method="sequential")
    )
    with pytest.raises(jd.DerivativeError, match=f"{ns}::g.*register_vjp"):
        derive(hidden)


def test_no_derivative_is_asked_of_what_is_off_the_path(ns):
    op = opaque(ns, "f", lambda x: x * 2)
    rank = jd.op(f"{ns}::rank(Float<n> x) -> Int32<n>")(
        jd.numpy_kernel(lambda x: np.argsort(x).astype(np.int32))
    )
    assert_close(slope(lambda x: x * op(jax.lax.stop_gradient(x))), X * 2)
    assert_close(slope(lambda x: x[rank(x)][:1]), jnp.float32(X.min() == X))


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        (lambda g, y, a, b: g, "one entry for each of `a`, `b`"),
        (lambda g, y, a, b: (g,), "one entry for each of `a`, `b`"),
        (lambda g, y, a, b: (g[:2], g), r"float32\[2\] for `a`, which is float32\[5\]"),
        (lambda g, y, a, b: ([g], g), "for `a`"),
    ],
)
def test_a_wrong_vjp_result_is_an_error(ns, rule, complaint):
    op = jd.op(f"{ns}::f(Tensor a, Tensor b) -> Tensor")(lambda a, b: a + b)
    op.register_vjp(rule)
    with pytest.raises(jd.ShapeError, match=complaint):
        slope(lambda x: op(x, x))


def test_a_wrong_jvp_result_is_an_error(ns):
    op = jd.op(f"{ns}::f(Tensor a) -> (Tensor, Tensor)")(lambda a: (a, a))
    op.register_jvp(lambda t, y, a: t[0])
    with pytest.raises(jd.ShapeError, match="JVP rule returned"):
        push(op)
    op.register_jvp(lambda t, y, a: (t[0], t[0].sum()))
    with pytest.raises(jd.ShapeError, match=r"float32\[\] for result 1"):
        push(op)


def test_containers_integers_and_attributes(ns):
    schema = (
        f"{ns}::f(Tensor[] xs, Dict(str, Tensor) d, Tensor? bias, Tensor index, Scalar alpha, "
        "int[] reps, *, str mode='a') -> (Tensor, Tensor, Tensor)"
    )
    seen = []

    def plain(xs, d, bias, index, alpha, reps, *, mode="a"):
        return (xs[0] * xs[1] * d["k"])[index] * alpha, index > 1, xs[0] * reps[0]

    op = jd.op(schema)(plain)

    @op.register_vjp
    def _(cotangents, output, xs, d, bias, index, alpha, reps, *, mode, needs_grad):
        seen.append((reps, mode, needs_grad))
        g, _, h = cotangents
        spread = jnp.zeros_like(xs[0]).at[index].add(g * alpha)
        dxs = spread * xs[1] * d["k"] + h * reps[0], spread * xs[0] * d["k"]
        dalpha = (g * output[0]).sum() / alpha
        return dxs, {"k": spread * xs[0] * xs[1]}, None, None, dalpha

    def loss(f):
        return lambda xs, d, a: (f(xs, d, None, jnp.array([1, 3, 3]), a, [2])[0] ** 2).sum()

    args = [X, X + 1], {"k": X * 2}, 1.5
    for derive in (jax.grad, jax.jacfwd):
        assert_close(derive(loss(op), (0, 1, 2))(*args), derive(loss(plain), (0, 1, 2))(*args))
    assert seen[-1] == ((2,), "a", (True, True, False, False, True))
    jax.grad(loss(op), 1)(*args)
    assert seen[-1][2] == (False, True, False, False, False)


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
def test_complex_numbers_follow_jax(ns, rule):
    op = jd.op(f"{ns}::f(Complex<n> z, Float<n> r) -> Complex<n>")(
        jd.numpy_kernel(lambda z, r: z * z * r)
    )
    if rule == "vjp":
        op.register_vjp(lambda g, y, z, r: (2 * g * z * r, g * z * z))
    else:
        op.register_jvp(lambda t, y, z, r: 2 * z * r * t[0] + z * z * t[1])
    args = X + 1j * X[::-1], X
    for derive in (jax.grad, lambda f, _: lambda *a: jax.jvp(f, a, a)):
        ours, theirs = (
            derive(lambda z, r, f=f: abs(f(z, r) + 1j).sum(), (0, 1))(*args)
            for f in (op, lambda z, r: z * z * r)
        )
        assert_close(ours, theirs)


def test_bfloat16_keys_and_weak_scalars(ns):
    @jd.op(f"{ns}::noisy(Tensor x, Tensor key, Scalar scale) -> Tensor")
    def noisy(x, key, scale):
        return x * scale * jax.random.normal(key, x.shape, x.dtype)

    x, key = X.astype(jnp.bfloat16), jax.random.key(0)
    wanted = 2 * jax.random.normal(key, (5,), jnp.bfloat16)
    gradient = jax.grad(lambda x: noisy(x, key, 2.0).sum())
    assert_close(gradient(x), wanted)
    noisy.register_vjp(lambda g, y, x, key, scale: (jnp.float32(noisy(g, key, scale)), None, None))
    assert_close(gradient(x), wanted)
    assert jax.vmap(noisy, (None, 0, None))(x, jax.random.split(key, 3), 2.0).dtype == jnp.bfloat16


def test_only_what_the_rule_reads_is_kept(ns):
    op = jd.op(f"{ns}::f(Float<n> x, Float<m> unused) -> Float<n>")(
        jd.numpy_kernel(lambda x, unused: np.exp(x))
    )
    op.register_vjp(lambda g, y, x, unused: (g * y.reshape(x.shape), jnp.zeros_like(unused)))
    y, pull = jax.vjp(op, X, jnp.ones(7))
    (residual,) = jax.tree.leaves(pull)
    assert_close(residual, y)


def test_an_unwanted_gradient_is_not_computed(ns):
    op = jd.op(f"{ns}::f(Tensor a, Tensor b) -> Tensor")(lambda a, b: a + b)
    op.register_vjp(lambda g, y, a, b: (g, g * jnp.tanh(b)))
    for argnums, computed in [(0, False), (1, True)]:
        gradient = jax.jit(jax.grad(lambda a, b: op(a, b).sum(), argnums))
        assert ("tanh" in gradient.lower(X, X).as_text()) == computed


def test_a_jvp_rule_may_call_its_own_operator(ns):
    op = jd.op(f"{ns}::f(Tensor a, Tensor b) -> Tensor")(lambda a, b: a * b)
    op.register_jvp(lambda t, y, a, b: op(t[0], b) + op(a, t[1]))
    assert_close(jax.hessian(lambda x: op(x, x).sum())(X), 2 * jnp.eye(5))
    assert_close(slope(lambda x: jax.jvp(op, (x, x), (x, X))[1]), 2 * X + X)
    assert_close(slope(lambda x: op(x, X)), X)


def test_transposing_what_is_not_linear_is_an_error(ns):
    op = opaque(ns, "f", lambda x: np.sin(x))
    op.register_vjp(lambda g, y, x: (g * jnp.cos(x),))
    with pytest.raises(jd.DerivativeError, match="Linear"):
        jax.linear_transpose(op, X)(X)


def energy(ns, rule, catch_all=False):
    """The sum of cubes, with its gradient as a saved intermediate."""

    def kernel(x):
        return (x**3).sum(), 3 * x**2

    op = jd.define(f"{ns}::saving(Float<n> x) -> (Float<> total, Float<n> saved)")
    op.register_kernel("cpu")(jd.numpy_kernel(kernel))
    if catch_all:
        op.register_kernel()(kernel)
    op.register_vjp(rule)
    return op, jd.op(f"{ns}::energy(Float<n> x) -> Float<>", composite=True)(lambda x: op(x).total)


def ignoring(g, out, x):
    return (g.total * out.saved,)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_result_that_the_rule_ignores_has_no_derivative(ns, wrap):
    op, hidden = energy(ns, ignoring)
    for first in (jax.grad, jax.jacfwd):
        assert_close(wrap(first(hidden))(X), 3 * X**2)
    for needing in (
        jax.hessian(hidden),
        jax.jacrev(jax.grad(hidden)),
        jax.jacrev(lambda x: op(x).saved),
        jax.jacfwd(lambda x: op(x).saved),
    ):
        with pytest.raises(jd.DerivativeError, match=r"`saved` is needed.*ignores its cotangent"):
            wrap(needing)(X)


@pytest.mark.parametrize("source", ["rule", "catch-all", "JVP rule"])
def test_a_hessian_through_a_saved_intermediate(ns, source):
    def whole(g, out, x):
        return (g.total * out.saved + g.saved * 6 * x,)

    op, hidden = energy(ns, whole if source == "rule" else ignoring, source == "catch-all")
    if source == "JVP rule":
        op.register_jvp(lambda t, out, x: (t[0] @ out.saved, 6 * x * t[0]))
    for second in (jax.hessian(hidden), jax.jacrev(jax.grad(hidden))):
        assert_close(jax.jit(second)(X), jnp.diag(6 * X))


@pytest.mark.parametrize(
    "rule", [ignoring, lambda g, out, x: (g.total * out.saved + 0 * g.saved,)], ids=["none", "zero"]
)
def test_opcheck_of_the_composite_finds_a_wrong_hessian(ns, rule):
    with pytest.raises(jd.OpCheckError) as caught:
        jd.opcheck(energy(ns, rule)[1], (X,))
    assert [*caught.value.report.failed] == ["second derivatives against finite differences"]


def test_a_result_that_depends_on_another_argument_is_not_ignored(ns):
    op = jd.op(f"{ns}::f(Float<n> a, Float<n> b) -> (Float<n>, Float<n>)")(
        jd.numpy_kernel(lambda a, b: (2 * a, 3 * b))
    )
    op.register_vjp(lambda g, y, a, b: (2 * g[0], 3 * g[1]))
    assert (slope(lambda x: sum(op(x, X))) == 2).all()
    op.register_vjp(lambda g, y, a, b: (jnp.zeros_like(a), jnp.zeros_like(b)))
    assert (slope(lambda x: sum(op(x, X))) == 0).all()


@pytest.mark.parametrize("derive", [slope, push])
def test_none_from_a_rule_is_not_zero(ns, derive):
    op = jd.op(f"{ns}::f(Float<n> a, Float<n> b) -> Float<n>")(jd.numpy_kernel(lambda a, b: a * b))
    op.register_vjp(lambda g, y, a, b: (g * b, None))
    assert_close(derive(lambda x: op(x, X)), X)
    with pytest.raises(jd.DerivativeError, match=r"by `b`.*returned None.*zeros_like"):
        derive(lambda x: op(X, x))
    other = opaque(ns, "g", lambda x: x)
    other.register_jvp(lambda t, y, x: None)
    with pytest.raises(jd.DerivativeError, match="JVP rule returned None"):
        derive(other)


@pytest.mark.parametrize("derive", [jax.grad, jax.jacfwd])
def test_a_jvp_rule_is_told_which_tangents_matter(ns, derive):
    op = jd.op(f"{ns}::f(Float<> x, Float<> p) -> Float<>")(jd.numpy_kernel(lambda x, p: x**p))

    @op.register_jvp
    def _(tangents, y, x, p, *, needs_grad):
        by_x = tangents[0] * p * y / x
        return by_x + tangents[1] * y * jnp.log(x) if needs_grad[1] else by_x

    assert derive(op)(jnp.float32(-3), jnp.float32(2)) == -6
    assert_close(derive(op, 1)(jnp.float32(3), jnp.float32(2)), 9 * jnp.log(jnp.float32(3)))
