"""Numba kernels: rows, tasks, helpers, options and errors."""

import contextlib
import ctypes
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal

import jdispatch as jd

numba = pytest.importorskip("numba")
X = normal(4)
UNARY = "(Float<*b n> x) -> Float<*b n>"


def operator(ns, schema, kernel, trait=jd.traits.Batched):
    op = jd.define(f"{ns}::f{schema}", traits=[trait] if trait else [])
    op.register_kernel("cpu", name="mine")(kernel)
    return op


@jd.numba_kernel(per_row=True)
def project(x, y, scale, dot, scaled):
    for i in range(len(x)):
        dot[()] += x[i] * y[i]
        scaled[i] = x[i] * scale


@pytest.mark.parametrize(
    ("left", "right"),
    [((), ()), ((0,), (0,)), ((5, 1), (3,)), ((2, 3), ()), ((1, 1), (2, 3)), ((301, 7), (301, 1))],
)
def test_rows_broadcast(ns, left, right):
    schema = "(Float<*#b n> x, Float<*#b n> y, Float<> scale) -> (Float<*b>, Float<*b n>)"
    x, y = np.asarray(normal(*left, 33)), np.asarray(normal(*right, 33, seed=1))
    expected = (x * y).sum(-1), np.broadcast_to(x * 3, (x * y).shape)
    assert_close(operator(ns, schema, project)(x, y, 3.0), expected)


def test_elementwise(ns):
    @jd.numba_kernel(per_row=True)
    def kernel(x, y, out):
        out[()] = max(x, y)

    schema = "(Float<*#b> x, Float<*#b> y) -> Float<*b>"
    op = operator(ns, schema, kernel, jd.traits.Elementwise)
    x, y = normal(200, 101), normal(101, seed=1)
    assert_close(op(x, y), jnp.maximum(x, y), 0)
    assert_close(op(x, x[::-1]), jnp.maximum(x, x[::-1]), 0)


def test_rows_need_the_trait(ns):
    with pytest.raises(jd.RegistrationError, match="needs the trait `Batched`"):
        operator(ns, UNARY, jd.numba_kernel(lambda x, out: None, per_row=True), None)


def column_sums_by_row(x, total):
    for i in range(len(x)):
        total[i] += x[i]


def column_sums_by_task(task, n_tasks, x, total):
    for row in range(task, len(x), n_tasks):
        for i in range(x.shape[1]):
            total[i] += x[row, i]


def sum_of_a_column(column, n_columns, x, total):
    for row in range(len(x)):
        total[column] += x[row, column]


@pytest.mark.parametrize("rows", [0, 1, 5000])
@pytest.mark.parametrize(
    "kernel",
    [
        jd.numba_kernel(column_sums_by_row, per_row=True, zeroed=False),
        jd.numba_kernel(column_sums_by_task, tasks=lambda x: min(x.shape[0], 7)),
        jd.numba_kernel(sum_of_a_column, tasks=lambda x: x.shape[1], copies=False),
    ],
)
def test_summed_results(ns, kernel, rows):
    trait = jd.traits.Batched(summed=("total",))
    op = operator(ns, "(Int<*b n> x) -> (Int<n> total)", kernel, trait)
    x = np.arange(rows * 16, dtype=np.int32).reshape(rows, 16)
    assert_close(op(x), x.sum(0, dtype=np.int32), 0)


