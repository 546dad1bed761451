"""Each function of `jdispatch.simd` against NumPy, compiled and as plain Python."""

import functools
import pathlib
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd
from jdispatch import simd

numba = pytest.importorskip("numba")

INTEGERS = [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float32, np.float64]


@functools.cache
def compiled(function):
    return numba.njit(boundscheck=True, no_cfunc_wrapper=True)(function)


@pytest.fixture(params=["compiled", "python"])
def form(request):
    return compiled if request.param == "compiled" else lambda function: function


def pairs(dtype):
    """Every pair of 16 awkward values."""
    if dtype in FLOATS:
        values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e30, 0.5, -2.5, 1, -1, 2, 3, -7, 7, 64, 9]
    else:
        info = np.iinfo(dtype)
        values = [info.min, info.max, info.max // 2 + 1, info.bits, info.bits - 1]
        values += list(np.array([0, 1, -1, 2, -2, 3, 7, -7, 100, -100, 5]).astype(dtype))
    values = np.array(values, dtype)
    return np.repeat(values, 16), np.tile(values, 16)


def assert_same(actual, expected):
    for row, (got, want) in enumerate(zip(actual, expected, strict=True)):
        want = np.asarray(want).astype(got.dtype)
        np.testing.assert_array_equal(got, want, err_msg=f"row {row}")
        signs = (np.signbit(x[x == x]) for x in (got, want))
        np.testing.assert_array_equal(*signs, err_msg=f"signs in row {row}")


def applied(form, kernel, rows, *inputs):
    out = np.zeros((rows, inputs[0].size), inputs[0].dtype)
    form(kernel)(*inputs, out)
    return out


def arithmetic(xs, ys, out):
    for i in range(0, xs.size, 8):
        x, y = simd.load(xs, i, 8), simd.load(ys, i, 8)
        alias = x
        alias -= y
        numbers = (
            x + y, alias, x * y, x // y, x % y, -x, simd.absolute(x), 3 - x, simd.fma(x, 2, y),
            simd.maximum(x, y), simd.minimum(x, y), simd.where(x < y, x, 5),
        )  # fmt: skip
        for row, vector in enumerate(numbers):
            simd.store(out, row * xs.size + i, vector)
        masks = (
            x < y,
            x <= y,
            x > y,
            x >= y,
            x == y,
            x != y,
            ~(x < 3) & (y > 1) | (x == 1) ^ (y < x),
        )
        for row, mask in enumerate(masks):
            simd.store(out, (len(numbers) + row) * xs.size + i, simd.convert(mask, out))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_arithmetic_and_comparisons(form, dtype):
    x, y = pairs(dtype)
    with np.errstate(all="ignore"):
        expected = [
            x + y, x - y, x * y, x // y, x % y, -x, abs(x), 3 - x, x * 2 + y,
            np.where((x == 0) & (y == 0), x + y, np.maximum(x, y)),
            np.where((x == 0) & (y == 0), -(-x - y), np.minimum(x, y)), np.where(x < y, x, 5),
            x < y, x <= y, x > y, x >= y, x == y, x != y, ~(x < 3) & (y > 1) | (x == 1) ^ (y < x),
        ]  # fmt: skip
    assert_same(applied(form, arithmetic, len(expected), x, y), expected)


def bitwise(xs, ys, out):
    for i in range(0, xs.size, simd.lanes(xs)):
        x, y = simd.load(xs, i), simd.load(ys, i)
        for row, vector in enumerate((x & y, x | y, x ^ y, ~x, x << y, x >> y, x >> 1)):
            simd.store(out, row * xs.size + i, vector)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint64])
def test_bitwise_operators(form, dtype):
    x, y = pairs(dtype)
    expected = [x & y, x | y, x ^ y, ~x, x << y, x >> y, x >> 1]
    assert_same(applied(form, bitwise, len(expected), x, y), expected)


