"""The errors of the elementary functions, in ulps, against wider arithmetic."""

import ctypes
import functools
import math

import numpy as np
import pytest

llvm, ir = pytest.importorskip("llvmlite.binding"), pytest.importorskip("llvmlite.ir")

from jdispatch.foreign.llvm import cpu  # noqa: E402
from jdispatch.foreign.llvm import math as llvm_math  # noqa: E402
from jdispatch.foreign.llvm.loader import target_machine  # noqa: E402

# As docs/simd.md states them.
ULPS = {
    "exp": 1.5, "log": 1.5, "log1p": 1.5, "expm1": 2.5, "tanh": 3,
    "sin": 3, "cos": 3, "erf": 3, "pow": 1.5, "atan2": 2.5,
}  # fmt: skip
DTYPES = [np.float32, np.float64]
COUNT = 1 << 15


def arity(name):
    return 2 if name in ("pow", "atan2") else 1


def define_loop(module, name, kind):
    word = ir.IntType(64)
    signature = ir.FunctionType(ir.VoidType(), [word, *[kind.as_pointer()] * (1 + arity(name))])
    function = ir.Function(module, signature, f"loop_{name}")
    count, out, *inputs = function.args
    out.add_attribute("noalias")
    entry, body, end = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    builder = ir.IRBuilder(body)
    index = builder.phi(word)
    operands = [builder.load(builder.gep(x, [index]), align=4) for x in inputs]
    builder.store(getattr(llvm_math, name)(builder, *operands), builder.gep(out, [index]), align=4)
    after = builder.add(index, word(1))
    index.add_incoming(word(0), entry)
    index.add_incoming(after, body)
    builder.cbranch(builder.icmp_signed("<", after, count), body, end)
    ir.IRBuilder(end).ret_void()


@functools.cache
def compiled(dtype, width):
    """An engine with a loop for each function, and the optimized module."""
    lane = ir.FloatType() if dtype is np.float32 else ir.DoubleType()
    machine, source = target_machine(), ir.Module()
    source.triple, source.data_layout = llvm.get_process_triple(), str(machine.target_data)
    for name in llvm_math.__all__:
        define_loop(source, name, lane if width == 1 else ir.VectorType(lane, width))
    module = llvm.parse_assembly(str(source))
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_interleaving = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, module


def run(name, width, *inputs):
    size = inputs[0].size
    inputs = [np.resize(x, -(-size // width) * width) for x in inputs]
    out = np.empty_like(inputs[0])
    address = compiled(out.dtype.type, width)[0].get_function_address(f"loop_{name}")
    loop = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(inputs)))(address)
    loop(out.size // width, *(x.ctypes.data for x in (out, *inputs)))
    return out[:size]


def exact(name, *inputs):
    wide = [x.astype(np.longdouble) for x in inputs]
    if name != "erf":
        return getattr(np, name)(*wide)
    x = np.clip(wide[0], -6.5, 6.5)
    total = term = x / np.sqrt(np.arctan(np.longdouble(1)))
    for k in range(1, 140):
        term = term * 2 * x * x / (2 * k + 1)
        total = total + term
    return total * np.exp(-x * x)


def samples(name, dtype):
    """Every size of number, the ranges where the function varies, and its hard places."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def any_size(low=info.minexp, high=info.maxexp):
        return rng.choice([-1, 1], COUNT) * 2 ** rng.uniform(low, high, COUNT)

    def around(size):
        return rng.uniform(-size, size, COUNT)

    reach = math.log(info.max)
    x = [any_size(), any_size(-30, 30), around(1), around(7), 1 + any_size(-25, 0), around(reach)]
    if name in ("sin", "cos"):
        x += [np.round(any_size(0, 30)) * (np.pi / 2), np.arange(COUNT) * (np.pi / 2)]
        # The float and the double that lie closest to a multiple of pi / 2.
        x.append([16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797])
    x = np.concatenate(x).astype(dtype)
    if name == "pow":
        y = rng.uniform(-reach, reach, x.size) / np.log(np.abs(x))
        return x, np.where(x < 0, np.round(y), y).astype(dtype)
    if name == "atan2":
        return np.tile(x, 2), np.r_[rng.permutation(x), x * rng.uniform(-3, 3, x.size)].astype(
            dtype
        )
    return (x,)


def special_values(dtype):
    info = np.finfo(dtype)
    edges = np.log(np.array([info.max, info.tiny], dtype))
    sizes = [0, 0.5, 1, 2, 2.5, 3, 1e30, np.inf, np.nan, info.max, 4 * info.tiny, *edges]
    sizes += [*np.nextafter(edges, 0), *np.nextafter(edges, 2 * edges)]
    sizes += [2.0**info.nmant + 1, 2.0**info.nmant - 1, 2.0 ** (info.nmant + 1) + 2]
    return np.array([*sizes, *np.negative(sizes)], dtype)


def worst_error(name, width, inputs):
    info = np.finfo(inputs[0].dtype)
    got, want = run(name, width, *inputs), exact(name, *inputs)
    nearest = want.astype(got.dtype)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(nearest))
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(got)]) for x in (got, nearest)))
    np.testing.assert_array_equal(np.isinf(got), np.isinf(nearest))
    counts = np.isfinite(nearest) & ~((got == 0) & (np.abs(nearest) < info.tiny))
    ulp = np.maximum(np.ldexp(np.longdouble(1), np.frexp(want)[1] - 1 - info.nmant), 2.0**-1074)
    return np.max((np.abs(got - want) / np.maximum(ulp, info.smallest_subnormal))[counts])


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ULPS)
def test_error(name, dtype, width):
    if dtype is np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("this platform has no wider float to compare with")
    with np.errstate(all="ignore"):
        specials = [x.ravel() for x in np.meshgrid(*[special_values(dtype)] * arity(name))]
        assert worst_error(name, width, specials) <= ULPS[name]
        assert worst_error(name, width, samples(name, dtype)) <= ULPS[name]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_exponential_of_a_softmax(dtype):
    info = np.finfo(dtype)
    x = np.r_[-np.geomspace(1e-9, 1, COUNT), np.linspace(np.log(info.tiny) + 0.01, 0, COUNT)]
    x = x.astype(dtype)
    error = np.abs(run("exp_nonpositive", 8, x) / exact("exp", x) - 1)
    assert (error <= (2 - x) * info.eps).all()
    edges = np.array([0, -0.0, np.log(info.tiny) - 1, info.min, -np.inf, np.nan, -np.nan], dtype)
    np.testing.assert_array_equal(run("exp_nonpositive", 8, edges), [1, 1, 0, 0, 0, np.nan, np.nan])


@pytest.mark.parametrize("dtype", DTYPES)
def test_round_values_are_exact(dtype):
    for name, *arguments, result in [
        ("exp", 0, 1), ("cos", 0, 1), ("log", 1, 0), ("tanh", 30, 1), ("erf", 7, 1),
        ("expm1", -100, -1), ("pow", 2, 10, 1024), ("pow", -3, 3, -27), ("pow", 9, 0.5, 3),
    ]:  # fmt: skip
        assert run(name, 1, *(np.array([x], dtype) for x in arguments)) == result, name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ULPS)
def test_a_loop_over_scalars_is_vectorized(name, dtype):
    if dtype is np.float64 and cpu.vector_bytes() == 16:
        pytest.skip("two lanes are not always worth it")
    assert "store <" in str(compiled(dtype, 1)[1].get_function(f"loop_{name}"))
