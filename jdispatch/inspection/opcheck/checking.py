"""`opcheck`: tests an operator's kernels, rules and traits against each other on one call."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jdispatch.api.namespaces import check_packed, ops
from jdispatch.api.operators import OPERATORS, entry_of
from jdispatch.api.overloads import Overloads, as_operator
from jdispatch.api.scopes import use_kernel
from jdispatch.base import compat
from jdispatch.base.display import Sheet, Shown
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import ArgumentError, OpCheckError
from jdispatch.inspection.comparison import Tolerance
from jdispatch.inspection.opcheck.derivative_checks import derivative_checks
from jdispatch.inspection.opcheck.kernel_checks import Kernels
from jdispatch.inspection.opcheck.structure_checks import check_vmap, trait_checks
from jdispatch.inspection.opcheck.subject import Check, Failed, Outcomes, Skipped, Subject, exactly
from jdispatch.inspection.program import Site, device_of
from jdispatch.inspection.recording import on_one_device, record
from jdispatch.primitive.abstract import infer, verified_shapes
from jdispatch.primitive.avals import is_inexact
from jdispatch.primitive.call import CALL
from jdispatch.primitive.expansion import kernel_call
from jdispatch.primitive.template import Template
from jdispatch.registry import contexts, selection
from jdispatch.registry.kernel import CATCH_ALL
from jdispatch.registry.traits import SideEffect
from jdispatch.schema import describe


@dataclasses.dataclass(frozen=True, repr=False)
class OpCheckReport(Shown):
    call: str
    passed: tuple[str, ...]
    skipped: Mapping[str, str]
    """Each check that was left out, and why."""
    failed: Mapping[str, str]

    def _sheet(self) -> Sheet:
        rows = [
            *((name, "FAILED", why.partition("\n")[0]) for name, why in self.failed.items()),
            *((name, "passed", "") for name in self.passed),
            *((name, "skipped", why) for name, why in self.skipped.items()),
        ]
        counts = {"failed": self.failed, "passed": self.passed, "skipped": self.skipped}
        summary = ", ".join(f"{len(names)} {word}" for word, names in counts.items() if names)
        return Sheet(f"{self.call}: {summary}", ("check", "outcome", "why"), rows)

    __repr__ = Shown.__str__


@boundary
def opcheck(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> OpCheckReport:
    """Checks the operator's kernels, derivatives, `vmap` and traits on `op(*args, **kwargs)`.

    Args:
        op: An operator, a set of overloads or a name.
        args: Its arguments. One that is written to may be an array or a Ref, and is left unchanged.
        rtol, atol: How closely results must agree. The defaults follow their dtype and magnitude.

    Raises:
        OpCheckError: If a check fails. Its `report` has them all.
    """
    check_packed("opcheck", args, kwargs)
    if not compat.is_eager():
        raise ArgumentError("opcheck runs kernels, so call it outside `jit`, `grad` and `vmap`")
    outcomes = Outcomes()
    with jax.set_mesh(None), exactly():
        subject = _subject(op, args, dict(kwargs or {}), rtol, atol)
        _check_all(subject, outcomes)
    arguments = ", ".join(map(describe, subject.arguments.fill(subject.originals)))
    call = f"{subject.operator.name}({arguments})"
    report = OpCheckReport(call, tuple(outcomes.passed), outcomes.skipped, outcomes.failed)
    if report.failed:
        lines = (f"\n  {name}: {why}" for name, why in report.failed.items())
        raise OpCheckError(f"{call} failed its checks:{''.join(lines)}", report) from outcomes.cause
    return report


def _subject(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], rtol: Any, atol: Any
) -> Subject:
    """Raises as a call would for arguments that the schema refuses."""
    args, kwargs = jax.tree.map(lambda x: x[...] if isinstance(x, jax.Ref) else x, (args, kwargs))
    op = ops[op] if isinstance(op, str) else op
    operator = op._choose(args, kwargs) if isinstance(op, Overloads) else as_operator(op)
    definition = entry_of(operator).current().definition
    values = operator._ready().binder.bind(args, kwargs)
    # A composite gets Python numbers unchanged.
    roles = [] if definition.composite else [a.role for a in definition.schema.arguments]
    template, operands = Template.split(roles, values)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in operands):
        raise ArgumentError("opcheck runs the operator, so it needs arrays with values")
    operands = [on_one_device(x) for x in jax.device_put(operands)]
    verified_shapes(definition, template.fill(operands))
    return Subject(operator, template, operands, Tolerance.of(operands, rtol, atol))


def _check_all(subject: Subject, outcomes: Outcomes) -> None:
    table, batch, chosen, pin = subject.table, None, None, None
    with outcomes.noting("declared types"):
        jaxpr = jax.make_jaxpr(subject.run)(*subject.originals)
    if outcomes.failed:
        return
    if not table.definition.composite:
        eqn = next(eqn for eqn in jaxpr.eqns if eqn.primitive is subject.operator.primitive)
        call, types = eqn.params[CALL], tuple(var.aval for var in eqn.invars)
        seen = kernel_call(call, types, compat.lowering_platform(device_of(subject.originals)))
        batch, choice = infer(call, types).batch, selection.choose(table, seen, call.pin)
        if (chosen := choice.kernel) is None:
            able = (k.name for k in table.kernels.values() if not selection.refusal(k, seen))
            pin = next(able, None) or choice.require().name
        outcomes.run(*Kernels(subject, seen).checks())
    rest: list[Check] = [
        ("eager against jit", functools.partial(_check_eager, subject)),
        *derivative_checks(subject),
        ("vmap against a loop", functools.partial(check_vmap, subject, batch)),
        *trait_checks(subject, batch),
    ]
    if outcomes.failed or table.trait(SideEffect):
        why = "a kernel failed" if outcomes.failed else "it has side effects"
        outcomes.skipped.update({name: why for name, _ in rest})
        return
    with _pinned(subject, pin):
        outcomes.run(*rest)
    # The pin leaves out the operators that the catch-all's primitives would be routed to.
    if table.reference and chosen and (chosen.is_foreign or chosen is table.reference):
        pin = CATCH_ALL
    with _pinned(subject, pin), outcomes.noting("operators that it calls"):
        outcomes.run(*_callee_checks(subject))


def _pinned(subject: Subject, kernel: str | None) -> Any:
    return use_kernel(subject.operator, kernel) if kernel else contextlib.nullcontext()


def _check_eager(subject: Subject) -> None:
    template, eager = subject.results(*subject.operands())
    with contexts.poison(True):
        jitted_template, jitted = jax.jit(subject.results)(*subject.operands())
    if template != jitted_template:
        found, wanted = (describe(t.fill(eager)) for t in (jitted_template, template))
        raise Failed(f"under jit, the results are {found}, not {wanted}")
    if text := subject.tolerance.difference(jitted, jax.device_put(eager)):
        raise Failed(f"under jit, {text}; does it keep state, or leave an output unwritten?")


def _callee_checks(subject: Subject) -> Iterator[Check]:
    """Checks the kernels of the operators that it and its gradient call, on what they are given."""

    def has_kernels_to_check(site: Site) -> bool:
        table = site.call.entry.read()
        is_other = site.call.entry is not entry_of(subject.operator)
        return is_other and len(table.kernels) > 1 and not table.trait(SideEffect)

    operands = subject.operands()
    try:
        calls = record(_with_gradient(subject.run), operands, has_kernels_to_check)
    except (TypeError, ValueError, NotImplementedError):  # It has no reverse mode.
        calls = record(subject.run, operands, has_kernels_to_check)
    for found in calls:
        site, operator = found.site, OPERATORS[found.site.call.entry.name]
        assert site.seen is not None
        title = f"{operator.name}({site.arguments})"
        if any(value is None for value in found.values):
            yield title, _skip_unknown
            continue
        precision = max(subject.tolerance.operands, Tolerance.of(found.values).operands)
        tolerance = dataclasses.replace(subject.tolerance, operands=precision)
        callee = Subject(operator, site.call.arguments, found.values, tolerance)
        for name, check in Kernels(callee, site.seen).checks():
            yield f"{name} of {title}", check


def _skip_unknown() -> None:
    raise Skipped("its arguments come from a branch or a side effect")


def _with_gradient(fn: Callable[..., list[Any]]) -> Callable[..., Any]:
    def both(*operands: Any) -> Any:
        outputs, pull = jax.vjp(lambda *xs: [x for x in fn(*xs) if is_inexact(x)], *operands)
        keys = jax.random.split(jax.random.key(0), len(outputs))
        noise = [jax.random.normal(key, x.shape, x.dtype) for key, x in zip(keys, outputs)]
        return fn(*operands), [x for x in pull(noise) if is_inexact(x)]

    return both
