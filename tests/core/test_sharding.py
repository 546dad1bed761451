import concurrent.futures
import contextlib
import socket

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, normal, run_python
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jdispatch as jd

X, W = normal(8, 6, 4), normal(4, seed=1)
SCHEMA = "(Float<*b n> x, Float<n> w) -> Float<*b n>"
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def plain(x, w):
    return x.cumsum(-1) * w


def mesh_of(*kinds):
    shape = {1: (4,), 2: (2, 2)}[len(kinds)]
    return jax.make_mesh(shape, ("a", "b")[: len(kinds)], kinds, devices=jax.devices("cpu"))


def put(mesh, value, *spec):
    return jax.device_put(value, NamedSharding(mesh, P(*spec)))


def gradient(f):
    return jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))


@pytest.fixture
def shapes():
    return []


@pytest.fixture
def op(ns, shapes):
    """Opaque in both directions."""

    @jd.op(f"{ns}::f{SCHEMA}", [jd.traits.Batched])
    @jd.numpy_kernel
    def forward(x, w):
        shapes.append(x.shape)
        return plain(x, w)

    @jd.op(
        f"{ns}::b(Float<*b n> g, Float<*b n> x, Float<n> w) -> (Float<*b n> dx, Float<n> dw)",
        [jd.traits.Batched(summed="dw")],
    )
    @jd.numpy_kernel
    def backward(g, x, w):
        dx = (g * w)[..., ::-1].cumsum(-1)[..., ::-1]
        return dx, (g * x.cumsum(-1)).reshape(-1, len(w)).sum(0)

    forward.register_vjp(lambda g, y, x, w: backward(g, x, w))
    return forward


@KINDS
@pytest.mark.parametrize("in_context", [True, False])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.vmap(f, (0, None))])
def test_one_call_for_each_shard(op, shapes, kind, in_context, wrap):
    mesh = mesh_of(kind)
    x, w = put(mesh, X, "a"), put(mesh, W)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        y = wrap(op)(x, w).block_until_ready()
    assert shapes == [(2, 6, 4)] * 4
    assert y.sharding.is_equivalent_to(x.sharding, 3)
    assert_close(y, plain(X, W))


@KINDS
@pytest.mark.parametrize(
    "transform",
    [
        gradient,
        lambda f: jax.vmap(gradient(f), (1, None)),
        lambda f: gradient(jax.vmap(f, (1, None))),
    ],
)
def test_gradients_need_no_gather(op, kind, transform):
    mesh = mesh_of(kind)
    x, w = put(mesh, X, "a"), put(mesh, W)
    with jax.set_mesh(mesh):
        compiled = jax.jit(transform(op)).lower(x, w).compile()
        results = compiled(x, w), transform(op)(x, w)
    assert "all-gather" not in compiled.as_text()
    assert_close(results, (transform(plain)(X, W),) * 2)


@KINDS
def test_per_example_gradients_over_the_sharded_axis(op, kind):
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        found = jax.jit(jax.vmap(gradient(op), (0, None)))(put(mesh, X, "a"), put(mesh, W))
    assert_close(found, jax.vmap(gradient(plain), (0, None))(X, W))


@pytest.mark.parametrize(
    "kinds", [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)]
)
@pytest.mark.parametrize("spec", [("a", "b"), (("a", "b"),), ("a", None, "b"), (None, None, "a")])
def test_any_layout_gives_the_right_answer(op, kinds, spec):
    mesh = mesh_of(*kinds)
    with jax.set_mesh(mesh):
        found = jax.jit(lambda x, w: (op(x, w), gradient(op)(x, w)))(
            put(mesh, X, *spec), put(mesh, W, "b")
        )
    assert_close(found, (plain(X, W), gradient(plain)(X, W)))


@KINDS
@pytest.mark.parametrize("opaque", [True, False])
def test_without_a_trait_the_kernel_sees_the_whole(ns, kind, opaque):
    def whole(x, w):
        return (x - x.mean()).cumsum(0)[::-1] * w

    op = jd.op(f"{ns}::f{SCHEMA}")(whole)
    if opaque:
        op.register_kernel("cpu")(jd.numpy_kernel(whole))
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        x, w = put(mesh, X, "a"), put(mesh, W)
        found = op(x, w), jax.jit(gradient(op))(x, w), jax.vmap(op, (0, None))(x, w)
    assert_close(found, (whole(X, W), gradient(whole)(X, W), jax.vmap(whole, (0, None))(X, W)))


@KINDS
def test_a_when_is_asked_again_for_the_shard(ns, kind):
    op = jd.op(f"{ns}::f{SCHEMA}", [jd.traits.Batched])(plain)
    op.register_kernel("cpu", name="large", when=lambda x, w: len(x) >= 8)(
        jd.numpy_kernel(lambda x, w: x * 0)
    )
    mesh = mesh_of(kind)
    assert not op(X, W).any()
    assert_close(op(put(mesh, X, "a"), put(mesh, W)), plain(X, W))


