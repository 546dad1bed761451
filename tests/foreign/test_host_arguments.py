"""Every sort of argument and result reaches NumPy and Numba kernels."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal

import jdispatch as jd

NUMBA_DTYPES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "float64", "complex64", "complex128",
]  # fmt: skip
OTHER_DTYPES = ["float16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn", "int4", "uint4", "int2"]


def operator(schema, kernel, **options):
    op = jd.define(schema, **options)
    op.register_kernel("cpu")(kernel)
    return op


@pytest.fixture(params=["numpy", "numba"])
def either(request):
    """Makes a kernel of either kind from a function that fills its last parameter, `out`."""
    if request.param == "numba":
        pytest.importorskip("numba")
    return getattr(jd, f"{request.param}_kernel")


def reverse(x, out):
    for i in range(len(x)):
        out[i] = x[len(x) - 1 - i]


def reversing(ns, kernel):
    op = operator(f"{ns}::reverse(Tensor x) -> Tensor", kernel)
    op.register_shape_rule(lambda x: x)
    return op


@pytest.mark.parametrize("dtype", NUMBA_DTYPES)
def test_dtypes(ns, either, dtype):
    with jax.enable_x64():
        x = jnp.asarray(np.array([0, 1, 100, 3]).astype(dtype))
        assert_close(reversing(ns, either(reverse))(x), x[::-1], 0)


@pytest.mark.parametrize("dtype", OTHER_DTYPES)
def test_dtypes_that_only_numpy_has(ns, dtype):
    seen = []
    op = reversing(ns, jd.numpy_kernel(lambda x: seen.append(x.copy()) or x[::-1]))
    x = np.array([1, 0, 0, 1 if dtype == "uint4" else -1, 0]).astype(jnp.dtype(dtype))
    op.register_kernel("cpu", name="first", priority=1)(jd.numba_kernel(reverse))
    assert_close(op(jnp.asarray(x)), x[::-1], 0)
    assert_close(seen, [x], 0)


def test_a_dtype_that_numba_lacks_is_named(ns):
    pytest.importorskip("numba")
    with pytest.raises(jd.KernelNotFoundError, match="Numba can't hold int4"):
        reversing(ns, jd.numba_kernel(reverse))(jnp.ones(3, jnp.int4))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_goes_through_float32_if_no_kernel_takes_it(ns, dtype):
    pytest.importorskip("numba")
    op, x = reversing(ns, jd.numba_kernel(reverse)), jnp.array([1, 2.5, -3], dtype)
    assert_close(op(x), x[::-1], 0)
    assert "in float32" in str(jd.explain(op, x))
    assert "12 back; in float32" in str(jd.explain(op, x, platform="cuda"))
    op.register_kernel()(lambda x: -x)
    assert_close(op(x), -x, 0)


def test_empty_arrays(ns, either):
    assert reversing(ns, either(reverse))(jnp.ones(0)).shape == (0,)


def test_keys_arrive_as_their_data(ns, either):
    key = jax.random.key(7)
    result = reversing(ns, either(reverse))(key)
    assert result.dtype == key.dtype
    assert_close(jax.random.key_data(result), jax.random.key_data(key)[::-1], 0)


def test_attributes(ns, either):
    def fill(count, scale, negate, mode, absent, sizes, dtype, out):
        out[0], out[1], out[2], out[3] = count - 2**40, scale, negate, mode == "sum"
        out[4], out[5], out[6] = absent is None, sizes[0] * sizes[1], np.empty(1, dtype).itemsize

    schema = "int count, float scale, bool negate, str mode, int? absent, int[] sizes, *"
    op = operator(f"{ns}::f({schema}, ScalarType dtype) -> Float32<7>", either(fill))
    result = op(2**40 - 3, 0.25, True, "sum", None, [2, 3], dtype=jnp.int16)
    assert result.tolist() == [-3, 0.25, 1, 1, 1, 6, 2]
    result = op(2**40, -1.0, False, "it's", 4, [5, 7], dtype=jnp.int16)
    assert result.tolist() == [0, -1, 0, 0, 0, 35, 2]


def test_optional_list_and_dict_arguments(ns, either):
    def combine(bias, terms, named, out):
        for i in range(3):
            for term in terms:
                out[i] += term[i] * named["b"][i] - named["a"]
            if bias is not None:
                out[i] += bias[i]

    schema = f"{ns}::f(Tensor? bias, Tensor[] terms, Dict(str, Tensor) named) -> Float32<3>"
    op = operator(schema, either(combine))
    x, y, z = normal(3, 3)
    named = {"b": z, "a": jnp.float32(2)}
    assert_close(op(None, [x, y], named), (x + y) * z - 4)
    assert_close(op(z, [x, y], named), (x + y) * z - 4 + z)


def test_a_pytree_instance(ns, either):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Affine:
        weight: jax.Array
        shift: int = dataclasses.field(metadata={"static": True})

    def apply(layer, x, out):
        for i in range(len(x)):
            out[i] = x[i] * layer.weight[i] + layer.shift

    op = operator(f"{ns}::f(Any layer, Float<n> x) -> Float<n>", either(apply))
    x, w = normal(2, 3)
    for shift in (1, 5):
        assert_close(op(Affine(w, shift), x), x * w + shift)


def test_a_scalar_is_a_number(ns, either):
    def count(n, out):
        for i in range(n):
            out[i] = 1

    op = operator(f"{ns}::f(Scalar n) -> Int32<4>", either(count))
    assert jax.jit(op)(3).tolist() == [1, 1, 1, 0]


def test_a_weak_tensor_is_still_an_array(ns, either):
    def double(x, out):
        out[()] = x[()] * 2 + x.ndim

    assert operator(f"{ns}::f(Float<> x) -> Float<>", either(double))(2.0) == 4


@pytest.mark.parametrize("declared", ["Scalar", "Tensor"])
def test_a_python_number_widens_no_numpy_result(ns, declared):
    schema = f"{ns}::f(Float<n> x, {declared} alpha) -> Float<n>"
    x = jnp.arange(3, dtype=jnp.float16)
    assert_close(operator(schema, jd.numpy_kernel(lambda x, alpha: x * alpha))(x, 0.5), x / 2, 0)


def split_numba(x, total, halves):
    for i in range(2):
        halves[0][i], halves[1][i] = x[i], x[2 + i]
        total[()] += x[i] + x[2 + i]


@pytest.mark.parametrize(
    "kernel",
    [
        jd.numpy_kernel(lambda x: [x.sum(), (x[:2], x[2:])]),
        jd.numpy_kernel(lambda x, out: split_numba(x, *out)),
        jd.numba_kernel(split_numba),
    ],
)
def test_several_and_list_results(ns, kernel):
    pytest.importorskip(kernel.kind)
    op = operator(f"{ns}::split(Tensor x) -> (Tensor, Tensor[])", kernel)
    op.register_kernel()(lambda x: (x.sum(), [x[:2], x[2:]]))
    x = normal(4)
    assert_close(op(x), (x.sum(), [x[:2], x[2:]]))


def test_a_written_argument_arrives_holding_its_value(ns, either):
    def bump(x, index, out):
        out[index] = x[index] + 10

    op = operator(f"{ns}::bump_(Float<n>(a!) x, int index) -> ()", either(bump))
    x = jnp.arange(4.0)
    ref = jax.new_ref(x)
    jax.jit(lambda: (op(ref, 1), op(ref, 3), op(ref, 1)))()
    assert ref[...].tolist() == [0, 21, 2, 13]
    assert x.tolist() == [0, 1, 2, 3]


def leave_most(x, out):
    out[0] = x[0]


def test_outputs_arrive_zeroed(ns, either):
    op = operator(f"{ns}::f(Float<n> x) -> Float<n>", either(leave_most))
    # The loop reuses buffers that held other values.
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 5, lambda _, x: op(x + 1) + 1, x))
    assert loop(jnp.zeros(300)).tolist() == [10] + [1] * 299


def test_opcheck_finds_what_an_unzeroed_kernel_leaves(ns, either):
    op = operator(f"{ns}::f(Float<n> x) -> Float<n>", either(leave_most, zeroed=False))
    op.register_kernel()(lambda x: jnp.zeros_like(x).at[0].set(x[0]))
    with pytest.raises(jd.OpCheckError, match="nan"):
        jd.opcheck(op, (normal(4),))


def test_export_with_symbolic_sizes(ns, either):
    def shift(x, by, out):
        for i in range(len(x)):
            out[i] = x[i] + by

    op = operator(f"{ns}::shift(Float<n> x, SymInt by) -> Float<n>", either(shift))
    fn = jax.jit(lambda x: op(x, 2 * x.shape[0]))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    with pytest.raises(ValueError, match="jdispatch_num") as refused:
        jax.export.export(fn)(x)
    target = re.search(r"jdispatch_num\w+", str(refused.value))[0]
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target)]
    exported = jax.export.export(fn, disabled_checks=allowed)(x)
    assert exported.call(jnp.ones(3)).tolist() == [7] * 3
    assert exported.call(jnp.ones(5)).tolist() == [11] * 5
