"""PyTorch functions as kernels."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal
from jax.sharding import PartitionSpec as P

import jdispatch as jd

torch = pytest.importorskip("torch")


def formula(np, x, w, scale):
    return np.sin(x * w).sum(-1) * scale, x.argmax(-1)


@pytest.fixture
def op(ns):
    kernel = jd.torch_kernel(lambda x, w, *, scale: formula(torch, x, w, scale))
    return jd.op(f"{ns}::waves(Tensor x, Tensor w, *, float scale=2) -> (Tensor, Tensor)")(kernel)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.jit(jax.jacrev(f, (0, 1))),
        lambda f: jax.jit(jax.hessian(f, 1)),
        lambda f: jax.jit(jax.jacrev(jax.jacfwd(f))),
        lambda f: jax.jit(jax.vmap(jax.grad(f, 1), (0, None))),
    ],
)
def test_it_needs_no_rule_and_no_shape(op, transform):
    x, w = normal(2, 3), normal(3, seed=1)
    expected = transform(lambda x, w: formula(jnp, x, w, 2)[0])(x, w)
    assert_close(transform(lambda x, w: op(x, w)[0])(x, w), expected)


def test_integer_results_and_threads(op):
    xs, w = [normal(4, 3, seed=seed) for seed in range(8)], normal(3)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: op(x, w, scale=3.0), xs))
    assert_close(found, [formula(jnp, jnp.asarray(x), w, 3) for x in xs])


def test_no_copy_one_call_for_a_map_and_a_loop_otherwise(ns):
    seen = []

    @jd.op(f"{ns}::double(Float<*b> x, bool reads) -> Float<*b>")
    @jd.torch_kernel
    def double(x, reads):
        if type(x) is torch.Tensor:
            seen.append(x.data_ptr() if reads else None)
        return x * 2

    x = jnp.arange(6.0).reshape(3, 2)
    double(x, True).block_until_ready()
    assert seen == [x.unsafe_buffer_pointer()]
    for reads, calls in ((False, 1), (True, 3)):
        seen.clear()
        assert (jax.vmap(lambda x, reads=reads: double(x, reads))(x) == 2 * x).all()
        assert len(seen) == calls


def test_operators_dtypes_and_complex_gradients(ns):
    schema = "(Tensor x, int dim, *, ScalarType? dtype=None) -> Tensor"
    cumsum = jd.op(f"{ns}::cumsum{schema}")(jd.torch_kernel(torch.ops.aten.cumsum.default))
    found = cumsum(jnp.ones(3, jnp.bfloat16), 0, dtype=jnp.float16)
    assert (found.tolist(), found.dtype) == ([1, 2, 3], jnp.float16)
    assert cumsum(jnp.ones(2, jnp.bfloat16), 0).dtype == jnp.bfloat16

    twist = jd.op(f"{ns}::twist(Tensor z) -> Tensor")(jd.torch_kernel(lambda z: z.exp() * z.conj()))
    z, t = np.complex64([1 + 2j, -1j]), np.complex64([2 - 1j, 1 + 1j])

    def both(f):
        return jax.vjp(f, z)[1](t), jax.jvp(f, (z,), (t,))

    assert_close(both(twist), both(lambda z: jnp.exp(z) * z.conj()))


def test_writes_do_not_reach_jaxs_arrays(ns):
    relu = jd.op(f"{ns}::relu(Tensor x) -> Tensor")(jd.torch_kernel(torch.nn.ReLU(inplace=True)))
    x = jnp.array([-1.0, 2.0])
    assert (relu(x).tolist(), x.tolist()) == ([0, 2], [-1, 2])

    @jd.op(f"{ns}::add_to(Tensor(a!) total, Tensor x) -> ()")
    @jd.torch_kernel
    def add_to(total, x):
        total += x

    total = jax.new_ref(jnp.ones(2))
    add_to(total, x)
    assert total[...].tolist() == [0, 3]


class Opaque(torch.autograd.Function):
    """As one around a C++ extension: fake tensors and autograd can't follow either direction."""

    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(3 * x.detach().numpy()[:2])

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(np.append(3 * g.detach().numpy(), np.float32(0)))


def test_code_that_pytorch_can_not_follow(ns):
    op = jd.op(f"{ns}::opaque(Tensor x) -> Tensor")(jd.torch_kernel(Opaque.apply))
    x = jnp.ones(3)
    assert jax.grad(lambda x: op(x).sum())(x).tolist() == [3, 3, 0]
    with pytest.raises(Exception, match=r"forward.mode"):
        jax.block_until_ready(jax.jvp(op, (x,), (x,)))
    bare = jd.op(f"{ns}::bare(Tensor x) -> Tensor")(jd.torch_kernel(lambda x: Opaque.forward(0, x)))
    with pytest.raises(Exception, match="autograd can't follow"):
        jax.grad(lambda x: bare(x).sum())(x).block_until_ready()
    with pytest.raises(jd.ShapeError, match=r"fails on fake tensors .* and on ones"):
        bare(1.0)


@pytest.mark.parametrize("traits", [[], [jd.traits.Batched]])
def test_sharding(ns, traits):
    kernel = jd.torch_kernel(lambda x: x.cumsum(-1).tanh())
    op = jd.op(f"{ns}::rows(Float<*b n> x) -> Float<*b n>", traits=traits)(kernel)
    x = normal(4, 3)

    def slope(f):
        return jax.jit(jax.value_and_grad(lambda x: f(x).sum()))

    expected = slope(lambda x: jnp.tanh(x.cumsum(-1)))(x)
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
            placed = jax.device_put(x, P("d"))
            assert_close(slope(op)(placed), expected)
            by_shard = jax.shard_map(op, in_specs=P("d"), out_specs=P("d"))
            assert_close(slope(by_shard)(placed), expected)
