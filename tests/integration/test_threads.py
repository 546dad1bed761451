"""Eight threads register, redefine and call at once."""

import concurrent.futures
import sys
import threading

import jax
import jax.numpy as jnp
import pytest

import jdispatch as jd

TURNS = 8
ONE = jnp.float32(1)


@pytest.fixture
def together():
    """Runs each job in a thread of its own, and switches between them as often as Python can."""

    def run(*jobs):
        barrier = threading.Barrier(len(jobs))
        with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda job: (barrier.wait(), [*map(job, range(TURNS))]), jobs))

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("composite", [False, True])
def test_no_call_sees_a_body_older_than_the_last_finished_definition(ns, together, composite):
    finished = [1]

    def define(factor):
        return jd.op(f"{ns}::f(Float<> x) -> Float<>", composite=composite)(lambda x: x * factor)

    op = define(1)
    callers = [op, jax.jit(lambda x: op(x)), jax.jit(jax.grad(op)), jd.ops[f"{ns}::f"]]

    def redefine(turn):
        define(turn + 2)
        finished[0] = turn + 2
        assert [caller(ONE) for caller in callers] == [turn + 2] * 4

    def call(turn):
        for caller in callers:
            assert finished[0] <= caller(ONE) <= finished[0] + 1

    together(redefine, *[call] * 7)
    assert [caller(ONE) for caller in callers] == [TURNS + 1] * 4


def test_an_overload_comes_and_goes_while_others_are_chosen_and_listed(ns, together):
    jd.op(f"{ns}::f.int(int a) -> int", composite=True)(lambda a: a)
    namespace = getattr(jd.ops, ns)

    def overloads(turn):
        for _ in range(20):
            with jd.Library(ns, "FRAGMENT") as library:
                library.define("f.text(str a) -> str", str.upper, composite=True)
                assert namespace.f("a") == "A"

    def calls(turn):
        for number in range(100):
            assert namespace.f(number) == namespace.f.int(number) == number
            assert "f.int" in str(namespace) and not jd.list_operators(ns, trait=jd.traits.Linear)

    together(overloads, *[calls] * 7)


def test_kernels_rules_overloads_and_libraries_come_and_go_under_calls(ns, together):
    def define():
        return jd.op(f"{ns}::f(Float<> x) -> Float<>")(lambda x: x * 2)

    op = define()
    op.register_kernel("cpu", name="pinned", opt_in=True)(lambda x: x * 7)
    step = jax.jit(jax.value_and_grad(op))

    def kernels(turn):
        op.register_kernel("cpu", name="host")(jd.numpy_kernel(lambda x: x + x))
        assert op(ONE) == 2
        op.remove_kernel("host")

    def rules(turn):
        define().register_vjp(lambda grad, output, x: (grad * 2,))
        assert step(ONE) == (2, 2)

    def libraries(turn):
        with jd.Library(ns, "FRAGMENT") as library:
            library.define("f.text(str text) -> str", str.upper, composite=True)
            library.impl("f", lambda x: 2 * x, "cpu")
            assert jd.ops[f"{ns}::f"]("a") == "A"

    def operators(turn):
        new = jd.op(f"{ns}::new{turn}(Tensor x) -> Tensor")(lambda x: op(x) + turn)
        assert new(1.0) == 2 + turn

    def pins(turn):
        with jd.use_kernel(op, "pinned"):
            assert step(ONE) == (7, 2)

    def tables(turn):
        assert "pinned" in str(op) and "pinned" in str(getattr(jd.ops, ns))
        assert jd.explain(op, ONE).calls[0].op == op.name

    def calls(turn):
        namespace = getattr(jd.ops, ns)
        assert (namespace.f(ONE), namespace.f.default(ONE), *step(ONE)) == (2, 2, 2, 2)

    together(kernels, rules, libraries, operators, pins, tables, calls, calls)
    assert sorted(op.kernels) == ["default", "pinned"]
