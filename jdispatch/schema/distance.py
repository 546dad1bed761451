"""How far a value is from a type, for choosing among overloads."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.schema.dims import Run
from jdispatch.schema.dtypes import admit, dtype_of, kind_of
from jdispatch.schema.types import (
    OPAQUE_TYPES,
    DictType,
    ListType,
    NamedType,
    OptionalType,
    Role,
    TensorType,
    TupleType,
    Type,
    UnionType,
)

_NUMBER_AS_SCALAR = 1
_REF_MISPLACED = 1  # a Ref that is only read, or an array that is to be written
_ARRAY_AS_SCALAR = 2
_SPREAD = 2
_WIDENED = 3  # int to float; one more for each further step
_NUMBER_AS_TENSOR = 5
_ARRAY_AS_STATIC = 6  # worse than any traced use, so that eager and jitted calls choose alike
_TYPE_VARIABLE = 12
ANYTHING = 13
_MISFIT = 1000  # the dtype or the rank would be refused

_STEPS = {"int": 0, "float": 1, "complex": 2}
_KIND_STEPS = {"i": 0, "u": 0, "f": 1, "c": 2}


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic)


def _tensor_distance(type_: TensorType, value: Any, written: bool) -> int:
    cost = 0 if _is_array(value) else _NUMBER_AS_TENSOR
    cost += _REF_MISPLACED * (isinstance(value, jax.Ref) != written)
    dtype, weak = dtype_of(value)
    admitted = admit(type_.dtypes, dtype, weak)
    cost += _MISFIT if admitted is None else int(admitted != dtype)
    if type_.dims is not None:
        runs = sum(isinstance(dim, Run) for dim in type_.dims)
        spare = len(getattr(value, "shape", ())) - len(type_.dims) + runs
        cost += _MISFIT * (spare < 0 or (spare > 0 and not runs))
    return cost


def _named_distance(type_: NamedType, value: Any) -> int:
    if type_.name == "Scalar":
        return _ARRAY_AS_SCALAR if _is_array(value) else _NUMBER_AS_SCALAR
    if type_.role is Role.OBJECT:
        return ANYTHING if type_.name in OPAQUE_TYPES else _TYPE_VARIABLE
    if isinstance(value, str):
        return int(type_.kind != "str")
    if type_.kind not in (*_STEPS, "bool"):
        return 0
    steps = _STEPS.get(type_.kind, 0) - _KIND_STEPS.get(kind_of(dtype_of(value)[0]), 0)
    return (_WIDENED + steps - 1 if steps > 0 else 0) + _ARRAY_AS_STATIC * _is_array(value)


def distance(type_: Type, value: Any, written: bool = False) -> int:
    """0 if `value` is exactly a `type_`, and more the more it must be converted.

    It depends on classes, lengths, ranks and dtypes, never on values. For a value that the type
    refuses, the number means nothing.
    """
    match type_:
        case TensorType():
            return _tensor_distance(type_, value, written)
        case NamedType():
            return _named_distance(type_, value)
        case OptionalType():
            return 0 if value is None else distance(type_.element, value, written)
        case ListType() | DictType():
            if isinstance(value, Mapping) and isinstance(type_, DictType):
                keys = max((distance(type_.key, key) for key in value), default=0)
                return keys + distance(ListType(type_.element), list(value.values()), written)
            if isinstance(value, Sequence):
                return max((distance(type_.element, item, written) for item in value), default=0)
            spread = _SPREAD * (not getattr(value, "ndim", 0))
            return spread + distance(type_.element, value, written)
        case TupleType():
            items = value if isinstance(value, Sequence) else [value] * len(type_.elements)
            pairs = zip(type_.elements, items)
            return max((distance(element, item, written) for element, item in pairs), default=0)
        case UnionType():
            return 1 + min(distance(member, value, written) for member in type_.elements)
    return 0
