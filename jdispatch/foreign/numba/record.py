"""The record of a Numba kernel: its code, and each value that the code can name.

Numba never sees the user's functions. It compiles copies that are rebuilt from the record and
hold nothing else, so the record's digest determines the machine code. What can't be taken apart,
such as a `stencil` or an `overload`, is passed through with a doubt. A record with a doubt stands
for those very objects, and so for this process alone.
"""

import dataclasses
import enum
import hashlib
import importlib
import secrets
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jdispatch.foreign.numba.vouching import (
    Doubt,
    describe,
    is_numba_type,
    is_trusted,
    trusted_name,
    vouch,
)
from jdispatch.registry.fingerprint import captured, dotted_names, fingerprint

# Division by zero gives what it gives in JAX, not an exception.
_INHERITED = {"fastmath": False, "boundscheck": True, "error_model": "numpy"}
# Not `parallel`: Numba's own threads abort the process when two of XLA's call them at once.
_OPTIONS = (*_INHERITED, "inline", "forceinline", "_nrt")
_DATA = (
    type(None), type(...), int, float, complex, str, bytes, slice, np.ndarray, np.generic, np.dtype,
    enum.Enum,
)  # fmt: skip
DEFAULTS, KEYWORD_DEFAULTS, CELL = "(defaults)", "(keyword defaults)", "cell "
"""The names of a function's parts that are not globals."""

# The objects are held so that no id is used twice.
_tokens: dict[int, tuple[str, Any]] = {}


class Kind(enum.Enum):
    FUNCTION = "one that Numba compiles; its parts are the values that it names"
    INTRINSIC = "Python code that emits IR"
    MODULE = "its parts are the attributes that are read"
    TUPLE = "its parts are its items"
    VALUE = "anything else"


@dataclasses.dataclass(eq=False)
class Node:
    kind: Kind
    value: Any
    content: str = ""
    """What it is apart from its parts, in any process."""
    parts: dict[str, "Node"] = dataclasses.field(default_factory=dict)
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each object that `content` can't stand for, its token in this process and its name."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Those of `numba.njit` or of `intrinsic`."""
    signatures: tuple[Any, ...] = ()
    """The only ones that a helper takes, if it was declared with some."""

    def walk(self) -> list["Node"]:
        """This node and each one below it, once."""
        found, seen = [self], {self}
        for node in found:
            new = [part for part in dict.fromkeys(node.parts.values()) if part not in seen]
            found += new
            seen.update(new)
        return found

    def digest(self, exact: bool = True) -> str:
        """Equal exact digests mean equal code. The others are equal in every process."""
        numbers = {node: number for number, node in enumerate(self.walk())}
        lines = [
            (node.kind.name, node.content, [(n, numbers[p]) for n, p in node.parts.items()],
             [*node.doubts] * exact)
            for node in numbers
        ]  # fmt: skip
        return hashlib.sha256(repr(lines).encode()).hexdigest()

    def doubt(self) -> str | None:
        """The first thing that keeps the record from being vouched for."""
        return next((name for node in self.walk() for name in node.doubts.values()), None)

    def add_doubt(self, value: Any, name: str) -> None:
        token, _ = _tokens.setdefault(id(value), (secrets.token_hex(16), value))
        self.doubts[token] = name


def record(function: Any, options: Mapping[str, Any]) -> Node:
    """The record of a plain or `njit` function as things stand. `options` override its own."""
    return _Recorder().kernel(function, options)


