"""Every schema that PyTorch has, against PyTorch's own reading of it."""

import re
from pathlib import Path

import numpy as np
import pytest

from jdispatch.schema import Binder, parse_schema
from jdispatch.schema.types import DictType, ListType, NamedType, OptionalType, TupleType

torch = pytest.importorskip("torch")

TORCH_NAMES = {"Scalar": "number", "SymInt": "int", "SymBool": "bool", "DeviceIndex": "int"}


def as_torch_prints(type_):
    inner = ", ".join(map(as_torch_prints, type_.children))
    for cls, name in (
        (OptionalType, "Optional"),
        (ListType, "List"),
        (TupleType, "Tuple"),
        (DictType, "Dict"),
    ):
        if isinstance(type_, cls):
            return f"{name}[{inner}]"
    if isinstance(type_, NamedType):
        return TORCH_NAMES.get(type_.name, type_.name)
    name = str(type_).partition("(")[0]
    return f"{name}[{inner}]" if inner else name


def as_torch_holds(default, type_name):
    """A default as PyTorch has it, where an enum is a number, read by PyTorch's parser."""
    is_enum = isinstance(default, np.dtype) or re.search("Layout|MemoryFormat", type_name)
    if is_enum and default is not None:
        word = str(default).replace("int64", "long")
        return torch._C.parse_schema(f"f(int a={word}) -> ()").arguments[0].default_value
    return list(default) if isinstance(default, tuple) else default


def assert_agrees(text, theirs):
    ours = parse_schema(text)
    assert (ours.name, ours.overload_name) == (theirs.name, theirs.overload_name), text
    assert (len(ours.arguments), len(ours.returns)) == (len(theirs.arguments), len(theirs.returns))
    assert (ours.is_vararg, ours.is_varret) == ("...)" in text, text.endswith("...")), text
    for mine, other in zip(ours.arguments + ours.returns, theirs.arguments + theirs.returns):
        type_name = str(other.real_type)
        assert (mine.name, as_torch_prints(mine.type)) == (other.name, type_name), text
        assert (mine.kwarg_only, mine.is_write) == (other.kwarg_only, other.is_write), text
        assert (mine.alias is None) == (other.alias_info is None), text
        if other.alias_info and other.alias_info.before_set:
            assert set(mine.alias.before) == other.alias_info.before_set, text
        if other.N:
            assert other.N in [t.size for t in mine.type.walk() if isinstance(t, ListType)], text
        assert mine.has_default == other.has_default_value(), text
        if mine.has_default:
            assert as_torch_holds(mine.default, type_name) == other.default_value, text
    # The space keeps the cache from answering.
    assert parse_schema(f" {ours}") == ours, text
    return ours


def test_every_registered_schema():
    schemas = torch._C._jit_get_all_schemas()
    assert len(schemas) > 4000
    for theirs in schemas:
        ours = assert_agrees(str(theirs), theirs)
        if len({argument.name for argument in ours.arguments}) == len(ours.arguments):
            Binder(ours, lambda name: None)
            assert len(ours.signature.parameters) == len(ours.arguments) + ours.is_vararg


def test_defaults_as_pytorch_s_source_spells_them():
    source = Path(torch.__file__).parents[1] / "torchgen/packaged/ATen/native/native_functions.yaml"
    texts = re.findall(r"- func: (.*=(?:Mean|long|contiguous_format|'|1e).*)", source.read_text())
    assert len(texts) > 50
    for text in texts:
        theirs = torch._C.parse_schema(text)
        assert torch._C.parse_schema(str(assert_agrees(text, theirs))) == theirs


def test_dtype_numbers():
    names = "uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128 bool"
    names += " bfloat16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu"
    for name in (*names.split(), "uint16", "uint32", "uint64"):
        number = torch.ops.prim.dtype(torch.empty(0, dtype=getattr(torch, name)))
        assert parse_schema(f"f(ScalarType a={number}) -> ()").arguments[0].default.name == name
