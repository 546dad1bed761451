"""`explain`: which kernel each operator call in a function gets, and why."""

import collections
import dataclasses
import itertools
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jdispatch.base import compat, ipython
from jdispatch.base.display import Sheet, Shown
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import ArgumentError
from jdispatch.inspection.cost import site_cost
from jdispatch.inspection.program import (
    Block,
    Node,
    Reader,
    Site,
    device_of,
    inspected_jaxpr,
    over_arrays,
    sites,
)
from jdispatch.primitive import carrier
from jdispatch.primitive.call import OperatorPrimitive, Settings
from jdispatch.primitive.target import Finding, Target
from jdispatch.primitive.tracing import OPAQUE, equations
from jdispatch.registry.interfaces import Cost
from jdispatch.registry.kernel import PLATFORMS

_NOTES = {
    "cond": "in a branch of a `cond`, so it may not run",
    "while": "in a `while_loop`, whose iterations are not counted",
    "shard_map": "in a `shard_map`; shapes and count are those of one device",
}


@dataclasses.dataclass(frozen=True)
class ExplainedCall:
    """All the calls of one operator that are alike."""

    op: str
    arguments: str
    shapes: tuple[tuple[Any, ...], ...]
    """Those of the arrays that the kernel is chosen for."""
    kernel: str | None
    """`None` if no kernel can take the call, or if the vmap rule stands in for one."""
    reason: str
    rejected: Mapping[str, str]
    """Each other kernel's name, and why it lost."""
    count: Any
    cost: Cost
    """Of all `count` calls, with that of the operators that the kernel calls."""
    within: tuple[str, ...]
    """The operators whose kernels make this call, outermost first."""
    notes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Shown):
    platform: str
    calls: tuple[ExplainedCall, ...]
    unused: tuple[str, ...]
    """The operators whose results nothing uses, so that they never run."""
    findings: tuple[Finding, ...] = ()
    """What was replaced in accelerated code and in catch-alls, and what was left to XLA."""
    offers: tuple[Finding, ...] = ()
    """What `accelerate` would replace in the rest of the function."""
    differentiated: tuple[str, ...] = ()
    """Those of `unused` whose catch-alls run all the same, as part of a derivative."""

    def _sheet(self) -> Sheet:
        rows: list[Sequence[Any]] = []
        for call in self.calls:
            title = f"{'> ' * len(call.within)}{call.op}({call.arguments})"
            figures = call.count, _short(call.cost.flops), _short(call.cost.bytes)
            rows.append((title, *figures, call.kernel or "none", call.reason))
            rows += [("", "", "", "", f"not {name}", why) for name, why in call.rejected.items()]
            rows += [("", "", "", "", "", note) for note in call.notes]
        never = [name for name in self.unused if name not in self.differentiated]
        notes = [f"never run, as nothing uses the results: {', '.join(never)}"] * bool(never)
        if self.differentiated:
            notes.append(f"run only within a derivative: {', '.join(self.differentiated)}")
        header = ("call", "count", "FLOPs", "bytes", "kernel", "why")
        title = f"{'operator calls' if rows else 'no operator calls'} on {self.platform}"
        for heading, found in (
            ("replaced", [x for x in self.findings if x.replaced]),
            ("left to XLA", [x for x in self.findings if not x.replaced]),
            ("`jd.accelerate` would replace", self.offers),
        ):
            notes += [f"{heading}:", *map(_line, found)] if found else []
        return Sheet(title, header, rows, notes)

    __repr__ = Shown.__str__


@boundary
def explain(
    fn: Callable[..., Any], /, *args: Any, platform: str | None = None, **kwargs: Any
) -> Explanation:
    """Lists the operator calls of `fn(*args, **kwargs)`, with the kernel that each one gets.

    It also lists what `accelerate` replaces in `fn`, or would replace.

    It traces `fn` and compiles nothing, so `platform` need not be present and arrays may be
    `jax.ShapeDtypeStruct`s. `platform` defaults to that of the arrays.
    """
    flat, arrays = over_arrays(fn, args, kwargs)
    name = compat.lowering_platform(device_of(arrays)) if platform is None else platform
    covered = PLATFORMS.get(str(name).strip().lower())
    if covered is None and platform is not None:
        raise ArgumentError(f"unknown platform {name!r}; use {', '.join(map(repr, PLATFORMS))}")
    jaxpr = inspected_jaxpr(flat, arrays)
    reader = Reader(covered[0] if covered else name, may_split=_has_auto_axes(jaxpr, arrays))
    nodes = reader.read(jaxpr)
    merged: dict[Any, ExplainedCall] = {}
    for call in _calls(nodes, _Place(reader.may_split)):
        key = (
            call.op,
            call.arguments,
            call.shapes,
            call.kernel,
            call.reason,
            call.within,
            call.notes,
        )
        if old := merged.get(key):
            call = dataclasses.replace(old, count=old.count + call.count, cost=old.cost + call.cost)
        merged[key] = call
    traced = {e.primitive for e in equations(jaxpr) if isinstance(e.primitive, OperatorPrimitive)}
    unused = traced - {site.call.primitive for site in sites(nodes)}
    findings, owners = list(_findings(nodes)), _owners(jaxpr)
    return Explanation(
        reader.platform,
        tuple(merged.values()),
        tuple(sorted(p.name for p in unused)),
        _merged(findings),
        () if None in owners else _offers(jaxpr, reader, findings),
        tuple(sorted(owners & {p.name for p in unused if not p.entry.read().has_derivative_rule})),
    )


