"""What a program is lowered for."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jdispatch.base import compat
from jdispatch.primitive.call import Call
from jdispatch.registry.foreign_kernel import KernelCall
from jdispatch.registry.selection import Choice


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something that the rewriting pass replaced, or looked at and left to XLA."""

    what: str
    """The primitives concerned, with the types that they work on."""
    replaced: bool
    text: str
    """What replaced it, or why nothing did."""
    line: str
    """The file and line of the user's code."""
    count: int = 1
    """How many times the program has it."""


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    export: bool = False
    auto_partitioned: bool = False
    """Whether XLA will spread the program over several devices."""
    observe: Callable[[Call, KernelCall, Choice], None] | None = None
    """Told of each choice. It may stop the expansion by raising."""
    report: Callable[[Finding], None] | None = None
    """Told of each finding of the rewriting pass."""
    mapped: bool = False
    """Whether a `vmap` is still to be applied to the code, so that the pass has to wait."""
    tuning: bool = False
    """Whether the pass is to call an operator wherever one of its kernels could win a race."""

    @classmethod
    def of(cls, ctx: Any, platform: str | None = None) -> "Target":
        """The target of a lowering rule's context."""
        module = ctx.module_context
        export = module.lowering_parameters.for_export
        return cls(
            platform or (ctx.platforms or module.platforms)[0],
            export,
            auto_partitioned=not export and compat.spans_devices(module.axis_context),
        )
