"""What a graph may hold: writes, blocks, control flow, random draws and custom operators."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd
from jdispatch_kernels.aten import random_key

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._higher_order_ops import map, scan, while_loop  # noqa: E402
from torch_models.peer import assert_same, check, convert, export, module, to_jax  # noqa: E402

from jdispatch.torch import UnsupportedError, from_exported, from_module  # noqa: E402


def test_updated_buffers_are_returned():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
    apply, params = convert(model, torch.ones(4, 2, 5, 5))
    evaluate, _ = convert(copy.deepcopy(model).eval(), torch.ones(4, 2, 5, 5))
    for x in torch.randn(2, 4, 2, 5, 5):
        output, updates = jax.jit(apply)(params, to_jax(x))
        assert_same(output, model(x))
        assert_same(updates, dict(sorted(model.named_buffers())))
        params |= updates
    assert params["1.num_batches_tracked"] == 2

    def loss(weight):
        return (apply(params | {"0.weight": weight}, x)[0] ** 3).sum()

    twin = copy.deepcopy(model)
    (twin(x) ** 3).sum().backward()
    assert_same(jax.grad(loss)(params["0.weight"]), twin[0].weight.grad, 1e-4)
    assert_same(evaluate(params, x), model.eval()(x))


def test_written_inputs_are_returned():
    def forward(self, x, cache):
        cache["keys"][:, 1] = x
        cache["keys"].T[2].mul_(2)
        return cache["keys"].sum(1)

    model, x, keys = module(forward), torch.randn(2), torch.randn(2, 3)
    apply, params = convert(model, x, {"keys": keys.clone()})
    output, updates, written = apply(params, x, {"keys": to_jax(keys)})
    assert_same(output, model(x, {"keys": keys}))
    assert updates == {}
    assert_same(written["cache['keys']"], keys)


def test_no_grad_and_detach_stop_gradients():
    def forward(self, x):
        y, z = self.linear(x), self.linear(x + 1)
        with torch.no_grad():
            target = self.linear(x * 2).exp_()
            y.mul_(3)  # Its gradient stays that of the old value.
            z[0].add_(target[1])
        return y * target + z.sin() + self.linear(x).detach() ** 2

    model, x = module(forward, linear=nn.Linear(3, 3)), torch.randn(2, 3)
    program = export(model, x)
    before = str(program)
    check(model, x, converted=from_exported(program))
    assert str(program) == before


def test_autocast_blocks():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.linear(x)

    model, x = module(forward, linear=nn.Linear(3, 3)), torch.randn(2, 3)
    apply, params = convert(model, x)
    assert_same(apply(params, x), model(x), 1e-2)


@pytest.mark.filterwarnings("ignore")
def test_control_flow():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: self.linear(x), lambda x: x.cos(), (x,))
        total, sums = scan(lambda total, row: (total + row, total * row), torch.ones(3), y)
        _, z = while_loop(lambda i, z: i < 3, lambda i, z: (i + 1, z * z), (torch.tensor(0), total))
        return z, sums, map(lambda row, z: row + z, y, total)

    model, x = module(forward, linear=nn.Linear(3, 3)), torch.rand(2, 3)
    apply, params = from_module(model, (x,))
    with torch.no_grad():
        for sign in (1, -1):
            y = model.linear(x) if sign > 0 else x.cos()
            total = 1 + y.sum(0)
            expected = total**8, torch.stack([y[0], (1 + y[0]) * y[1]]), y + total
            assert_same(apply(params, sign * x), expected)


def test_dropout_draws_from_the_random_key():
    model = nn.Sequential(nn.Dropout(0.25), nn.Dropout1d(0.5))
    apply, params = convert(model, torch.ones(400, 50))

    @jax.jit
    def noisy(key):
        with random_key(key):
            return apply(params, jnp.ones((400, 50)))

    first, second = noisy(jax.random.key(0)), noisy(jax.random.key(1))
    np.testing.assert_allclose(np.unique(first), [0, 8 / 3], rtol=1e-6)
    assert abs(first.mean() - 1) < 0.15 and 160 < first.any(1).sum() < 240
    assert (first != second).any()
    with pytest.raises(jd.ArgumentError, match="random_key"):
        apply(params, jnp.ones((400, 50)))


def test_shapes_that_depend_on_values_work_outside_jit():
    model = module(lambda self, x: x[x > 0] * x.max().item())
    apply, params = convert(model, torch.randn(4))
    x = jnp.array([1.0, -1.0, 3.0, 2.0])
    assert apply(params, x).tolist() == [3, 9, 6]
    with pytest.raises(jd.ArgumentError, match="values are unknown under `jit`"):
        jax.jit(apply)(params, x)


def test_only_missing_operators_are_decomposed():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=nn.Mish(), batch_first=True)
    model, x = nn.Sequential(layer, nn.RMSNorm(8)).eval(), torch.randn(2, 5, 8)
    apply, params = convert(model, x)
    called = {call.op for call in jd.explain(apply, params, to_jax(x)).calls}
    assert {"nn::attention", "nn::layer_norm", "nn::rms_norm"} <= called
    assert_same(apply(params, x), model(x))


@pytest.fixture
def library(ns):
    with torch.library._scoped_library(ns, "FRAGMENT") as library:
        yield library


def define(library, schema, fn):
    library.define(schema)
    name = schema.partition("(")[0]
    for key in ("CPU", "Meta"):
        library.impl(name, fn, key)
    return getattr(getattr(torch.ops, library.ns), name.partition(".")[0])


def test_a_custom_operator_resolves_by_name(library, ns):
    theirs = define(library, "power(Tensor x, *, int n=3) -> Tensor", lambda x, n=3: x**n)
    ours = jd.op(f"{ns}::power(Tensor x, *, int n=2) -> Tensor")(lambda x, *, n: x**n)
    apply, params = convert(module(lambda self, x: theirs(x) + theirs(x, n=1)), torch.ones(2))
    x = jnp.array([2.0, 3.0])
    assert apply(params, x).tolist() == [10, 30]
    assert jax.grad(lambda x: apply(params, x).sum())(x).tolist() == [13, 28]
    ours.register_kernel("cpu")(lambda x, *, n: x * n)
    assert apply(params, x).tolist() == [8, 12]


def test_a_composite_custom_operator_is_expanded_unless_it_is_defined(library, ns):
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x + x, "CompositeImplicitAutograd")
    program = export(module(lambda self, x: getattr(torch.ops, ns).double(x)), torch.ones(1))
    assert from_exported(program)[0]({}, jnp.ones(1)) == 2
    jd.op(f"{ns}::double(Tensor x) -> Tensor")(lambda x: x * 5)
    assert from_exported(program)[0]({}, jnp.ones(1)) == 5


def test_a_custom_operator_that_writes(library, ns):
    def accumulate(total, others, x):
        for tensor in (total, *others):
            tensor += x
        return x * 2

    schema = "accumulate(Tensor(a!) total, Tensor(b!)[] others, Tensor x) -> Tensor"
    theirs = define(library, schema, accumulate)
    jd.op(f"{ns}::{schema}")(lambda total, others, x: (x * 2, total + x, [y + x for y in others]))

    def forward(self, x):
        scratch = x.repeat(2)
        return theirs(self.total, [scratch[1:3]], x), scratch

    model, x = module(forward, total=torch.ones(2)), torch.randn(2)
    apply, params = convert(model, x)
    output, updates = apply(params, x)
    assert_same((output, updates["total"]), (model(x), model.total))


def test_other_operators_fall_back_to_pytorch(library, ns):
    @torch.library.custom_op(f"{ns}::cube", mutates_args=())
    def cube(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return (x**3).to(dtype)

    cube.register_fake(lambda x, dtype: torch.empty_like(x, dtype=dtype))
    cube.register_autograd(lambda ctx, g: (7 * g, None))
    bump = define(
        library, "bump(Tensor(a!) x, float by) -> ()", lambda x, by: x.add_(by) is None or None
    )

    def forward(self, x):
        y, counts = self.linear(x), x.clone()
        bump(counts, 2.0)
        return cube(y, torch.float32), torch.special.bessel_j0(x) * counts, y.kthvalue(2)[0]

    model, x = module(forward, linear=nn.Linear(3, 3)), torch.randn(2, 3)
    apply, params = converted = convert(model, x)
    check(model, x, converted=converted)
    assert f"{ns}::cube" in str(jd.explain(apply, params, to_jax(x)))
    with pytest.raises(jd.KernelNotFoundError, match=f"{ns}::(cube|bump)"):
        jax.export.export(jax.jit(apply))(params, to_jax(x))


def test_a_fallback_that_draws_or_depends_on_values():
    apply, params = convert(module(lambda self, x: x.multinomial(1)), torch.ones(50, 3))

    @jax.jit
    def draw(key):
        with random_key(key):
            return apply(params, jnp.tile(jnp.array([1.0, 0, 1]), (50, 1)))

    first, again, other = (draw(jax.random.key(seed)) for seed in (0, 0, 1))
    assert (
        (first == again).all() and (first != other).any() and set(first.ravel().tolist()) == {0, 2}
    )

    apply, params = convert(module(lambda self, x: x.masked_select(x > 0)), torch.ones(3))
    x = jnp.array([3.0, -1, 2])
    assert apply(params, x).tolist() == [3, 2]
    assert jax.grad(lambda x: (apply(params, x) ** 2).sum())(x).tolist() == [6, 0, 4]


def test_a_write_through_a_mask_and_an_index():
    model = module(lambda self, x: x.index_put((x[:, 0] > 0, torch.tensor([1])), torch.tensor(9.0)))
    x = torch.tensor([[1.0, 2], [-3, 4]])
    assert convert(model, x)[0]({}, x).tolist() == [[1, 9], [-3, 4]]


def test_strides_that_arrays_lack_are_refused():
    x = torch.randn(3, 4)
    model = module(lambda self, x: x.as_strided([2, 2], [1, 2], 1) + x.T[1:].unfold(0, 2, 2)[0, 1:])
    assert_same(convert(model, x)[0]({}, x), model(x))
    with pytest.raises(UnsupportedError, match="aten::as_strided reads the strides"):
        convert(module(lambda self, x: x.T.as_strided([2], [1])), x)


def test_an_error_names_the_operator_and_its_module(library, ns):
    theirs = define(library, "picky(Tensor x) -> Tensor", lambda x: x + 1)
    jd.op(f"{ns}::picky(Float<3> x) -> Float<3>")(lambda x: x + 1)
    inner = module(lambda self, x: theirs(x))
    apply, params = convert(module(lambda self, x: self.block(x), block=inner), torch.ones(2))
    with pytest.raises(jd.ShapeError) as caught:
        apply(params, jnp.ones(2))
    assert f"in PyTorch's {ns}::picky of `block`" in caught.value.__notes__
