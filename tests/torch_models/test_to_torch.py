"""JAX functions as PyTorch functions."""

import jax
import jax.numpy as jnp
import pytest

import jdispatch as jd

torch = pytest.importorskip("torch")

from jdispatch.torch import to_torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def formula(np, x, weights, *, power):
    return {"y": np.tanh(x * weights["w"]) ** power, "where": x.argmax(), "same": x}


ours = to_torch(lambda *args, **kwargs: formula(jnp, *args, **kwargs))


def theirs(*args, **kwargs):
    return formula(torch, *args, **kwargs)


def backward(f):
    def run(x, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        y = f(x, w).mul_(2)
        return y, torch.autograd.grad(y.sum(), (x, w))

    return run


def in_forward_mode(f):
    def run(x, w):
        with torch.autograd.forward_ad.dual_level():
            y = f(torch.autograd.forward_ad.make_dual(x, x + 1), w)
            return tuple(torch.autograd.forward_ad.unpack_dual(y))

    return run


@pytest.mark.parametrize(
    "transform",
    [
        backward,
        in_forward_mode,
        lambda f: backward(torch.vmap(f, (1, 0))),
        lambda f: torch.vmap(torch.func.grad(lambda *a: f(*a).sum(), 1), (0, None)),
        lambda f: lambda x, w: torch.autograd.functional.hessian(lambda w: f(x, w).sum(), w),
        lambda f: lambda x, w: torch.func.jvp(f, (x, w), (x + 1, w + 1)),
        lambda f: backward(torch.compile(f, fullgraph=True, backend="aot_eager")),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    ],
)
def test_transformations(transform):
    def picked(f):
        return lambda x, w: f(x, {"w": w}, power=2)["y"]

    x, w = torch.randn(3, 2).T, torch.randn(3)
    torch.testing.assert_close(transform(picked(ours))(x, w), transform(picked(theirs))(x, w))


def test_results_are_the_callers_own_and_doubles_stay():
    x = torch.randn(3, dtype=torch.float64)
    found, expected = (f(x, {"w": 2}, power=1) for f in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-14, atol=0)
    assert found["same"].data_ptr() != x.data_ptr()


def test_the_input_is_not_copied(ns):
    @jd.op(f"{ns}::address(Tensor x) -> Float32<>")
    @jd.numpy_kernel
    def address(x):
        return float(x.ctypes.data == tensor.data_ptr())

    tensor = torch.randn(1000)
    assert to_torch(address)(tensor) == 1


def test_operators_complex_numbers_and_saved_keys():
    x = torch.randn(4, 5, requires_grad=True)
    for sort in (to_torch(jd.ops.array.sort), lambda x, axis: x.sort(axis).values):
        (sort(x, axis=0) * torch.arange(4.0)[:, None]).sum().backward()
    assert (x.grad == 2 * x.argsort(0).argsort(0)).all()

    z = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(to_torch(lambda z: jnp.exp(z) * z.conj()), z)

    def noisy(x):
        noise = jax.checkpoint(lambda key, x: x * jax.random.normal(key, x.shape))
        return noise(jax.random.key(x.argmax()), x)

    y = to_torch(noisy)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0] * x, y)


def test_wrong_arguments():
    with pytest.raises(jd.UnsupportedError, match="beyond int32"):
        to_torch(jnp.abs)(torch.tensor([2**40]))
    with pytest.raises(jd.ArgumentError, match="`set` is no tensor"):
        to_torch(jnp.add)(torch.ones(1), {1})
