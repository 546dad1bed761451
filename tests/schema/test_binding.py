import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdispatch.errors import ArgumentError, RegistrationError, SchemaError
from jdispatch.schema import Binder, check_signature, describe, parse_schema, split_arguments

X = np.ones((2, 3), np.float32)


class Tree:
    pass


class Mode(str, enum.Enum):  # noqa: UP042 (the older kind, whose `str` is not its value)
    SUM = "sum"


def binder(arguments):
    return Binder(parse_schema(f"a::f({arguments}) -> ()"), {"geo.Tree": Tree}.get)


def convert(type_, value):
    return binder(f"{type_} a").bind((value,), {})[0]


def test_order_and_defaults():
    bind = binder("int a, int b=2, *, int c=3, int d").bind
    assert bind((1,), {"d": 4}) == [1, 2, 3, 4]
    assert bind((), {"d": 8, "c": 7, "b": 6, "a": 5}) == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((X, 1, 2.0, 3), {}, "too many positional arguments: it takes at most 2, but got 4"),
        ((X, 1, 2.0), {}, "`eps` is keyword-only, but was given by position"),
        ((X, 1), {"esp": 2.0}, "unknown keyword argument `esp`; did you mean `eps`?"),
        ((X, 1), {"x": X}, "`x` was given twice"),
        ((X,), {"from": 1, "from_": 2}, "`from_` was given twice"),
        ((), {}, "missing arguments `x`, `from`"),
        ((), {"from": 1}, "missing argument `x`"),
        ((X, "1"), {}, "`from` must be `int`, but got '1' (str)"),
        ((X, 1), {"eps": X}, "`eps` must be `float`, but got float32[2,3]"),
    ],
)
def test_each_mistake_has_its_message(args, kwargs, words):
    text = "Tensor x, int from, *, float eps=0.5"
    with pytest.raises(ArgumentError) as caught:
        binder(text).bind(args, kwargs)
    assert str(caught.value).startswith(f"a::f: {words}")
    assert str(caught.value).endswith(f"\n  a::f({text}) -> ()")


@pytest.mark.parametrize(
    ("type_", "value", "canonical"),
    [
        ("int", np.uint8(3), 3),
        ("SymInt", np.array(3), 3),
        ("float", 3, 3.0),
        ("float", np.float64(0.5), 0.5),
        ("float", np.array(0.5, jnp.bfloat16), 0.5),
        ("complex", 2, 2 + 0j),
        ("bool", np.True_, True),
        ("str", np.str_("sum"), "sum"),
        ("str", Mode.SUM, "sum"),
        ("int?", None, None),
        ("int[2]", 3, (3, 3)),
        ("int[2]?", np.int32(3), (3, 3)),
        ("int[1]", [0, np.int64(1)], (0, 1)),
        ("int[]", range(2), (0, 1)),
        ("float[]", np.arange(2), (0.0, 1.0)),
        ("int[][]", np.eye(2, dtype=int), ((1, 0), (0, 1))),
        ("(int, float)", [1, 2], (1, 2.0)),
        ("Dict(str, float[])", {"a": [1]}, {"a": (1.0,)}),
        ("Union(float, int)", 1, 1),
        ("Union(int, int[])", [1], (1,)),
        ("ScalarType", jnp.bfloat16, np.dtype("bfloat16")),
        ("ScalarType", "int8", np.dtype("int8")),
        ("ScalarType", bool, np.dtype("bool")),
        ("Device", "cpu", "cpu"),
    ],
)
def test_attributes_become_hashable_python_values(type_, value, canonical):
    converted = convert(type_, value)
    assert repr(converted) == repr(canonical)
    assert converted in {convert(type_, canonical)}


def test_concrete_jax_values_as_attributes():
    assert repr(convert("int", jnp.array(3))) == "3"
    assert repr(convert("int[2]", jnp.arange(2))) == "(0, 1)"
    assert convert("Device", jax.devices()[0]) is jax.devices()[0]


def test_the_order_of_a_static_dict_counts():
    first, second = (convert("Dict(str, int)", dict.fromkeys(keys, 1)) for keys in ("ab", "ba"))
    assert first != second


@pytest.mark.parametrize(
    ("type_", "value", "words"),
    [
        ("int", True, "True"),
        ("int", 1.0, "1.0"),
        ("int", np.array([1]), "int64[1]"),
        ("int", None, "None"),
        ("float", 1j, "1j"),
        ("float", 10**400, "too large"),
        ("bool", 1, "1"),
        ("int[]", 1, "pass a list"),
        ("str[]", "ab", "pass a list"),
        ("int[][]", [[1], [2, 2.5]], "item [1][1] is 2.5"),
        ("(int, int)", (1,), "needs 2 items"),
        ("Dict(str, Tensor)", {1: X}, "the key 1"),
        ("Dict(str, Tensor)", {"w": "x"}, "item ['w'] is 'x'"),
        ("ScalarType", None, "jnp.float32"),
        ("ScalarType", "flaot", "jnp.float32"),
        ("ScalarType", str, "jnp.float32"),
        ("ScalarType", X, "jnp.float32"),
        ("Tensor", None, "None"),
        ("Tensor", [1.0], "jnp.asarray"),
        ("Tensor", np.array(["a"]), "no arrays of this dtype"),
        ("Tensor[]", X, "pass a list"),
        ("Scalar", X, "no axes"),
        ("geo.Tree", 1, "`geo.Tree`"),
        ("geo.Bush", Tree(), "no class `geo.Bush`"),
    ],
)
def test_wrong_types(type_, value, words):
    with pytest.raises(ArgumentError, match="`a` must be") as caught:
        convert(type_, value)
    assert words in str(caught.value).split("\n")[0]


