"""Namespaces that installed packages offer through the entry-point group `jdispatch.namespaces`.

An entry point's name is the namespace and its value is the module that defines the operators.
Python's import lock does the rest: the module runs once, it may look operators up while it runs,
and another thread waits until it is done.
"""

import functools
import importlib

GROUP = "jdispatch.namespaces"

_loaded: set[str] = set()


@functools.cache
def installed() -> dict[str, list[str]]:
    """The modules of each namespace."""
    from importlib.metadata import entry_points

    modules: dict[str, list[str]] = {}
    for point in entry_points(group=GROUP):
        modules.setdefault(point.name, []).append(point.module)
    return modules


def load(namespace: str) -> bool:
    """Imports the namespace's modules. Returns False if this thread is in the middle of that."""
    if namespace in _loaded:
        return True
    names = installed().get(namespace, ())
    try:
        modules = [importlib.import_module(name) for name in names]
    except Exception as error:
        error.add_note(f"while loading the namespace `{namespace}` from {', '.join(names)}")
        raise
    if any(getattr(module.__spec__, "_initializing", False) for module in modules):
        return False
    _loaded.add(namespace)
    return True


def rescan() -> None:
    """Finds packages that were installed since the last look."""
    installed.cache_clear()
    _loaded.clear()
