"""Interfaces: questions that a pass can ask of any operator that has registered an answer.

Any class can name an interface. If it has a static `verify(schema, implementation)`, that runs at
registration.
"""

import dataclasses
import enum
from typing import Any

from jdispatch.errors import RegistrationError
from jdispatch.schema import Schema, check_signature, message

__all__ = ["Autocast", "Cost"]


@dataclasses.dataclass(frozen=True)
class Cost:
    """The work of a call.

    An implementation takes the schema's arguments, with a `jax.ShapeDtypeStruct` for each array.
    It returns a `Cost`, or the FLOPs alone; the bytes are then those of the operands and results.
    """

    flops: int = 0
    bytes: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.bytes + other.bytes)

    def __mul__(self, times: int) -> "Cost":
        return Cost(self.flops * times, self.bytes * times)

    @staticmethod
    def verify(schema: Schema, implementation: Any) -> None:
        check_signature(schema, implementation, "cost model")


class Autocast(enum.Enum):
    """What `jd.autocast` does to an operator's floating-point tensors. float64 is left alone."""

    LOWER = "cast them to the context's dtype"
    FLOAT32 = "cast them to float32"
    PROMOTE = "cast them to the widest among them"

    @staticmethod
    def verify(schema: Schema, implementation: Any) -> None:
        if not isinstance(implementation, Autocast):
            policies = ", ".join(str(policy) for policy in Autocast)
            text = f"an autocast policy is one of {policies}, not {implementation!r}"
            raise RegistrationError(message(schema, text))
