"""Reads a function as lowering would: a tree of its operator calls, each with its chosen kernel."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters import partial_eval as pe

from jdispatch.base import compat
from jdispatch.errors import ArgumentError, KernelNotFoundError
from jdispatch.primitive import avals, carrier
from jdispatch.primitive.autodiff.linear_map import linear_map_p
from jdispatch.primitive.call import CALL, Call, OperatorPrimitive
from jdispatch.primitive.expansion import expand
from jdispatch.primitive.target import Finding, Target
from jdispatch.registry import contexts
from jdispatch.registry.foreign_kernel import KernelCall
from jdispatch.registry.objects import is_handle
from jdispatch.registry.selection import Choice
from jdispatch.schema import describe

_ARRAYS = (jax.Array, np.ndarray, jax.Ref, jax.ShapeDtypeStruct)
_USAGE = "Pass the function and then each argument, as in `jd.explain(f, x, y)`"


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """An operator's equation."""

    call: Call
    types: tuple[ShapedArray, ...]
    """Those of the equation's operands, with the axes of `call.maps` and of all shards."""
    values: Sequence[Any]
    """The operands; `None` for each that is not known."""
    seen: KernelCall | None
    """The call that the kernel was chosen for; `None` if the vmap rule stands in for a kernel."""
    choice: Choice | None
    body: Sequence["Node"] | None
    """What the equation is lowered to; `None` for a foreign kernel or a missing one."""
    has_effects: bool
    axes: Mapping[Any, int]
    """The sizes of the mesh axes that a `shard_map` around it names."""
    is_manual: bool
    """Whether such a `shard_map` leaves XLA no axis to lay out."""
    findings: Sequence[Finding] = ()
    """What the rewriting pass made of its catch-all."""

    @property
    def unmapped(self) -> Call:
        return dataclasses.replace(self.call, maps=())

    @property
    def mapped_count(self) -> Any:
        return math.prod(outer.size for outer in self.call.maps)

    @functools.cached_property
    def operand_types(self) -> list[jax.ShapeDtypeStruct]:
        """Those that the kernel is chosen for."""
        leaves = (
            jax.tree.leaves(self.seen.arguments) if self.seen else map(avals.struct, self.types)
        )
        return [leaf for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct)]

    @property
    def arguments(self) -> str:
        return ", ".join(map(describe, self.call.arguments.fill(self.operand_types)))

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for calls that look the same to a kernel."""
        types = ((x.shape, x.dtype) for x in self.operand_types)
        return self.call.entry, self.call.pin, self.call.arguments, *types


@dataclasses.dataclass(frozen=True)
class Block:
    """Code inside one of JAX's equations."""

    kind: str
    """The name of the equation's primitive."""
    branches: Sequence[Sequence["Node"]]
    """Only one of them runs."""
    times: Any = 1
    findings: Sequence[Finding] = ()
    """What the rewriting pass made of a carrier's code."""


Node = Site | Block | Any
"""Anything else is an equation of one of JAX's own primitives."""


class _Opaque(Exception):
    """Stops an expansion short of compiling a foreign kernel."""


def over_arrays(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """`fn` from the arrays among its arguments to those among its results, and the former."""
    if not callable(fn):
        raise ArgumentError(f"expected a function, but got {describe(fn)}. {_USAGE}")
    leaves, tree = jax.tree.flatten((args, kwargs), is_handle)
    is_packed = len(args) == 1 and isinstance(args[0], tuple)
    traced = [index for index, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]

    def flat(*arrays: Any) -> list[Any]:
        given = dict(zip(traced, arrays))
        args, kwargs = jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)])
        try:
            results = fn(*args, **kwargs)
        except TypeError as error:
            if is_packed:
                error.add_note(f"It was given one tuple. {_USAGE}")
            raise
        return [leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, _ARRAYS)]

    return flat, [leaves[index] for index in traced]