@pytest.mark.parametrize("batch, scales", [((), ()), ((2, 3), (2, 3)), ((2, 3), (3,))])
def test_a_flat_batch_has_one_axis(ns, batch, scales):
    @jd.numba_kernel(tasks=lambda x, scale, shift: x.shape[0], flat_batch=True)
    def kernel(row, rows, x, scale, shift, out, total):
        for i in range(x.shape[1]):
            out[row, i] = x[row, i] * scale[row] + shift[i]
            total[i] = x[row, i]

    schema = "(Int<*b n> x, Int<*#b> scale, Int<n> shift) -> (Int<*b n> out, Int<n> total)"
    op = operator(ns, schema, kernel, jd.traits.Batched(summed=("total",)))
    rng = np.random.default_rng(0)
    x, scale, shift = (rng.integers(0, 9, shape, np.int32) for shape in ((*batch, 4), scales, 4))
    out, total = op(x, scale, shift)
    np.testing.assert_array_equal(out, x * scale[..., None] + shift, strict=True)
    np.testing.assert_array_equal(total, x.reshape(-1, 4).sum(0))


@pytest.mark.parametrize("count", [0, 1, 3, 5000])
def test_each_task_runs_once(ns, count):
    @jd.numba_kernel(tasks=lambda n: n)
    def kernel(task, n_tasks, n, out):
        out[task] += n_tasks + task

    op = operator(ns, "(int n) -> Int32<n>", kernel, None)
    assert op(count).tolist() == list(range(count, 2 * count))


def test_slow_rows_run_on_other_threads_without_the_gil(ns):
    current = ctypes.CFUNCTYPE(ctypes.c_int64)(("pthread_self", ctypes.CDLL(None)))
    pause = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(("usleep", ctypes.CDLL(None)))
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))

    @jd.numba_kernel(per_row=True)
    def kernel(microseconds, thread, gil):
        pause(microseconds)
        thread[()], gil[()] = current() % 1000003, holds_gil()

    op = operator(ns, "(Int<*b> microseconds) -> (Int<*b>, Int<*b>)", kernel)
    runs = [op(np.full(16, 5000, np.int32)) for _ in range(5)]
    assert max(len(set(threads.tolist())) for threads, _ in runs[1:]) > 1
    assert not any(gil.any() for _, gil in runs)


@pytest.mark.parametrize("rows", [1, 4000])
def test_an_exception_reaches_the_caller(ns, rows):
    @jd.numba_kernel(per_row=True)
    def kernel(x, out):
        if x[0] < 0:
            raise ValueError("negative", x[0], len(x))
        if x[0] == 0:
            raise ZeroDivisionError("naught")
        out[int(x[0])] = 1

    op, ones = operator(ns, UNARY, kernel), jnp.ones((rows, 8))
    label = f"{ns}::f: the Numba kernel `mine` raised "
    for x, text in [
        (-2 * ones, "ValueError: negative, -2.0, 8"),
        (ones.at[-1].set(0), "ZeroDivisionError: naught"),
        (8 * ones, "IndexError: index is out of bounds"),
    ]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=label + text):
            op(x).block_until_ready()
    assert op(ones).sum() == rows


def test_a_kernel_that_raises_frees_its_arrays_and_containers(ns):
    @jd.numba_helper
    def fail(scratch):
        raise ValueError(len(np.empty(3 * len(scratch))))

    def kernel(x, out):
        scratch = np.empty(1 << 20)
        scratch[0] = scratch[1] = x[0] + np.empty(1).ctypes.data % 32
        arrays, numbers, table = [scratch, np.empty(1 << 20)], [0], {0: np.empty(1 << 20)}
        for i in range(1, 1 << 18):
            numbers.append(i)
        table[1] = arrays.pop()
        if scratch[1] < 0:
            fail(scratch)
        out[0] = arrays[0][0] * len(table) + numbers[-1] + len(set(numbers))

    def allocated():
        usage = mallinfo()
        return usage.sizes[4] + usage.sizes[7]  # In maps of their own, and in the heap.

    class Usage(ctypes.Structure):
        _fields_ = (("sizes", ctypes.c_size_t * 10),)

    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc")
    mallinfo.restype = Usage
    op = operator(ns, UNARY, jd.numba_kernel(kernel))
    assert op(np.ones(1, np.float32)) == 1 + (1 << 19)
    before = allocated()
    for _ in range(10):
        with pytest.raises(jax.errors.JaxRuntimeError, match="3145728"):
            op(-np.ones(1, np.float32)).block_until_ready()
    assert allocated() - before < 8 << 20


