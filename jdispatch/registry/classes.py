"""The classes that schemas can name as types."""

from typing import Any

registered: dict[str, Any] = {}
"""By "ns.Name": an object that `isinstance` accepts as the class."""


def resolve_class(name: str) -> Any:
    return registered.get(name)
