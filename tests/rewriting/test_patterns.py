"""The matcher, on patterns of the tests' own. Their kernels add 100, which a result shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

X = np.random.default_rng(0).uniform(1, 2, (3, 4, 5)).astype(np.float32)
W = X[0, 0] + 1


def shrink(x, weight, floor):
    return jnp.tanh(x - x.mean() + floor) * weight


def define(lib, schema, fn, **options):
    op = lib.define(schema, fn)
    lib.impl(op, lambda *args: fn(*args) + 100, "cpu")
    op.register_pattern(fn, **options)
    return op


@pytest.fixture
def op(lib):
    return define(lib, "shrink(Float<n> x, Float<n> weight, float floor) -> Float<n>", shrink)


def is_replaced(fn, *args):
    found, wanted = jd.accelerate(fn)(*args), jax.jit(fn)(*args)
    found, wanted = (jax.tree.leaves(x)[0] for x in (found, wanted))
    offset = round(float(np.mean(found - wanted)))
    np.testing.assert_allclose(found, wanted + offset, atol=1e-4)
    return {0: False, 100: True}[offset]


def rows(x, axis=-1):
    return x - x.mean(axis, keepdims=True)


SAME = {
    "as written": lambda x, w: shrink(x[0, 0], w, 0.25),
    "with more axes": lambda x, w: jnp.tanh(rows(x) + 3.0) * w,
    "under vmap": lambda x, w: jax.vmap(shrink, (1, None, None), 1)(x[0].T, w, 0.25),
    "commuted": lambda x, w: w * jnp.tanh(0.5 + rows(x)),
    "along another axis": lambda x, w: jnp.tanh(rows(x, 0) + 0.5) * w[:3, None, None],
    "over two axes": lambda x, w: jnp.tanh(rows(x, (1, 2)) + 0.5) * x[0],
    "through jit and a transpose": lambda x, w: jax.jit(jnp.tanh)(rows(x).T + 0.5).T * w,
    "with a worked-out number": lambda x, w: jnp.tanh(rows(x) + jnp.sqrt(2.0)) * w,
    "in a loop": lambda x, w: jax.lax.map(lambda y: jnp.tanh(rows(y) + 0.5) * w, x),
}
DIFFERENT = {
    "another divisor": lambda x, w: jnp.tanh(x - x.sum(-1, keepdims=True) / 4 + 0.5) * w,
    "another array": lambda x, w: jnp.tanh(x - (x * x).mean(-1, keepdims=True) + 0.5) * w,
    "crossed axes": lambda x, w: jnp.tanh(x[0, :, :4] - x[0, :, :4].mean(1) + 0.5) * w[:4],
    "a weight for each row": lambda x, w: jnp.tanh(rows(x) + 0.5) * w[:4, None],
    "a traced number": lambda x, w: jnp.tanh(rows(x) + w[0]) * w,
    "swapped operands": lambda x, w: jnp.tanh(x.mean(-1, keepdims=True) - x + 0.5) * w,
    "rounded on the way": lambda x, w: jnp.tanh(rows(x).astype("f2").astype("f4") + 0.5) * w,
    "a part used elsewhere": lambda x, w: ((y := jnp.tanh(rows(x) + 0.5)) * w, y),
    "a sum along a broadcast": lambda x, w: jnp.tanh(rows(x[..., :1] * np.ones(1)) + 0.5) * w,
}


@pytest.mark.parametrize("name", [*SAME, *DIFFERENT])
def test_what_counts_as_the_same(op, name):
    assert is_replaced({**SAME, **DIFFERENT}[name], X, W) == (name in SAME)


def test_a_square_matrix_keeps_its_axes_apart(op):
    assert not is_replaced(lambda x, w: jnp.tanh(x - x.mean(1) + 0.5) * w, X[0, :, :4], W[:4])
    assert is_replaced(lambda x, w: jnp.tanh(x - x.mean(0) + 0.5) * w[:, None], X[0, :, :4], W[:4])


def test_options_and_equations_with_no_index_notation(lib):
    define(
        lib,
        "running(Tensor x, int axis) -> Tensor",
        lambda x, axis: jnp.cumsum(jnp.flip(x, axis), axis),
        options=lambda x: [{"axis": axis} for axis in range(x.ndim)],
    )
    assert is_replaced(lambda x: jnp.cumsum(jnp.flip(x, 1), 1), X)
    assert is_replaced(lambda x: jnp.cumsum(jnp.flip(x, 0), 0), W)
    assert not is_replaced(lambda x: jnp.cumsum(jnp.flip(x, 0), 1), X)


def test_precision_is_kept(lib):
    define(lib, "bent(Float<m k> a, Float<k> b) -> Float<m>", lambda a, b: jnp.tanh(a @ b))
    assert is_replaced(lambda a, b: jnp.tanh(jnp.dot(a, b, precision="highest")), X[0], W)
    assert not is_replaced(lambda a, b: jnp.tanh(jnp.dot(a, b, precision="F32_F32_F32")), X[0], W)


def test_the_operator_brings_its_derivative(op):
    op.register_vjp(lambda g, out, x, weight, floor: (g * 7, None))

    def loss(x, inner=lambda y: y):
        return (jnp.tanh(x - inner(x.mean()) + 0.5) * W).sum()

    np.testing.assert_array_equal(jax.grad(jd.accelerate(loss))(W), 7)
    np.testing.assert_array_equal(jd.accelerate(jax.value_and_grad(loss))(W)[1], 7)
    stopped = lambda x: loss(x, jax.lax.stop_gradient)  # noqa: E731
    both = jax.value_and_grad
    for fn in (both(jd.accelerate(stopped)), jd.accelerate(both(stopped))):
        np.testing.assert_allclose(fn(W)[1], jax.grad(stopped)(W), rtol=1e-5)


def test_an_export_with_symbolic_shapes(op):
    op.register_vjp(lambda g, out, x, weight, floor: (g * 7, None))
    loss = lambda x: (jnp.tanh(rows(x) + 0.5) * W).sum()  # noqa: E731
    rows_of_five = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5"), np.float32)
    exported = jax.export.export(jax.jit(jax.grad(jd.accelerate(loss))))(rows_of_five)
    np.testing.assert_allclose(exported.call(X[0]), jax.grad(loss)(X[0]), rtol=1e-4)


def test_a_pattern_goes_with_its_library(ns):
    f = jax.jit(jd.accelerate(lambda x: shrink(x, W, 0.5)))
    before = f(W)
    with jd.Library(ns) as lib:
        define(lib, "shrink(Float<n> x, Float<n> weight, float floor) -> Float<n>", shrink)
        np.testing.assert_allclose(f(W), before + 100)
    np.testing.assert_array_equal(f(W), before)


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda y: y + 1, "`y` is none of the operator's arguments"),
        (lambda x, weight: x + 1, "does not use `weight`"),
        (lambda x, floor: x + 2 * floor, "`floor` does not appear in the pattern as it is"),
        (lambda x: (x + 1, x + 2), "computes one array"),
        (3, "a pattern is a function"),
    ],
)
def test_mistakes(op, fn, text):
    with pytest.raises(jd.RegistrationError, match=text):
        op.register_pattern(fn)


def test_explain(op):
    def f(x, w):
        used = jnp.tanh(rows(x) + 0.25)
        return jnp.tanh(rows(x) + 0.5) * w, used * w, used

    line = f.__code__.co_firstlineno + 2
    taken, left = sorted(jd.explain(jd.accelerate(f), X, W).findings, key=lambda x: -x.replaced)
    assert (taken.replaced, taken.text, taken.line) == (True, op.name, f"{__file__}:{line}")
    assert not left.replaced and "other code reads" in left.text
    plain = jd.explain(f, X, W)
    assert plain.offers == (taken,) and not plain.findings and not plain.calls
    assert f"would replace:\n    pattern of {op.name}" in str(plain)


def test_autotune(lib):
    op = lib.define("shrink(Float<n> x, Float<n> weight, float floor) -> Float<n>", shrink)
    lib.impl(op, lambda *args: shrink(*args) + 100, "cpu")
    op.register_pattern(shrink)
    f = lambda x: shrink(x, W, 0.5)  # noqa: E731
    (call,) = jd.autotune(jd.accelerate(f), W, force=True).calls
    assert call.kernel == "default" and "cpu" in call.rejected
    assert not is_replaced(f, W)
    assert jd.autotune(jd.accelerate(f), W, force=True).calls[0].timed
