"""The routes of each JAX primitive, newest first."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from jdispatch.registry import contexts
from jdispatch.registry.kernel import PLATFORMS
from jdispatch.registry.origin import Origin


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

    def replaces(self, other: "Route") -> bool:
        """Whether it is `other` again, from a reloaded module or a cell that is run again."""
        names = {getattr(route.fn, "__qualname__", None) for route in (self, other)}
        is_again = (
            self.origin.same_place(other.origin) and self.origin.code is not other.origin.code
        )
        return self.owner is other.owner and len(names) == 1 and is_again


_routes: dict[str, tuple[Route, ...]] = {}
_read: set[str] = set()
"""The primitives whose routes something that JAX has cached may depend on."""


@functools.cache
def _shipped() -> dict[str, list[str]]:
    return importlib.import_module("jdispatch_kernels.routing").MODULES


def load(name: str) -> None:
    """Imports the shipped modules that have routes or patterns for a primitive."""
    for module in _shipped().get(name, ()):
        importlib.import_module(module)


def read(primitive: str) -> tuple[Route, ...]:
    """The routes, for a use that JAX may cache: the next change invalidates what is traced."""
    if primitive not in _read:
        load(primitive)
        _read.add(primitive)
    return _routes.get(primitive, ())


def add(route: Route) -> None:
    if not route.origin.module.startswith("jdispatch_kernels."):
        load(route.primitive)  # Or the shipped routes would later come before the caller's.
    with contexts.lock:
        older = _routes.get(route.primitive, ())
        _commit(route.primitive, (route, *(old for old in older if not route.replaces(old))))


def withdraw(owner: object) -> None:
    with contexts.lock:
        for primitive, found in list(_routes.items()):
            if any(route.owner is owner for route in found):
                _commit(primitive, tuple(route for route in found if route.owner is not owner))


def _commit(primitive: str, found: tuple[Route, ...]) -> None:
    _routes[primitive] = found
    if primitive in _read:
        _read.clear()
        contexts.invalidate_traces()