def _owners(jaxpr: Any) -> set[Any]:
    """The operators that own the carriers; `None` for `accelerate`."""
    return {e.params["mark"].operator for e in equations(jaxpr) if e.primitive is carrier.carrier_p}


def _findings(nodes: Sequence[Node]) -> Iterator[Finding]:
    for node in nodes:
        if isinstance(node, Site | Block):
            yield from node.findings
            for branch in node.branches if isinstance(node, Block) else [node.body or ()]:
                yield from _findings(branch)


def _offers(jaxpr: Any, reader: Reader, findings: Sequence[Finding]) -> tuple[Finding, ...]:
    found: list[Finding] = []
    target = Target(reader.platform, auto_partitioned=reader.may_split, report=found.append)
    carrier.rewriting.at_lowering(jaxpr, carrier.Mark(Settings.current()), target)
    new = collections.Counter(found) - collections.Counter(findings)
    return _merged(finding for finding in new.elements() if finding.replaced)


def _merged(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    counts = collections.Counter(findings)
    return tuple(dataclasses.replace(finding, count=count) for finding, count in counts.items())


def _line(finding: Finding) -> str:
    times = f", {finding.count} times" if finding.count > 1 else ""
    place = f" at {_in_its_package(finding.line)}" if finding.line else ""
    return f"  {finding.what}{place}{times}: {'by ' * finding.replaced}{finding.text}"


def _in_its_package(line: str) -> str:
    """A notebook's cell, or a file's name after the folders of the package that it is in."""
    file, _, number = line.rpartition(":")
    path = pathlib.Path(f"{ipython.cell_name(file) or file}:{number}")
    packages = itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents)
    return "/".join(path.parts[-1 - len(list(packages)) :])


@dataclasses.dataclass(frozen=True)
class _Place:
    """What surrounds a call."""

    may_split: bool
    """Whether XLA's partitioner may hand a kernel less than the whole batch."""
    times: Any = 1
    within: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def _calls(nodes: Sequence[Node], place: _Place) -> Iterator[ExplainedCall]:
    for node in nodes:
        if isinstance(node, Site):
            yield _explained(node, place)
            within = (*place.within, node.call.entry.name)
            yield from _calls(node.body or (), dataclasses.replace(place, within=within))
        elif isinstance(node, Block):
            notes = dict.fromkeys(filter(None, (*place.notes, _NOTES.get(node.kind))))
            inner = dataclasses.replace(place, times=place.times * node.times, notes=tuple(notes))
            for branch in node.branches:
                yield from _calls(branch, inner)


def _explained(site: Site, place: _Place) -> ExplainedCall:
    choice, seen, notes = site.choice, site.seen, list(place.notes)
    kernel, reason, count = None, "its vmap rule runs in place of a kernel", place.times
    if choice is not None and seen is not None:
        kernel, count = choice.kernel, count * site.mapped_count
        reason = choice.reason if kernel else "no kernel can take it, so lowering raises"
        if site.call.maps:
            notes.append("under `vmap`, counted once for each element")
        if any(
            x.shape != t.shape[t.ndim - x.ndim :] for x, t in zip(site.operand_types, site.types)
        ):
            notes.append("split over devices; shapes and count are those of one")
        if place.may_split and seen.batch_shape and _is_opaque(site) and not site.is_manual:
            notes.append("if XLA splits it over devices, a kernel is chosen again for the shard")
    return ExplainedCall(
        op=site.call.entry.name,
        arguments=site.arguments,
        shapes=tuple(x.shape for x in site.operand_types),
        kernel=kernel.name if kernel else None,
        reason=reason,
        rejected=dict(choice.rejected) if choice else {},
        count=count,
        cost=site_cost(site) * place.times,
        within=place.within,
        notes=tuple(notes),
    )


def _is_opaque(node: Node) -> bool:
    if isinstance(node, Site):
        return node.body is None or any(map(_is_opaque, node.body))
    if isinstance(node, Block):
        return any(_is_opaque(inner) for branch in node.branches for inner in branch)
    return node.primitive.name in OPAQUE


def _has_auto_axes(jaxpr: Any, arrays: Sequence[Any]) -> bool:
    """Whether the context, an array or an equation names a mesh with axes that XLA lays out."""
    named = [
        *(getattr(x, "sharding", None) for x in (*arrays, *jaxpr.consts)),
        *(leaf for eqn in equations(jaxpr) for leaf in _shardings(eqn.params)),
    ]
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [x.mesh.abstract_mesh for x in named if isinstance(x, jax.NamedSharding)]
    return any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)


def _shardings(params: Mapping[str, Any]) -> list[Any]:
    names = ("sharding", "in_shardings", "out_shardings", "devices")
    return jax.tree.leaves([params.get(name) for name in names])


def _short(number: Any) -> str:
    if jax.export.is_symbolic_dim(number):
        return str(number)
    power = min((len(str(int(number))) - 1) // 3, 5)
    return f"{number / 1000**power:.4g} {' kMGTP'[power]}".strip()
