"""Inputs, outputs and `params`."""

import collections
import dataclasses
import io
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close

import jdispatch as jd

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch_models.peer import assert_same, check, convert, export, module, to_jax  # noqa: E402

from jdispatch.torch import Fields, UnsupportedError, from_exported  # noqa: E402

Dim = torch.export.Dim
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    low: torch.Tensor
    high: torch.Tensor


torch.export.register_dataclass(Box, serialized_type_name="tests.Box")


def _nested(self, x, parts, mode, *, box, scale):
    y = self.linear(x) * scale + parts["b"][1] - parts["a"]
    return {"z": Pair(y, [y.shape[1], None, mode]), "box": Box(box.low - y, box.high + y)}


@pytest.fixture(scope="module")
def nested():
    model = module(_nested, linear=nn.Linear(3, 3))
    x, a, b, c, low, high = (torch.randn(2, 3) for _ in range(6))
    args, kwargs = (x, {"b": (b, c), "a": a}, "fast"), {"box": Box(low, high), "scale": 2.0}
    return model(*args, **kwargs), *convert(model, *args, **kwargs), *to_jax((args, kwargs))


def test_nested_and_keyword_inputs_and_outputs(nested):
    expected, apply, params, (x, parts, mode), kwargs = nested
    fields = {"high": kwargs["box"].high, "low": kwargs["box"].low}
    for output in (
        apply(params, x, parts, mode, **kwargs),
        apply(params, box=fields, parts=dict(sorted(parts.items())), x=x),
    ):
        assert list(output) == ["z", "box"] and type(output["z"]) is Pair
        assert output["z"].right == [3, None, "fast"]
        box = output["box"]
        assert type(box) is Fields and box.high is box["high"] is box[1]
        assert_same([output["z"].left, box], [expected["z"].left, expected["box"]])


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"x": jnp.ones((2, 4))}, r"`x` is float32\[2,4\], but the model declares float32\[2,3\]"),
        ({"x": jnp.ones((2, 3), int)}, "`x` is int32"),
        ({"x": "text"}, r"`x` must be float32\[2,3\]"),
        ({"parts": {"a": 1.0}}, r"`parts` must be a dict with the keys \['b', 'a'\]"),
        ({"parts": {"a": 1.0, "b": [1.0]}}, r"`parts\['b'\]` must be a list or a tuple of 2"),
        ({"mode": "slow"}, "the export fixed it at 'fast'"),
        ({"scale": 3.0}, "the export fixed it at 2.0"),
        ({"other": 1}, r"'other'.*apply\(params, x, parts, mode, \*, box, scale\)"),
        ({"box": ...}, "`box` is missing"),
    ],
)
def test_wrong_inputs(nested, change, text):
    _, apply, params, (x, parts, _), kwargs = nested
    given = {"x": x, "parts": parts, **kwargs, **change}
    with pytest.raises(jd.DispatchError, match=text):
        apply(params, **{name: value for name, value in given.items() if value is not ...})


def test_a_python_value_can_not_be_traced(nested):
    _, apply, params, args, kwargs = nested
    with pytest.raises(jd.ArgumentError, match=r"`scale` .* `static_argnames`"):
        jax.jit(lambda scale: apply(params, *args, box=kwargs["box"], scale=scale))(2.0)


@pytest.fixture(scope="module")
def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7))
    model[2].weight = model[0].weight
    ids = torch.tensor([[1, 5, 2], [0, 6, 6]])
    program = export(model, ids, dynamic=({0: Dim("batch"), 1: Dim("length", max=6)},))
    return model, ids, program, from_exported(program)


def test_tied_weights_are_one_parameter(tied):
    model, ids, _, converted = tied
    assert list(converted[1]) == ["0.weight", "1.weight", "1.bias", "2.bias"]
    check(model, ids, converted=converted)


def test_frozen_weights_are_not_trainable():
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    apply, params = convert(model, torch.ones(2))
    assert (list(params), apply.trainable) == (["weight", "bias"], {"weight"})


def test_a_saved_program(tied):
    model, ids, program, (_, expected) = tied
    file = io.BytesIO()
    torch.export.save(program, file)
    with warnings.catch_warnings(action="ignore"):
        loaded = torch.export.load(file)
    apply, params = from_exported(loaded)
    assert_close(params, expected, 0)
    assert_same(apply(params, ids[:1, :2]), model(ids[:1, :2]))
    with pytest.raises(jd.ShapeError, match="<= 6"):
        apply(params, np.ones((2, 7), int))


@pytest.mark.parametrize("shape", [(1, 1), (5, 6)])
def test_dynamic_sizes(tied, shape):
    model, _, _, (apply, params) = tied
    ids = torch.randint(7, shape)
    for given in (ids, ids.numpy()):
        assert_same(apply(params, given), model(ids))


