"""NumPy kernels: views, checks on results, errors, opaque handles and blocks."""

import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal, run_python

import jdispatch as jd

X = normal(4)


def unary(ns, fn, name="f", **options):
    op = jd.define(f"{ns}::{name}(Float<*b n> x) -> Float<*b n>", traits=[jd.traits.Batched])
    op.register_kernel("cpu", name="mine")(jd.numpy_kernel(fn, **options))
    return op


def fails(match, fn, *args):
    with pytest.raises(jax.errors.JaxRuntimeError, match=match):
        jax.block_until_ready(fn(*args))


def test_inputs_are_not_copied(ns):
    addresses = []
    unary(ns, lambda x: addresses.append(x.ctypes.data) or x)(X).block_until_ready()
    assert addresses == [X.unsafe_buffer_pointer()]


def test_inputs_are_read_only(ns):
    fails("read-only", unary(ns, lambda x: x.sort()), X)
    fails("WRITEABLE", unary(ns, lambda x: x.setflags(write=True), "g"), X)


@pytest.mark.parametrize("error", [ValueError("naïve\0"), SystemExit(1)])
def test_an_exception_reaches_the_caller(ns, error):
    def kernel(x):
        if x[0] < 0:
            raise error
        return x

    op = unary(ns, kernel)
    text = f"{ns}::f: the NumPy kernel `mine` raised {type(error).__name__}: {str(error)[:5]}"
    fails(text, jax.jit(op), -jnp.ones(4))
    for call in (op, op, op.functional):
        with pytest.raises(jax.errors.JaxRuntimeError) as caught:
            call(-jnp.ones(4).block_until_ready())
        assert caught.value.__cause__ is error
        assert op(jnp.ones(4)).tolist() == [1] * 4


def test_a_cause_never_leads_to_freed_memory(ns):
    def holding(x):
        raise ValueError(x)

    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        unary(ns, lambda x: {}[len(x)])(X)
    assert caught.value.__cause__.__traceback__.tb_frame.f_locals == {}
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        unary(ns, holding, "g")(X)
    assert caught.value.__cause__ is None


def test_ctrl_c_and_a_forked_child():
    source = """
        import signal
        import jax, numpy as np
        import jdispatch as jd

        def kernel(x):
            if x[0]:
                signal.raise_signal(signal.SIGINT)
            return x

        signal.signal(signal.SIGINT, signal.default_int_handler)
        op = jd.op("stop::f(Float<n> x) -> Float<n>")(jd.numpy_kernel(kernel))
        jitted = jax.jit(lambda x: op(x))
        for fn in (op, op, jitted, jitted):
            try:
                try:
                    fn(np.ones(1, "f")).block_until_ready()
                except Exception:
                    print("swallowed")
            except KeyboardInterrupt:
                print("interrupted", fn(np.zeros(1, "f"))[0])

        # A forked child has none of XLA's threads to wait for.
        import os, sys, warnings
        warnings.simplefilter("ignore")
        op(np.zeros(10**6, "f")).block_until_ready()
        sys.stdout.flush()
        if not os.fork():
            signal.alarm(120)
            sys.exit(0)
        print("child", os.wait()[1])
    """
    assert run_python(source) == "interrupted 0.0\n" * 4 + "child 0\n"


FAST_PATH = pytest.mark.xfail(
    raises=ValueError, reason="jit's fast path makes a ValueError of a small program's failure"
)


