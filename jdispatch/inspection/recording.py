"""Finds each distinct operator call in a function, with the values that it gets."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch import compat
from jdispatch.inspection.program import Reader, Site, device_of, inspected_jaxpr, sites
from jdispatch.primitive.call import Call
from jdispatch.registry.foreign_kernel import KernelCall


@dataclasses.dataclass(frozen=True)
class Recorded:
    call: Call
    """Without its maps."""
    seen: KernelCall
    values: Sequence[Any]
    """The flat operands, as one kernel call gets them; `None` for each that is not known."""

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return _operand_types(self.seen)


def distinct(found: Sequence[Site]) -> dict[Any, Site]:
    """One site for each operator, set of attributes and set of operand types that a kernel sees."""
    chosen: dict[Any, Site] = {}
    for site in found:
        if site.seen is not None:
            key = site.call.entry, site.call.arguments, *_operand_types(site.seen)
            if key not in chosen or _unknown(site) < _unknown(chosen[key]):
                chosen[key] = site
    return chosen


def record(
    fn: Callable[..., Any], arrays: Sequence[Any], wanted: Callable[[Site], bool]
) -> list[Recorded]:
    """The `wanted` calls of `fn(*arrays)`.

    It runs only as much of `fn` as their operands need, as one program, and nothing with an effect.
    """
    platform = compat.lowering_platform(device_of(arrays))
    jaxpr = inspected_jaxpr(fn, arrays)
    found: list[Site] = []

    def operands(values: Sequence[Any]) -> list[Sequence[Any]]:
        everything = distinct(list(sites(Reader(platform).read(jaxpr, values))))
        found.extend(filter(wanted, everything.values()))
        return [site.values for site in found]

    given = [None if isinstance(x, jax.ShapeDtypeStruct | jax.Ref) else x for x in arrays]
    traced = jax.jit(operands).trace(given)
    values = traced.lower().compile()(given) if found else []
    return [_recorded(*pair) for pair in zip(found, values)]


def _recorded(site: Site, values: Sequence[Any]) -> Recorded:
    assert site.seen is not None
    parts = [_part(*pair) for pair in zip(values, _operand_types(site.seen))]
    return Recorded(dataclasses.replace(site.call, maps=()), site.seen, parts)


def _part(value: Any, wanted: jax.ShapeDtypeStruct) -> Any:
    """The first element of each map, and the first shard."""
    if value is None or not value.is_fully_addressable or (wanted.size and not value.size):
        return None
    if len(value.devices()) > 1:
        value = jax.device_put(value, device_of([value]))
    if value.shape == wanted.shape:
        return value
    return value[(0,) * (value.ndim - wanted.ndim) + tuple(np.s_[:size] for size in wanted.shape)]


def _operand_types(seen: KernelCall) -> list[jax.ShapeDtypeStruct]:
    return [x for x in jax.tree.leaves(seen.arguments) if isinstance(x, jax.ShapeDtypeStruct)]


def _unknown(site: Site) -> int:
    return sum(value is None for value in site.values)
