"""Where in a program the pass is, and how it reports what it finds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jdispatch.base import compat
from jdispatch.primitive.target import Finding, Target
from jdispatch.schema import describe

_NAMED = 4
"""How many primitives, and how many types, a finding names."""


@dataclasses.dataclass(frozen=True)
class Scope:
    target: Target
    in_loop: bool = False
    early: bool = False
    """Whether the program is yet to be differentiated, so that its derivative rules matter."""

    @property
    def is_observed(self) -> bool:
        """Whether anyone reads the findings."""
        return self.target.report is not None

    def report(
        self, eqns: Sequence[Any], replaced: bool, text: str, what: str = "", operands: Any = None
    ) -> None:
        """Tells `explain` what replaced `eqns`, or why nothing did.

        `what` and `operands` stand in for the primitives' names and the first one's operands.
        """
        if self.target.report is None:
            return
        names = list(dict.fromkeys(eqn.primitive.name for eqn in eqns))
        types = [*map(repr, operands)] if operands else [describe(v.aval) for v in eqns[0].invars]
        what = f"{what or _some(names)}({_some(types)})"
        self.target.report(Finding(what, replaced, text, compat.user_line(eqns[0].source_info)))


def _some(items: Sequence[str]) -> str:
    return ", ".join([*items[:_NAMED], *["..."] * (len(items) > _NAMED)])