@pytest.mark.parametrize("wrap", [lambda op: op, pytest.param(jax.jit, marks=FAST_PATH)])
def test_an_exception_after_successful_calls(ns, wrap):
    fn = wrap(unary(ns, lambda x: {1: x}[int(x[0])]))
    good, bad = jax.block_until_ready((jnp.ones(4), jnp.zeros(4)))
    jax.block_until_ready([fn(good), fn(good)])
    fails("raised KeyError: 0", fn, bad)


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda x: x[:1], r"float32\[1\] for result 0, which is declared float32\[4\]"),
        (lambda x: x.astype(np.int32), r"int32\[4\] for result 0"),
        (lambda x: x * 1j, r"complex64\[4\] for result 0"),
        (lambda x: x[x > 0], r"(?s:.*)np.pad"),
        (lambda x: None, "None for result 0"),
        (lambda x: 1.0, "a `float` for result 0"),
        (lambda x: (x, x), "a `tuple` for result 0"),
    ],
)
def test_a_wrong_result_is_an_error(ns, fn, text):
    fails(f"{ns}::f: the NumPy kernel `mine` returned {text}", unary(ns, fn), X)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_float64_result_is_rounded_to_the_declared_type(ns, dtype):
    x = jnp.array([1, 3], dtype)
    assert_close(unary(ns, lambda x: x.astype(np.float64) / 4)(x), x / 4, 0)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_an_int64_result_is_narrowed_if_it_fits(ns, shape):
    op = jd.op(f"{ns}::f(Int<*b> x) -> Int<*b>")(jd.numpy_kernel(lambda x: np.int64(x) << 20))
    x = jnp.full(shape, -2048, jnp.int32)
    assert_close(op(x), x << 20, 0)
    fails("returned 2147483648 in result 0, which int32 can't hold", op, -x)


def test_a_wrong_number_of_results_is_an_error(ns):
    op = jd.define(f"{ns}::f(Float<n> x) -> (Float<n>, Float<n>)")
    op.register_kernel("cpu")(jd.numpy_kernel(lambda x: (x, x, x)))
    fails("but its results are", op, X)


def test_a_kernel_with_out_may_return_only_that(ns):
    assert_close(unary(ns, lambda x, out: np.negative(x, out=out))(X), -X)
    fails("returned another array", unary(ns, lambda x, out: -x, "g"), X)


def test_a_view_that_outlives_the_call_is_an_error(ns):
    kept = []
    fails("kept one of its arrays", unary(ns, lambda x: kept.append(x[1:][::2]) or x), X)
    kept.clear()


@pytest.mark.parametrize("grows_old", [False, True])
def test_a_view_in_cyclic_garbage_is_no_error_and_costs_no_full_collections(ns, grows_old):
    def kernel(x, out):
        cycle = [x, out]
        cycle.append(cycle)
        if grows_old:
            gc.collect(1)
        out[:] = x + 1

    op = unary(ns, kernel)
    assert_close(op(X), X + 1)
    before = gc.get_stats()[2]["collections"]
    assert_close(jax.block_until_ready([op(X) for _ in range(20)]), [X + 1] * 20)
    assert gc.get_stats()[2]["collections"] - before <= 1


def rebinds_late(x, out):
    n = len(out)
    out = x * n


def rebinds_from_itself(x, out):
    out = out.reshape(-1) + x


def rebinds_inside(x, out):
    def inner():
        nonlocal out
        out = x

    inner()


@pytest.mark.parametrize("kernel", [rebinds_late, rebinds_from_itself, rebinds_inside])
def test_rebinding_the_output_is_refused(ns, kernel):
    with pytest.raises(jd.RegistrationError, match="assigns to the name `out`"):
        unary(ns, kernel)


def test_an_operation_in_place_rebinds_nothing(ns):
    def kernel(x, out):
        out += x
        out *= 2

    assert_close(unary(ns, kernel)(X), 2 * X)


def test_a_replaced_kernel_is_freed_once_nothing_runs_it(ns):
    gate = threading.Event()

    def adding(table):
        return lambda x: gate.wait() and x + table[0]

    def replace():
        table = np.ones(1, np.float32)
        return unary(ns, adding(table)), weakref.ref(table)

    op, first = replace()
    x = jnp.zeros((300, 300))
    running = jax.jit(lambda x: op(op(x @ x)))(x)
    _, second = replace()
    gc.collect()
    gate.set()
    assert (running == 2).all() and op(X).block_until_ready() is not None
    replace()
    gc.collect()
    assert first() is second() is None


def test_written_arguments_can_be_swapped(ns):
    op = jd.define(f"{ns}::swap_(Tensor(a!) a, Tensor(b!) b) -> ()")
    op.register_kernel("cpu")(jd.numpy_kernel(lambda a, b: (b, a)))
    a, b = jax.new_ref(X), jax.new_ref(-X)
    op(a, b)
    assert_close((a[...], b[...]), (-X, X), 0)


