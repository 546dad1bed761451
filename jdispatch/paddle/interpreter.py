"""Runs a program's steps while JAX traces, with its images channels-last."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jdispatch as jd
from jdispatch.errors import ShapeError
from jdispatch.importing import blaming, in_64_bits, is_double, is_wide
from jdispatch.legacy import KernelSignature, OpDescription
from jdispatch.paddle.operators import SHAPES, mapping
from jdispatch.paddle.planning import Step, names

# Operators of `phi`, by how they take channels-last images.
_WINDOWED = {
    "conv2d": "data_format",
    "conv2d_transpose": "data_format",
    "pool2d": "data_format",
    "interpolate_nearest": "data_layout",
    "interpolate_bilinear": "data_layout",
}
_LAYOUT_ATTRIBUTES = {**_WINDOWED, "batch_norm": "data_layout"}
_UNARY = {
    "assign", "cast", "dropout", "gelu", "hardsigmoid", "hardswish", "relu", "relu6", "scale",
    "sigmoid", "swish", "tanh",
}  # fmt: skip
_BINARY = {"add", "subtract", "multiply", "divide"}
_MOST_SIZES = 4096
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def interpret(
    steps: Sequence[Step], values: Mapping[str, Any], outputs: Sequence[str]
) -> tuple[jax.Array, ...]:
    """The values of `outputs`, from those of the inputs and parameters."""
    variables = _Variables(values)
    for step in steps:
        with _blaming(step.op):
            variables.run(step)
    return tuple(variables.saved(name) for name in outputs)


def _blaming(op: OpDescription) -> contextlib.AbstractContextManager[None]:
    inputs, outputs = (", ".join(names(slots)) for slots in (op.inputs, op.outputs))
    return blaming(f"Paddle's {op.type}({inputs}) -> {outputs}")


def _run(op: OpDescription, operands: Mapping[str, Any]) -> dict[str, Any]:
    """Runs `op` in the saved dtypes, whatever JAX's flag says. A sum of any integers is int64."""
    dtypes = [x.dtype for x in operands.values()]
    dtypes += [value for value in op.attributes.values() if isinstance(value, np.dtype)]
    if not any(is_wide(dtype) or dtype.kind in "biu" for dtype in dtypes):
        return mapping.run(op, operands)
    has_doubles = op.type not in SHAPES and any(map(is_double, dtypes))
    return in_64_bits(lambda: mapping.run(op, operands), has_doubles)


def _run_now(op: OpDescription, operands: Mapping[str, Any]) -> dict[str, Any]:
    """Computes shape arithmetic, where JAX would only record it."""
    with jax.enable_x64(True):
        results = jax.eval_shape(lambda: mapping.run(op, operands))
    for result in results.values():
        if result.size > _MOST_SIZES:
            raise ShapeError(
                f"shape arithmetic on {result.size} numbers; at most {_MOST_SIZES} fit"
            )
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return mapping.run(op, operands)


class _Variables:
    """Each variable is as the program has it, or channels-last.

    XLA moves no transpose across a broadcast or a custom call, so the layout is carried from
    operator to operator here, and undone only for an operator that needs the saved one.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._saved = dict(values)
        self._last: dict[str, jax.Array] = {}

    def saved(self, name: str) -> jax.Array:
        if name not in self._saved:
            self._saved[name] = self._last[name].transpose(_TO_FIRST)
        return self._saved[name]

    def run(self, step: Step) -> None:
        op = step.op
        signature = mapping.signature(op)
        if step.concrete:
            self._saved |= _run_now(op, self._saved_inputs(op))
        elif not self._run_channels_last(op, signature):
            self._saved |= _run(op, self._saved_inputs(op))

    def _saved_inputs(self, op: OpDescription, but: Sequence[str] = ()) -> dict[str, jax.Array]:
        return {name: self.saved(name) for name in names(op.inputs) if name not in but}

    def _rank(self, name: str) -> int:
        return 4 if name in self._last else self._saved[name].ndim

    def _channels_last(self, name: str, axis: int = -1) -> jax.Array:
        if name not in self._last:
            return jd.ops.phi.align(self._saved[name], 4, axis).transpose(_TO_LAST)
        return self._last[name]

    def _run_channels_last(self, op: OpDescription, signature: KernelSignature) -> bool:
        """Runs `op` on channels-last images, if it can and that saves a transpose."""
        kind, axis = signature.base_name, op.attributes.get("axis", -1)
        slots = signature.inputs[: 2 if kind in _BINARY else 1]
        images = [name for slot in slots for name in op.inputs.get(slot, ())]
        if kind not in _WINDOWED and self._last.keys().isdisjoint(images):
            return False
        ranks = {self._rank(name) for name in images}
        changes: dict[str, Any] = {}
        if kind in _LAYOUT_ATTRIBUTES and ranks == {4}:
            if op.attributes.get(_LAYOUT_ATTRIBUTES[kind], "NCHW") != "NCHW":
                return False
            changes[_LAYOUT_ATTRIBUTES[kind]] = "NHWC"
        elif kind == "concat" and ranks == {4} and signature.attributes == ("axis",):
            if op.attributes.get("axis") not in range(-4, 4) or "axis" in op.inputs:
                return False
            changes["axis"] = _TO_FIRST[axis]
        elif not (kind in _UNARY or (kind in _BINARY and max(ranks) == 4)):
            return False
        if any(name in images for slot in op.inputs.keys() - slots for name in op.inputs[slot]):
            return False  # One variable would be needed in both layouts.

        operands = self._saved_inputs(op, but=images)
        operands |= {n: self._channels_last(n, axis if kind in _BINARY else -1) for n in images}
        turned = OpDescription(op.type, op.inputs, {**op.attributes, **changes}, op.outputs)
        self._last |= _run(turned, operands)
        return True
