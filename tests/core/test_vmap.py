import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal

import jdispatch as jd


def recording(schema, fn, traits=()):
    """An operator with a NumPy kernel, and the argument shapes of each of that kernel's calls."""
    calls = []

    def kernel(a, b):
        calls.append((a.shape, b.shape))
        return fn(a, b)

    return jd.op(schema, traits)(jd.numpy_kernel(kernel)), calls


@pytest.mark.parametrize("traits", [[], [jd.traits.Batched]])
def test_any_axes_and_nesting(ns, traits):
    def plain(a, b):
        return a.cumsum(-1) * b

    op, _ = recording(f"{ns}::f(Float<*#b n> a, Float<*#b n> b) -> Float<*b n>", plain, traits)
    choices = [(0, None), (None, 1), (1, 0)]
    for outer, inner in itertools.product(choices, repeat=2):
        shapes = [[4, 5], [5]]
        for axes, size in [(inner, 2), (outer, 3)]:
            for shape, axis in zip(shapes, axes):
                if axis is not None:
                    shape.insert(axis, size)
        args = normal(*shapes[0]), normal(*shapes[1], seed=1)
        ours, theirs = (jax.jit(jax.vmap(jax.vmap(f, inner), outer, 1)) for f in (op, plain))
        assert_close(ours(*args), theirs(*args))


def test_batched_folds_into_one_call_unless_a_shared_operand_is_mapped(ns):
    schema = f"{ns}::f(Float<*b n> a, Float<n> b) -> Float<*b n>"
    op, calls = recording(schema, np.multiply, [jd.traits.Batched])
    jax.vmap(jax.vmap(op, (1, None)), (0, None))(normal(2, 4, 3), normal(4)).block_until_ready()
    assert calls == [((2, 3, 4), (4,))]
    calls.clear()
    jax.vmap(op)(normal(3, 4), normal(3, 4)).block_until_ready()
    assert calls == [((4,), (4,))] * 3


def test_elementwise_aligns_ranks(ns):
    schema = f"{ns}::f(Tensor a, Tensor b) -> Tensor"
    op, calls = recording(schema, np.subtract, [jd.traits.Elementwise])
    op.register_shape_rule(lambda a, b: jax.eval_shape(jnp.subtract, a, b))
    a, b = normal(3), normal(3, 3)
    assert_close(jax.vmap(op, (0, None))(a, b), a[:, None, None] - b)
    assert len(calls) == 1


def test_batch_axes_alone_promise_nothing(ns):
    def plain(a, b):
        return a - a.mean() + b

    op, _ = recording(f"{ns}::f(Float<*b n> a, Float<*b n> b) -> Float<*b n>", plain)
    x = normal(3, 2, 4)
    assert_close(jax.vmap(op)(x, x), jax.vmap(plain)(x, x))
    assert jax.vmap(op)(x[:0], x[:0]).shape == (0, 2, 4)


def test_a_summed_result_is_kept_apart_for_each_element(ns):
    schema = f"{ns}::f(Float<*b n> a, Float<*b n> b) -> Float<n> total"
    op, _ = recording(
        schema, lambda a, b: (a * b).reshape(-1, 4).sum(0), [jd.traits.Batched(summed="total")]
    )
    x = normal(3, 2, 4)
    assert_close(jax.vmap(op)(x, x), (x * x).sum(1))


def test_a_traceable_kernel_is_vectorized_and_chosen_by_platform(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: jnp.sin(x).sum())
    op.register_kernel("cpu")(lambda x: jnp.cos(x).sum())
    traced = jax.jit(jax.vmap(op)).trace(normal(3, 4))
    cpu, cuda = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda"))
    assert "cosine" in cpu and "cosine" not in cuda and "while" not in cpu + cuda


def test_a_callback_with_no_vmap_method_loops(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: jax.pure_callback(np.flip, x, x))
    x = normal(3, 4)
    assert_close(jax.vmap(op)(x), x[:, ::-1])


def test_a_vmap_rule_overrides_and_derivatives_stay_the_operators(ns):
    op = jd.op(f"{ns}::f(Tensor x, Tensor y, int k) -> (Tensor, Tensor)")(lambda x, y, k: (x, y))
    op.register_vjp(lambda g, out, x, y, k: (g[0] * 5, g[1]))
    seen = []

    @op.register_vmap
    def _(axis_size, in_batched, x, y, k):
        seen.append((axis_size, in_batched, x.shape, k))
        return (x + 100, y), (True, False)

    x, y = normal(2, 3), normal(4)
    mapped = jax.vmap(lambda x: op(x, y, 7), 1, (0, None))
    assert_close(mapped(x), (x.T + 100, y))
    assert seen[-1] == (3, [True, False, False], (3, 2), 7)
    assert (jax.grad(lambda x: mapped(x)[0].sum())(x) == 5).all()
    assert_close(jax.vmap(mapped)(x[None])[0], x.T[None] + 100)


@pytest.mark.parametrize(
    "rule", [lambda n, b, x: x, lambda n, b, x: (x[0], True), lambda n, b, x: (x, (True, True))]
)
def test_a_wrong_vmap_rule_is_an_error(ns, rule):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: x)
    op.register_vmap(rule)
    with pytest.raises(jd.ShapeError, match="vmap rule"):
        jax.vmap(op)(normal(2, 3))


def test_a_result_without_the_batch_axes_is_an_error(ns):
    op = jd.op(f"{ns}::f(Float<*b n> x) -> Tensor", [jd.traits.Batched])(lambda x: x.sum(0))
    with pytest.raises(jd.ShapeError, match="lacks the batch axes"):
        op(normal(2, 3))


def standardized(x):
    mean = jax.lax.pmean(x, "batch")
    return jnp.cos(x - mean) * (1 + jax.lax.axis_index("batch")), mean


@pytest.mark.parametrize("rule", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(f, axis_name="batch", out_axes=(0, None)),
        lambda f: jax.vmap(lambda _: f(jnp.ones(2)), axis_name="batch"),
        lambda f: jax.vmap(jax.vmap(f), axis_name="batch"),
        lambda f: jax.vmap(jax.vmap(f, axis_name="batch")),
        lambda f: jax.grad(lambda x: jax.vmap(f, axis_name="batch")(x)[0].sum()),
        lambda f: jax.jacfwd(jax.jit(jax.vmap(f, axis_name="batch"))),
        lambda f: jax.vmap(jax.grad(lambda x: f(x)[0].sum()), axis_name="batch"),
    ],
)
def test_collectives_over_a_named_axis(ns, transform, rule):
    op = jd.op(f"{ns}::f(Tensor x) -> (Tensor, Tensor)")(standardized)
    if rule:
        op.register_vjp(lambda g, y, x: jax.vjp(standardized, x)[1](g))
    x = normal(3, 4, 2)
    assert_close(transform(op)(x), transform(standardized)(x))
