import concurrent.futures
import gc
import weakref

import jax
import jax.numpy as jnp
import pytest

import jdispatch as jd


def define(ns, factor, schema="(Float<> x) -> Float<>", **options):
    return jd.op(f"{ns}::f{schema}", **options)(lambda x: x * factor)


@pytest.mark.parametrize("composite", [False, True])
def test_no_caller_runs_the_old_code(ns, composite):
    op = define(ns, 2, composite=composite)
    outer = jd.op(f"{ns}::outer(Tensor x) -> Tensor")(lambda x: op(x))

    def step(carry, _):
        return op(carry), None

    callers = [
        op,
        outer,
        jax.jit(lambda x: op(x)),
        jax.jit(jax.grad(outer)),
        lambda x: jax.lax.scan(step, x, length=1)[0],
    ]
    ahead_of_time = jax.jit(op).lower(1.0).compile()
    assert [f(1.0) for f in callers] == [2] * 5
    assert define(ns, 3, composite=composite) is op
    assert [f(1.0) for f in callers] == [3] * 5
    assert ahead_of_time(1.0) == 2


def test_new_kernels_and_rules_reach_jitted_functions(ns):
    op = define(ns, 2)
    f = jax.jit(jax.value_and_grad(op))
    assert f(1.0) == (2, 2)
    for factor in (3, 4):
        op.register_kernel("cpu")(jd.numpy_kernel(lambda x, factor=factor: x * factor))
        op.register_vjp(lambda g, y, x, factor=factor: (g * -factor,))
        assert f(1.0) == (factor, -factor)


def test_an_unchanged_definition_keeps_kernels_and_rules(ns):
    op = define(ns, 2)
    op.register_kernel("cpu")(lambda x: x * 9)
    op.register_vjp(lambda g, y, x: (g * 8,))
    assert jax.value_and_grad(define(ns, 2))(1.0) == (9, 8)


@pytest.mark.parametrize("change", [(3,), (2, "(Tensor x) -> Tensor")])
def test_a_changed_definition_drops_them_and_says_which(ns, change):
    op = define(ns, 2)
    op.register_kernel("cpu")(lambda x: x * 9)
    op.register_vjp(lambda g, y, x: (g * 8,))
    with pytest.warns(
        jd.RedefinitionWarning, match=r"again: kernel `cpu` \(.*\.py:\d+\), VJP rule"
    ):
        define(ns, *change)
    assert jax.value_and_grad(op)(1.0) == (change[0], change[0])
    assert define(ns, 2)(1.0) == 2


def test_replacing_from_another_module_warns(ns):
    op = define(ns, 2)
    op.register_kernel("cpu")(lambda x: x * 3)
    elsewhere = {"__name__": "elsewhere", "op": op, "jd": jd}
    with pytest.warns(jd.RedefinitionWarning, match=r"kernel `cpu` \(.*test_redefinition.py:\d+"):
        exec("op.register_kernel('cpu')(lambda x: x * 4)", elsewhere)
    exec("op.register_kernel('cpu')(lambda x: x * 5)", elsewhere)
    assert op(1.0) == 5
    with pytest.warns(jd.RedefinitionWarning):
        exec("jd.op(op.schema)(lambda x: x * 6)", elsewhere)
    assert op(1.0) == 6


def test_a_new_operator_recompiles_nothing(ns):
    op, traces = define(ns, 2), []
    f = jax.jit(lambda x: (traces.append(1), op(x))[1])
    f(1.0)
    other = jd.op(f"{ns}::g(Tensor x) -> Tensor")(lambda x: x)
    other.register_kernel("cpu")(lambda x: -x)
    assert (other(1.0), f(1.0), len(traces)) == (-1, 2, 1)


def test_replaced_code_is_freed(ns):
    bodies = []
    for factor in range(5):
        body = lambda x, factor=factor: x * factor  # noqa: E731
        bodies.append(weakref.ref(body))
        assert jax.grad(jd.op(f"{ns}::f(Tensor x) -> Tensor")(body))(1.0) == factor
    gc.collect()
    assert [ref() for ref in bodies[:-1]] == [None] * 4


def test_eight_threads_register_redefine_and_call(ns):
    shared = define(ns, 1)

    def work(thread):
        for turn in range(1, 5):
            own = jd.op(f"{ns}::f{thread}(Tensor x) -> Tensor")(lambda x, turn=turn: x * turn)
            shared.register_kernel("cpu", name=f"k{thread}_{turn}")(lambda x: x * 1)
            assert jax.jit(lambda x, own=own: shared(own(x)))(jnp.float32(1)) == turn

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(shared.kernels) == 33


def with_numba(x, out):
    out[()] = x[()] * 2


@pytest.mark.parametrize("kind", ["jax", "numpy", "numba"])
def test_registering_the_same_again_recompiles_nothing(ns, kind):
    pytest.importorskip(kind)
    traces = []
    f = jax.jit(lambda x: traces.append(1) or jax.value_and_grad(jd.ops[f"{ns}::f"])(x))
    for _ in range(3):
        op = define(ns, 2)
        kernels = {
            "jax": lambda x: x * 2,
            "numpy": jd.numpy_kernel(lambda x: x * 2),
            "numba": jd.numba_kernel(with_numba),
        }
        op.register_kernel("cpu")(kernels[kind])
        op.register_vjp(lambda g, y, x: (g * 8,))
        gc.collect()
        assert (f(jnp.float32(1)), len(traces)) == ((2, 8), 1)


def test_the_same_code_over_other_state_is_a_change(ns):
    op, table = define(ns, 2), [3.0]
    f = jax.jit(op)

    def kernel(x):
        return x * table[0]

    for table[0] in (3.0, 4.0):
        op.register_kernel("cpu")(kernel)
        assert f(1.0) == table[0]

    def logging(log):
        return lambda x: jax.pure_callback(lambda x: log.pop() * x, x, x)

    for _ in range(2):
        op.register_kernel("cpu")(logging(log := [5.0]))
        assert (f(1.0), log) == (5, [])
