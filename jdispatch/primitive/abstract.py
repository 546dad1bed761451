"""Abstract evaluation: a call's result types and effects, before any kernel is chosen."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import mapped_aval, unmapped_aval

from jdispatch.base import compat
from jdispatch.errors import KernelNotFoundError, ShapeError
from jdispatch.primitive import avals
from jdispatch.primitive.batch_axes import BatchAxes, batch_axes
from jdispatch.primitive.call import Call, Map
from jdispatch.primitive.handles import with_made_types
from jdispatch.primitive.ordering import SIDE_EFFECTS
from jdispatch.primitive.sharding.partition import batch_sharding, place
from jdispatch.primitive.template import Template
from jdispatch.primitive.tracing import Traced, split_results, trace_kernel, unpack
from jdispatch.registry.objects import traced_on
from jdispatch.registry.table import Definition, Rule
from jdispatch.registry.traits import Batched, SideEffect, Trait
from jdispatch.schema import PADDING_ADVICE, Shapes, declared, describe, message


@dataclasses.dataclass(frozen=True)
class Inferred:
    results: Template
    avals: tuple[ShapedArray, ...]
    effects: frozenset[Any]
    batch: BatchAxes | None

    def uses(self, outer: Map) -> set[Any]:
        """The effects of the catch-all's collectives over the axis of `outer`."""
        return {effect for effect in compat.named_axes(self.effects) if effect.name == outer.name}


@compat.cache
def infer(call: Call, operands: tuple[ShapedArray, ...]) -> Inferred:
    if call.maps:
        inner, outer = call.peeled()
        with compat.with_axes([(outer.name, outer.size)] if outer.name is not None else []):
            inferred = infer(inner, element_avals(outer, operands))
        stacked = tuple(stacked_aval(outer, aval) for aval in inferred.avals)
        return Inferred(inferred.results, stacked, inferred.effects - inferred.uses(outer), None)
    table = call.entry.read()
    structs = [avals.struct(aval) for aval in operands]
    with call.settings.reopened():
        shapes = verified_shapes(table.definition, call.arguments.fill(structs))
        # A shape rule goes first: its complaint is clearer than one from inside the catch-all.
        stated = _declared(call, shapes, structs, guess=table.reference is None)
        traced = None
        if table.reference:
            # The dispatcher places a Batched call's results itself.
            seen = tuple(map(avals.replicated, operands)) if table.trait(Batched) else operands
            traced = trace_kernel(call, table.reference, seen)
        template, types = _result_types(call, shapes, structs, stated, traced)
    effects = set()
    if traced:
        effects = {
            *compat.observable(traced.jaxpr.effects),
            *compat.named_axes(traced.jaxpr.effects),
        }
    if table.trait(SideEffect):
        effects |= SIDE_EFFECTS
    batch = batch_axes(call, operands, template, types)
    if traced is None and batch is None:
        types = _sharded_alike(call, operands, template, types)
    return Inferred(template, _placed(operands, types, batch, effects), frozenset(effects), batch)


def verified_shapes(definition: Definition, values: Sequence[Any]) -> Shapes:
    """Checks a call's arguments against the schema's shapes and the operator's traits."""
    shapes = Shapes(definition.schema, values)
    for trait in definition.traits:
        if type(trait).verify_call is not Trait.verify_call:
            with traced_on(values):
                trait.verify_call(definition.schema, values)
    return shapes


def element_avals(outer: Map, operands: Sequence[ShapedArray]) -> tuple[Any, ...]:
    return tuple(mapped_aval(outer.size, axis, aval) for axis, aval in zip(outer.axes, operands))


def stacked_aval(outer: Map, aval: ShapedArray) -> Any:
    return unmapped_aval(outer.size, 0, aval, outer.mesh_axes)


