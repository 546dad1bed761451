"""Infinities, NaNs, zeros, kinks and mixed types, which PyTorch's random samples rarely hold."""

import itertools

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from aten.conformance.calls import Call, check, ours, to_jax  # noqa: E402

aten = torch.ops.aten
SPECIAL = torch.tensor(
    [-np.inf, -30, -3, -2.5, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 3, 30, np.inf, np.nan]
)
KINKS = torch.tensor([-3.0, -1, 0, 1, 3])
PIECEWISE = "abs elu hardsigmoid hardswish hardtanh leaky_relu relu sign"
SMOOTH = """acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor isinf isnan log
log10 log1p log2 logical_not neg reciprocal round rsqrt sigmoid silu sin sinh softplus sqrt tan
tanh trunc"""
BINARY = {
    "atan2": (aten.atan2.default, {}),
    "clamp": (aten.clamp.Tensor, {}),
    "div": (aten.div.Tensor, {}),
    "floor": (aten.div.Tensor_mode, {"rounding_mode": "floor"}),
    "fmod": (aten.fmod.Tensor, {}),
    "maximum": (aten.maximum.default, {}),
    "minimum": (aten.minimum.default, {}),
    "pow": (aten.pow.Tensor_Tensor, {}),
    "remainder": (aten.remainder.Tensor, {}),
    "trunc": (aten.div.Tensor_mode, {"rounding_mode": "trunc"}),
}


def all_pairs(values):
    return tuple(torch.cartesian_prod(values, values).T.contiguous())


@pytest.mark.parametrize("name", f"{PIECEWISE} {SMOOTH}".split())
def test_unary_special_values(name):
    check(Call(getattr(aten, name).default, (SPECIAL,)), gradients=False)


@pytest.mark.parametrize("name", PIECEWISE.split())
def test_slopes_at_kinks(name):
    check(Call(getattr(aten, name).default, (KINKS,)))


@pytest.mark.parametrize("name", BINARY)
def test_binary_special_values(name):
    overload, kwargs = BINARY[name]
    check(Call(overload, all_pairs(SPECIAL), kwargs), gradients=False)


@pytest.mark.parametrize("name", ["atan2", "clamp", "maximum", "minimum", "pow"])
def test_binary_slopes_at_ties_and_zeros(name):
    check(Call(BINARY[name][0], all_pairs(KINKS.abs())))


TIES = torch.tensor([[2.0, 2, 0, -1], [0, 0, 0, 0], [np.nan, 1, np.nan, np.inf]])


@pytest.mark.parametrize(
    "overload",
    [aten.amax.default, aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim,
     aten.prod.dim_int, aten.sort.default, aten.std.correction, aten.cumsum.default],
    ids=str,
)  # fmt: skip
def test_reductions_of_ties_and_nans(overload):
    check(Call(overload, (TIES, 1)), gradients=False)
    check(Call(overload, (TIES[:2], 1)))


HALF = torch.linspace(-3, 5, 600).reshape(2, 300).bfloat16()


@pytest.mark.parametrize(
    "call",
    [
        Call(aten.mul.Scalar, (HALF, 0.1)),
        Call(aten.gelu.default, (HALF,)),
        Call(aten.sum.dim_IntList, (HALF, [1])),
        Call(aten.cumsum.default, (HALF.abs(), 1)),
        Call(aten.softmax.int, (HALF, 1)),
        Call(aten.linear.default, (HALF, HALF, HALF[:, 0])),
        Call(aten.native_layer_norm.default, (HALF, [300], HALF[0], None, 1e-5)),
        Call(aten.rms_norm.default, (HALF / 64, [300])),
        Call(aten.avg_pool1d.default, (HALF, [300])),
    ],
    ids=lambda call: call.name,
)
def test_bfloat16_is_computed_in_float32(call):
    check(call, gradients=False)


TYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float16,
         torch.float32, torch.float64, torch.complex64]  # fmt: skip
OPERANDS = [True, 2, 2.5, *(torch.ones(s, dtype=t) for s in ((), (2,)) for t in TYPES)]


def test_promotion_of_every_pair():
    from jdispatch_kernels.aten.dtypes import result_type

    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        for a, b in itertools.product(OPERANDS, repeat=2):
            expected = torch.result_type(a, b)
            expected = torch.complex64 if expected == torch.complex32 else expected  # JAX has none.
            assert result_type(to_jax(a), to_jax(b)) == to_jax(expected), (a, b)


@pytest.mark.parametrize("overload", [aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Tensor])
def test_operators_promote_by_that_rule(overload):
    with jax.enable_x64(True):
        for a, b in itertools.product(OPERANDS[4::5], repeat=2):
            actual = jax.eval_shape(ours(overload), to_jax(a), to_jax(b))
            assert actual.dtype == to_jax(overload(a, b).dtype), (a, b)
