"""A model's structured result. It is apart from the importer, so that it loads without PyTorch."""

import collections
from typing import Any

import jax


class Fields(collections.OrderedDict):
    """A pytree in place of a class that only PyTorch can flatten, such as a `ModelOutput`.

    A field is read by key, as an attribute or by position.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no field `{name}`, only {list(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


jax.tree_util.register_pytree_with_keys(
    Fields,
    lambda fields: ([(jax.tree_util.DictKey(k), v) for k, v in fields.items()], tuple(fields)),
    lambda keys, values: Fields(zip(keys, values)),
)
