"""The order of choice, `when`, `priority`, `opt_in` and pins."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

X = np.ones(4, np.float32)


@pytest.fixture
def op(ns):
    return jd.op(f"{ns}::f(Float<*b n> x) -> Float<*b n>")(lambda x: x)


def add(op, factor, platform=None, **options):
    """Registers a kernel that a result gives away."""
    op.register_kernel(platform, name=f"times{factor}", **options)(lambda x: x * factor)


def order(op, platform):
    names = []
    while op.kernels:
        (call,) = jd.explain(op, X, platform=platform).calls
        if call.kernel is None:
            break
        names.append(call.kernel)
        op.remove_kernel(call.kernel)
    return names


def test_platform_then_priority_then_newest_then_the_catch_all(op):
    add(op, 1, "cuda", priority=1)
    add(op, 3, "cuda")
    add(op, 2, "cuda")
    add(op, 4, "gpu", priority=9)
    add(op, 5, priority=99)
    add(op, 6, priority=-1)
    add(op, 7, "rocm")
    add(op, 8, "cuda", opt_in=True)
    assert order(op, "cuda") == [*(f"times{n}" for n in range(1, 7)), "default"]


def test_when_sees_shapes_dtypes_and_attributes(ns):
    op = jd.op(f"{ns}::g(Tensor x, *, str mode='a') -> Tensor")(lambda x, *, mode: x)

    def when(x, *, mode):
        return x.size > 2 and x.dtype == np.float32 and mode == "b"

    op.register_kernel(name="picky", when=when)(lambda x, *, mode: x * 2)
    found = [op(X, mode="b"), op(X), op(X[:2], mode="b"), op(X.astype(np.int32), mode="b")]
    assert [x[0] for x in found] == [2, 1, 1, 1]


@pytest.mark.parametrize(("shape", "expected"), [("n", 1), ("4*n", 2)])
def test_a_when_that_symbolic_shapes_cannot_decide_says_no(op, shape, expected):
    add(op, 2, when=lambda x: x.size >= 4)
    abstract = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    assert jax.export.export(jax.jit(op))(abstract).call(X)[0] == expected


def on_mesh(fn):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))


TRANSFORMS = {
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[0],
    "vjp": lambda f: lambda x: jax.vjp(jax.checkpoint(f), x)[0],
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, jnp.zeros_like, x),
    "shard_map": on_mesh,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_pin_holds_inside_and_outside_a_transformation(op, transform):
    add(op, 2, opt_in=True)

    def pinned(x):
        with jd.use_kernel(op, "times2"):
            return op(x)

    earlier = jax.jit(transform(op))
    assert earlier(X)[0] == 1
    with jd.use_kernel(op, "times2"):
        assert earlier(X)[0] == 2
    assert jax.jit(transform(pinned))(X)[0] == 2


def test_a_pin_holds_where_a_rule_binds_the_operator_again_but_not_for_another(op, ns):
    backward = jd.op(f"{ns}::b(Tensor x) -> Tensor")(lambda x: x)
    add(op, 2, opt_in=True)
    add(backward, 2, opt_in=True)
    op.register_vjp(lambda g, out, x: (backward(op(g)),))
    with jd.use_kernel(op, "times2"):
        _, pull = jax.vjp(op, X)
    assert pull(X)[0][0] == 2


def test_a_pinned_kernel_may_call_its_own_operator(op):
    op.register_kernel(name="halves", when=lambda x: x.size > 2)(
        lambda x: jnp.tile(op(x[:2]), 2) + 1
    )
    with jd.use_kernel(op, "halves"):
        np.testing.assert_array_equal(op(X), X + 1)


def test_pins_nest_and_belong_to_one_thread(op):
    add(op, 2, opt_in=True)
    with jd.use_kernel(op.name, "times2"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with jd.use_kernel(op, "default"):
            assert op(X)[0] == 1
        assert (op(X)[0], pool.submit(op, X).result()[0]) == (2, 1)


def test_leaving_or_repeating_a_pin_compiles_nothing(op, caplog):
    add(op, 2, opt_in=True)
    fn = jax.jit(lambda x: op(x))

    def compilations():
        caplog.clear()
        with jax.log_compiles():
            fn(X)
            with jd.use_kernel(op, "times2"):
                fn(X)
            fn(X)
        return caplog.text.count("Finished XLA compilation")

    assert [compilations(), compilations()] == [2, 0]


def test_a_pin_that_cannot_run_is_an_error(op):
    add(op, 2, "tpu")
    with pytest.raises(jd.KernelNotFoundError, match="`times2`"), jd.use_kernel(op, "missing"):
        pass
    with pytest.raises(jd.KernelNotFoundError, match="not run on cpu"), jd.use_kernel(op, "times2"):
        op(X)
