import dataclasses
import inspect
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jdispatch.errors import SchemaError
from jdispatch.schema import Role, parse_schema
from jdispatch.schema.types import Alias


def argument(text):
    return parse_schema(f"a::f({text}) -> ()").arguments[0]


@pytest.mark.parametrize(
    "text",
    [
        "f() -> ()",
        "a::f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)",
        "a::f(Tensor(a -> *) x, Tensor! y, Tensor!? z, Tensor(b!)[](c) w) -> Tensor(a|b)[]",
        "a::f(Tensor?[] x, int[2] k=1, int[]? d=None, bool[2] m=[True, False]) -> Tensor y",
        "a::f(Dict(str, tVal)(a!) d, (str, t)[] pairs) -> ((str, t)[])",
        "a::f(Future(t) a, RRef(t) b, Await(t) c, Union(int, str) d) -> (int q, int r)",
        "a::f(geo.Tree a, __torch__.torch.classes.geo.Tree? b) -> ((int, int))",
        "a::f(str format, *, int width=3, ...) -> ...",
        "a::f(Float<*b n> x, Int32<#n 3 _> i, Bool<> p, Num<*#b> y, Key k) -> Tensor<... n//2+1>",
        "a::f(Float<a b>(x!)[] x, int k) -> Float<(a+b)*k a-(b-1) a%2 min(a,max(b,k))>",
    ],
)
def test_canonical_text_prints_as_it_is(text):
    schema = parse_schema(text)
    assert str(schema) == text
    assert pickle.loads(pickle.dumps(schema)) == schema


@pytest.mark.parametrize(
    ("loose", "clean"),
    [
        ("\ufeff a :: f . o (\r\n\tTensor ( a ! ) x ,int [ 2 ] k = 1 )->( )\n", None),
        ("f(Float< *b  n // 2 + 1 n > x) -> (Tensor)", "f(Float<*b n//2+1 n> x) -> Tensor"),
        ("f(Float<a b a * b> x) -> ()", "f(Float<a b a*b> x) -> ()"),
        ("f(Shaped<#*b rows=4 _n {k}> x, int k) -> ()", "f(Tensor<*#b 4 _ k> x, int k) -> ()"),
        ("f(Float(b|a!)<*_> x) -> None", "f(Float<...>(a|b!) x) -> NoneType"),
        ("f(Tensor b=None, a.B c=None) -> ()", "f(Tensor? b=None, a.B? c=None) -> ()"),
        ("f(Tensor($0! -> ) x) -> ()", "f(Tensor($0!) x) -> ()"),
    ],
)
def test_spellings_of_one_schema(loose, clean):
    clean = clean or "a::f.o(Tensor(a!) x, int[2] k=1) -> ()"
    assert parse_schema(loose) == parse_schema(clean)
    assert hash(parse_schema(loose)) == hash(parse_schema(clean))
    assert str(parse_schema(loose)) == clean


def test_a_space_tells_a_run_from_a_product():
    assert len(argument("Float<a *b> x").type.dims) == 2
    assert len(argument("Float<a b a*b> x").type.dims) == 3


def test_names():
    schema = parse_schema("demo::f.out(int a, *, int b) -> (Tensor y, int)")
    assert (schema.name, schema.overload_name) == ("demo::f", "out")
    assert (schema.namespace, schema.full_name) == ("demo", "demo::f.out")
    assert [(a.name, a.kwarg_only) for a in schema.arguments] == [("a", False), ("b", True)]
    assert [r.name for r in schema.returns] == ["y", ""]
    assert parse_schema("f() -> ()").namespace == ""
    assert dataclasses.replace(schema, name="other::g").full_name == "other::g.out"
    with pytest.raises(dataclasses.FrozenInstanceError):
        schema.name = "demo::g"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("float a=1", 1.0),
        ("float a=-.5e1", -5.0),
        ("float a=-0.", -0.0),
        ("float a=-inf", -math.inf),
        ("float a=nan", math.nan),
        ("complex a=0.-2.j", complex(0, -2)),
        ("complex a=1e-05j", 1e-5j),
        ("Scalar a=1", 1),
        ("Scalar a=1.", 1.0),
        ("Float<> a=2", 2),
        ("bool a=1", True),
        ("int a=Mean", 1),
        ("int a=-9223372036854775808", -(2**63)),
        ("int[2] a=3", (3, 3)),
        ("int[2] a=[]", ()),
        ("float[][] a=[[1], []]", ((1.0,), ())),
        ("(int, ScalarType) a=[4, 4]", (4, np.dtype("int64"))),
        (r"str a='(\'\n\\\303\251\001'", "('\n\\é\x01"),
        ("ScalarType a=long", np.dtype("int64")),
        ("ScalarType a=float", np.dtype("float32")),
        ("ScalarType? a=15", np.dtype("bfloat16")),
        ("ScalarType a=jnp.float16", np.dtype("float16")),
        ("Layout a=0", "strided"),
        ("MemoryFormat a=channels_last", "channels_last"),
        ("Device a=cpu", "cpu"),
        ("Generator? a=None", None),
    ],
)
def test_defaults(text, value):
    parsed = argument(text)
    assert parsed.has_default
    assert repr(parsed.default) == repr(value)
    assert repr(argument(str(parsed)).default) == repr(value)
    assert argument(f" {parsed}") == parsed