def rounding(xs, ys, out):
    for i in range(0, xs.size, 4):
        x, y = simd.load(xs, i, 4), simd.load(ys, i, 4)
        vectors = (
            x / y, x**2, simd.sqrt(x), simd.floor(x), simd.ceil(x), simd.rint(x),
            simd.copysign(y, -1),
            simd.convert(simd.convert(x, np.int16), x), simd.convert(simd.convert(x, np.uint8), x),
            simd.bitcast(simd.as_bits(x) & simd.highest(simd.integer_dtype(x)), x),
            simd.splat(x, simd.lowest(x)),
        )  # fmt: skip
        for row, vector in enumerate(vectors):
            simd.store(out, row * xs.size + i, vector)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_and_conversion(form, dtype):
    x, y = pairs(dtype)
    with np.errstate(all="ignore"):
        expected = [
            x / y, x * x, np.sqrt(x), np.floor(x), np.ceil(x), np.rint(x), -abs(y),
            jnp.asarray(x).astype(np.int16), jnp.asarray(x).astype(np.uint8), abs(x),
            np.full_like(x, -np.inf),
        ]  # fmt: skip
    assert_same(applied(form, rounding, len(expected), x, y), expected)


def across(xs, out):
    x, y = simd.load(xs, 0), simd.load(xs, simd.lanes(xs))
    vectors = (
        simd.running_sum(x), simd.reverse_lanes(x), simd.shift_lanes(x, 1, 9),
        simd.shift_lanes(x, 2, y), simd.shift_lanes(x, -2, y), simd.lane_numbers(x),
        simd.gather(xs, simd.lane_numbers(np.int32, simd.lanes(x)) * 2),
    )  # fmt: skip
    for row, vector in enumerate(vectors):
        simd.store(out, row * out.shape[1], vector)
    big = x > 40
    return (
        simd.sum_lanes(x), simd.max_lane(x), simd.min_lane(x), x[1], x[-1],
        simd.shuffle(x, y, (1, simd.lanes(x)))[1], simd.count_lanes(big), simd.mask_bits(big),
        simd.any_lane(big), simd.all_lanes(big), simd.all_lanes(x == x), simd.any_lane(x != x),
        simd.leading_zeros(out.shape[0]), simd.trailing_zeros(8 * out.shape[0]),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32, np.float64])
def test_across_lanes(form, dtype):
    n = simd.lanes(dtype)
    xs = np.random.default_rng(0).integers(-100, 100, 2 * n).astype(dtype)
    (x, y), out = xs.reshape(2, n), np.zeros((7, n), dtype)
    bits = np.uint64(sum(1 << lane for lane in range(n) if x[lane] > 40)).astype(np.int64)
    assert form(across)(xs, out) == (
        x.sum(dtype=dtype), x.max(), x.min(), x[1], x[-1], y[0], (x > 40).sum(), bits,
        True, False, True, False, 61, 3,
    )  # fmt: skip
    shifted = np.r_[9, x[:-1]], np.r_[y[-2:], x[:-2]], np.r_[x[2:], y[:2]]
    assert_same(out, [x.cumsum(dtype=dtype), x[::-1], *shifted, np.arange(n), xs[::2]])
    if dtype in FLOATS:
        xs[3] = np.nan
        assert np.isnan(form(across)(xs, out)[:3]).all()


def parts(xs, position, count, out):
    n = simd.lanes(xs)
    simd.prefetch(xs, -1000)
    simd.store(out, 0, simd.load_first(xs, position, count, 1))
    simd.store(out, n, simd.load_masked(xs, position, simd.first_lanes(xs, count)))
    x, odd = simd.load(xs, 0), simd.lane_numbers(np.int32, n) % 2 == 1
    simd.store_first(out, 2 * n, count, x)
    simd.store_masked(out, 3 * n, x, odd)
    return simd.store_selected(out, 4 * n, x, simd.convert(x, np.bool_))


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.float32, np.int64])
def test_parts_of_vectors(form, dtype):
    n = simd.lanes(dtype)
    xs = (np.arange(1, n + 1) * (np.random.default_rng(1).random(n) < 0.6)).astype(dtype)
    for position, count in [(0, n + 5), (n - 3, 3), (n + 100, 0), (0, -2)]:
        out = np.zeros((5, n), dtype)
        assert form(parts)(xs, position, count, out) == np.count_nonzero(xs)
        is_first, moved = np.arange(n) < count, np.roll(xs, -position)
        expected = np.where(is_first, moved, 1), moved * is_first, xs * is_first
        assert_same(out[:4], [*expected, xs * (np.arange(n) % 2)])
        assert_same([out[4, : np.count_nonzero(xs)]], [xs[xs != 0]])
    for position, count in [(n - 3, 4), (-1, 1), (1, n), (2**63 - 1, 2)]:
        with pytest.raises(IndexError, match="outside"):
            form(parts)(xs, position, count, out)
    with pytest.raises(IndexError, match="outside"):
        form(parts)(xs, 0, 1, out.reshape(-1)[:-1])


