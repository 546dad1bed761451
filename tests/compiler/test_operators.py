"""The compiler as users meet it: behind `jd.op`, `jd.compiled_kernel` and `jd.explain`."""

import compiling  # noqa: F401
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal, run_python
from jax import lax
from jax.sharding import AxisType, NamedSharding

import jdispatch as jd


def pendulum(rate, y):
    def step(y, _):
        return y + 0.01 * jnp.stack([y[1], -rate * jnp.sin(y[0])]), None

    return lax.scan(step, y, length=100)[0]


def halvings(x):
    return lax.while_loop(
        lambda s: s[0] > 1, lambda s: (jnp.log1p(s[0] * 0.6) + s[0] / 2, s[1] + 1), (x, 0)
    )


def norm(x, weight):
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True)) * weight


RATE, START = jnp.float32(2), jnp.array([1.0, 0.5])
ROWS = "(Float<*b n> x, Float<n> weight) -> Float<*b n>"


@pytest.fixture
def swing(ns):
    return jd.op(f"{ns}::swing(Float<> rate, Float<2> y) -> Float<2>")(pendulum)


def lowered(fn, *args, platform="cpu"):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def is_native(fn, *args):
    text = lowered(fn, *args)
    return "jdispatch_compiled" in text and "stablehlo.while" not in text


def total(fn):
    return lambda *args: jnp.sin(fn(*args)).sum()


