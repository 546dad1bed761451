"""Kernels written with `math` and NumPy alone: their loops are vectorized, and still right."""

import math
import re

import jax
import numpy as np
import pytest
import scipy.special

import jdispatch as jd
from jdispatch import simd

numba = pytest.importorskip("numba")

from jdispatch.foreign.llvm.loader import MachineCode  # noqa: E402
from jdispatch.foreign.numba.fusion import Pipeline  # noqa: E402


@pytest.fixture
def compiled_modules(monkeypatch, tmp_path):
    """The optimized LLVM code of each kernel that the test compiles."""
    monkeypatch.setenv("JDISPATCH_CACHE_DIR", str(tmp_path))
    texts, emit = [], MachineCode.of
    monkeypatch.setattr(MachineCode, "of", lambda module: texts.append(str(module)) or emit(module))
    return texts


def with_math(x, out):
    for i in range(x.size):
        a = x[i]
        small = math.exp(-a), math.log(a), math.log1p(a), math.expm1(-a), math.tanh(a), math.erf(a)
        out[i] = small[0] + small[1] + small[2] + small[3] + small[4] + small[5]
        out[i] += math.sin(a) + math.cos(a) + math.pow(a, -a) + math.atan2(a, -a * a)


def with_numpy(x, out):
    out[:] = np.exp(-x) + np.log(x) + np.log1p(x) + np.expm1(-x) + np.tanh(x) + np.sin(x)
    out[:] = out + np.cos(x) + x**-x + np.arctan2(x, -x * x)
    for i in range(x.size):
        out[i] += simd.erf(x[i])


def with_vectors(xs, out):
    for i in range(0, xs.size, 8):
        x = simd.load_first(xs, i, xs.size - i, 1, 8)
        total = simd.exp(-x) + simd.log(x) + simd.log1p(x) + simd.expm1(-x) + simd.tanh(x)
        total += simd.erf(x) + simd.sin(x) + simd.cos(x) + simd.atan2(x, -x * x)
        simd.store_first(out, i, xs.size - i, total + (x**-x + simd.pow(x, -x)) / 2)


@pytest.mark.parametrize(
    ("kernel", "dtype", "fastmath"),
    [
        (with_math, np.float32, False),
        (with_math, np.float64, True),
        (with_numpy, np.float32, False),
        (with_vectors, np.float32, True),
    ],
)
def test_math_is_inlined_and_vectorized(ns, compiled_modules, kernel, dtype, fastmath):
    op = jd.op(f"{ns}::f(Float<n> x) -> Float<n>")(lambda x: x)
    op.register_kernel("cpu")(jd.numba_kernel(kernel, fastmath=fastmath))
    x = np.geomspace(1e-3, 1e12, 203).astype(dtype)
    wide, out = x.astype(np.float64), np.empty(x.size)
    with np.errstate(all="ignore"):
        with_numpy(wide, out)
    np.testing.assert_allclose(simd.erf(wide[:16]), scipy.special.erf(wide[:16]))
    with jax.enable_x64(True):
        np.testing.assert_allclose(op(x), out, rtol=0, atol=150 * np.finfo(dtype).eps)
    [code] = compiled_modules
    assert not re.findall(r"declare .*@\S*(?:exp|log|tan|sin|cos|erf|pow)(?!er)", code)
    is_worthwhile = dtype is np.float32 or simd.register_bytes() > 16
    assert re.search(r"call .*<\d+ x \w+> @llvm\.fmuladd", code) or not is_worthwhile


def test_a_constant_base(ns):
    op = jd.op(f"{ns}::f(Float<n> x) -> Float<n>")(lambda x: x)

    @op.register_kernel("cpu")
    @jd.numba_kernel
    def _(x, out):
        for i in range(x.size):
            out[i] = np.float32(2) ** x[i]

    x = np.arange(-100, 100, dtype=np.float32)
    np.testing.assert_array_equal(op(x), np.exp2(x))


def fused(function):
    return numba.njit(function, pipeline_class=Pipeline, error_model="numpy")


def assignments(a, row, column, counts):
    a[0] = row * 2 + 1
    a[1, ::2] = -(row[::2] ** 2)
    a[2:] = a[2:] / column[2:] + row
    a[:, 0] = 7
    a[3, 1:] = a[3, :-1] + a[3, 1:]  # The value overlaps the slice.
    a[2, :] = a[2, ::-1]
    a[1:3] = a[:2] * a[0, 2:3]
    a[4] = row[:1]
    counts[...] = (a > 3) & (column < 2.5)
    return a * row - column


def test_assignments_match_numpy():
    def run(function):
        a, counts = np.arange(35.0).reshape(5, 7), np.zeros((5, 7), np.int32)
        return function(a, np.linspace(1, 2, 7), np.arange(1.0, 6)[:, None], counts), a, counts

    for actual, expected in zip(run(fused(assignments)), run(assignments)):
        np.testing.assert_allclose(actual, expected, rtol=1e-14)


def test_an_expression_is_not_moved_past_a_write():
    @numba.njit
    def cleared(x):
        x[:] = 0
        return 1

    def kernel(x, out):
        out[cleared(x)] = x + 1

    out = np.zeros((2, 3))
    fused(kernel)(np.ones(3), out)
    np.testing.assert_array_equal(out[1], 2)


def test_shapes_that_do_not_fit():
    @fused
    def kernel(out, x, y):
        out[:] = x + y
        return np.max(out)

    for sizes, text in {(3, 3, 2): "broadcast", (2, 3, 3): "not fit", (0, 1, 1): "empty"}.items():
        with pytest.raises(ValueError, match=text):
            kernel(*map(np.ones, sizes))


def reductions(x, w):
    return np.sum(x * w), (x + 1).mean(), np.var(x), x.std(), np.max(x - w), x[:, ::3].min()


@pytest.mark.parametrize("shape", [(1, 1), (3, 2500), (1, 1 << 21)])
def test_reductions_keep_their_digits(shape):
    compiled = vars(reductions).setdefault("compiled", fused(reductions))
    x = np.random.default_rng(0).normal(100, 1, shape).astype(np.float32)
    for w in (x[:1] / 100, x[:, :1] / 100):
        exact = reductions(x.astype(np.float64), w.astype(np.float64))
        np.testing.assert_allclose(compiled(x, w), exact, rtol=2e-6)
    x[0, 0] = np.nan
    assert np.isnan(compiled(x, w)).all()
