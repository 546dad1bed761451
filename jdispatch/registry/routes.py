"""The routes of each JAX primitive, and the patterns of all operators."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jdispatch.registry import contexts
from jdispatch.registry.entry import Entry
from jdispatch.registry.kernel import PLATFORMS
from jdispatch.registry.origin import Origin
from jdispatch.registry.table import Definition


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    primitive: str
    fn: Callable[..., Any]
    origin: Origin
    platform: str | None = None
    owner: object = None
    """What can withdraw it; `None` for nothing."""

    @functools.cached_property
    def takes_site(self) -> bool:
        return "site" in inspect.signature(self.fn).parameters

    def runs_on(self, platform: str) -> bool:
        return self.platform is None or platform in PLATFORMS[self.platform]


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    entry: Entry
    definition: Definition
    """The one that it was written for."""
    fn: Callable[..., Any]
    origin: Origin
    tensors: tuple[str, ...]
    example: tuple[Any, ...]
    """A type for each of `tensors`."""
    numbers: tuple[str, ...]
    """The parameters whose values are read off the program."""
    options: Callable[..., Iterable[Mapping[str, Any]]] | None
    replacement: Callable[..., Any]

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def is_current(self) -> bool:
        return bool(self.entry.table and self.entry.table.definition.agrees_with(self.definition))

    @functools.cached_property
    def takes_match(self) -> bool:
        return "match" in inspect.signature(self.replacement).parameters

    def run(self, attributes: Mapping[str, Any], *arrays: Any) -> Any:
        return self.fn(**dict(zip(self.tensors, arrays)), **attributes)

    def options_for(self, types: Sequence[Any], result: Any = None) -> Iterable[Mapping[str, Any]]:
        if self.options and "result" in inspect.signature(self.options).parameters:
            return self.options(*types, result=result)
        return self.options(*types) if self.options else [{}]


def _is_again(new: Route | Pattern, old: Route | Pattern) -> bool:
    """Whether `new` is `old` once more, from a reloaded module or a cell that is run again."""
    names = {getattr(each.fn, "__qualname__", None) for each in (new, old)}
    is_rerun = new.origin.same_place(old.origin) and new.origin.code is not old.origin.code
    return is_rerun and len(names) == 1


def is_shipped(origin: Origin) -> bool:
    return origin.module.startswith("jdispatch_kernels.")


_patterns: list[Pattern] = []
_routes: dict[str, tuple[Route, ...]] = {}
_loaded: set[str] = set()
_read: set[str] = set()
"""The primitives whose routes something that JAX has cached may depend on."""
_PATTERNS = "<patterns>"
"""In `_read`, it stands for all the patterns."""


@functools.cache
def _shipped() -> dict[str, list[str]]:
    return importlib.import_module("jdispatch_kernels.routing").MODULES


def load(name: str) -> None:
    """Imports the shipped modules that have routes or patterns for a primitive."""
    for module in _shipped().get(name, ()):
        if module not in _loaded:
            importlib.import_module(module)
            _loaded.add(module)


def read(primitive: str) -> tuple[Route, ...]:
    """The routes, for a use that JAX may cache: the next change invalidates what is traced."""
    if primitive not in _read:
        load(primitive)
        _read.add(primitive)
    return _routes.get(primitive, ())


def add(route: Route) -> None:
    listed = _shipped().get(route.primitive, [])

    def rank(each: Route) -> int:
        """Shipped routes come last, in an order that does not depend on which was loaded first."""
        return -listed.index(each.origin.module) if each.origin.module in listed else -len(listed)

    with contexts.lock:
        older = _routes.get(route.primitive, ())
        kept = (old for old in older if old.owner is not route.owner or not _is_again(route, old))
        _commit(route.primitive, tuple(sorted((route, *kept), key=rank)))


def patterns(primitives: set[str]) -> list[Pattern]:
    """The users' patterns, and the shipped ones that a program of `primitives` may have."""
    modules: set[str] = set()
    for needed, listed in _shipped().items():
        if primitives.issuperset(needed.split("+")):
            load(needed)
            modules.update(listed)
    _read.add(_PATTERNS)
    return [
        pattern
        for pattern in reversed(_patterns)
        if (pattern.origin.module in modules or not is_shipped(pattern.origin))
        and pattern.is_current
    ]


def add_pattern(pattern: Pattern) -> None:
    with contexts.lock:
        _patterns[:] = [
            old
            for old in _patterns
            if old.entry is not pattern.entry or not _is_again(pattern, old)
            if old.entry.table is not None
        ] + [pattern]
        # A shipped one is loaded before the first program that could have it.
        if _PATTERNS in _read and not is_shipped(pattern.origin):
            _invalidate()


def withdraw(owner: object) -> None:
    with contexts.lock:
        for primitive, found in list(_routes.items()):
            if any(route.owner is owner for route in found):
                _commit(primitive, tuple(route for route in found if route.owner is not owner))


def _commit(primitive: str, found: tuple[Route, ...]) -> None:
    _routes[primitive] = found
    if primitive in _read:
        _invalidate()


def _invalidate() -> None:
    _read.clear()
    contexts.invalidate_traces()
