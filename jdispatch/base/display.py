"""Tables that read well in a terminal and in a notebook."""

import dataclasses
import html
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from jdispatch.base import ipython

_LONGEST_LAST_RULE = 40
_CELL = 'style="text-align:left;vertical-align:top;padding:2px 14px 2px 0"'


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A title, a table and notes. All of it is text, whatever characters it holds."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        rows = [[_printable(re.sub(r"\n *", " ", str(c))) for c in row] for row in self.rows]
        if rows:
            widths = [max(map(len, column)) for column in zip(self.header, *rows)]
            widths[-1] = min(widths[-1], _LONGEST_LAST_RULE)
            rows = [list(self.header), ["-" * width for width in widths], *rows]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        notes = [line for note in self.notes for line in textwrap.indent(note, "  ").split("\n")]
        return "\n".join(map(_printable, [self.title, *lines, *notes]))

    def html(self) -> str:
        """Sets no colour, so it follows a light or a dark theme."""

        def row(tag: str, cells: Sequence[Any]) -> str:
            inner = (f"<{tag} {_CELL}>{html.escape(str(cell))}</{tag}>" for cell in cells)
            return f"<tr>{''.join(inner)}</tr>"

        parts = [
            f'<div style="font-family:monospace;font-weight:bold">{html.escape(self.title)}</div>'
        ]
        if self.rows:
            body = "".join(row("td", cells) for cells in self.rows)
            head = row("th", self.header)
            parts.append(
                f'<table style="margin:6px 0"><thead>{head}</thead><tbody>{body}</tbody></table>'
            )
        parts += [f'<div style="white-space:pre-wrap">{html.escape(n)}</div>' for n in self.notes]
        # The classes keep a notebook from reading a `$` as the start of a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _printable(line: str) -> str:
    """Spells out what a terminal would act on, such as a line break or an escape code."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


class Shown:
    """Gives a class that has `_sheet` its printed and its notebook forms."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # IPython prefers a class's own `__repr__` to a `_repr_pretty_` that it inherits.
        cls._repr_pretty_ = cls._repr_pretty_  # type: ignore[method-assign]

    def _sheet(self) -> Sheet:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._sheet().text()

    def _repr_html_(self) -> str:
        return self._sheet().html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self) if ipython.is_in_container(printer) else str(self))
