"""Finds each distinct operator call in a function, with the values that it gets."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch import compat
from jdispatch.inspection.program import Reader, Site, device_of, inspected_jaxpr, sites


@dataclasses.dataclass(frozen=True)
class Recorded:
    site: Site
    values: Sequence[Any]
    """The flat operands, as one kernel call gets them; `None` for each that is not known."""


def distinct(found: Iterable[Site]) -> dict[Any, Site]:
    """For each key, the site that gets a kernel and of whose operands most is known."""
    chosen: dict[Any, Site] = {}
    for site in found:
        if site.seen and (site.key not in chosen or _unknown(site) < _unknown(chosen[site.key])):
            chosen[site.key] = site
    return chosen


def record(
    fn: Callable[..., Any], arrays: Sequence[Any], wanted: Callable[[Site], bool]
) -> list[Recorded]:
    """The `wanted` calls of `fn(*arrays)`.

    It runs only as much of `fn` as their operands need, as one program, and nothing with an effect.
    """
    reader = Reader(compat.lowering_platform(device_of(arrays)))
    jaxpr = inspected_jaxpr(fn, arrays)
    found: list[Site] = []

    def operands(values: Sequence[Any]) -> list[Sequence[Any]]:
        found.extend(filter(wanted, distinct(sites(reader.read(jaxpr, values))).values()))
        return [site.values for site in found]

    given = [None if isinstance(x, jax.ShapeDtypeStruct | jax.Ref) else x for x in arrays]
    traced = jax.jit(operands).trace(given)
    return [
        Recorded(site, [_part(*pair) for pair in zip(values, site.operand_types)])
        for site, values in zip(found, traced.lower().compile()(given) if found else ())
    ]


def _part(value: Any, wanted: jax.ShapeDtypeStruct) -> Any:
    """The first element of each map, and the first shard."""
    if (
        value is None
        or not value.is_fully_addressable
        or (not value.size and value.ndim > wanted.ndim)
    ):
        return None
    if len(value.devices()) > 1:
        value = jax.device_put(value, device_of([value]))
    if value.shape == wanted.shape:
        return value
    return value[(0,) * (value.ndim - wanted.ndim) + tuple(np.s_[:size] for size in wanted.shape)]


def _unknown(site: Site) -> int:
    return sum(value is None for value in site.values)
