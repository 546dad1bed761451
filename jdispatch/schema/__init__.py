"""Schemas: the language, argument binding, shapes, and inference from annotations."""

from jdispatch.schema.binding import Binder, check_order, check_signature, split_arguments
from jdispatch.schema.dims import Axis, Run
from jdispatch.schema.dtypes import NUMBERS, PLAIN, admit
from jdispatch.schema.inference import schema_from_function
from jdispatch.schema.messages import describe, message
from jdispatch.schema.model import Argument, Schema
from jdispatch.schema.parser import parse_schema
from jdispatch.schema.shapes import Shapes
from jdispatch.schema.types import (
    Alias,
    ClassType,
    DictType,
    ListType,
    NamedType,
    OptionalType,
    Role,
    TensorType,
    TupleType,
    Type,
)

__all__ = [
    "NUMBERS",
    "PLAIN",
    "Alias",
    "Argument",
    "Axis",
    "Binder",
    "ClassType",
    "DictType",
    "ListType",
    "NamedType",
    "OptionalType",
    "Role",
    "Run",
    "Schema",
    "Shapes",
    "TensorType",
    "TupleType",
    "Type",
    "admit",
    "check_order",
    "check_signature",
    "describe",
    "message",
    "parse_schema",
    "schema_from_function",
    "split_arguments",
]
