"""Traces a pattern, or its gradients, to a graph that a program can be compared with."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jdispatch.base import compat
from jdispatch.errors import RegistrationError
from jdispatch.primitive.target import Target
from jdispatch.registry.routes import Pattern
from jdispatch.rewriting import indexing
from jdispatch.rewriting.graph import Graph, Site, Value
from jdispatch.rewriting.scope import Scope
from jdispatch.rewriting.splicing import flattened
from jdispatch.schema import message


class Sketch:
    """A pattern's jaxpr, with how far from its result each kind of equation is."""

    def __init__(self, graph: Graph, result: Value) -> None:
        self.graph, self.result = graph, result
        self.landmarks: set[tuple[str, int]] = set()
        level, seen = {_producer(result, graph.scope.early)}, set[Site]()
        for distance in itertools.count():
            if not (sites := {site for site in level if site} - seen):
                break
            seen |= sites
            self.landmarks |= {(indexing.kind(site), distance) for site in sites}
            level = {_producer(x, graph.scope.early) for site in sites for x in site.operands}
        self.size = len(seen)
        self.kinds = {kind for kind, _ in self.landmarks}


def _producer(value: Value, early: bool) -> Site | None:
    """The equation that computes the elements of `value`; `None` for a number or an input."""
    while (site := value.producer) and (operand := indexing.viewed(site, early)):
        value = operand
    return site if value.number is None else None


def _graph(fn: Callable[..., Any], types: Sequence[Any], scope: Scope) -> Graph:
    jaxpr = jax.make_jaxpr(fn)(*types)
    jaxpr = jaxpr if scope.early else compat.without_hijax(jaxpr)
    return Graph(flattened(jaxpr, early=scope.early, to_match=True), scope)


@compat.cache
def traced(pattern: Pattern, types: tuple[Any, ...], attributes: Any, scope: Scope) -> Sketch:
    graph = _graph(functools.partial(pattern.run, dict(attributes)), types, scope)
    return Sketch(graph, graph.value(graph.jaxpr.jaxpr.outvars[0]))


@compat.cache
def pulled_back(
    pattern: Pattern, types: tuple[Any, ...], attributes: Any, maps: Any, scope: Scope
) -> list[tuple[int, Sketch]]:
    """The gradient of each floating-point argument, whose `types` have the mapped axes.

    The cotangent is one more argument. JAX adds each part of a gradient to what it has so far, so
    there is a second form for the first argument, which starts from yet another.
    """
    fn = mapped(functools.partial(pattern.run, dict(attributes)), maps)
    moving = [index for index, x in enumerate(types) if np.issubdtype(x.dtype, np.floating)]

    def gradients(*arrays: Any) -> list[Any]:
        *arguments, cotangent, so_far = arrays
        first = jax.vjp(lambda x: (fn(x, *arguments[1:]), x), arguments[0])[1]((cotangent, so_far))
        return [*pull_back(fn, moving, *arguments, cotangent), *first]

    if 0 not in moving:
        return []
    graph = _graph(gradients, (*types, jax.eval_shape(fn, *types), types[0]), scope)
    each = (Sketch(graph, graph.value(var)) for var in graph.jaxpr.jaxpr.outvars)
    return sorted(zip([*moving, 0], each), key=lambda pair: pair[0])


def mapped(fn: Any, maps: Sequence[tuple[int, tuple[int | None, ...]]]) -> Callable[..., Any]:
    for size, axes in reversed(maps):
        fn = jax.vmap(fn, axes, axis_size=size)
    return fn


def pull_back(fn: Callable[..., Any], moving: Sequence[int], *arrays: Any) -> Sequence[Any]:
    *arguments, cotangent = arrays

    def of_moving(*values: Any) -> Any:
        given = dict(zip(moving, values))
        return fn(*(given.get(index, x) for index, x in enumerate(arguments)))

    result, pull = jax.vjp(of_moving, *(arguments[index] for index in moving))
    return pull(jax.numpy.broadcast_to(cotangent, result.shape))


def stand_ins(pattern: Pattern) -> dict[str, float]:
    """For each number to be read off the program, one that no code would have of its own."""
    return {name: 0.3713 + 0.0411 * index for index, name in enumerate(pattern.numbers)}


@functools.lru_cache(1024)
def example(pattern: Pattern, scope: Scope, is_x64: bool) -> Sketch:
    """It only says where to look, so it may outlive the traces that JAX caches."""
    options = next(iter(pattern.options_for(pattern.example)), {})
    return traced(pattern, pattern.example, (*options.items(), *stand_ins(pattern).items()), scope)


def check(pattern: Pattern) -> None:
    """Raises unless the pattern could ever be found."""
    sketch = example(pattern, Scope(Target("cpu")), jax.enable_x64.value)
    jaxpr = sketch.graph.jaxpr.jaxpr
    atoms = [atom for eqn in jaxpr.eqns for atom in eqn.invars]
    numbers = [atom for atom in atoms if type(atom) is Literal]
    text = None
    if len(jaxpr.outvars) != 1 or not sketch.size:
        text = "a pattern computes one array from its arguments"
    for name, var in zip(pattern.tensors, jaxpr.invars):
        if not any(atom is var for atom in atoms):
            text = f"the pattern does not use `{name}`"
    for name, number in stand_ins(pattern).items():
        if not any(is_stand_in(sketch.graph.value(atom), number) for atom in numbers):
            text = f"`{name}` does not appear in the pattern as it is, so `options` must list it"
    if text:
        raise RegistrationError(message(pattern.definition.schema, text))


def is_stand_in(value: Value, number: float) -> bool:
    return isinstance(value.number, float) and value.number == float(value.dtype.type(number))
