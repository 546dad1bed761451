"""Where gradients stop or change: blocks, `detach`, autograd functions and tied weights."""

import io
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd
from jdispatch_kernels.aten import random_key

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch_models.peer import assert_same, check, convert, export, module, to_jax  # noqa: E402

from jdispatch.torch import UnsupportedError, from_exported, from_module  # noqa: E402


def weighted(forward):
    return module(forward, w=nn.Parameter(torch.randn(2, 3)))


def _stopped(self, x):
    a, b, c, d, e = (self.w * x + n for n in range(5))
    with torch.no_grad():
        with torch.autocast("cpu", enabled=False):
            scale = self.w.float().abs().max() + a.contiguous().type_as(x).sum()
        made, view = nn.functional.dropout(b, training=False).exp(), b[0]
        torch._foreach_mul_([c[:, 1:]], 2)
    made += self.w
    with torch.inference_mode():
        inferred = a.sin()
    d.detach()[1].mul_(3)  # Changes the value of `d`, and not its gradient.
    twin = e.detach()
    twin.add_(self.w)
    e.mul_(2)
    cut = a * 3
    cut.detach_()
    return [y * self.w for y in (a / scale, b + view, made, c, a + inferred, d, e, twin, cut)]


@pytest.mark.parametrize("strict", [False, True])
def test_blocks_and_detaches(strict):
    model, x = weighted(_stopped), torch.randn(2, 3)
    check(model, x, converted=convert(model, x, strict=strict))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ids, width, rows):
        ctx.save_for_backward(x)
        ctx.width = width * rows
        with torch.no_grad():
            return (x > 0).float(), ids + 1, x * 2

    @staticmethod
    def backward(ctx, g, _, h):
        return g / (1 + ctx.saved_tensors[0] ** 2) / ctx.width + h * 5, None, None, None


def reverse(x):
    return Reverse.apply(x)


def _with_functions(self, x):
    y = self.w[0] * x
    spikes, ids, doubled = Spike.apply(y, x.argmax(), 0.5, x.shape[0])
    with torch.inference_mode():
        y.mul_(2)
    return reverse(y) * y + spikes * ids + doubled + self.w[1]


def test_from_module_keeps_a_custom_backward():
    model = weighted(_with_functions)
    with torch.no_grad():
        converted = from_module(model, (torch.randn(2, 3),), None, ({0: torch.export.Dim.DYNAMIC},))

    def eager(self, x):  # PyTorch itself refuses the write to a tensor that it has saved.
        y = self.w[0] * x
        spikes, ids, doubled = Spike.apply(y.clone(), x.argmax(), 0.5, x.shape[0])
        y = y + y.detach()
        return reverse(y) * y + spikes * ids + doubled + self.w[1]

    x = torch.randn(4, 3)
    check(module(eager, w=model.w), x, converted=converted)
    with pytest.raises(jd.DerivativeError, match="only once"):
        jax.hessian(lambda x: converted[0](converted[1], x).sum())(to_jax(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda self, x: Reverse.apply(x * self.w), "`Reverse`"),
        (lambda self, x: Spike.apply(x * self.w, x.argmax(), 1.0, 1)[0], "`Spike`"),
    ],
)
def test_a_lost_backward_is_named(forward, name, strict):
    forward.__code__ = forward.__code__.replace(co_name="forward")
    model, x = weighted(forward), torch.randn(2, 3)
    apply, params = convert(model, x, strict=strict)
    assert_same(apply(params, x), model(x))
    with pytest.raises(jd.DerivativeError, match=f"{name}.*from_module"):
        jax.grad(lambda params: apply(params, x).sum())(params)


def test_a_lost_backward_that_no_gradient_passes():
    def forward(self, x):
        return reverse(x) * self.w

    model, x = weighted(forward), torch.randn(2, 3)
    apply, params = converted = convert(model, x)
    check(model, x, converted=converted)
    with pytest.raises(jd.DerivativeError, match=r"function at .*test_gradients\.py"):
        jax.grad(lambda x: apply(params, x).sum())(to_jax(x))


def test_a_backward_can_not_read_the_draws_of_forward():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, reads):
            ctx.noise, ctx.reads = torch.rand_like(x), reads
            return (x + ctx.noise).floor()

        @staticmethod
        def backward(ctx, g):
            return g * (ctx.noise if ctx.reads else 3), None

    model = module(lambda self, x: (Noisy.apply(x, False), Noisy.apply(x + 1, True)))
    apply, params = from_module(model, (torch.ones(2),))

    def gradient(which):
        with random_key(jax.random.key(0)):
            return jax.grad(lambda x: apply(params, x)[which].sum())(jnp.ones(2))

    assert gradient(0).tolist() == [3, 3]
    with pytest.raises(jd.DerivativeError, match=r"`Noisy`.*random"):
        gradient(1)


