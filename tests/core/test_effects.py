import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal
from jax.experimental import io_callback

import jdispatch as jd

PUT = "put(Float<n d>(a!) cache, Float<d> row, Scalar at) -> ()"


def put_with_numba(cache, row, at, out):
    out[at] = row


def put_with_numpy(cache, row, at, out):
    out[at] = row


@pytest.fixture(params=["jax", "numpy", "numba"])
def put(request, ns):
    op = jd.op(f"{ns}::{PUT}")(lambda cache, row, at: cache.at[at].set(row))
    if request.param == "numpy":
        op.register_kernel("cpu")(jd.numpy_kernel(put_with_numpy))
    if request.param == "numba":
        op.register_kernel("cpu")(jd.numba_kernel(put_with_numba))
    return op


def test_a_ref_is_updated_in_place(put):
    start = jnp.ones((3, 2))
    ref = jax.new_ref(start)
    assert put(ref, jnp.full(2, 5.0), 1) is None
    jax.jit(lambda ref: put(ref, jnp.full(2, 7.0), 2))(ref)
    assert ref[...].tolist() == [[1, 1], [5, 5], [7, 7]]
    assert put.functional(start, jnp.zeros(2), 0).tolist() == [[0, 0], [1, 1], [1, 1]]
    assert (start == 1).all()


def test_an_array_would_lose_the_update(put):
    with pytest.raises(jd.ArgumentError, match=r"`cache`.*jax.new_ref.*op.functional"):
        put(jnp.ones((3, 2)), jnp.ones(2), 0)


def test_an_update_in_a_loop_copies_nothing(put):
    def fill(rows):
        ref = jax.new_ref(jnp.zeros((1000, 64)))
        jax.lax.fori_loop(0, 4, lambda i, _: put(ref, rows[i], i), None)
        return jax.freeze(ref)

    rows = normal(4, 64)
    compiled = jax.jit(fill).lower(rows).compile()
    assert_close(compiled(rows)[:4], rows)
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * 64
    assert "f32[1000,64]{1,0} copy(" not in compiled.as_text()


def test_writes_under_grad_and_vmap(put):
    def total(row):
        ref = jax.new_ref(jnp.ones((3, 2)) * row)
        put(ref, row**2, 1)
        return ref[...].sum()

    rows = normal(4, 2)
    assert_close(jax.vmap(jax.grad(total))(rows), 2 + 2 * rows)


def test_a_returned_alias_and_a_ref_that_is_also_read(ns):
    add_ = jd.op(f"{ns}::add_(Tensor(a!) self, Tensor other) -> Tensor(a!)")(jnp.add)
    ref = jax.new_ref(jnp.ones(2))
    assert add_(ref, ref).tolist() == ref[...].tolist() == [2, 2]


def test_results_come_before_written_arguments(ns):
    @jd.op(f"{ns}::tick(Tensor(a!)[] counters, Tensor(b!)? spare=None) -> Tensor")
    def tick(counters, spare):
        return sum(counters), [c + 1 for c in counters], spare

    refs = [jax.new_ref(jnp.ones(())), jax.new_ref(jnp.zeros(()))]
    assert [tick(refs), tick(refs)] == [1, 3]
    assert tick.functional([jnp.ones(())]) == (1, [2], None)


@pytest.mark.parametrize("kind", ["numpy", "callback"])
def test_side_effects_are_kept_apart_and_in_order(ns, kind):
    log = []

    def note(x, tag):
        log.append(tag)

    def by_callback(x, tag):
        jax.jit(lambda x: io_callback(lambda x: note(x, tag), None, x))(x)

    op = jd.op(f"{ns}::note(Tensor x, int tag) -> ()", [jd.traits.SideEffect])(
        jd.numpy_kernel(note) if kind == "numpy" else by_callback
    )

    @jax.jit
    def program(x):
        op(jnp.linalg.matrix_power(x, 8), 0)
        op(x[0], 1)
        op(x[0], 1)
        jax.lax.fori_loop(0, 2, lambda i, _: op(x, 2), None)
        jax.vmap(lambda row: op(row, 3))(x[:2])
        op(x, 4)

    for _ in range(3):
        program(jnp.eye(300))
    jax.effects_barrier()
    assert log == [0, 1, 1, 2, 2, 3, 3, 4] * 3


def test_a_side_effect_runs_once_under_grad(ns):
    log = []

    @jd.op(f"{ns}::tap(Float<> x) -> Float<>", [jd.traits.SideEffect])
    @jd.numpy_kernel
    def tap(x):
        log.append(float(x))
        return x

    tap.register_vjp(lambda g, y, x: (g,))
    assert jax.jit(jax.grad(tap))(jnp.float32(2)) == 1
    jax.effects_barrier()
    assert log == [2]


def test_the_catch_alls_effects_run_as_they_would_inline(ns, capsys):
    @jd.op(f"{ns}::f(Tensor x) -> Tensor")
    def loud(x):
        jax.debug.print("saw {}", x, ordered=True)
        return x

    jax.jit(lambda x: (loud(x), x)[1])(1.0)
    jax.jit(jax.grad(loud))(2.0)
    jax.vmap(loud)(jnp.array([3.0, 4.0]))
    jax.effects_barrier()
    assert capsys.readouterr().out.split()[1::2] == ["1.0", "2.0", "3.0", "4.0"]


