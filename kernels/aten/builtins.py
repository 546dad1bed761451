"""Composites that Python's own syntax calls for: `2 - x`, `x // 2`, and one number for a list."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

import jdispatch as jd

_NUMBERS = ("int", "float")

# `a <name> b` for a number `a` and a tensor `b`.
_REFLECTED: dict[str, Callable[[Any, Array], Array]] = {
    "mul": lambda a, b: jd.ops.aten.mul.Scalar(b, a),
    "add": lambda a, b: jd.ops.aten.add.Scalar(b, a),
    "sub": lambda a, b: jd.ops.aten.rsub.Scalar(b, a),
    "div": lambda a, b: jd.ops.aten.div.Tensor(a, b),
    "eq": lambda a, b: jd.ops.aten.eq.Scalar(b, a),
    "ne": lambda a, b: jd.ops.aten.ne.Scalar(b, a),
    "lt": lambda a, b: jd.ops.aten.gt.Scalar(b, a),
    "le": lambda a, b: jd.ops.aten.ge.Scalar(b, a),
    "gt": lambda a, b: jd.ops.aten.lt.Scalar(b, a),
    "ge": lambda a, b: jd.ops.aten.le.Scalar(b, a),
}
_LENGTHS = {"_single": 1, "_pair": 2, "_triple": 3, "_quadruple": 4}


def _list_of(length: int) -> Callable[[Sequence[Any]], list[Any]]:
    def kernel(values: Sequence[Any]) -> list[Any]:
        # The schema's `[length]` has already spread a single number.
        if len(values) != length:
            raise jd.ArgumentError(
                f"`x` must be one number or a list of {length}, not {list(values)}"
            )
        return list(values)

    return kernel


for _name, _fn in _REFLECTED.items():
    _template = f"aten::{_name}.{{T}}_Tensor({{T}} a, Tensor b) -> Tensor"
    jd.op_family(_template, composite=True, T=_NUMBERS)(_fn)
for _name, _length in _LENGTHS.items():
    _template = f"aten::{_name}.{{T}}({{T}}[{_length}] x) -> {{T}}[]"
    jd.op_family(_template, composite=True, T=_NUMBERS)(_list_of(_length))


@jd.op_family(
    "aten::floordiv.Tensor_{T}(Tensor self, {T} other) -> Tensor",
    composite=True,
    T=[*_NUMBERS, "Tensor"],
)
def floordiv(x: Array, other: Any) -> Array:
    return jd.ops.aten.floor_divide(x, other)