def check_same(
    call: Call, source: str, found: tuple[Template, Sequence[Any]], wanted: tuple[Template, Any]
) -> None:
    """Raises unless two sets of results, each a template and its arrays, have the same types."""
    (template, arrays), (wanted_template, wanted_arrays) = found, wanted
    if template != wanted_template or any(
        (a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(arrays, wanted_arrays)
    ):
        got, expected = (
            ", ".join(map(describe, t.fill(map(avals.struct, a)))) for t, a in (found, wanted)
        )
        text = f"{source} returned {got}, but the operator's result is {expected}"
        raise ShapeError(message(call.schema, text))


def _result_types(
    call: Call,
    shapes: Shapes,
    structs: Sequence[Any],
    stated: tuple[Template, list[ShapedArray]] | None,
    traced: Traced | None,
) -> tuple[Template, list[ShapedArray]]:
    if traced is None:
        if stated is None:
            raise _unknown_results(call, structs)
        return stated
    found = traced.results, list(traced.jaxpr.out_avals)
    shapes.check_results(traced.results.fill(map(avals.struct, found[1])), "kernel `default`")
    if stated is not None:
        check_same(call, "kernel `default`", found, stated)
    return found


def _declared(
    call: Call, shapes: Shapes, structs: Sequence[Any], guess: bool
) -> tuple[Template, list[ShapedArray]] | None:
    """The results that the shape rule, the schema or a trait gives, if one gives them all."""
    table = call.entry.read()
    schema, source = table.schema, "the shape rule"
    values = call.arguments.fill(structs)
    offering = [
        t for t in table.definition.traits if type(t).result_types is not Trait.result_types
    ]
    with traced_on(values if offering else ()):
        offers = [trait.result_types(schema, values) for trait in offering]
    if Rule.SHAPE in table.rules:
        results = unpack(schema, call.apply(table.rules[Rule.SHAPE], structs), source)
        results = with_made_types(table, results)
    elif (offer := next((offer for offer in offers if offer is not None), None)) is not None:
        results, source = tuple(offer), "a trait"
    else:
        asked = table.self_describing if guess else None
        results = shapes.results(guess and not asked)
        results = with_made_types(table, results)
        absent = {result for index, result in schema.written.items() if values[index] is None}
        if schema.is_varret or any(r is None and i not in absent for i, r in enumerate(results)):
            if not asked:
                return None
            results, source = asked.fn.result_types(schema, values), f"kernel `{asked.name}`"
    template, leaves = split_results(schema, results, source)
    if not all(hasattr(leaf, "shape") for leaf in leaves):
        raise ShapeError(message(schema, f"{source} must return `jax.ShapeDtypeStruct`s"))
    given = {struct.dtype for struct in structs}
    types = [
        ShapedArray(x.shape, x.dtype if x.dtype in given else declared(x.dtype)) for x in leaves
    ]
    shapes.check_results(template.fill(map(avals.struct, types)), source)
    return template, types


def _unknown_results(call: Call, structs: Sequence[Any]) -> Exception:
    if not call.entry.read().kernels:
        text = (
            f"no kernel can run it on {jax.default_backend()}; platforms with a kernel: none. "
            "Add one with `register_kernel`"
        )
        return KernelNotFoundError(message(call.schema, text))
    cause = "" if structs else ", with no array given"
    text = (
        f"the shapes and dtypes of its results are unknown{cause}"
        ". Declare them in the schema (`Float32<n>`, or `Float32<>` for a number), use "
        f"`register_shape_rule`, or give it a catch-all that JAX can trace.\n{PADDING_ADVICE}"
    )
    return ShapeError(message(call.schema, text))


def _sharded_alike(
    call: Call, operands: Sequence[ShapedArray], results: Template, types: Sequence[ShapedArray]
) -> list[ShapedArray]:
    """An opaque kernel's results, sharded like the operands whose leading axes they repeat.

    Any sharding gives the right values. This one lets a loop carry a result in an operand's place.
    """
    sharded = list(filter(avals.is_sharded, operands))
    written = {result: operands[index] for index, result in aliases(call, results).items()}

    def alike(index: int, result: ShapedArray) -> ShapedArray:
        def shared(operand: ShapedArray) -> int:
            return sum(itertools.takewhile(bool, map(operator.eq, operand.shape, result.shape)))

        model = written.get(index) or max(
            sharded, key=lambda x: (x.shape == result.shape, shared(x))
        )
        return avals.sharded_as(result, avals.mesh_of(operands), avals.spec(model)[: shared(model)])

    return [alike(*pair) for pair in enumerate(types)] if sharded else list(types)


def aliases(call: Call, results: Template) -> dict[int, int]:
    """For each flat operand that is written to, the flat result that is its new value."""
    found: dict[int, int] = {}
    for argument, result in call.schema.written.items():
        operands = (i for i, owner in enumerate(call.arguments.owners()) if owner == argument)
        found.update(zip(operands, (i for i, o in enumerate(results.owners()) if o == result)))
    return found


def _placed(
    operands: Sequence[ShapedArray],
    types: Sequence[ShapedArray],
    batch: BatchAxes | None,
    effects: set[Any],
) -> tuple[ShapedArray, ...]:
    """The result types with their sharding and their varying axes."""
    mesh = avals.mesh_of(operands)
    if mesh.empty:
        return tuple(types)
    varying = avals.varying(operands)
    if compat.check_vma.value:
        varying |= {e.name for e in compat.named_axes(effects)} & set(mesh.manual_axes)
    specs: list[Any] = [avals.spec(aval) for aval in types]
    if batch is not None:
        axes = batch_sharding(batch, [x.shape for x in operands], map(avals.spec, operands), mesh)
        specs = [place(axes, batch.result_spans(i, t.shape)) for i, t in enumerate(types)]
    return tuple(
        avals.varying_over(avals.sharded_as(aval, mesh, spec), varying)
        for aval, spec in zip(types, specs)
    )