def test_vmap_over_inputs_and_over_parameters(tied):
    model, _, _, (apply, params) = tied
    ids = torch.randint(7, (4, 2, 3))
    assert_same(jax.jit(jax.vmap(apply, (None, 0)))(params, to_jax(ids)), model(ids))
    both = jax.tree.map(lambda p: jnp.stack([0 * p, p]), params)
    expected = model(ids[0])
    assert_same(
        jax.vmap(apply, (0, None))(both, to_jax(ids[0])), torch.stack([0 * expected, expected])
    )


def test_jax_export_keeps_the_sizes_symbolic(tied):
    model, ids, _, (apply, params) = tied
    shape = jax.export.symbolic_shape("b, t", constraints=["t <= 6"])
    exported = jax.export.export(jax.jit(apply))(params, jax.ShapeDtypeStruct(shape, np.int32))
    assert_same(exported.call(params, to_jax(ids)), model(ids))


def test_wrong_params(tied):
    _, ids, _, (apply, params) = tied
    for wrong, text in [
        (ids, "the first argument must be `params`"),
        ({}, "it lacks `0.weight`"),
        (params | {"2.weight": params["0.weight"]}, "`2.weight` is tied to `0.weight`"),
        (params | {"3.bias": 0.0}, "`3.bias` is unknown"),
        (params | {"2.bias": jnp.ones(1)}, r"`2.bias` is float32\[1\]"),
    ]:
        with pytest.raises(jd.DispatchError, match=text):
            apply(wrong, ids)


def test_64_bit_types_follow_jax(tied):
    _, _, _, (apply, params) = tied
    with pytest.raises(UnsupportedError, match="beyond int32: set jax_enable_x64"):
        apply(params, np.full((2, 3), 2**40))
    model, x = nn.Linear(3, 2).double(), torch.randn(2, 3).double()
    with jax.enable_x64(True):
        check(model, x, tolerance=1e-13)


def test_what_the_export_assumed_of_sizes_is_checked():
    def forward(self, x, y, n):
        return (x * n if x.shape[0] % 2 else -x) + y[: x.shape[0] // 2].sum()

    model, x = module(forward), torch.randn(5)
    apply, params = convert(model, x, x + 1, 3, dynamic=({0: Dim.AUTO}, {0: Dim.AUTO}, Dim.DYNAMIC))
    x = torch.randn(7)
    assert_same(apply(params, x, x + 1, 4), model(x, x + 1, 4))
    with pytest.raises(jd.ShapeError, match=r"assumed .*% 2.*, but `x` is float32\[6\]"):
        apply(params, x[:6], x[:6], 4)


def test_sizes_that_must_be_equal():
    rows = Dim("rows")
    model = module(lambda self, x, y: x + y[::2])
    apply, params = convert(model, torch.ones(3), torch.ones(6), dynamic=({0: rows}, {0: 2 * rows}))
    assert apply(params, jnp.ones(2), jnp.arange(4.0)).tolist() == [1, 3]
    with pytest.raises(jd.ShapeError, match="the export assumed"):
        apply(params, jnp.ones(1), jnp.ones(8))


def test_bfloat16():
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU()).bfloat16()
    x = torch.randn(4, 8).bfloat16()
    apply, params = convert(model, x)
    assert_same([params[name] for name in model.state_dict()], model.state_dict(), 0)
    assert_same(apply(params, to_jax(x)), model(x), 1e-2)
    masters = jax.tree.map(lambda p: p.astype(np.float32), params)
    gradient = jax.grad(lambda p: apply(p, x).astype(np.float32).sum())(masters)["0.weight"]
    model(x).float().sum().backward()
    # Each element is a sum over the rows, of terms near 1.
    assert_close(gradient, to_jax(model[0].weight.grad.float()), 2e-2, scale=1)


def test_params_are_copies_and_integer_buffers_are_constants():
    def forward(self, x):
        return x[self.order] * self.weight + self.shift + torch.tensor([1.0, 2.0])

    weight = nn.Parameter(torch.tensor([[2.0, 3.0], [4.0, 5.0]]).T)
    model = module(forward, weight=weight, order=torch.tensor([1, 0]), shift=torch.ones(2))
    x = torch.randn(2)
    apply, params = converted = convert(model, x, strict=True)
    assert list(params) == ["weight", "shift"]
    check(model, x, converted=converted)
    expected = model(x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_same(apply(params, x), expected)


def test_what_is_no_program_or_has_no_values():
    with pytest.raises(jd.ArgumentError, match=r"torch\.export\.export"):
        from_exported(nn.ReLU())
    with torch.device("meta"), pytest.raises(UnsupportedError, match="`weight` is on the meta"):
        convert(nn.Linear(2, 2), torch.ones(2))


def test_inputs_that_were_one_tensor_must_stay_equal():
    x = torch.ones(2)
    apply, params = convert(module(lambda self, a, b: a - 3 * b), x, x)
    assert apply(params, x, jnp.ones(2)).tolist() == [-2, -2]
    with pytest.raises(jd.ArgumentError, match="`a` and `b` differ"):
        apply(params, x, x + 1)