class _Recorder:
    def __init__(self) -> None:
        # Before Numba is imported there are none of its objects, and nothing extends it.
        name = "jdispatch.foreign.numba.internals"
        self._numba: Any = importlib.import_module(name) if "numba" in sys.modules else None
        self._extensions = self._numba.extensions() if self._numba else []
        self._helpers: dict[Any, Node] = {}
        self._values: dict[int, tuple[Node, Any]] = {}

    def kernel(self, function: Any, options: Mapping[str, Any]) -> Node:
        source = getattr(function, "py_func", function)
        node = Node(Kind.FUNCTION, source, options={**_options(function, _INHERITED), **options})
        self._fill(node)
        return node

    def _node(self, value: Any, paths: list[tuple[str, ...]], caller: Node) -> Node:
        """`paths` are the chains of attributes that `caller` reads from the value."""
        if isinstance(value, types.ModuleType):
            return self._module(value, paths, caller)
        if isinstance(value, tuple):
            items = {str(i): self._node(item, [()], caller) for i, item in enumerate(value)}
            return dataclasses.replace(self._value(type(value)), kind=Kind.TUPLE, value=value,
                                       parts=items)  # fmt: skip
        if not self._is_helper(value):
            return self._value(value)
        options = _options(value, caller.options)
        key = id(value), fingerprint(options)
        if key not in self._helpers:
            source = getattr(value, "py_func", value)
            signatures = self._numba.fixed_signatures(value) if source is not value else ()
            self._helpers[key] = Node(Kind.FUNCTION, source, options=options, signatures=signatures)
            self._fill(self._helpers[key])
        return self._helpers[key]

    def _is_helper(self, value: Any) -> bool:
        if not isinstance(value, types.FunctionType):
            return bool(self._numba and self._numba.is_dispatcher(value))
        own = [extension for extension in self._extensions if extension.subject is value]
        is_jitable = bool(own) and all(extension.code is value for extension in own)
        return is_jitable or hasattr(value, "__jdispatch_helper__")

    def _fill(self, node: Node) -> None:
        function = node.value
        signatures = [(s.return_type, *s.args) for s in node.signatures]
        self._describe(node, (function.__code__, sorted(node.options.items()), signatures))
        chains, cells = dotted_names(function.__code__), captured(function)
        for name in dict.fromkeys(chain[0] for chain in chains):
            paths = [chain[1:] for chain in chains if chain[0] == name]
            if name in cells:
                node.parts[CELL + name] = self._node(cells[name], paths, node)
            for scope in function.__globals__, function.__builtins__:
                if name in scope:
                    node.parts[name] = self._node(scope[name], paths, node)
                    break
        keywords = tuple((function.__kwdefaults__ or {}).items())
        node.parts[DEFAULTS] = self._node(function.__defaults__, [], node)
        node.parts[KEYWORD_DEFAULTS] = self._node(keywords, [], node)

        names = set(_names(function.__code__))
        for extension in self._extensions:
            subject = extension.subject
            if subject in names if isinstance(subject, str) else extension.may_be_anywhere():
                self._add_extension(node, extension)
            elif subject is None and extension.is_editable:
                # Compiling again will show whether it takes the place of what Numba would do.
                node.content += fingerprint(extension.code)
        if self._numba and self._numba.overrides_bounds_checks():
            node.add_doubt(self._numba.overrides_bounds_checks(), "`numba.config.BOUNDSCHECK`")

    def _module(self, module: types.ModuleType, paths: list[tuple[str, ...]], caller: Node) -> Node:
        node = Node(Kind.MODULE, module, module.__name__ * is_trusted(module.__name__))
        if () in paths:
            # It goes by another name from here on, so any attribute may be meant.
            if not is_trusted(module.__name__):
                node.add_doubt(module, f"the module {describe(module)} as a whole")
            held = vars(module)
            names = [name for name in _names(caller.value.__code__) if name in held]
            paths = paths + [(n,) for n in names if not isinstance(held[n], types.ModuleType)]
        for name in dict.fromkeys(path[0] for path in paths if path):
            if hasattr(module, name):
                below = [path[1:] for path in paths if path[:1] == (name,)]
                node.parts[name] = self._node(getattr(module, name), below, caller)
        return node

    def _value(self, value: Any) -> Node:
        if id(value) in self._values:
            return dataclasses.replace(self._values[id(value)][0])
        node = Node(Kind.VALUE, value)
        self._values[id(value)] = node, value
        if name := trusted_name(value):
            node.content = name
        elif definition := self._numba and self._numba.intrinsic_definition(value):
            self._describe(node, definition)
            node.kind, (node.value, node.options) = Kind.INTRINSIC, definition
        elif _is_constant(value):
            self._describe(node, value)
        else:
            node.content = fingerprint(value)
            node.add_doubt(value, describe(value))
        for extension in self._extensions if callable(value) else ():
            if extension.subject is value:
                self._add_extension(node, extension)
        return node

    def _describe(self, node: Node, value: Any) -> None:
        try:
            node.content = vouch(value)
        except Doubt as doubt:
            node.content = fingerprint(value)
            node.add_doubt(node.value, str(doubt))

    def _add_extension(self, node: Node, extension: Any) -> None:
        # Its code may use any other that the program has defined.
        others = [other.code for other in self._extensions if other.is_editable]
        node.content += fingerprint([extension.code, *others * extension.is_editable])
        node.add_doubt(extension.code, f"an extension of Numba in `{extension.module}`")


def _options(function: Any, inherited: Mapping[str, Any]) -> dict[str, Any]:
    own = getattr(function, "__jdispatch_helper__", None) or getattr(function, "targetoptions", {})
    return {
        **{name: inherited[name] for name in _INHERITED},
        **{name: own[name] for name in _OPTIONS if own.get(name) is not None},
        "locals": dict(getattr(function, "locals", {})),
    }


def _is_constant(value: Any) -> bool:
    """Whether Numba knows what to make of the value with no help from an extension."""
    if isinstance(value, type):
        return issubclass(value, tuple | enum.Enum | BaseException)
    return isinstance(value, _DATA) or is_numba_type(type(value))


def _names(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that the code and the functions inside it name."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
