"""Default values as schema text, in both directions."""

import re
from typing import Any

import numpy as np

from jdispatch.schema.dtypes import DTYPES
from jdispatch.schema.types import ListType, TupleType, Type, kind_name, required

# PyTorch prints a default of these types as the number that its C++ enum has.
_SCALAR_TYPES = {
    **dict(
        enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))
    ),
    **{9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16"},
    **{23: "float8_e5m2", 24: "float8_e4m3fn", 25: "float8_e5m2fnuz", 26: "float8_e4m3fnuz"},
    **{27: "uint16", 28: "uint32", 29: "uint64", 44: "float8_e8m0fnu"},
}
_SPARSE = ("sparse_coo", "sparse_csr", "_mkldnn", "sparse_csc", "sparse_bsr", "sparse_bsc")
_MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
_ENUMS = {
    "ScalarType": _SCALAR_TYPES,
    "Layout": dict(enumerate(("strided", *_SPARSE, "jagged"))),
    "MemoryFormat": dict(enumerate(_MEMORY_FORMATS)),
}
_DTYPE_WORDS = {
    **{dtype.name: dtype.name for dtype in DTYPES.values()},
    **{"short": "int16", "int": "int32", "long": "int64", "half": "float16", "float": "float32"},
    **{"double": "float64", "complex": "complex64", "cfloat": "complex64", "cdouble": "complex128"},
}
_CONSTANTS = {"None": None, "True": True, "False": False}
_ESCAPES = dict(zip("abfnrtv\\\"'", "\a\b\f\n\r\t\v\\\"'"))
_QUOTED = {code: f"\\{code:03o}" for code in (*range(32), 127)} | {
    ord(character): f"\\{letter}" for letter, character in _ESCAPES.items() if letter != "'"
}


def read_integer(text: str) -> int:
    if len(text) > 24 or not -(2**63) <= int(text) < 2**64:
        raise ValueError("this number does not fit in 64 bits")
    return int(text)


def read_number(text: str, kind: str | None) -> Any:
    """The value of a number where a `kind` is wanted. Raises ValueError, as the others here do."""
    if text.endswith("j"):
        return complex(text)
    if not text.lstrip("+-").isdigit():
        return float(text)
    number = read_integer(text)
    if kind in _ENUMS:
        if number not in _ENUMS[kind]:
            raise ValueError(f"JAX has no {kind} for PyTorch's number {number}")
        return _ENUMS[kind][number]
    return bool(number) if kind == "bool" and number in (0, 1) else number


def read_word(text: str, kind: str | None) -> Any:
    """The value of a bare word where a `kind` is wanted."""
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if kind == "int" and text == "Mean":  # PyTorch's `reduction`
        return 1
    name = text.rpartition(".")[2]  # `torch.float32`, `jnp.float32`
    if kind == "ScalarType" and name in _DTYPE_WORDS:
        return _DTYPE_WORDS[name]
    if kind in ("Device", "QScheme") or (kind in _ENUMS and name in _ENUMS[kind].values()):
        return name
    if text.capitalize() in _CONSTANTS:
        raise ValueError(f"write `{text.capitalize()}`")
    raise ValueError(f"unknown default `{text}`" + ("; put it in quotes" if kind == "str" else ""))


def read_string(text: str) -> str:
    """The value of a quoted string with C's escapes. Octal ones are the bytes of UTF-8."""

    def unescape(match: re.Match[str]) -> str:
        if match[1]:
            return bytes(int(code, 8) for code in match[1].split("\\")[1:]).decode()
        if match[2] not in _ESCAPES:
            raise ValueError(f"unknown escape `{match[0]}`; write a backslash as `\\\\`")
        return _ESCAPES[match[2]]

    return re.sub(r"((?:\\[0-3][0-7]{2})+)|\\(.)", unescape, text[1:-1], flags=re.DOTALL)


def element_type(type_: Type, index: int) -> Type:
    """The type of one item in a bracketed default."""
    type_ = required(type_)
    if isinstance(type_, TupleType) and index < len(type_.elements):
        return type_.elements[index]
    return type_.element if isinstance(type_, ListType) else type_


def format_literal(value: Any, type_: Type) -> str:
    """Schema text for a default in canonical form. Raises ValueError if there is none."""
    type_ = required(type_)
    if isinstance(value, tuple | list):
        items = [format_literal(item, element_type(type_, i)) for i, item in enumerate(value)]
        spread = isinstance(type_, ListType) and type_.spreads and len(items) == type_.size
        return items[0] if spread and len(set(items)) == 1 else f"[{', '.join(items)}]"
    if isinstance(value, np.dtype):
        if kind_name(type_) != "ScalarType":
            return f'"{value.name}"'
        return "long" if value.name == "int64" else value.name  # PyTorch reads only `long`.
    if isinstance(value, str):
        is_word = value in _ENUMS.get(kind_name(type_) or "", {}).values()
        return value if is_word else f'"{value.translate(_QUOTED)}"'
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, complex):
        return f"{value.real}{value.imag:+}j"
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    raise ValueError("a default is None, a number, a string, a dtype or a list of those")
