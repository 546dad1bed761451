"""Numba kernels run as Python."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

numba = pytest.importorskip("numba")
X = np.arange(6, dtype=np.int32).reshape(2, 3)


def operator(ns, schema, kernel, *traits):
    return jd.op(f"{ns}::f{schema}", traits=traits)(kernel)


def test_rows_with_broadcasting_and_a_summed_result(ns):
    @jd.numba_kernel(per_row=True)
    def kernel(x, scale, shift, out, total):
        assert isinstance(x, np.ndarray) and not x.flags.writeable
        out += x * scale + shift
        total += x

    schema = "(Int<*#b n> x, Int<*#b> scale, int shift) -> (Int<*b n> out, Int<n> total)"
    op = operator(ns, schema, kernel, jd.traits.Batched(summed=("total",)))
    scale = np.int32([[1], [2], [3]])
    with jd.interpret():
        out, total = op(X, scale, 7)
    np.testing.assert_array_equal(out, X * scale[..., None] + 7)
    np.testing.assert_array_equal(total, 3 * X.sum(0))


def test_tasks_a_factory_and_every_kind_of_helper(ns):
    calls = []

    @jd.numba_helper
    def inner(v):
        calls.append(v)
        return v + 1

    outer = numba.njit(lambda v: inner(v) * 2)

    @jd.numba_kernel(tasks=lambda x, mode: 2, specialize=lambda x, mode: (x.shape[1],))
    def factory(width):
        def kernel(task, n_tasks, x, mode, out):
            out[task] = outer(x[task, width - 1]) * n_tasks * (mode == "on")

        return kernel

    op = operator(ns, "(Int<m n> x, str mode) -> Int<m>", factory)
    with jd.interpret():
        assert op(X, "on").tolist() == [12, 24]
    assert calls == [2, 5]


def test_it_holds_for_jitted_functions_and_inside_them_and_ends(ns):
    def kernel(x, out):
        out[0] = isinstance(x[0] * 0.5, np.float32)  # Numba widens this product; NumPy does not.

    op, x = operator(ns, "(Float<n> x) -> Float<n>", jd.numba_kernel(kernel)), jnp.ones(1)
    jitted = jax.jit(op)
    assert jitted(x) == op(x) == 0
    with jd.interpret():
        assert jitted(x) == op(x) == 1
    assert jax.jit(jd.interpret()(op))(x) == 1
    assert jitted(x) == op(x) == 0


def test_a_breakpoint_sees_the_frame_and_an_index_error_shows_its_line(ns, monkeypatch):
    seen = {}
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.update(sys._getframe(1).f_locals))

    def kernel(x, out):
        breakpoint()
        out[0, 0] = x[0, 3]

    op = operator(ns, "(Int<m n> x) -> Int<m n>", jd.numba_kernel(kernel, boundscheck=False))
    text = r'(?s)raised IndexError: index 3.*test_interpret.py", line \d+.*out\[0, 0\] = x\[0, 3\]'
    with jd.interpret(), pytest.raises(jax.errors.JaxRuntimeError, match=text):
        op(X).block_until_ready()
    np.testing.assert_array_equal(seen["x"], X)


def test_with_numba_disabled_shipped_kernels_are_passed_over(ns, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    calls = []
    op = operator(ns, "(Int<m n> x) -> Int<m n>", jd.numba_kernel(lambda x, out: calls.append(1)))
    op(X).block_until_ready()
    assert calls == [1]
    [call] = jd.explain(jd.ops.nn.rms_norm, jnp.ones((64, 601)), jnp.ones(601)).calls
    assert call.kernel == "default"
    assert any("NUMBA_DISABLE_JIT" in reason for reason in call.rejected.values())
