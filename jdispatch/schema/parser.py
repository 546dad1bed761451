"""Schema text to `Schema`, or to an error with a caret under the place."""

from __future__ import annotations

import functools
import re
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from jdispatch.base.tracebacks import boundary
from jdispatch.errors import SchemaError
from jdispatch.schema.builder import MAX_DEPTH, TOO_DEEP, Builder, Fault
from jdispatch.schema.dims import Arithmetic, Axis, names_in
from jdispatch.schema.messages import describe
from jdispatch.schema.model import Schema
from jdispatch.schema.types import TensorType, kind_name, required

if TYPE_CHECKING:
    import lark

_MAX_BYTES = 64 * 1024
_CONTEXT = 100  # characters shown on each side of a fault

# What to say was expected: the first of these that the parser could have taken.
_EXPECTED = {
    "OPERATOR": "the operator's name, as in `namespace::name`",
    "TYPE": "a type",
    "WORD": "a default value",
    "AXIS": "an axis such as `n`, `3`, `_` or `*batch`",
    "$END": "the end of the schema",
    "SET": "an alias set such as `a`",
    "RSQB": "`]`",
    "COMMA": "`,` or `)`",
    "NAME": "the argument's name",
    "RPAR": "`)`",
    "ARROW": "`->` and the returns (`-> ()` for none)",
    "LPAR": "`(` and the arguments",
}
_SHAPE_HINTS = {
    ",": "axes are parted by spaces, not commas",
    "/": "divide with `//`",
    "-": "write `n-1` or `n - 1`, and `_` for an axis of any size",
    "+": "write `n+1` or `n + 1`",
    "*": "a run of axes is `*name` or `...`, and a square is `n*n`",
    ")": "close the shape with `>`",
}

# Lark builds its scanners lazily, which is not safe from two threads.
_lock = threading.Lock()


@functools.cache
def _parser() -> lark.Lark:
    import lark

    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", transformer=Builder(), maybe_placeholders=False)


def _check_brackets(text: str) -> None:
    """Refuses deep nesting before any of it is parsed."""
    if text.count("(") + text.count("[") <= MAX_DEPTH:
        return
    depth = -1  # The parentheses around the arguments or returns are no level.
    tokens = r""""(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|(?P<open>[(\[])|(?P<close>[)\]])"""
    for match in re.finditer(tokens, text, re.DOTALL):
        depth += (match.lastgroup == "open") - (match.lastgroup == "close")
        if depth > MAX_DEPTH:
            raise Fault(TOO_DEEP, match.start())


def _check_arithmetic(schema: Schema, text: str) -> None:
    """Every name in a shape's arithmetic must get a value from somewhere."""
    if "<" not in text:
        return
    sizes = [
        dim.size
        for argument in schema.arguments + schema.returns
        for type_ in argument.type.walk()
        if isinstance(type_, TensorType)
        for dim in type_.dims or ()
        if isinstance(dim, Axis)
    ]
    known = {size for size in sizes if isinstance(size, str)}
    known |= {arg.name for arg in schema.arguments if kind_name(required(arg.type)) == "int"}
    for name in (name for size in sizes if isinstance(size, Arithmetic) for name in names_in(size)):
        if name not in known:
            use = re.search(rf"<[^<>]*?\b({name})\b", text)
            raise Fault(
                f"`{name}` is neither an axis nor an `int` argument", use.start(1) if use else 0
            )


def _syntax_fault(error: lark.UnexpectedInput, text: str) -> Fault:
    token = getattr(error, "token", None)
    at_end = token is not None and token.type == "$END"
    position = len(text.rstrip()) if at_end else error.pos_in_stream or 0
    # The table merges the lookaheads of like states, so ask what this very state would take.
    state = error.interactive_parser
    state.parser_state.parse_conf.callbacks = {}
    accepted = state.accepts()
    expected = next((words for name, words in _EXPECTED.items() if name in accepted), "more")
    word = re.match(r"\w{1,40}|.", text[position:], re.DOTALL)
    found = f"found `{word[0]}`" if word and not at_end else "the schema ends"
    hint = None
    if word and text.rfind("<", 0, position) > text.rfind(">", 0, position):
        hint = _SHAPE_HINTS.get(word[0])
    elif word and "RSQB" in accepted and text[:position].rstrip().endswith("["):
        hint = "a shape stands in angle brackets, as in `Float<*b n>`"
    elif word and (word[0] == ":" or expected == _EXPECTED["NAME"]):
        hint = "a schema reads `namespace::name(Type name, ...) -> Type`"
    elif word and word[0] in "\"'" and "WORD" in accepted:
        hint = "this string is not closed"
    return Fault(f"expected {expected}, but {found}{f'; {hint}' if hint else ''}", position)


def _with_caret(fault: Fault, text: str) -> str:
    before = re.split(r"[\r\n]", text[: fault.position])[-1]
    after = re.split(r"[\r\n]", text[fault.position :])[0]
    if len(before) > _CONTEXT:
        before = f"...{before[-_CONTEXT:]}"
    if len(after) > _CONTEXT:
        after = f"{after[:_CONTEXT]}..."
    line = "".join(c if c.isprintable() else " " for c in before + after)
    return f"bad schema: {fault.text}\n  {line}\n  {' ' * len(before)}^"


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Schema:
    import lark

    try:
        _check_brackets(text)
        with _lock:
            try:
                schema = _parser().parse(text)
            except lark.UnexpectedInput as error:
                raise _syntax_fault(error, text) from None
        assert isinstance(schema, Schema)
        _check_arithmetic(schema, text)
    except Fault as fault:
        raise SchemaError(_with_caret(fault, text)) from None
    return schema


@boundary
def parse_schema(text: str) -> Schema:
    """Parses a schema such as `"demo::scale(Float<*b n> x, float by=2.0) -> Float<*b n>"`."""
    if not isinstance(text, str):
        raise SchemaError(f"a schema is a string, not {describe(text)}")
    if len(text) > _MAX_BYTES or len(text.encode(errors="replace")) > _MAX_BYTES:
        raise SchemaError(f"a schema can be at most 64 KiB long: {describe(text)}")
    return _parse(text.removeprefix("\ufeff"))
