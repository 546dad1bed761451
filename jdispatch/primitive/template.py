"""Splits values into the arrays that JAX traces and a hashable remainder."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.registry.objects import exact, is_handle
from jdispatch.schema import Role

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


_HOLE = object()


@jax.tree_util.register_static
class Template:
    """A sequence of values with a hole in place of each array."""

    __slots__ = ("_hash", "_key", "leaves", "trees")

    def __init__(self, trees: Sequence[Any], leaves: Sequence[Sequence[Any]]) -> None:
        self.trees, self.leaves = tuple(trees), tuple(leaves)
        self._key = self.trees, tuple([x if x is _HOLE else exact(x) for p in leaves for x in p])
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and self._key == other._key

    @classmethod
    def split(cls, roles: Sequence[Role], values: Sequence[Any]) -> tuple["Template", list[Any]]:
        """The template of `values`, and their arrays. Values beyond `roles` count as objects."""
        trees, parts, arrays = [], [], []
        for index, value in enumerate(values):
            role = roles[index] if index < len(roles) else Role.OBJECT
            leaves, tree = jax.tree_util.tree_flatten(
                value, is_handle if role is Role.OBJECT else None
            )
            for position, leaf in enumerate(leaves):
                if role is Role.OPERAND or (role is Role.OBJECT and isinstance(leaf, _ARRAYS)):
                    arrays.append(leaf)
                    leaves[position] = _HOLE
            trees.append(tree)
            parts.append(leaves)
        return cls(trees, parts), arrays

    def fill(self, arrays: Iterable[Any]) -> list[Any]:
        """The values, with `arrays` in the holes."""
        supply = iter(arrays)
        return [
            tree.unflatten([next(supply) if leaf is _HOLE else leaf for leaf in part])
            for tree, part in zip(self.trees, self.leaves)
        ]

    def owners(self) -> list[int]:
        """For each hole, the index of the value that it is in."""
        return [i for i, part in enumerate(self.leaves) for leaf in part if leaf is _HOLE]

    def pick(self, index: int, value: Any) -> list[Any]:
        """What `value`, laid out like the value at `index`, has at that one's holes.

        `None` stands for `None` in every hole. Raises `ValueError` if the layouts differ.
        """
        tree, part = self.trees[index], self.leaves[index]
        holes = sum(leaf is _HOLE for leaf in part)
        if value is None or not holes:
            return [None] * holes
        container = tree.node_data() and tree.node_data()[0]
        if container in (list, tuple) and isinstance(value, list | tuple):
            value = container(value)
        return [got for got, leaf in zip(tree.flatten_up_to(value), part) if leaf is _HOLE]
