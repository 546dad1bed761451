"""What can be settled about a program before it sees any input."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from jdispatch.errors import DispatchError, NotRegisteredError, UnsupportedError
from jdispatch.legacy import DeprecatedOperatorError, OpDescription
from jdispatch.paddle.operators import SHAPES, check_unread_attributes, mapping
from jdispatch.paddle.program import Program


@dataclasses.dataclass(frozen=True)
class Step:
    op: OpDescription
    concrete: bool
    """Whether it is shape arithmetic, which is computed while tracing."""


def names(slots: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Every variable in `slots`."""
    return (name for slot in slots.values() for name in slot)


def plan(program: Program) -> tuple[list[Step], set[str]]:
    """The steps, and the parameters that are sizes rather than weights."""
    _check_supported(program)

    # Shape arithmetic depends on no input's values, and ends in an operator's attribute.
    known = {name for name, type in program.parameters.items() if type.dtype.kind in "iu"}
    for op in program.ops:
        if op.type in SHAPES or known.issuperset(names(op.inputs)):
            known.update(names(op.outputs))
    needed: set[str] = set()
    steps = []
    for op in reversed(program.ops):
        concrete = not needed.isdisjoint(names(op.outputs))
        slots = (
            op.inputs if concrete and op.type not in SHAPES else mapping.signature(op).attributes
        )
        needed |= known & {name for slot in slots for name in op.inputs.get(slot, ())}
        steps.append(Step(op, concrete))
    return steps[::-1], needed & program.parameters.keys()


def _check_supported(program: Program) -> None:
    read = {*program.outputs, *(name for op in program.ops for name in names(op.inputs))}
    refusals: collections.Counter[tuple[str, str]] = collections.Counter()
    for op in program.ops:
        try:
            check_unread_attributes(op)
            computed = mapping.signature(op).outputs
            for slot, written in op.outputs.items():
                if slot not in computed and not read.isdisjoint(written):
                    raise UnsupportedError(f"its output `{slot}` is used, but is not computed")
        except DispatchError as error:
            absent = isinstance(error, NotRegisteredError)
            why = (
                "no operator"
                if absent and not isinstance(error, DeprecatedOperatorError)
                else error
            )
            refusals[op.type, str(why)] += 1
    if refusals:
        lines = [f"  {type} ({count}x): {why}" for (type, why), count in sorted(refusals.items())]
        advice = "To add one, define it in `phi` or map it on `jdispatch.paddle.mapping`."
        raise UnsupportedError("\n".join(["the model has unsupported operators:", *lines, advice]))