def test_defaults_that_python_confuses_differ():
    assert len({argument(f"Scalar a={text}") for text in ("0", "0.", "-0.", "False")}) == 4
    assert argument("ScalarType? a=None") != argument("ScalarType? a=double")


@pytest.mark.parametrize(
    ("role", "types"),
    [
        (Role.OPERAND, ["Tensor", "Scalar?", "Tensor?[]", "(Tensor, Scalar)", "Dict(str, Float)"]),
        (Role.ATTRIBUTE, ["SymInt[]?", "Device", "(int, str)", "Dict(str, int)", "()"]),
        (Role.OBJECT, ["Any", "t[]", "a.B", "Generator?", "(int, Tensor)", "Dict(Tensor, int)"]),
    ],
)
def test_roles(role, types):
    assert [argument(f"{text} a").role for text in types] == [role] * len(types)


def test_aliases_are_found_inside_types():
    assert argument("Tensor(a! -> *)[]? x").alias == Alias(("a",), ("*",), is_write=True)
    assert argument("Tensor(a!)[](b) x").is_write
    assert not argument("Tensor(a) x").is_write
    assert argument("Tensor x").alias is None


def test_functional_returns():
    schema = parse_schema(
        "f(Tensor! a, Tensor(v) b, Tensor(c!) c, Tensor(c!) d, *, Tensor(e!)? e=None)"
        " -> (Tensor(v), Tensor(c!))"
    )
    assert schema.written == {0: 2, 2: 1, 3: 3, 4: 4}
    texts = ["Tensor(v)", "Tensor(c!)", "Tensor! a", "Tensor(c!) d", "Tensor(e!)? e"]
    assert list(map(str, schema.functional_returns)) == texts


def test_one_item_of_a_written_list_is_not_its_new_value():
    assert parse_schema("f(Tensor(a!)[] x) -> Tensor(a!)").written == {0: 1}
    assert parse_schema("f(Tensor(a!)[] x) -> Tensor[](a!)").written == {0: 0}


def test_batch_axes():
    schema = parse_schema("f(Float<n *c> w, Float<*#b n>?[] x, Float<*b> y, Scalar s) -> ()")
    assert schema.batch_name == "b"
    assert [a.core_rank("b") for a in schema.arguments] == [None, 1, 0, None]
    assert [a.tensor_type and a.tensor_type.dtypes for a in schema.arguments][2:] == ["Float", None]
    plain = parse_schema("f(Tensor x, Float<... n> y) -> ()")
    assert plain.batch_name is None
    assert [a.core_rank(None) for a in plain.arguments] == [None, None]
    assert plain.has_shapes
    assert not parse_schema("f(Tensor x) -> Tensor").has_shapes


def test_signature_takes_what_python_would_not():
    schema = parse_schema("f(int from=0, int to, *, float eps=1, ...) -> Tensor")
    text = "(from_: 'int' = 0, to: 'int', *args, eps: 'float' = 1.0) -> 'Tensor'"
    assert isinstance(schema.signature, inspect.Signature)
    assert str(schema.signature) == text
    assert str(pickle.loads(pickle.dumps(schema)).signature) == text