def test_further_effects_need_the_trait(ns, capsys):
    def loud(x):
        jax.debug.print("here")
        return x

    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: x)
    op.register_kernel("cpu")(loud)
    with pytest.raises(jd.DispatchError, match=r"kernel `cpu` has effects.*SideEffect"):
        op(1.0)
    op = jd.op(f"{ns}::g(Tensor x) -> Tensor", [jd.traits.SideEffect])(lambda x: x)
    op.register_kernel("cpu")(loud)
    jax.jit(lambda x: (op(x), x)[1])(1.0)
    jax.effects_barrier()
    assert capsys.readouterr().out == "here\n"


@pytest.mark.parametrize("place", ["default", "cpu", "numpy", "vjp"])
def test_closing_over_a_tracer_is_an_error(ns, place):
    def outer(y):
        op = jd.op(f"{ns}::f(Float<> x) -> Float<>")(lambda x: x * y if place == "default" else x)
        if place == "cpu":
            op.register_kernel("cpu")(lambda x: x * y)
        if place == "numpy":
            op.register_kernel("cpu")(jd.numpy_kernel(lambda x: x * np.asarray(y)))
        if place == "vjp":
            op.register_vjp(lambda g, out, x: (g * y,))
        return jax.value_and_grad(op)(y)

    with pytest.raises(jd.DispatchError, match="closes over a traced value"):
        jax.jit(outer)(2.0)


@pytest.fixture
def counting(ns):
    """A log, and two operators that add to it: one returns its length, and one nothing."""
    log = []

    def append(x):
        log.append(float(x))

    traits = [jd.traits.SideEffect]
    tick = jd.op(f"{ns}::tick(Float<> x) -> Float<>", traits)(
        jd.numpy_kernel(lambda x: append(x) or np.float32(len(log)))
    )
    return log, tick, jd.op(f"{ns}::note(Float<> x) -> ()", traits)(jd.numpy_kernel(append))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        lambda f: lambda x: jax.lax.scan(lambda c, _: (f(x), None), x, length=1)[0],
        lambda f: lambda x: jax.lax.cond(x == 0, f, lambda x: x, x),
    ],
)
def test_a_differentiated_scan_makes_every_call(counting, wrap):
    log, tick, note = counting

    def step(h, _):
        note(jnp.float32(7))
        note(jax.lax.stop_gradient(h))
        return h * wrap(tick)(jnp.float32(0)), None

    found = jax.value_and_grad(lambda x: jax.lax.scan(step, x, length=2)[0])(jnp.float32(1))
    jax.effects_barrier()
    assert (found, log) == ((18, 18), [7, 1, 0, 7, 3, 0])


def test_a_mapped_loop_makes_its_calls_only_if_all_elements_stop_together(counting):
    log, _, note = counting

    def loop(x, turns):
        jax.lax.while_loop(lambda i: i < turns, lambda i: (note(x + i), i + 1)[1], 0)

    x = jnp.array([10.0, 20.0])
    jax.vmap(loop, (0, None))(x, 2)
    jax.effects_barrier()
    assert log == [10, 20, 11, 21]
    with pytest.raises(Exception, match="batched predicate"):
        jax.vmap(loop)(x, jnp.array([1, 2]))
    with pytest.raises(NotImplementedError, match="vmap-of-cond"):
        jax.vmap(lambda x: jax.lax.cond(x > 15, note, lambda x: None, x))(x)


def branch(f):
    return lambda x: jax.lax.cond(x > 0, f, lambda x: None, x)


def in_scan(f):
    return lambda x: jax.lax.scan(lambda *_: (None, f(x)), None, length=1)[1]


def with_own_rule(f):
    g = jax.custom_jvp(lambda x: (f(x), x)[1])
    g.defjvp(lambda primals, tangents: (g(*primals), *tangents))
    return g


def calls_in_a_differentiated_scan(log, call):
    def step(h, _):
        call(jnp.float32(7))
        return 2 * h, None

    assert jax.grad(lambda x: jax.lax.scan(step, x, length=3)[0])(1.0) == 8
    jax.effects_barrier()
    return log


@pytest.mark.parametrize(
    "wrap",
    [
        branch,
        lambda f: lambda x: jax.lax.cond(x > 0, lambda x: (f(x), x)[1], lambda x: x, x),
        lambda f: branch(jax.jit(branch(f))),
        in_scan,
        lambda f: in_scan(branch(f)),
    ],
)
def test_a_constant_branch_in_a_differentiated_scan_makes_its_calls(counting, wrap):
    log, tick, _ = counting
    assert calls_in_a_differentiated_scan(log, wrap(lambda x: (tick(x), None)[1])) == [7] * 3


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: jax.lax.while_loop(lambda go: go, lambda _: bool(f(x)), True),
        with_own_rule,
        jax.checkpoint,
        jd.accelerate,
    ],
)
def test_other_constant_code_in_a_differentiated_scan_is_right_or_refused(counting, wrap):
    log, _, note = counting
    with contextlib.suppress(NotImplementedError):
        assert calls_in_a_differentiated_scan(log, wrap(note)) == [7] * 3