def test_rows_that_allocate_arrays_of_changing_sizes(ns):
    @jd.numba_kernel(per_row=True)
    def kernel(n, out):
        first, second = np.full(n, 1), np.full(3 * n % 50, 2)
        first = np.full(2 * n, first.sum())
        out[()] = first.sum() + second.sum()

    n = np.random.default_rng(0).choice([0, 1, 7, 300, 5000], 200).astype(np.int32)
    op = operator(ns, "(Int<*b> n) -> Int<*b>", kernel)
    np.testing.assert_array_equal(op(n), 2 * n * n + 2 * (3 * n % 50))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, jd.interpret])
def test_long_lists(ns, mode):
    @jd.numba_kernel(per_row=True)
    def kernel(xs, weights, total, scaled):
        for i, x in enumerate(xs):
            total[0] += x[0]
            scaled[i][0] += x[0] * weights[i]

    schema = "(Int<*b n>[] xs, int[] weights) -> (Int<*b n>, Int<*b n>[])"
    op = operator(ns, schema, kernel)
    op.register_shape_rule(lambda xs, weights: (xs[0], xs))
    xs = [np.full((2, 1), i, np.int32) + np.int32([[0], [1]]) for i in range(300)]
    with mode():
        total, scaled = op(xs, list(range(5, 305)))
    np.testing.assert_array_equal(total, sum(xs))
    np.testing.assert_array_equal(scaled, [x * (i + 5) for i, x in enumerate(xs)])


def test_a_long_list_of_unlike_tensors_is_refused(ns):
    op = operator(ns, "(Tensor[] xs) -> Float32<>", jd.numba_kernel(lambda xs, out: None), None)
    with pytest.raises(jd.KernelNotFoundError, match="301 separate values"):
        op([np.ones(1, np.float32), np.ones(1, np.int32)] * 150)


def test_a_profile_names_the_operator_and_the_kernel(ns):
    schema = "(Float<*#b n> x, Float<*#b n> y, Float<> scale) -> (Float<*b>, Float<*b n>)"
    program = jax.jit(operator(ns, schema, project)).lower(X, X, 3.0).compile()
    assert re.search(rf"%{ns}.f.mine\S* = .* custom-call", program.as_text())


def test_division_by_zero_is_as_in_jax(ns):
    def kernel(x, out):
        out[0] = 1 / x[0]

    assert operator(ns, UNARY, jd.numba_kernel(kernel))(jnp.zeros(1)) == np.inf


def test_bounds_checks_can_be_turned_off_for_helpers_too(ns):
    @jd.numba_helper
    def next_row(x):
        return x[0, 2]

    def kernel(x, out):
        out[0, 0] = next_row(x)

    x = normal(2, 2)
    op = operator(ns, UNARY, jd.numba_kernel(kernel, boundscheck=False))
    assert op(x)[0, 0] == x[1, 0]
    op.register_kernel("cpu", name="mine")(jd.numba_kernel(kernel))
    with pytest.raises(jax.errors.JaxRuntimeError, match="IndexError"):
        op(x).block_until_ready()


def assign_nonsense(x, out):
    out[0] = x.no_such_attribute


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (assign_nonsense, r"(?s)does not compile for \(readonly array.*no_such_attribute"),
        (lambda x, out: x[0], "returns float32, but a Numba kernel returns nothing"),
        ("no.such_module:kernel", "can't load the kernel 'no.such_module:kernel'"),
        ("textwrap:dedent", r"\(x, out\), but `dedent` takes \(text\)"),
    ],
)
def test_a_kernel_that_does_not_compile(ns, fn, text):
    with pytest.raises(jd.RegistrationError, match=text):
        operator(ns, UNARY, jd.numba_kernel(fn))(X)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: jd.numba_kernel(lambda x: None), r"then each output, \(x, out\)"),
        (lambda: jd.numba_kernel(lambda x, out: None, tasks=len), r"\(task, n_tasks, x, out\)"),
        (lambda: jd.numba_kernel(np.sin), "takes a plain function"),
        (lambda: jd.numba_kernel(per_row=True, tasks=len), "not both"),
        (lambda: jd.numba_kernel(tasks=4), "must be a function"),
    ],
)
def test_mistakes_found_at_registration(ns, make, text):
    with pytest.raises(jd.RegistrationError, match=text):
        operator(ns, UNARY, make())