@pytest.mark.parametrize(
    ("type_", "wrap"),
    [("int", lambda n: n), ("int[2]", lambda n: n), ("int[]", lambda n: [1, n])],
)
def test_a_tracer_is_no_attribute(type_, wrap):
    with pytest.raises(ArgumentError, match=r"`a` must be .* a traced int32\[\].*`Scalar`"):
        jax.eval_shape(lambda n: convert(type_, wrap(n)), 1)


def test_operands_pass_unchanged():
    struct = jax.ShapeDtypeStruct((2,), jnp.float32)
    for value in (X, np.float32(1), 2, 2.5, jnp.ones(2), struct, jax.new_ref(jnp.ones(2))):
        assert convert("Tensor", value) is value
    for value in (True, 1j, np.int8(1), jnp.array(1)):
        assert convert("Scalar", value) is value
    assert convert("Tensor?[]", (X, None)) == [X, None]
    assert convert("(Tensor, Scalar)", [X, 1]) == (X, 1)
    assert type(convert("Dict(str, Tensor)", {"a": X})) is dict


def test_a_parameter_wrapper_gives_its_array():
    class Parameter:
        def __jax_array__(self):
            return X

    assert convert("Tensor", Parameter()) is X


def test_symbolic_sizes():
    [n] = jax.export.symbolic_shape("n")
    assert convert("SymInt", n) is n
    assert convert("int[2]", n) == (n, n)
    assert convert("Scalar", n) is n


def test_classes_are_found_at_each_call():
    classes, tree = {}, Tree()
    schema = parse_schema("f(__torch__.torch.classes.geo.Tree a) -> ()")
    bind = Binder(schema, classes.get).bind
    classes["geo.Tree"] = Tree
    assert bind((tree,), {}) == [tree]


def test_a_default_list_is_not_shared():
    bind = binder("Tensor[] a=[]").bind
    bind((), {})[0].append(X)
    assert bind((), {}) == [[]]


def test_extras_and_python_keywords():
    schema = parse_schema("f(int a, *, int from=0, ...) -> ()")
    for name in ("from", "from_"):
        values = Binder(schema, {}.get).bind((1, "x", "y"), {name: 5})
        assert values == [1, 5, "x", "y"]
        assert split_arguments(schema, values) == ((1, "x", "y"), {"from_": 5})


def test_two_arguments_of_one_name_cannot_be_bound():
    with pytest.raises(SchemaError, match="two arguments are named `a`"):
        binder("int a, float a")


@pytest.mark.parametrize(
    ("value", "best_first"),
    [
        (1, ["int", "Scalar", "int[2]", "float", "complex", "Tensor", "Float<>", "t", "Any"]),
        (1.0, ["float", "Scalar", "complex", "Tensor", "Any"]),
        (True, ["bool", "Scalar", "Tensor"]),
        (np.float32(1), ["float", "Scalar", "Tensor"]),
        (np.array(1), ["Tensor", "Tensor!", "Scalar", "int", "float", "Any"]),
        (X, ["Float<a b>", "Any", "Int<a b>"]),
        (X, ["Float<*b n>", "Any", "Float<n>"]),
        ([1, 2], ["int[]", "Scalar[]", "float[]", "Tensor[]", "t[]", "Any"]),
        ([1, 2.0], ["Scalar[]", "float[]"]),
        ({"a": 1}, ["Dict(str, int)", "Dict(str, float)", "Dict(str, t)"]),
        ("float32", ["str", "ScalarType"]),
    ],
)
def test_distance_ranks_types(value, best_first):
    distances = [binder(f"{type_} a").distance((), {"a": value}) for type_ in best_first]
    assert distances == sorted(set(distances))


def test_distance_is_zero_when_exact_and_raises_as_bind_does():
    distance = binder("Tensor x, int[] dims, float? p, Scalar alpha=1").distance
    assert distance((X, [0], None), {}) == 0
    with pytest.raises(ArgumentError, match="missing"):
        distance((X,), {})


SCHEMA = parse_schema("a::f(Tensor x, int k=1, *, float eps=1) -> Tensor")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k, *, eps: x,
        lambda a, b, eps, more=0: a,
        lambda *args, **kwargs: 0,
        functools.partial(lambda scale, x, k, eps: x, 2),
        jax.jit(lambda x, k, eps: x),
        max,
    ],
)
def test_signatures_that_fit(fn):
    assert check_signature(SCHEMA, fn, "kernel") is None


@pytest.mark.parametrize("fn", [lambda x, *, eps: x, lambda x, k: x, lambda x, k, y, eps: x])
def test_a_signature_that_does_not_fit_is_shown_with_the_right_one(fn):
    with pytest.raises(RegistrationError, match=r"it takes  \(x.*\n.*\(x, k, \*, eps\)"):
        check_signature(SCHEMA, fn, "kernel")


def test_signatures_of_rules():
    check = functools.partial(
        check_signature, SCHEMA, role="VJP rule", leading=("g", "y"), extra_keywords=("needs_grad",)
    )
    check(lambda g, y, x, k, *, eps: 0)
    check(lambda g, y, x, k, *, eps, needs_grad: 0)
    with pytest.raises(RegistrationError, match=r"(?s)VJP rule.*\(g, y, x, k, \*, eps\)"):
        check(lambda x, k, *, eps: 0)
    with pytest.raises(RegistrationError, match="must be a function"):
        check(3)


def test_describe():
    assert describe(X) == "float32[2,3]"
    assert describe([X, None, jax.new_ref(jnp.ones(2))]) == "[float32[2,3], None, Ref(float32[2])]"
    assert len(describe(["x" * 999] * 999)) < 300