@KINDS
def test_broadcast_operands(ns, kind):
    op = jd.op(f"{ns}::f(Float<*#b> x, Float<*#b> y) -> Float<*b>", [jd.traits.Elementwise])(
        jd.numpy_kernel(lambda x, y: x - y)
    )
    mesh = mesh_of(kind)
    for other in (W, X[:1], X[:, :1], W[0]):
        compiled = jax.jit(op).lower(put(mesh, X, "a"), put(mesh, other)).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(put(mesh, X, "a"), put(mesh, other)), X - other)


@KINDS
@pytest.mark.parametrize("partly", [False, True])
def test_shard_map(op, kind, partly):
    mesh = mesh_of(kind, kind) if partly else mesh_of(kind)

    def twice(f):
        return lambda x, w: jax.lax.scan(lambda c, _: (f(c, w), None), x, length=2)[0]

    def mapped(out_specs):
        return jax.shard_map(
            twice(op), in_specs=(P("a"), P()), out_specs=out_specs, axis_names={"a"}
        )

    with jax.set_mesh(mesh):
        x, w = put(mesh, X, "a"), put(mesh, W)
        found = jax.jit(mapped(P("a")))(x, w), jax.jit(gradient(mapped(P("a"))))(x, w)
        with pytest.raises(ValueError, match="out_specs"):
            jax.jit(mapped(P()))(x, w)
    assert_close(found, (twice(plain)(X, W), gradient(twice(plain))(X, W)))


def test_eager_shard_map_and_invariant_results(op):
    mesh = mesh_of(AxisType.Auto)
    both = jax.shard_map(
        lambda x, w: (op(x, w), op(w, w)),
        mesh=mesh,
        in_specs=(P("a"), P()),
        out_specs=(P("a"), P()),
    )
    assert_close(both(X, W), (plain(X, W), plain(W, W)))


def test_kernels_and_rules_need_not_know_of_varying_axes(ns):
    def running(x, w):
        step = lambda h, row: (h + row * w,) * 2  # noqa: E731
        return jax.lax.scan(step, jnp.zeros(x.shape[::2]), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    op = jd.op(f"{ns}::f(Float<*b t n> x, Float<n> w) -> Float<*b t n>")(running)
    mesh = mesh_of(AxisType.Auto)
    mapped = jax.shard_map(op, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    assert_close(jax.jit(mapped)(X, W), running(X, W))
    assert_close(jax.jit(gradient(mapped))(X, W), gradient(running)(X, W))
    op.register_vjp(lambda g, y, x, w: jax.vjp(running, x, w)[1](g))
    assert_close(jax.jit(gradient(mapped))(X, W), gradient(running)(X, W))


WORKER = """
import sys
import jax, numpy as np
from jax.sharding import AxisType, PartitionSpec as P
import jdispatch as jd

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
address = "127.0.0.1:" + sys.argv[1]
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
shapes = []

@jd.op("two::f(Float<*b n> x, Float<n> w) -> Float<*b n>", [jd.traits.Batched])
@jd.numpy_kernel
def f(x, w):
    shapes.append(x.shape)
    return x * w

f.register_vjp(lambda g, y, x, w: (g * w, (g * x).sum(0)))
x, w = np.arange(24, dtype="f").reshape(8, 3), np.ones(3, "f")
for kind in AxisType.Auto, AxisType.Explicit:
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (kind,))):
        step = jax.jit(jax.grad(lambda x, w: (f(x, w) ** 2).sum(), 1))
        found = step(jax.device_put(x, P("a")), jax.device_put(w, P()))
    np.testing.assert_allclose(found.addressable_data(0), (2 * x * x).sum(0))
print("shapes", shapes)
"""


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda rank: run_python(WORKER, port, rank), range(2)))
    assert all(f"shapes {[(2, 3)] * 4}" in output for output in outputs)


def test_a_result_with_no_trait_is_sharded_like_its_operand(ns):
    op = jd.op(f"{ns}::f(Float<n> w, Float<a b n> x) -> (Float<a b n>, Float<a>)")(
        jd.numpy_kernel(lambda w, x: (x.cumsum(0) * w, x.sum((1, 2))))
    )
    mesh = mesh_of(AxisType.Explicit, AxisType.Explicit)
    with jax.set_mesh(mesh):
        x = put(mesh, X, "a", None, "b")
        last, sums = jax.lax.scan(lambda x, _: op(put(mesh, W), x), x, length=1)
    assert (jax.typeof(last), jax.typeof(sums).sharding.spec) == (jax.typeof(x), P(None, "a"))
    assert_close(*jax.device_get([(last, sums[0]), (X.cumsum(0) * W, X.sum((1, 2)))]))
