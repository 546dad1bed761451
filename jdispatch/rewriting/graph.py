"""One level of a program as a graph, which is how a route sees its neighbours."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Literal

from jdispatch.rewriting import constants, regions
from jdispatch.rewriting.scope import Scope
from jdispatch.schema import describe

_DEEPEST = 40
"""How long a chain of equations is followed to work out a constant."""


class Graph:
    def __init__(self, jaxpr: ClosedJaxpr, scope: Scope) -> None:
        self.jaxpr, self.scope = jaxpr, scope
        self.sites = [Site(self, eqn, index) for index, eqn in enumerate(jaxpr.jaxpr.eqns)]
        self.as_array: Callable[[Value], Any] | None = None
        """Set while a route runs."""
        self._values: dict[Any, Value] = {}

    def value(self, atom: Any) -> "Value":
        if type(atom) is Literal:
            return Value(self, atom)
        if atom not in self._values:
            self._values[atom] = Value(self, atom)
        return self._values[atom]

    @functools.cached_property
    def producers(self) -> dict[Any, "Site"]:
        return {var: site for site in self.sites for var in site.eqn.outvars}

    @functools.cached_property
    def readers(self) -> dict[Any, list["Site"]]:
        found: dict[Any, list[Site]] = {}
        for site in self.sites:
            for var in {var for var in site.eqn.invars if type(var) is not Literal}:
                found.setdefault(var, []).append(site)
        return found

    @functools.cached_property
    def results(self) -> set[Any]:
        return {var for var in self.jaxpr.jaxpr.outvars if type(var) is not Literal}

    @functools.cached_property
    def constants(self) -> dict[Any, Any]:
        return dict(zip(self.jaxpr.jaxpr.constvars, self.jaxpr.consts))

    @functools.cached_property
    def fixed(self) -> dict[Any, int]:
        """The variables that NumPy can work out, each with how many equations that takes."""
        depths = {var: 0 for var, x in self.constants.items() if not isinstance(x, Tracer)}
        for site in self.sites:
            if site.primitive in constants.FOLDABLE:
                found = (depths.get(v, _DEEPEST) for v in site.eqn.invars if type(v) is not Literal)
                if (depth := max(found, default=0)) < _DEEPEST:
                    depths[site.eqn.outvars[0]] = depth + 1
        return depths


class Site:
    """An equation."""

    def __init__(self, graph: Graph, eqn: Any, index: int) -> None:
        self._graph, self.eqn, self.index = graph, eqn, index
        self.primitive: str = eqn.primitive.name
        self.params: Mapping[str, Any] = eqn.params

    @functools.cached_property
    def operands(self) -> tuple["Value", ...]:
        return tuple(map(self._graph.value, self.eqn.invars))

    @functools.cached_property
    def results(self) -> tuple["Value", ...]:
        return tuple(map(self._graph.value, self.eqn.outvars))

    @property
    def in_loop(self) -> bool:
        """Whether it is in the body of a `scan` or a `while_loop`."""
        return self._graph.scope.in_loop

    @property
    def may_be_split(self) -> bool:
        """Whether XLA spreads the program over several devices."""
        return self._graph.scope.target.auto_partitioned

    def __repr__(self) -> str:
        return f"<{self.primitive}({', '.join(describe(var.aval) for var in self.eqn.invars)})>"


class Value:
    """An operand or a result of an equation."""

    def __init__(self, graph: Graph, atom: Any) -> None:
        self._graph, self.atom = graph, atom
        self._var = None if type(atom) is Literal else atom
        self.shape: tuple[Any, ...] = getattr(atom.aval, "shape", ())
        self.dtype: Any = getattr(atom.aval, "dtype", None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def fits_a_region(self) -> bool:
        """Whether it has a size at which reductions of rows are compiled with their neighbours."""
        return regions.takes_rows(self.shape)

    @property
    def producer(self) -> Site | None:
        """`None` for an input of the level, and for a constant."""
        return self._graph.producers.get(self._var)

    @property
    def readers(self) -> tuple[Site, ...]:
        return tuple(self._graph.readers.get(self._var, ()))

    @property
    def escapes(self) -> bool:
        """Whether it is a result of the level."""
        return self._var in self._graph.results

    @property
    def is_used(self) -> bool:
        return self.escapes or bool(self.readers)

    @property
    def sole_reader(self) -> Site | None:
        """The equation that reads it, if nothing else needs it."""
        readers = self._graph.readers.get(self._var, ())
        return readers[0] if len(readers) == 1 and not self.escapes else None

    @property
    def array(self) -> Any:
        """The value as a traced array, for a route to compute with."""
        assert self._graph.as_array is not None, "only a running route can read a value"
        return self._graph.as_array(self)

    @property
    def is_fixed(self) -> bool:
        """Whether it depends on no input of the level."""
        return self._var is None or self._var in self._graph.fixed

    @functools.cached_property
    def constant(self) -> Any:
        """A NumPy array that broadcasts to the value, if it is known before the program runs."""
        if not self.is_fixed or not isinstance(self.dtype, np.dtype):
            return None
        if (site := self.producer) is None:
            known = self.atom.val if self._var is None else self._graph.constants[self._var]
            return np.asarray(known, self.dtype)
        operands = [operand.constant for operand in site.operands]
        return None if any(x is None for x in operands) else constants.folded(site.eqn, operands)

    @functools.cached_property
    def number(self) -> Any:
        """The Python number that each element is, if that is known before the program runs."""
        is_large = self.producer is None and any(size != 1 for size in self.shape)
        known = None if is_large else self.constant
        return known.item() if known is not None and known.size == 1 else None

    def is_iota(self, axis: int) -> bool:
        """Whether each element is its own index along `axis`."""
        site = self.producer
        if site and site.primitive == "broadcast_in_dim":
            axes, inner = list(site.params["broadcast_dimensions"]), site.operands[0]
            is_kept = axis in axes and inner.shape[axes.index(axis)] == self.shape[axis]
            return is_kept and inner.is_iota(axes.index(axis))
        if site and site.primitive == "transpose":
            return site.operands[0].is_iota(site.params["permutation"][axis])
        if site is None or site.primitive != "iota" or site.params["dimension"] != axis:
            return False
        return self.dtype.kind in "iu" and self.shape[axis] - 1 <= np.iinfo(self.dtype).max

    def __repr__(self) -> str:
        return describe(self.atom.aval)