def test_equal_code_keeps_its_own_objects(ns):
    def recording(log):
        return lambda x: log.append(1) or x

    logs = [], []
    op = unary(ns, recording(logs[0]))
    first = jax.jit(op).lower(X).compile()
    op.register_kernel("cpu", name="mine")(jd.numpy_kernel(recording(logs[1])))
    second = jax.jit(op).lower(X).compile()
    gc.collect()
    jax.block_until_ready([first(X), second(X), second(X)])
    assert logs == ([1], [1, 1])


def test_the_signature_is_checked_at_registration(ns):
    with pytest.raises(jd.RegistrationError, match="can't take the schema's arguments"):
        unary(ns, lambda x, y: x)
    with pytest.raises(jd.RegistrationError, match="takes a function"):
        jd.numpy_kernel("np.sort")


class Table:
    def __init__(self, scale):
        self.scale = scale


def lookup(ns):
    op = jd.define(f"{ns}::lookup(Any table, Float<n> x) -> Float<n>")
    op.register_kernel("cpu")(jd.numpy_kernel(lambda table, x: x * table.scale))
    return op


def test_each_handle_arrives_as_itself(ns):
    op, tables = lookup(ns), [Table(2), Table(2)]
    both = jax.jit(lambda x: [op(table, x) for table in tables])
    assert_close(both(X), [2 * X, 2 * X])
    tables[1].scale = 3
    assert_close(both(X), [2 * X, 3 * X])


def test_a_handle_lives_as_long_as_its_program(ns):
    op, table = lookup(ns), Table(2)
    alive = weakref.ref(table)
    program = jax.jit(lambda x: op(alive(), x)).lower(X).compile()
    del table
    jax.clear_caches()
    gc.collect()
    assert_close(program(X), 2 * X)
    del program
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_a_handle_with_sharded_operands(ns):
    schema = f"{ns}::lookup(Any table, Float<*b n> x) -> Float<*b n>"
    op = jd.define(schema, traits=[jd.traits.Batched])
    op.register_kernel("cpu")(jd.numpy_kernel(lambda table, x: x * table.scale))
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(normal(8, 3), jax.NamedSharding(mesh, jax.P("a")))
    program = jax.jit(lambda x: op(Table(5), x)).lower(x).compile()
    jax.clear_caches()
    gc.collect()
    assert_close(program(x), x * 5)


def test_numba_passes_over_a_handle(ns):
    op = lookup(ns)
    op.register_kernel("cpu", name="newer")(jd.numba_kernel(lambda table, x, out: None))
    assert_close(op(Table(2), X), 2 * X)


@pytest.mark.parametrize("batch", [(), (0,), (3,), (150, 41)])
def test_blocks_have_one_batch_axis(ns, batch):
    blocks = []

    def kernel(x, shift, w, out):
        blocks.append((x.ndim, shift.ndim, w.ndim))
        out[:] = np.sort(x) * w + shift

    schema = f"{ns}::f(Float<*b n> x, Float<*#b n> shift, Float<n> w) -> Float<*b n>"
    op = jd.define(schema, traits=[jd.traits.Batched])
    op.register_kernel("cpu")(jd.numpy_kernel(kernel, per_block=True))
    x, shift, w = normal(*batch, 32), normal(*batch[-1:], 32, seed=1), normal(32)
    assert_close(op(x, shift, w), np.sort(x) * np.asarray(w) + np.asarray(shift))
    assert set(blocks) <= {(2, 2, 1)}
    assert (len(blocks) > 1) == (len(batch) == 2)


def test_an_error_in_any_block_reaches_the_caller(ns):
    def kernel(x):
        if x[-1, 0]:
            raise ValueError(f"on {threading.current_thread().name}")
        return x

    x = jnp.zeros((8192, 32))
    op = unary(ns, kernel, per_block=True)
    fails("ValueError: on", op, x.at[-1].set(1))
    assert_close(op(x), x)
