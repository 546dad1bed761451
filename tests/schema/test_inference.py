import inspect
import numbers
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, NewType, Optional, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import pytest
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int32, PRNGKeyArray, PyTree, Shaped

from jdispatch.errors import SchemaError
from jdispatch.schema import Binder, parse_schema, schema_from_function


class Tree:
    __jdispatch_class__ = "geo.Tree"


class TopK(NamedTuple):
    values: Array
    indices: "Int32[Array, '3']"


def infer(annotation, *default, returns=None):
    def fn(a): ...

    fn.__annotations__, fn.__defaults__ = {"a": annotation, "return": returns}, default
    return schema_from_function("a::f", fn)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (Array, "Tensor"),
        (ArrayLike, "Tensor"),
        (ArrayLike | None, "Tensor?"),
        (Array | float, "Tensor"),
        (npt.NDArray[np.float32], "Tensor"),
        (jax.Ref, "Tensor!"),
        (Float[Array, "*batch n"], "Float<*batch n>"),
        (Float[ArrayLike, "..."], "Float<...>"),
        (Float[jax.Ref, "n"], "Float<n>!"),
        (Shaped[Array, " #*b rows=2 _"] | None, "Tensor<*#b 2 _>?"),
        (Int32[Array, ""], "Int32<>"),
        (PRNGKeyArray, "Tensor"),
        (numbers.Number, "Scalar"),
        (Optional[int], "int?"),  # noqa: UP045
        (Annotated[float, "seconds"], "float"),
        (NewType("Axis", int), "int"),
        (Literal["sum", "mean", None], "str?"),
        (int | tuple[int, ...] | None, "Union(int, int[])?"),
        (Sequence[Array | None], "Tensor?[]"),
        (tuple[int, bool], "(int, bool)"),
        (Mapping[str, Array], "Dict(str, Tensor)"),
        (np.dtype, "ScalarType"),
        (DTypeLike | None, "ScalarType?"),
        (jax.Device, "Device"),
        (list[Tree], "geo.Tree[]"),
        (types.SimpleNamespace(__jdispatch_class__="geo.Bush"), "geo.Bush"),
        (PyTree[Array], "Any"),
        (TopK, "Any"),
        (Any, "Any"),
        ("list[Float[Array, 'n']] | None", "Float<n>[]?"),
        (list["jax.Array"], "Tensor[]"),
    ],
)
def test_annotations(annotation, text):
    assert str(infer(annotation)) == f"a::f({text} a) -> ()"


@pytest.mark.parametrize(
    ("annotation", "default", "text"),
    [
        (float, 1, "float a=1.0"),
        (float, -np.inf, "float a=-inf"),
        (int, np.int8(3), "int a=3"),
        (Array, None, "Tensor? a=None"),
        (ArrayLike, 0.5, "Tensor<...> a=0.5"),
        (Sequence[int], (1, 2), "int[] a=[1, 2]"),
        (DTypeLike, jnp.bfloat16, "ScalarType a=bfloat16"),
        (str, 'x", int b="\\', r'str a="x\", int b=\"\\"'),
    ],
)
def test_defaults(annotation, default, text):
    assert str(infer(annotation, default)) == f"a::f({text}) -> ()"


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        ("None", "()"),
        (int, "int"),
        (tuple[Array, int], "(Tensor, int)"),
        (tuple[Array], "((Tensor))"),
        (tuple[Array, ...], "Tensor[]"),
        (list[tuple[int, int]], "((int, int)[])"),
        (TopK, "(Tensor values, Int32<3> indices)"),
    ],
)
def test_returns(annotation, text):
    assert str(infer(int, returns=annotation)) == f"a::f(int a) -> {text}"


def test_a_whole_function_behind_a_decorator():
    @jax.jit
    def fn(
        x: Float[Array, "*b n"], /, k: int, *rest, eps: float = 0.5
    ) -> Float[Array, "{k}+n"]: ...  # noqa: F821

    text = "a::f.o(Float<*b n> x, int k, *, float eps=0.5, ...) -> Float<k+n>"
    assert schema_from_function("a::f.o", fn) == parse_schema(text)


def test_strings_see_the_enclosing_locals():
    Row = Float[Array, "n"]

    def define():
        Index = int

        def fn(x: "Row", i: "Index") -> "Row": ...

        return schema_from_function("a::f", fn)

    assert str(define()) == "a::f(Float<n> x, int i) -> Float<n>"


def test_strings_see_what_a_closure_keeps():
    def make(kind):
        def fn(x: "kind") -> None:
            kind(x)

        return fn

    assert str(schema_from_function("a::f", make(int))) == "a::f(int x) -> ()"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((set[int],), r"`a`: `set\[int\]` has no schema type"),
        ((list,), r"`list` has no schema type.*list\[X\]"),
        ((Callable[[int], int],), "has no schema type"),
        (("Missing",), "`a` can't be evaluated: name 'Missing'"),
        (("list[",), "can't be evaluated"),
        ((int, 1.5), "the default 1.5, but it is not a `int`"),
        ((Array, np.ones(2)), r"the default float64\[2\], but a default is"),
        ((Tree, Tree()), "but a default is"),
    ],
)
def test_unsupported_annotations(arguments, words):
    with pytest.raises(SchemaError, match=f"a::f: .*{words}"):
        infer(*arguments)


def test_missing_annotations():
    def no_result(x: int): ...
    def keywords(**options: int) -> None: ...

    for fn, words in [
        (lambda x: x, "`x` has no annotation"),
        (no_result, "the result has no annotation"),
        (keywords, "name each keyword"),
        (3, "has no signature"),
    ]:
        with pytest.raises(SchemaError, match=words):
            schema_from_function("a::f", fn)


def test_a_method_names_its_class_and_the_rest_is_any():
    def method(self, other: "Bush", more: list[Self], key: Callable, k=1) -> "Missing": ...  # noqa: F821

    owner = type("Bush", (), {"__jdispatch_class__": "geo.Bush"})
    signature = inspect.signature(method)
    signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    schema = schema_from_function("geo::Bush.__init__", method, signature=signature, owner=owner)
    text = "geo::Bush.__init__(geo.Bush other, geo.Bush[] more, Any key, Any k=1) -> Any"
    assert schema == parse_schema(text)


@pytest.mark.parametrize("default", [jnp.tanh, np.ones(2), [1], np.dtype("int8"), "auto"])
def test_a_method_keeps_its_own_defaults(default):
    def schema(value):
        def method(a=value, b: int = value): ...

        return schema_from_function("geo::Tree.f", method, owner=Tree)

    assert all(value is default for value in Binder(schema(default), {}.get).bind((), {}))
    assert schema(default) == schema(default) != schema(jnp.sin)
