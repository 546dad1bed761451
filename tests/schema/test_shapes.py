import itertools

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

from jdispatch.errors import ShapeError
from jdispatch.schema import Shapes, parse_schema
from jdispatch.schema.dtypes import TENSOR_NAMES


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def shapes(signature, *values):
    return Shapes(parse_schema(f"a::f{signature}"), values)


def accepts(signature, *values):
    try:
        shapes(signature, *values)
    except ShapeError:
        return False
    return True


def test_an_error_says_where_a_size_came_from():
    signature = "(Float<*b n> x, Float<n> weight) -> Float<*b n>"
    with pytest.raises(ShapeError) as caught:
        shapes(signature, array(4, 16), array(8))
    assert str(caught.value) == (
        "a::f: `weight` is float32[8], but `Float<n>` needs n = 16 (from `x`, float32[4,16])\n"
        f"  a::f{signature}"
    )


@pytest.mark.parametrize(
    ("arguments", "values", "words"),
    [
        ("Float<m n> x", [array(2)], "needs 2 axes"),
        ("Float<*b n> x", [1.0], "needs at least 1 axis"),
        ("Float<3> x", [array(2)], "the size 3 where it has 2"),
        ("Float<*b> x, Float<*b> y", [array(2, 3), array(3)], "*b = [2,3] (from `x`"),
        ("Float<*b> x, Float<*#b> y", [array(1), array(3)], "to broadcast to *b = [1]"),
        ("Float<#n> x, Float<#n> y", [array(2), array(3)], "to broadcast with n = 2"),
        ("Float<n+1> y, Float<n> x", [array(2), array(2)], "n+1 = 3, with n = 2 (from `x`"),
        ("Float<k> x, int k", [array(2), 3], "k = 3 (from the argument)"),
        ("Float<n>[] x", [[array(2), array(3)]], "`x[1]` is float32[3]"),
        ("Dict(str, (int, Int)) x", [{"a": (1, array())}], "`x['a'][1]` is float32[]"),
        ("Float x", [array(dtype="int32")], "a floating-point dtype"),
        ("Int<> x", [1.5], "a signed integer dtype"),
        ("Float<> x", [True], "a floating-point dtype"),
        ("Float16<> x", [array()], "needs float16"),
    ],
)
def test_bad_arguments(arguments, values, words):
    with pytest.raises(ShapeError) as caught:
        shapes(f"({arguments}) -> ()", *values)
    assert words in str(caught.value)


def test_shapes_mean_what_jaxtyping_s_do():
    specs = ["", "n", "#n", "n n", "2 _", "#2 n", "*b", "*#b", "*b n", "n *#b", "... #n"]
    arrays = [np.ones(shape) for shape in [(), (1,), (2,), (3,), (1, 2), (2, 2), (2, 1, 3)]]
    for specs_pair in itertools.product(specs, repeat=2):
        signature = "(Float<{}> x, Float<{}> y) -> ()".format(*specs_pair)
        hints = [jaxtyping.Float[np.ndarray, spec] for spec in specs_pair]
        for values in itertools.product(arrays, repeat=2):
            with jaxtyping.jaxtyped("context"):
                expected = all(map(isinstance, values, hints))
            assert accepts(signature, *values) == expected, (signature, values)


@pytest.mark.parametrize("name", sorted(TENSOR_NAMES & set(dir(jaxtyping))))
def test_dtypes_mean_what_jaxtyping_s_do(name):
    dtypes = ["bool", "int4", "int8", "int64", "uint8", "bfloat16", "float8_e4m3fn", "float32"]
    key = jax.eval_shape(jax.random.key, 0)
    with jax.enable_x64():
        for value in (key, *(array(dtype=d) for d in (*dtypes, "float64", "complex64"))):
            expected = isinstance(value, getattr(jaxtyping, name)[jax.ShapeDtypeStruct, ""])
            assert accepts(f"({name}<> x) -> ()", value) == expected, value


@pytest.mark.parametrize(
    ("signature", "values", "result"),
    [
        ("(Float<*b n> x) -> Complex64<*b n//2+1>", [array(3, 8)], array(3, 5, dtype="complex64")),
        ("(Float<a *b c> x) -> Float<c *b a>", [array(1, 2, 3, 4)], array(4, 2, 3, 1)),
        ("(Float<n> x, int k) -> Float<min(n,k) n%k>", [array(7), 4], array(4, 3)),
        ("(Float<*#b> x, Float<*#b> y) -> Float<*b>", [array(2, 1), array(3)], array(2, 3)),
        ("(Float<#n> x, Float<#n> y) -> Float<n>", [array(1), array(0)], array(0)),
        ("(Float<#n> x) -> Float<n>", [array(1)], array(1)),
        ("(int[] shape) -> Bool<*shape>", [(2, 3)], array(2, 3, dtype="bool")),
        ("() -> Float64<2>", [], array(2)),
        ("(Float<n> x) -> ((Float<n>, Float<>))", [array(2)], (array(2), array())),
        ("(Float<n>? x) -> Float<n>", [None], None),
        ("(Float<n>[] x) -> Float<n>", [[]], None),
        ("(Float<n> x) -> Float<m>", [array(2)], None),
        ("(Float<n> x) -> Float<#n>", [array(2)], None),
        ("(Float<n> x) -> Float<_>", [array(2)], None),
        ("(Float<n> x) -> Float", [array(2)], None),
        ("(Float<n> x) -> int", [array(2)], None),
        ("(Tensor(a!) x) -> Tensor(a!)", [array(2)], array(2)),
        ("(Tensor![] x) -> ()", [[array(2), array()]], (array(2), array())),
    ],
)
def test_results(signature, values, result):
    assert shapes(signature, *values).results() == (result,)


