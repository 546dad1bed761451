"""Things that are joined into groups, a pair at a time."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Groups(Generic[T]):
    """Each thing is in a group of its own until it is joined to another."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def members(self) -> list[T]:
        """Every thing that has been named so far."""
        return list(self._parents)

    def root(self, member: T) -> T:
        """The one member that stands for the whole group."""
        parents = self._parents
        while (parent := parents.setdefault(member, member)) != member:
            parents[member] = parents[parent]
            member = parents[member]
        return member

    def join(self, member: T, other: T) -> None:
        root = self.root(other)
        self._parents[self.root(member)] = root