def device_of(arrays: Sequence[Any]) -> Any:
    """A device of the kind that a function of `arrays` would run on."""
    for array in arrays:
        if isinstance(array, jax.Array) and getattr(array, "committed", False):
            return min(array.devices(), key=lambda device: device.id)
    default = jax.default_device.value
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default


def inspected_jaxpr(fn: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """The jaxpr of `fn` with every operator call in it, even those that are differentiated."""
    with contexts.inspecting(True):
        return jax.make_jaxpr(lambda *xs: fn(*xs))(*arrays)


def sites(nodes: Sequence[Node]) -> Iterator[Site]:
    """Every operator call, at any depth."""
    for node in nodes:
        if isinstance(node, Site):
            yield node
            yield from sites(node.body or ())
        elif isinstance(node, Block):
            for branch in node.branches:
                yield from sites(branch)


class Reader:
    """Reads jaxprs for one platform.

    Given traced values for a jaxpr's inputs, it also works out those of each call's operands.
    """

    def __init__(
        self,
        platform: str,
        axes: Mapping[Any, int] | None = None,
        *,
        may_split: bool = False,
        tuning: bool = False,
    ) -> None:
        self.platform, self.may_split, self._tuning = platform, may_split, tuning
        self._axes = axes or {}
        self._sites: dict[tuple[Any, ...], Site] = {}

    def read(self, closed: Any, values: Sequence[Any] | None = None) -> list[Node]:
        jaxpr = getattr(closed, "jaxpr", closed)
        live, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        known = {}
        if values is not None:
            known = dict(zip(live.constvars, getattr(closed, "consts", ())))
            known.update(zip(live.invars, values))
        nodes = []
        for eqn in live.eqns:
            operands = [v.val if isinstance(v, Literal) else known.get(v) for v in eqn.invars]
            with eqn.ctx.manager:
                nodes.append(self._node(eqn, None if values is None else operands))
                if values is not None and _can_run(eqn, operands):
                    params = eqn.primitive.get_bind_params(eqn.params)
                    results = eqn.primitive.bind(*operands, **params)
                    many = eqn.primitive.multiple_results
                    known.update(zip(eqn.outvars, results if many else [results]))
        return nodes

    def _node(self, eqn: Any, values: Sequence[Any] | None) -> Node:
        name, params = eqn.primitive.name, eqn.params
        types = tuple(var.aval for var in eqn.invars)
        inner = list(jaxprs_in_params(params))
        if isinstance(eqn.primitive, OperatorPrimitive):
            key = params[CALL], types
            if key not in self._sites or (values and _lacks(self._sites[key], values)):
                self._sites[key] = self._site(eqn, values)
            return self._sites[key]
        if eqn.primitive is linear_map_p:
            with compat.check_vma(bool(avals.varying(types))):
                jaxpr = params.get("jaxpr") or self._trace(params["map"].run, types)
            return Block(name, [self.read(jaxpr, values)])
        if eqn.primitive is carrier.carrier_p:
            return self._carried(params["call_jaxpr"], params["mark"], values)
        if name == "cond":
            return self._cond(params)
        if name == "while":
            return self._while(params, values)
        if name == "scan":
            return self._scan(params, types, values)
        if name == "shard_map":
            with self._inside(params["mesh"]):
                return Block(name, [self.read(params["jaxpr"])])
        if not inner or name == "pallas_call" or name.startswith(("scatter", "reduce")):
            return eqn
        closed = params.get("jaxpr") or params.get("call_jaxpr")
        if closed and len(inner) == 1 and tuple(var.aval for var in inner[0].invars) == types:
            return Block(name, [self.read(closed, values)])
        return Block(name, [self.read(jaxpr) for jaxpr in inner])

    def _site(self, eqn: Any, values: Any) -> Site:
        call, types = eqn.params[CALL], tuple(var.aval for var in eqn.invars)
        observed: list[Any] = [None, None]

        def observe(_: Call, seen: KernelCall, choice: Choice) -> None:
            observed[:] = seen, choice
            if choice.kernel and choice.kernel.is_foreign:
                raise _Opaque

        findings: list[Finding] = []
        target, body = self._target(findings, observe), None
        with (
            contextlib.suppress(_Opaque, KernelNotFoundError),
            call.settings.reopened(),
            compat.check_vma(False),
            carrier.inside(call.entry.name),
        ):
            jaxpr = self._trace(
                lambda *xs: expand(call, target, *xs), map(avals.varying_over, types)
            )
            body = self.read(jaxpr, values)
        seen, choice = observed
        is_manual = bool(self._axes) and not jax.sharding.get_abstract_mesh().auto_axes
        values = values or [None] * len(types)
        has_effects = bool(compat.observable(eqn.effects))
        return Site(
            call, types, values, seen, choice, body, has_effects, self._axes, is_manual, findings
        )

    def _target(self, findings: list[Finding], observe: Any = None) -> Target:
        return Target(self.platform, observe=observe, report=findings.append, tuning=self._tuning)

    def _carried(self, jaxpr: Any, mark: carrier.Mark, values: Sequence[Any] | None) -> Block:
        findings: list[Finding] = []
        is_split = self.may_split and not self._axes
        target = dataclasses.replace(self._target(findings), auto_partitioned=is_split)
        with carrier.inside(mark.operator), compat.with_axes(list(self._axes.items())):
            rewritten = carrier.rewriting.at_lowering(jaxpr, mark, target)
            return Block("accelerate", [self.read(rewritten, values)], findings=findings)

    def _trace(self, fn: Callable[..., Any], types: Any) -> Any:
        return jax.make_jaxpr(lambda *xs: fn(*xs), axis_env=list(self._axes.items()))(*types)

    def _cond(self, params: Mapping[str, Any]) -> Block:
        # No values go in, because those of a branch that is not taken need not be valid.
        branches = params["branches"]
        for branch, platforms in zip(branches, params.get("branches_platforms") or ()):
            if platforms is None or self.platform in platforms:
                return Block("platform_dependent", [self.read(branch)])
        return Block("cond", [self.read(branch) for branch in branches])

    def _while(self, params: Mapping[str, Any], values: Sequence[Any] | None) -> Block:
        for_test = for_body = None
        if values is not None:
            for_body = values[params["cond_nconsts"] :]
            for_test = [*values[: params["cond_nconsts"]], *for_body[params["body_nconsts"] :]]
        test = self.read(params["cond_jaxpr"], for_test)
        return Block("while", [[*test, *self.read(params["body_jaxpr"], for_body)]])

    def _scan(self, params: Mapping[str, Any], types: Any, values: Sequence[Any] | None) -> Block:
        body, length = params["jaxpr"], params["length"]
        if length == 0:
            return Block("scan", [[]])
        if values is not None:
            first = length - 1 if params["reverse"] else 0
            values = [
                x[first] if x is not None and whole.shape != element.shape else x
                for x, whole, element in zip(values, types, body.in_avals)
            ]
        return Block("scan", [self.read(body, values)], length)

    @contextlib.contextmanager
    def _inside(self, mesh: Any) -> Iterator[None]:
        outer, self._axes = self._axes, {**self._axes, **mesh.shape}
        yield
        self._axes = outer


def _lacks(site: Site, values: Sequence[Any]) -> bool:
    return any(x is None for x in site.values) and all(x is not None for x in values)


def _can_run(eqn: Any, operands: Sequence[Any]) -> bool:
    """Whether the equation's operands are known, and running it would go unnoticed."""
    # A Ref's writes are left out, so what it holds is not known.
    makes_ref = not all(isinstance(var.aval, ShapedArray) for var in eqn.outvars)
    is_known = all(x is not None for x in operands)
    return is_known and not makes_ref and not compat.observable(eqn.effects)
