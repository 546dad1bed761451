"""Tables that read well in a terminal and in a notebook."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

_CELL = 'style="text-align:left;vertical-align:top;padding:2px 14px 2px 0"'


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A title, a table and notes. All of it is text, whatever characters it holds."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        rows = [[str(cell) for cell in row] for row in self.rows]
        if rows:
            widths = [max(map(len, column)) for column in zip(self.header, *rows)]
            rows = [list(self.header), ["-" * width for width in widths], *rows]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        notes = ["  " + note.replace("\n", "\n  ") for note in self.notes]
        return "\n".join([self.title, *lines, *notes])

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


class Shown:
    """Gives a class that has `_sheet` its printed and its notebook forms."""

    __slots__ = ()

    def _sheet(self) -> Sheet:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._sheet().text()

    def _repr_html_(self) -> str:
        return self._sheet().html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