def sorting(xs):
    simd.sort_vectors(xs, 0, 1)
    n = simd.lanes(xs)
    simd.sort_vectors(xs, n, 1)
    simd.store(xs, n, simd.reverse_lanes(simd.load(xs, n)))
    simd.merge_vectors(xs, 0, 2)
    simd.add_atomically(xs, 2 * n, 5)


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_sorting_networks(form, dtype):
    xs = np.frombuffer(np.random.default_rng(0).bytes(128), dtype)
    out = np.append(xs, dtype(1))
    form(sorting)(out)
    assert_same([out], [np.append(np.sort(xs), dtype(6))])


def transposing(x, out):
    scratch = simd.aligned_empty(x.size + simd.LANES, out)
    simd.transpose((scratch, 0, x.shape[0]), (x, 0, x.shape[1]), x.shape[0], x.shape[1])
    streams = x.size % simd.LANES == 0 and simd.should_stream(out, 1 << 30)
    for i in range(0, x.size, simd.LANES):
        simd.stream(scratch, i, simd.load(scratch, i))
        simd.write(out, i, x.size - i, simd.load(scratch, i), streams)


@pytest.mark.parametrize("dtype", [np.float32, np.bool_])
def test_helpers_in_a_kernel(ns, dtype):
    op = jd.op(f"{ns}::transposed(Tensor<m n> x) -> Float32<n m>")(lambda x: x.T.astype("float32"))
    op.register_kernel("cpu")(jd.numba_kernel(transposing))
    for shape in [(3, 50), (37, 21), (32, 16)]:
        x = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
        out = np.empty(shape[::-1], np.float32)
        transposing(x, out)
        assert_same([np.asarray(op(x)), out], [x.T, x.T])


def test_tasks_share_all_the_work():
    counts = [simd.task_count(grains * simd.GRAIN, 100) for grains in (0, 1, 3, 7, 8, 1000)]
    assert counts == [1, 1, 2, 4, 8, simd.MAX_TASKS]
    assert [simd.task_count(10**9, pieces) for pieces in (0, 5)] == [1, 5]
    assert [simd.share(task, 3, 7) for task in range(3)] == [(0, 2), (2, 4), (4, 7)]


def test_the_manual_lists_every_name():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "simd.md").read_text("utf-8")
    assert set(simd.__all__) <= set(re.findall(r"[`=](\w+)", page.partition("## Reference")[2]))


MISTAKES = {
    "does not take vectors of int32": lambda i, f: simd.load(i, 0) / 2,
    "can't put a float64 in a vector of int32": lambda i, f: simd.load(i, 0) * 0.5,
    "one dtype and width": lambda i, f: simd.load(i, 0) + simd.load(f, 0),
    "can't store a vector of float32": lambda i, f: simd.store(i, 0, simd.load(f, 0)),
    "C-contiguous": lambda i, f: simd.load(f[::2], 0),
    "power of two": lambda i, f: simd.load(f, 0, 12),
    "`exp` does not take vectors of int32": lambda i, f: simd.exp(simd.load(i, 0)),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_mistakes_are_named(form, text):
    with pytest.raises((TypeError, numba.TypingError), match=text):
        form(MISTAKES[text])(np.zeros(64, np.int32), np.zeros(64, np.float32))


FIRST_USE = """
import sys, numpy as np, jdispatch as jd
from jdispatch import simd

op = jd.op("demo::size(Tensor x) -> Tensor")(lambda x: x)

@op.register_kernel("cpu")
@jd.numba_kernel
def _(x, out):
    simd.store(out, 0, 3 - simd.exp(simd.load(x, 0)))

assert "numba" not in sys.modules
print(op(np.zeros(16, np.float32)).sum(), "numba" in sys.modules)
"""


def test_numba_is_imported_only_to_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("JDISPATCH_CACHE_DIR", str(tmp_path))
    runs = [subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True) for _ in range(2)]
    assert runs == ["32.0 True\n", "32.0 False\n"]
