"""Finds each distinct operator call in a function, with the values that it gets."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jdispatch.base import compat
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
    reader = Reader(compat.lowering_platform(device_of(arrays)), tuning=True)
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
    value = on_one_device(value)
    if value.shape == wanted.shape:
        return value
    with jax.set_mesh(None):
        return value[(0,) * (value.ndim - wanted.ndim) + tuple(map(slice, wanted.shape))]


def on_one_device(array: jax.Array) -> jax.Array:
    """`array`, off any mesh."""
    if not isinstance(array.sharding, jax.NamedSharding):
        return array
    with jax.set_mesh(None):
        # By way of the host, because a copy between devices keeps the mesh in the array's type.
        host = jax.device_get(array)
        is_number = array.weak_type and not array.shape
        return jax.device_put(host.item() if is_number else host, device_of([array]))


def _unknown(site: Site) -> int:
    return sum(value is None for value in site.values)