@pytest.mark.parametrize("x64", [False, True])
def test_a_family_result_follows_jax_s_promotion(x64):
    values = [2, 2.0, 2j, *(np.ones((), d) for d in ("int8", "uint8", "bfloat16", "float64"))]
    with jax.enable_x64(x64):
        for x, y in itertools.product(values, repeat=2):
            call = shapes("(Num<> x, Num<> y, Complex<> z) -> Num<>", x, y, 1j)
            assert call.results()[0].dtype == jax.eval_shape(jnp.add, x, y).dtype, (x, y)


def test_a_weak_value_fits_a_wider_family():
    signature = "(Float<> x, Float<> y) -> Float<>"
    weak = jax.ShapeDtypeStruct((), "int32", weak_type=True)
    assert shapes(signature, weak, array(dtype="bfloat16")).results() == (array(dtype="bfloat16"),)
    assert shapes(signature, 2**40, 2).results() == (array(),)


def test_dtypes_that_do_not_promote():
    call = shapes("(Float x, Float y) -> Float<>", array(dtype="float8_e5m2"), array())
    with pytest.raises(ShapeError, match=r"`x` \(float8_e5m2\) and `y` \(float32\)"):
        call.results()


def test_an_open_dtype_is_guessed_only_on_request():
    call = shapes("(Tensor<n> x) -> (Tensor<n>, Int<n>)", array(2, dtype="float16"))
    assert call.results() == (None, None)
    assert call.results(guess=True) == (array(2, dtype="float16"), array(2, dtype="int32"))
    call.check_results([array(2, dtype="bool"), array(2, dtype="int8")], "kernel")


def test_symbolic_sizes():
    b, n = jax.export.symbolic_shape("b, n")
    signature = "(Float<*#b n> x, Float<*#b n> y, int k) -> Float<*b max(n,k)-1>"
    assert shapes(signature, array(b, n), array(1, n), 2 * n).results() == (array(b, 2 * n - 1),)
    assert not accepts(signature, array(b, n), array(b, b), 1)


@pytest.mark.parametrize(
    ("dims", "k", "words"),
    [
        ("n-k", 5, "the size -3"),
        ("k", -1, "the size -1"),
        ("n//k", 0, "divides by zero"),
        ("n%k+m m", 0, "divides by zero"),
    ],
)
def test_impossible_sizes(dims, k, words):
    with pytest.raises(ShapeError, match=f"{words}, with .*k = {k}"):
        shapes(f"(Float<n> x, int k) -> Float<{dims}>", array(2), k).results()


@pytest.mark.parametrize(
    ("returns", "good", "bad", "words"),
    [
        ("Float<n>", [array(2)], [array(3)], "n = 2 (from `x`"),
        ("Float<n>", [array(2)], [array(2, dtype="float16")], "float32, the promotion"),
        ("Int<n> i", [array(2, dtype="int8")], [array(2)], "result `i`"),
        ("Tensor", [array(5)], [(array(), array())], "must be `Tensor`"),
        ("Tensor?", [None], ["x"], "must be `Tensor?`"),
        ("Float<n>[]", [(array(2),)], [array(2)], "must be `Float<n>[]`"),
        ("(Tensor, int)", [array(), 1], [array(), 1.5], "result 1"),
        ("(Tensor, int)", [array(), 1], [array()], "the schema needs 2"),
        ("(Float<m>, Float<m+1>)", [array(4), array(5)], [array(4), array(4)], "m+1 = 5"),
        ("(Float<m>, Float<m>)", [array(4), array(4)], [array(5), array(4)], "m = 5"),
        ("a.B", [{}], [[]], "must be `a.B`"),
    ],
)
def test_results_are_checked(returns, good, bad, words):
    call = shapes(f"(Float<n> x) -> {returns}", array(2))
    call.check_results(good, "kernel `rows`", {"a.B": dict}.get)
    with pytest.raises(ShapeError, match=r"a::f: .*kernel `rows`") as caught:
        call.check_results(bad, "kernel `rows`", {"a.B": dict}.get)
    assert words in str(caught.value)


def test_a_write_keeps_shape_and_dtype():
    call = shapes("(Tensor! x, Tensor!? y) -> ()", jax.new_ref(jnp.ones(2)), None)
    call.check_results([array(2), None], "kernel")
    for bad in ([array(3), None], [array(2, dtype="int32"), None], [array(2), array(2)]):
        with pytest.raises(ShapeError, match="as the new value of"):
            call.check_results(bad, "kernel")