TRANSFORMATIONS = {
    "call": lambda fn: fn,
    "grad": lambda fn: jax.value_and_grad(total(fn), (0, 1)),
    "jacfwd": jax.jacfwd,
    "hessian": lambda fn: jax.hessian(total(fn)),
    "vmap of grad": lambda fn: (
        lambda r, y: jax.vmap(jax.grad(total(fn)), (0, None))(r + jnp.arange(21.0), y)
    ),
    "grad of vmap": lambda fn: jax.grad(
        lambda r, y: total(jax.vmap(fn, (None, 0)))(r, y * normal(21, 2))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_catch_all_s_loop_is_compiled_under_each_transformation(name, swing):
    ours, theirs = (TRANSFORMATIONS[name](fn) for fn in (swing, pendulum))
    assert is_native(ours, RATE, START)
    assert_close(jax.jit(ours)(RATE, START), jax.jit(theirs)(RATE, START), 1e-4)


def test_eager_calls_and_gradients(swing):
    assert_close(swing(RATE, START), pendulum(RATE, START))
    assert_close(jax.grad(total(swing))(RATE, START), jax.grad(total(pendulum))(RATE, START))


def test_items_of_a_batch_stop_by_themselves(ns):
    op = jd.op(f"{ns}::halvings(Float<> x) -> (Float<>, Int32<>)")(halvings)
    x = jnp.geomspace(0.5, 1e9, 451)
    assert is_native(jax.vmap(op), x)
    assert "451 items" in str(jd.explain(jax.vmap(op), x))
    assert_close(tuple(jax.vmap(op)(x)), jax.vmap(halvings)(x))


@pytest.mark.parametrize("shape", [(70, 1001), (3, 700, 1024)])
def test_long_rows_and_their_backward_pass(shape, ns):
    op = jd.op(f"{ns}::norm{ROWS}", [jd.traits.Batched])(norm)
    x, weight, cotangent = normal(*shape), normal(shape[-1], seed=1), normal(*shape, seed=2)

    def both(fn):
        return lambda x, weight: (fn(x, weight), jax.vjp(fn, x, weight)[1](cotangent))

    assert "stablehlo.reduce" not in lowered(both(op), x, weight)
    assert_close(jax.jit(both(op))(x, weight), both(norm)(x, weight))


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


@pytest.mark.parametrize(
    "rest",
    [
        lambda d, x: d,
        lambda d, x: jax.ops.segment_sum(x, d.argmin(1), 80),
        lambda d, x: jnp.linalg.cholesky(jnp.exp(-d) + jnp.eye(80)),
        lambda d, x: jnp.tanh(d[:, :, None] * jnp.arange(50.0)),
    ],
)
def test_sums_of_short_rows_are_compiled_whatever_follows(rest):
    def fn(x):
        return rest(distances(x, x), x)

    x = normal(80, 3)
    assert "jdispatch_compiled" in lowered(jd.accelerate(fn), x)
    assert "jdispatch_compiled" not in lowered(jd.accelerate(distances), x[:9], x)
    assert_close(jd.accelerate(fn)(x), jax.jit(fn)(x), 1e-4, scale=0.1)


@pytest.mark.parametrize(
    ("fn", "is_compiled"),
    [
        (lambda x: jnp.arctan2(x, x[::-1]) + jnp.sin(x), True),
        (lambda x: abs(x) ** 0.3 + x**2.0 + x**3.0 + x**-1.0, True),
        (lambda x: x[1:].reshape(-1, 3) @ x[:9].reshape(3, 3), True),
        (lambda x: x**2.0 + jnp.exp(x), False),
    ],
)
def test_work_that_xla_does_without_vectors(fn, is_compiled):
    x = normal(30_001)
    assert ("jdispatch_compiled" in lowered(jd.accelerate(fn), x)) == is_compiled
    assert_close(jd.accelerate(fn)(x), jax.jit(fn)(x))


def test_the_gradient_of_short_rows():
    x, y = normal(300, 3), normal(20, 3, seed=1)
    ours, theirs = (jax.grad(total(fn), (0, 1)) for fn in (jd.accelerate(distances), distances))
    assert "jdispatch_compiled" in lowered(ours, x, y)
    assert_close(jax.jit(ours)(x, y), jax.jit(theirs)(x, y), 1e-4)


def test_elsewhere_the_program_is_the_inline_one(swing):
    assert lowered(swing, RATE, START, platform="cuda").count("stablehlo.while") == 1
    assert "custom_call" not in lowered(swing, RATE, START, platform="cuda")
    with jd.use_kernel(swing, "default"):
        assert "custom_call" not in lowered(jax.grad(total(swing)), RATE, START)
    exported = jax.export.export(jax.jit(jax.grad(total(swing))))(RATE, START)
    assert "custom_call" not in exported.mlir_module()


def test_a_body_is_compiled_around_what_can_t_be(ns):
    def body(rate, y):
        return pendulum(rate, jnp.fft.fft(pendulum(rate, y)).real)

    op = jd.op(f"{ns}::twice(Float<> rate, Float<2> y) -> Float<2>")(body)
    assert is_native(op, RATE, START)
    assert_close(op(RATE, START), body(RATE, START))


@pytest.mark.parametrize(
    ("step", "start", "reason"),
    [
        (lambda y: jnp.fft.fft(y).real / 2, START, "no `fft`"),
        (jnp.sin, START.astype(jnp.bfloat16), "bfloat16"),
        (lambda y: jnp.tanh(y) - jnp.roll(y, 1), jnp.ones(50_000), "50,000 elements"),
        (lambda y: jnp.interp(y, START[::-1], START), jnp.ones(3000), "more than 2,048 values"),
        (lambda y: jnp.tanh(y @ y), jnp.ones((64, 64)), "large matrix products"),
    ],
)
def test_explain_says_what_stood_in_the_way(step, start, reason, ns):
    op = jd.op(f"{ns}::f(Tensor y) -> Tensor")(
        lambda y: lax.fori_loop(0, 100, lambda _, y: step(y), y)
    )
    assert reason in str(jd.explain(op, start))
    assert "jdispatch_compiled" not in lowered(op, start)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("program", ["rows", "their gradient", "mapped loops"])
def test_shards_are_not_gathered(program, axis_type, swing, ns):
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,))
    if program == "mapped loops":
        x, other = normal(40, 2), RATE
        ours, theirs = (
            jax.vmap(jax.grad(total(lambda y, rate, fn=fn: fn(rate, y)), (0, 1)), (0, None))
            for fn in (swing, pendulum)
        )
    else:
        x, other = normal(512, 512), normal(512, seed=1)
        ours, theirs = jd.op(f"{ns}::norm{ROWS}", [jd.traits.Batched])(norm), norm
        if program == "their gradient":
            ours, theirs = (jax.grad(total(fn), (0, 1)) for fn in (ours, theirs))
    expected = theirs(x, other)
    with jax.set_mesh(mesh):
        given = [
            jax.device_put(a, NamedSharding(mesh, s))
            for a, s in ((x, jax.P("batch")), (other, jax.P()))
        ]
        program = jax.jit(ours).lower(*given).compile()
        found = program(*given)
    assert "jdispatch_compiled" in program.as_text()
    assert "all-gather" not in program.as_text()
    assert_close(jax.device_get(found), expected, 1e-4)


