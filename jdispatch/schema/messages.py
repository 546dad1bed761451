"""The parts that error messages share."""

import reprlib
from collections.abc import Sequence
from typing import Any

import jax

from jdispatch.schema.model import Schema

PADDING_ADVICE = """\
A result's size can't depend on the data. Take the most that it can be as an argument, pad to that,
and return the count too:
    f(Float<n> x, int size) -> (Float<size> values, Int32<> count)
    found = x[x > 0][:size]  # In a `jd.numpy_kernel`.
    return np.pad(found, (0, size - len(found))), len(found)"""


class _ShortRepr(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, int) and x.bit_length() > 128:  # `repr` refuses the longest
            return f"an int of {x.bit_length()} bits"
        if isinstance(x, type) or not (hasattr(x, "dtype") and hasattr(x, "shape")):
            return super().repr1(x, level)
        if not isinstance(x.shape, tuple):
            return super().repr1(x, level)
        text = f"{x.dtype}{format_shape(x.shape)}"
        return f"Ref({text})" if isinstance(x, jax.Ref) else text


_short = _ShortRepr()
_short.maxlevel, _short.maxother = 3, 60


def format_shape(shape: Sequence[Any]) -> str:
    return f"[{','.join(map(str, shape))}]"


def describe(value: Any) -> str:
    """Text such as `float32[4,16]` for an array, and a short `repr` for anything else."""
    return _short.repr(value)


def message(schema: Schema, text: str) -> str:
    """`text` after the operator's name, with the schema on a line of its own."""
    return f"{schema.full_name}: {text}\n  {schema}"