def test_dtypes_limit_a_kernel(ns):
    op = operator(ns, UNARY, jd.numba_kernel(lambda x, out: None, dtypes=["float64"]))
    with pytest.raises(jd.KernelNotFoundError, match="it takes float64, not float32"):
        op(X)


def test_an_njit_function_with_prange(ns):
    @numba.njit(parallel=True)
    def kernel(x, out):
        for i in numba.prange(len(x)):
            out[i] = -x[i]

    assert_close(operator(ns, UNARY, jd.numba_kernel(kernel))(X), -X)


def test_helpers_that_numbas_own_code_calls_and_generators(ns):
    @jd.numba_helper
    def negated(v):
        return -v

    @jd.numba_helper
    def doubled(values):
        for value in values:
            yield 2 * value

    def kernel(x, out):
        for i, value in enumerate(doubled(list(map(negated, x)))):
            out[i] = value

    assert_close(operator(ns, UNARY, jd.numba_kernel(kernel))(X), -2 * X)


def test_a_recursive_helper(ns):
    @jd.numba_helper
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    def kernel(n, out):
        out[()] = factorial(n)

    assert operator(ns, "(int n) -> Int32<>", jd.numba_kernel(kernel), None)(5) == 120


@pytest.mark.parametrize("mark", [numba.njit, numba.extending.register_jitable, jd.numba_helper])
def test_a_helper_redefined_under_one_that_is_compiled(ns, mark):
    """As when a notebook's cell runs again. Numba alone would keep the first `inner`."""
    helpers = types.ModuleType("helpers")
    vars(helpers)["mark"] = mark
    exec("@mark\ndef outer(v): return inner(v) + 1", vars(helpers))

    def kernel(x, out):
        out[0] = helpers.outer(x[0])

    op = jd.define(f"{ns}::f{UNARY}")
    for factor in (2, 3):
        exec(f"@mark\ndef inner(v): return v * {factor}", vars(helpers))
        helpers.outer(np.float32(1))
        op.register_kernel("cpu")(jd.numba_kernel(kernel))
        assert op(jnp.ones(1)) == factor + 1


def test_a_large_global_array(ns):
    table = np.arange(300_000, dtype=np.float32)

    def kernel(x, out):
        out[0] = table[int(x[0])]

    assert operator(ns, UNARY, jd.numba_kernel(kernel))(jnp.full(1, 299_999.0)) == 299_999


def test_rows_with_a_symbolic_batch(ns):
    schema = "(Float<*#b n> x, Float<*#b n> y, Float<> scale) -> (Float<*b>, Float<*b n>)"
    fn = jax.jit(operator(ns, schema, project))
    shapes = jax.export.symbolic_shape("a, b")
    specs = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(*shapes, 4), (shapes[1], 4), ()]]
    with pytest.raises(ValueError, match="jdispatch_numba") as refused:
        jax.export.export(fn)(*specs)
    target = re.search(r"jdispatch_numba\w+", str(refused.value))[0]
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target)]
    x, y = normal(5, 3, 4), normal(3, 4, seed=1)
    result = jax.export.export(fn, disabled_checks=allowed)(*specs).call(x, y, jnp.float32(2))
    assert_close(result, ((x * y).sum(-1), 2 * x))