def test_from_module_reads_both_inputs_that_were_one_tensor():
    x = torch.ones(2)
    apply, params = from_module(module(lambda self, a, b: a - 3 * b), (x,), {"b": x})
    assert apply(params, x, b=x + 1).tolist() == [-5, -5]
    with pytest.raises(jd.ArgumentError, match=r"\(x,\)"):
        from_module(nn.ReLU(), x)


def test_weights_that_are_tied_through_views_or_frozen():
    w = torch.randn(4, 3)
    views = {"frozen": w, "row": w[1], "w": w, "turned": w.T, "column": w[:, 2]}
    weights = {name: nn.Parameter(view, name != "frozen") for name, view in views.items()}

    def loss(frozen, row, w, turned, column):
        return ((frozen * row * w) @ turned * column).sum()

    model = module(lambda self: loss(*self.parameters()), **weights)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(export(model), file)
        apply, params = from_exported(torch.export.load(file))
    assert list(params) == ["w"] == list(apply.trainable)
    w = torch.randn(4, 3, requires_grad=True)
    expected = loss(w.detach(), w[1], w, w.T, w[:, 2])
    value, gradients = jax.value_and_grad(apply)({"w": to_jax(w)})
    assert_same((value, gradients), (expected, *torch.autograd.grad(expected, w)))


def test_a_write_to_a_tied_view_is_refused():
    total = torch.zeros(2, 2)
    model = module(lambda self, x: self.a.add_(x) + self.b, a=total, b=total.T)
    with pytest.raises(UnsupportedError):
        convert(model, torch.ones(2, 2))


def _wide(self, ids, x):
    hashed = (ids * self.prime).cumsum(0) % 97
    exact = (x.double() + 1e9).sin()[hashed % 2] * self.w[0, 0].double()
    return hashed, exact.float() * x


def test_64_bit_intermediates():
    model = weighted(_wide)
    model.register_buffer("prime", torch.tensor(2**40 + 15))
    ids, x = torch.tensor([50256, 3]), torch.randn(2)
    apply, params = convert(model, ids, x)
    assert_same(apply(params, ids, x), model(ids, x))

    def total(x):
        return apply(params, ids, x)[1].sum()

    expected = torch.autograd.functional.hessian(lambda x: model(ids, x)[1].sum(), x)
    assert_same(jax.jit(jax.vmap(jax.hessian(total)))(to_jax(x[None])), expected[None])


def test_integers_that_do_not_fit_are_errors():
    apply, params = convert(
        module(lambda self, a, b: a * a + b), torch.tensor(1), torch.tensor(1).byte()
    )
    assert apply(params, 3, np.array(255)) == 264
    for a, b, text in [(2**31, 1, "`a` .* int32: set"), (1, 256, "`b` .* uint8, which the")]:
        with pytest.raises(UnsupportedError, match=text):
            apply(params, a, np.array(b))
    with pytest.raises(Exception, match=r"a result .* beyond int32"):
        apply(params, 2**20, np.array(1)).block_until_ready()


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_the_default_dtype_is_that_of_the_export(default):
    def forward(self, ids):
        made = torch.full((2,), 0.1), torch.where(ids > 1, 0.1, 0.3), torch.linspace(0, 0.1, 2)
        return *made, ids / 3, ids * 0.1, ids.sqrt(), torch.arange(0.0, 0.2, 0.1)

    model, ids = module(forward), torch.tensor([1, 2])
    torch.set_default_dtype(default)
    try:
        program, expected = export(model, ids), model(ids)
    finally:
        torch.set_default_dtype(torch.float32)
    with jax.enable_x64(True):
        apply, params = from_exported(program)
        assert_same(apply(params, ids), expected, 1e-15 if default == torch.float64 else 1e-2)


def test_an_assertion_on_values_raises():
    def forward(self, x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x.log()

    apply, params = convert(module(forward), torch.ones(2))
    assert jax.grad(lambda x: apply(params, x).sum())(jnp.full(2, 4.0)).tolist() == [0.25] * 2
    with pytest.raises(Exception, match="x must be positive"):
        jax.vmap(apply, (None, 0))(params, jnp.array([[1.0, 2], [3, -4]])).block_until_ready()
    assert jax.export.export(jax.jit(apply))(params, jnp.ones(2)).call(params, jnp.ones(2))[0] == 0
