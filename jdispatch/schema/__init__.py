"""Schemas: the language, argument binding, shapes, and inference from annotations."""

from jdispatch.schema.binding import Binder, check_order, check_signature, split_arguments
from jdispatch.schema.dtypes import NUMBERS, PLAIN, admit, declared, is_key
from jdispatch.schema.inference import schema_from_function
from jdispatch.schema.messages import PADDING_ADVICE, describe, message
from jdispatch.schema.model import Argument, Schema
from jdispatch.schema.parser import parse_schema
from jdispatch.schema.shapes import Shapes
from jdispatch.schema.types import ClassType, ListType, NamedType, OptionalType, Role

__all__ = [
    "NUMBERS",
    "PADDING_ADVICE",
    "PLAIN",
    "Argument",
    "Binder",
    "ClassType",
    "ListType",
    "NamedType",
    "OptionalType",
    "Role",
    "Schema",
    "Shapes",
    "admit",
    "check_order",
    "check_signature",
    "declared",
    "describe",
    "is_key",
    "message",
    "parse_schema",
    "schema_from_function",
    "split_arguments",
]
