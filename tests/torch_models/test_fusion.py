"""Convolutions and linear layers that are large enough to be fused with what follows them."""

import collections

import jax
import jax.numpy as jnp
import pytest

import jdispatch as jd

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch_models.peer import assert_same, check, convert, export, module, to_jax  # noqa: E402

from jdispatch.torch import from_exported  # noqa: E402


def called(fn, *args):
    counts = collections.Counter()
    for call in jd.explain(fn, *args).calls:
        counts[call.op] += call.count
    return counts


def batch_norm(kind, channels):
    layer = kind(channels).eval()
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return layer


def test_what_follows_a_convolution():
    def forward(self, x):
        z = self.norm(self.pointwise(x)) + (F.relu6(self.norm(self.dense(x))) * self.gain - 1)
        return [
            F.hardswish(self.depthwise(x)).relu(),
            F.relu(z) + self.pointwise(x),
            self.grouped(x) + x,
            self.dense(x) * x[0, 0, 0, :9],
            self.padded(x).flatten(1),
        ]

    model = module(
        forward,
        dense=nn.Conv2d(96, 40, (3, 2), 2, (1, 1), (1, 2)),
        pointwise=nn.Conv2d(96, 40, 1, 2, bias=False),
        depthwise=nn.Conv2d(96, 96, 3, padding=1, groups=96),
        grouped=nn.Conv2d(96, 96, 1, groups=2),
        padded=nn.Conv2d(96, 40, 1, padding=1),
        norm=batch_norm(nn.BatchNorm2d, 40),
        gain=nn.Parameter(torch.randn(40, 1, 1)),
    )
    x = torch.randn(2, 96, 19, 18)
    apply, params = converted = convert(model, x)
    check(model, x, converted=converted)
    calls = called(apply, params, to_jax(x))
    assert calls["nn::fused_conv2d"] + calls["nn::fused_linear"] >= 4


def test_the_bias_of_addmm_is_not_broadcast():
    def forward(self, x):
        return torch.addmm(self.linear.bias, x, self.linear.weight) + x

    model, x = module(forward, linear=nn.Linear(96, 96)), torch.randn(80, 96)
    apply, params = convert(model, x)
    compiled = jax.jit(apply).lower(params, to_jax(x)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 4
    assert_same(compiled(params, to_jax(x)), model(x))


def _linear_layers(self, x):
    rows, shared = x.flatten(0, 1), self.linear(x)
    return [
        (self.linear(x) * self.gain + x).relu() * 2,
        ((x + self.linear(x)) * self.gain).relu(),
        torch.add(x, self.linear(x), alpha=2),
        torch.sub(self.gain, self.linear(x), alpha=3) + x[0],
        torch.addmm(self.gain, rows, self.linear.weight).view(x.shape) + x,
        torch.addmm(self.gain, rows, self.linear.weight, beta=2),
        torch.addmm(rows, rows, self.linear.weight),
        self.linear(x).view(2, 96, 40) + self.gain[:40],
        self.norm(self.linear(rows)),
        self.along_time(self.linear(x)),
        shared.relu() + shared,
    ]


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_what_follows_a_linear_layer(decomposed):
    model = module(
        _linear_layers,
        linear=nn.Linear(96, 96),
        gain=nn.Parameter(torch.randn(96)),
        norm=batch_norm(nn.BatchNorm1d, 96),
        along_time=batch_norm(nn.BatchNorm1d, 40),
    )
    x = torch.randn(2, 40, 96)
    program = export(model, x)
    apply, params = from_exported(program.run_decompositions() if decomposed else program)
    check(model, x, converted=(apply, params))
    assert called(apply, params, to_jax(x))["nn::fused_linear"] >= 9


@pytest.fixture(scope="module")
def layer():
    model, x = nn.Sequential(nn.Linear(96, 96), nn.ReLU()), torch.randn(80, 96)
    return model, x, *convert(model, x)


def test_vmap_and_forward_mode(layer):
    model, x, apply, params = layer
    xs = torch.stack([x, -x])
    assert_same(jax.vmap(apply, (None, 0))(params, to_jax(xs)), model(xs))
    both = jax.tree.map(lambda p: jnp.stack([p, 2 * p]), params)
    assert_same(jax.vmap(apply, (0, None))(both, x), torch.stack([model(x), 2 * model(x)]))
    slope = jax.jvp(lambda x: apply(params, x), *to_jax(([x], [x * x])))[1]
    assert_same(slope, model[0].weight.mm((x * x).T).T * (model(x) > 0))


@pytest.mark.filterwarnings("ignore::jdispatch.RedefinitionWarning")
def test_a_users_kernel_is_not_fused_away(layer):
    model, x, apply, params = layer
    assert_same(apply(params, x), model(x))
    for platform in ("cpu", None):
        with jd.Library("aten", "IMPL", platform) as library:
            library.impl("relu", jnp.abs)
            assert_same(apply(params, x), model[0](x).abs())
    assert called(apply, params, to_jax(x))["nn::fused_linear"] == 1


def test_autocast_is_not_fused_away(layer):
    model, x, apply, params = layer
    with jd.autocast(jnp.bfloat16):
        assert_same(apply(params, x), model(x).bfloat16(), 2e-2)


def test_a_users_rule_is_not_fused_away():
    with jd.Library("aten", "FRAGMENT") as library:
        op = library.define("sinc(Tensor self) -> Tensor", jnp.sinc)
        op.register_vjp(lambda cotangent, output, x: (7 * cotangent,))
        apply, params = convert(module(lambda self, x: x.sinc()), torch.ones(2))
        assert jax.grad(lambda x: apply(params, x).sum())(jnp.ones(2)).tolist() == [7, 7]


@pytest.mark.parametrize("rows", [1, 20])
def test_bfloat16_weights_are_not_copied(rows):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))).bfloat16()
    x = torch.randn(rows, 256).bfloat16()
    apply, params = convert(model, x)
    program = jax.jit(apply).lower(params, to_jax(x)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 256 * 256
    exported = jax.export.export(jax.jit(apply))(params, to_jax(x))
    for run in (program, exported.call):
        assert_same(run(params, to_jax(x)), model(x), 3e-2)
