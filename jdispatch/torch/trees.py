"""The nesting of a program's inputs and outputs, in containers that JAX knows."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from jdispatch.errors import ArgumentError
from jdispatch.importing import Fields


def build(spec: Any, leaves: Iterator[Any]) -> Any:
    """The tree that PyTorch's `TreeSpec` describes."""
    if spec.is_leaf():
        return next(leaves)
    children = [build(child, leaves) for child in spec.children()]
    if spec.type is collections.namedtuple:
        return spec.context(*children)
    if spec.type in (dict, collections.OrderedDict):
        return spec.type(zip(spec.context, children))
    # A `ModelOutput` keeps its keys as the context; a dataclass and a `defaultdict` inside it.
    for keys in (spec.context, *spec.context) if isinstance(spec.context, list) else ():
        is_names = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
        if is_names and len(keys) == len(children):
            return Fields(zip(keys, children))
    return children if spec.type is list else tuple(children)


def match(template: Any, value: Any, path: str) -> Iterator[tuple[Any, Any]]:
    """Pairs each leaf of `template` with what `value` has in its place."""
    if isinstance(template, Mapping):
        if isinstance(template, Fields) and not isinstance(value, Mapping):
            value = {key: getattr(value, key) for key in template if hasattr(value, key)}
        if not isinstance(value, Mapping) or value.keys() != template.keys():
            raise ArgumentError(f"`{path}` must be a dict with the keys {list(template)}")
        for key, part in template.items():
            yield from match(part, value[key], f"{path}[{key!r}]")
    elif isinstance(template, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(template):
            raise ArgumentError(f"`{path}` must be a list or a tuple of {len(template)}")
        for index, part in enumerate(template):
            yield from match(part, value[index], f"{path}[{index}]")
    else:
        yield template, value