# The caret belongs under the character after the `^`.
@pytest.mark.parametrize(
    ("marked", "words"),
    [
        ("f(^double x) -> ()", "use `float`"),
        ("f(int a, ^int64_t[] x) -> ()", "use `int`"),
        ("f(^at::Tensor x) -> ()", "use `Tensor`"),
        ("f(^jax.Array x) -> ()", "use `Tensor`"),
        ("f(^tensor x) -> ()", "use `Tensor`"),
        ("f(^flaot x) -> ()", "use `float`"),
        ("f(^Optional[int] x) -> ()", "use `T?`"),
        ("f(^Widget x) -> ()", "namespace.Name"),
        ("f(int x) -> ^void", "use `()`"),
        ("^", "the operator's name"),
        ("a::f.^default() -> ()", "can't be named"),
        ("f(Tensor x)^", "`->`"),
        ("f(Tensor^) -> ()", "the argument's name"),
        ("f(x^: int) -> ()", "Type name"),
        ("f(int a ^int b) -> ()", "`,` or `)`"),
        ("f(Tensor(a! ^x) -> ()", "expected `)`"),
        ("f(int[2 ^x) -> ()", "`]`"),
        ("f() -> Tensor y ^z", "the end"),
        ("f(*, int a, ^*, int b) -> ()", "only one"),
        ("f(^..., int a) -> ()", "last"),
        ("f((int ^a) b) -> ()", "only arguments and returns"),
        ("f(^Dict(int) b) -> ()", "Dict(K, V)"),
        ("f(int?^? b) -> ()", "optional already"),
        ("f(Tensor!^(a) b) -> ()", "annotation already"),
        ("f(int a=^1.5) -> ()", "not a `int`"),
        ("f(int a=^99999999999999999999) -> ()", "64 bits"),
        ("f(Float a=^1.5) -> ()", "is an array"),
        ("f(bool a=^true) -> ()", "write `True`"),
        ("f(str a=^sum) -> ()", "quotes"),
        ("f(str a=^'sum) -> ()", "not closed"),
        (r"f(str a=^'\d') -> ()", "unknown escape"),
        ("f(ScalarType a=^8) -> ()", "JAX has no"),
        ("f(int^<n> a) -> ()", "a shape follows"),
        ("f(Float<n^, m> a) -> ()", "spaces"),
        ("f(Float<n n^/2> a) -> ()", "`//`"),
        ("f(Float<n ^-1> a) -> ()", "`_`"),
        ("f(Float<n a^) -> ()", "close the shape"),
        ("f(Float^<*a *b> a) -> ()", "only one run"),
        ("f(Float<_^+1> a) -> ()", "give the axis a name"),
        ("f(Float<n> a, float k) -> Float<n+^k>", "`k` is neither"),
        ("f(int a,\r\n\t^double b,\r\n\tint c) -> ()", "use `float`"),
    ],
)
def test_a_fault_gets_a_caret_and_advice(marked, words):
    with pytest.raises(SchemaError) as caught:
        parse_schema(marked.replace("^", ""))
    problem, line, caret = str(caught.value).split("\n")
    assert words in problem
    assert caret.strip() == "^"
    assert line[caret.index("^") :] == marked.partition("^")[2].split("\r")[0]


@pytest.mark.parametrize(
    "nest",
    [
        lambda n: f"f({'(' * n}int{')' * n} a) -> ()",
        lambda n: f"f(int{'[]' * n} a) -> ()",
        lambda n: f"f() -> {'Future(' * n}t{')' * n}",
        lambda n: f"f(Any a={'[' * n}{']' * n}) -> ()",
        lambda n: f"f(Float<n {'(' * n}n{')' * n}> a) -> ()",
        lambda n: f"f(Float<n n{'+1' * n}> a) -> ()",
    ],
)
def test_nesting_stops_at_32_levels(nest):
    assert parse_schema(str(parse_schema(nest(32)))) == parse_schema(nest(32))
    for levels in (33, 5000):
        with pytest.raises(SchemaError, match="32 levels") as caught:
            parse_schema(nest(levels))
        assert len(str(caught.value)) < 500


def test_a_deep_wrong_default_is_looked_at_once():
    with pytest.raises(SchemaError, match="default of `a`"):
        parse_schema(f"f(int{'[]' * 32} a={'[' * 32}'x'{']' * 32}) -> ()")


def test_brackets_in_a_string_are_not_nesting():
    assert argument(f"str a='{'(' * 99}'").default == "(" * 99


def test_size_stops_at_64_kib():
    assert parse_schema("f() -> ()".ljust(65536)).name == "f"
    for text in ("f() -> ()".ljust(65537), f"f(str a='{'é' * 40000}') -> ()"):
        with pytest.raises(SchemaError, match="64 KiB"):
            parse_schema(text)


def test_only_text_is_a_schema():
    with pytest.raises(SchemaError, match="a schema is a string"):
        parse_schema(["f() -> ()"])


def test_threads_share_the_parser():
    texts = [f"a::f{i}(Float<*b n> x, int k={i}) -> Float<*b n+{i}>" for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(map(str, pool.map(parse_schema, texts))) == texts