def test_inside_shard_map(swing):
    mesh, rates = jax.make_mesh((4,), ("batch",), (AxisType.Auto,)), jnp.arange(8.0)

    def sharded(fn):
        mapped = jax.vmap(jax.grad(total(lambda rate: fn(rate, START * rate))))
        return jax.shard_map(mapped, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))

    assert is_native(sharded(swing), rates)
    assert_close(jax.jit(sharded(swing))(rates), jax.jit(sharded(pendulum))(rates), 1e-4)


def test_keys_go_in_and_come_out(ns):
    def walk(key):
        def step(key, _):
            key, own = jax.random.split(key)
            return key, jax.random.randint(own, (), 0, 1000)

        return lax.scan(step, key, length=50)

    op, key = jd.op(f"{ns}::walk(Tensor key) -> (Tensor, Tensor)")(walk), jax.random.key(0)
    assert is_native(op, key)
    assert op(key)[0] == walk(key)[0]
    np.testing.assert_array_equal(op(key)[1], walk(key)[1])


def test_a_compiled_kernel_runs_where_it_can_and_is_passed_over_elsewhere(ns):
    def body(x, count):
        return jnp.fft.fft(x).real if count == 0 else x * count + 1

    op = jd.op(f"{ns}::f(Float<n> x, int count) -> Float<n>")(jd.compiled_kernel(body))
    assert is_native(lambda x: op(x, 3), START)
    assert is_native(jax.vmap(lambda x: op(x, 3)), normal(9, 2))
    assert_close(jax.vmap(lambda x: op(x, 3))(normal(9, 2)), normal(9, 2) * 3 + 1)
    assert jax.grad(lambda x: op(x, 3).sum())(START).tolist() == [3, 3]
    assert "no `fft`" in str(jd.explain(op, START, 0))
    assert op(START, 0).tolist() == [1.5, 0.5]
    jd.opcheck(op, (START, 3))


def test_autotune_times_the_catch_all_as_it_would_run(swing, monkeypatch):
    swing.register_kernel("cpu", name="rival")(lambda rate, y: pendulum(rate, y))
    raced = {}

    def race(rivals):
        raced.update({name: call.func.as_text() for name, call in rivals.items()})
        return {name: [1.0] * 9 for name in rivals}

    monkeypatch.setattr("jdispatch.inspection.autotune.race", race)
    jd.autotune(swing, RATE, START)
    assert "jdispatch_compiled" in raced["default"] and "jdispatch_compiled" not in raced["rival"]


def test_a_compiled_kernel_s_mistakes_are_named(swing):
    with pytest.raises(jd.RegistrationError, match="a function that JAX can trace"):
        jd.compiled_kernel(3)
    swing.register_kernel("cpu")(jd.compiled_kernel(lambda rate, y: y[:1]))
    with pytest.raises(jd.ShapeError, match=r"kernel `cpu` returned float32\[1\]"):
        swing(RATE, START)


def test_a_second_process_loads_the_code_and_one_without_numba_uses_xla(tmp_path):
    source = """
        import sys
        if sys.argv[1] == "without":
            sys.modules["numba"] = sys.modules["llvmlite"] = None
        import jax, jdispatch as jd
        op = jd.op("a::f(Float<> x) -> Float<>")(
            lambda x: jax.lax.fori_loop(0, 500, lambda i, x: x + 1, x))
        text = jax.jit(op).lower(0.0).as_text()
        print(op(0.0), "jdispatch_compiled" in text, "jdispatch.compiler.codegen" in sys.modules)
    """
    printed = [
        run_python(source, n, JDISPATCH_CACHE_DIR=str(tmp_path))
        for n in ("with", "with", "without")
    ]
    assert printed == ["500.0 True True\n", "500.0 True False\n", "500.0 False False\n"]
