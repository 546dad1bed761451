"""Each elementwise operation agrees with XLA, in the corners too."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import assert_like_xla, by_xla, compiled
from jax import lax

import jdispatch as jd

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float32", "float64"]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def corners(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        sizes = [0, 1e-20, 0.3, 0.5, 1, 1.5, 2.5, 7, 200, 300.5, 2**31, 2**32, 2**63, 1e30, np.inf]
        return np.array([np.nan, *sizes, *(-float(x) for x in sizes)], dtype)
    info = np.iinfo(dtype)
    numbers = [
        0,
        1,
        2,
        7,
        info.bits - 1,
        info.bits,
        info.bits + 1,
        info.max,
        info.max - 1,
        info.min,
    ]
    return np.array(numbers + [-1, -2, -7] * (dtype.kind == "i"), dtype)


def pairs(numbers):
    return [np.array(side) for side in zip(*itertools.product(numbers, numbers))]


def every(unary, binary):
    def name(fn):
        return fn.__name__

    return lambda x, y: {name(f): f(x) for f in unary} | {name(f): f(x, y) for f in binary}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    unary = [lax.neg, jnp.abs, lax.sign, lax.bitwise_not, lax.population_count, lax.clz]
    binary = [
        lax.add, lax.sub, lax.mul, lax.div, lax.rem, jnp.floor_divide, jnp.remainder,
        lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.bitwise_and,
        lax.bitwise_or, lax.bitwise_xor, *COMPARISONS,
    ]  # fmt: skip
    assert_like_xla(every(unary, binary), *pairs(corners(dtype)))


def test_booleans():
    binary = [jnp.add, jnp.multiply, lax.bitwise_xor, *COMPARISONS]
    assert_like_xla(every([lax.bitwise_not], binary), *pairs(corners(bool)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_to_the_bit(dtype):
    unary = [
        lax.neg,
        lax.abs,
        lax.sign,
        lax.floor,
        lax.ceil,
        lax.round,
        jnp.rint,
        lax.is_finite,
        lax.sqrt,
    ]
    fn = every(unary, [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.nextafter, *COMPARISONS])
    given = pairs(corners(dtype))
    (found, _), expected = compiled(fn, *given), by_xla(fn, *given)
    for name, theirs in expected.items():
        np.testing.assert_array_equal(found[name], theirs, name)
        signs = (np.signbit(np.nan_to_num(side)) for side in (found[name], theirs))
        np.testing.assert_array_equal(*signs, name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_elementary_and_special_functions(dtype):
    unary = [
        lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.logistic, lax.sin, lax.cos, lax.tan,
        lax.rsqrt, lax.cbrt, lax.asin, lax.acos, lax.atan, lax.sinh, lax.cosh, lax.asinh, lax.acosh,
        lax.atanh, lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, lax.digamma, lax.bessel_i0e,
        jnp.log2, jnp.log10,
    ]  # fmt: skip
    fn = every(unary, [lax.pow, lax.atan2, jnp.logaddexp, jnp.hypot])
    assert_like_xla(fn, *pairs(corners(dtype)), tolerance=50 * np.finfo(dtype).eps, scale=0.05)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", *FLOATS])
def test_casts(dtype):
    targets = ["bool", *INTEGERS, *FLOATS, "complex64"]
    assert_like_xla(lambda x: {t: x.astype(t) for t in targets}, corners(dtype), tolerance=0)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(dtype):
    parts = pairs([0, 0.5, -2, np.inf, np.nan])
    numbers = np.stack(parts, -1).astype(np.finfo(dtype).dtype).view(dtype)[:, 0]
    unary = [
        lax.neg,
        lax.abs,
        lax.conj,
        lax.real,
        lax.imag,
        lax.exp,
        lax.log,
        lax.sqrt,
        lax.sin,
        jnp.angle,
    ]
    exact = every(unary, [lax.add, lax.sub, lax.mul, lax.div, lax.eq, lax.ne])

    def fn(x, y):
        found = exact(x, y) | {"constants": x[:3] * np.array([1j, np.inf, 0.1 - 2j], dtype) + 0.3j}
        return jax.tree.map(lambda z: (z.real, z.imag), found | {"table": y + numbers.repeat(25)})

    assert_like_xla(fn, *pairs(numbers), tolerance=20 * np.finfo(dtype).eps, scale=1)


def test_random_bits_are_jax_s():
    def draws(seed):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), 3), 4)
        bits = [jax.random.bits(keys[0], (5, 17), dtype) for dtype in ("uint8", "uint32", "uint64")]
        return bits, jax.random.randint(keys[1], (3,), -5, 99), jax.random.uniform(keys[2], (70,))

    assert_like_xla(jax.vmap(draws), np.arange(11, dtype=np.uint32), tolerance=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_lose_no_more_digits_than_xla_s(axis):
    x = np.random.default_rng(0).uniform(1, 1.01, (3, 2_000_003)[:: 2 * axis - 1]).astype("f")
    exact, (ours, _) = x.sum(axis, float), compiled(lambda x: x.sum(axis), x)
    allowed = max(abs(jnp.sum(x, axis) / exact - 1).max(), 2 * np.finfo("f").eps)
    assert abs(ours / exact - 1).max() <= allowed


def test_float32_logarithms_are_xla_s_bit_for_bit():
    spread = np.arange(0, 2**32, 100_003).astype(np.uint32).view(np.float32)
    x = np.concatenate([spread, np.linspace(-1, 2, 30_001, dtype="f"), np.float32([0, np.inf])])

    def fn(x):
        return jnp.log(x), jnp.log1p(x), jax.lax.erf_inv(x)

    expected = jax.jit(fn, compiler_options={"xla_backend_optimization_level": 3})(x)
    np.testing.assert_array_equal(compiled(fn, x)[0], expected)


def test_an_exact_kernel_is_passed_over_if_it_would_round_otherwise(ns):
    op = jd.op(f"{ns}::fn(Float<n> x, bool grows) -> Float<n>")(lambda x, grows: x)
    kernel = jd.compiled_kernel(lambda x, grows: jnp.exp(x) if grows else jnp.sqrt(x), exact=True)
    op.register_kernel("cpu", name="exact")(kernel)
    report = jd.explain(lambda x: (op(x, False), op(x, True)), jnp.ones(9))
    assert [call.kernel for call in report.calls] == ["exact", "default"]
