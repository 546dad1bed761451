"""`autotune`: times the kernels of each operator call in a function, and keeps the winners."""

import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jdispatch.api.operators import OPERATORS, entry_of
from jdispatch.api.scopes import use_kernel
from jdispatch.base import compat
from jdispatch.base.display import Sheet, Shown
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import ArgumentError
from jdispatch.inspection.comparison import Tolerance
from jdispatch.inspection.opcheck.kernel_checks import Kernels
from jdispatch.inspection.opcheck.samples import filled_in
from jdispatch.inspection.opcheck.subject import Outcomes, Subject, exactly
from jdispatch.inspection.program import (
    Reader,
    Site,
    device_of,
    inspected_jaxpr,
    over_arrays,
    sites,
)
from jdispatch.inspection.recording import Recorded, distinct, record
from jdispatch.inspection.timing import is_clearly_faster, race
from jdispatch.registry import contexts, selection, tuning
from jdispatch.registry.kernel import CATCH_ALL

_QUIET_SECONDS = 2.0
"""How long a run goes on before it shows its progress."""


@dataclasses.dataclass(frozen=True)
class TunedCall:
    op: str
    arguments: str
    kernel: str | None
    """The kernel that the call gets from now on."""
    reason: str
    timed: bool = False
    """Whether this run timed it."""
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    rejected: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Each kernel that failed its check, and how."""


@dataclasses.dataclass(frozen=True, repr=False)
class TuningReport(Shown):
    calls: tuple[TunedCall, ...]

    def _sheet(self) -> Sheet:
        rows: list[Sequence[Any]] = []
        for call in self.calls:
            times = {name: f"{seconds * 1e6:,.1f}" for name, seconds in call.seconds.items()}
            kernel = call.kernel or "none"
            rows.append(
                (f"{call.op}({call.arguments})", kernel, times.pop(kernel, ""), call.reason)
            )
            rows += [("", f"not {name}", text, "") for name, text in times.items()]
            rows += [
                ("", f"not {n}", "", why.partition("\n")[0]) for n, why in call.rejected.items()
            ]
        title = (
            f"{sum(call.timed for call in self.calls)} of {len(self.calls)} operator calls timed"
        )
        return Sheet(title, ("call", "kernel", "microseconds", "why"), rows)

    __repr__ = Shown.__str__


@boundary
def autotune(
    fn: Callable[..., Any],
    /,
    *args: Any,
    force: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> TuningReport:
    """Finds the fastest right kernel for each operator call of `fn(*args, **kwargs)`.

    The winners take effect at once, and in later processes. `fn`'s side effects do not happen.

    Args:
        force: Time again the calls that have a stored result.
        rtol, atol: How closely a kernel must agree with the catch-all, as for `opcheck`.
    """
    flat, arrays = over_arrays(fn, args, kwargs)
    if not compat.is_eager():
        raise ArgumentError("autotune runs kernels, so call it outside `jit`, `grad` and `vmap`")
    for name in tuning.store().refresh() & OPERATORS.keys():
        entry_of(OPERATORS[name]).invalidate()
    device, start = device_of(arrays), time.monotonic()
    platform = compat.lowering_platform(device)
    rows: dict[Any, TunedCall] = {}
    while True:  # A new winner may call operators that the old one did not.
        found = distinct(sites(Reader(platform, tuning=True).read(inspected_jaxpr(flat, arrays))))
        new = {key: site for key, site in found.items() if key not in rows}
        rows.update({key: _row(site) for key, site in new.items()})
        pending = {
            key
            for key, site in new.items()
            if not _why_not(site) and (force or _key(site) not in tuning.store().outcomes)
        }
        if not pending:
            return TuningReport(tuple(rows.values()))
        # Backwards, so that a kernel is timed after the operators that it calls are tuned.
        calls = record(flat, arrays, lambda site: site.key in pending)  # noqa: B023
        for number, call in enumerate(reversed(calls), 1):
            row = rows[call.site.key]
            if time.monotonic() - start >= _QUIET_SECONDS:
                progress = f"{number}/{len(pending)}: {row.op}({row.arguments})"
                print(f"autotune {progress}", file=sys.stderr, flush=True)
            with call.site.call.settings.reopened(), jax.set_mesh(None), jax.default_device(device):
                rows[call.site.key] = _tune(call, rtol, atol)


def _why_not(site: Site) -> str | None:
    """Why the call is not timed, if it is not."""
    eligible = _eligible(site)
    if site.call.pin:
        return "pinned"
    if site.has_effects:
        return "it has side effects"
    if any(jax.export.is_symbolic_dim(size) for x in site.operand_types for size in x.shape):
        return "its shapes are symbolic"
    if not eligible:
        return "no kernel can take it"
    return "no other kernel can take it" if len(eligible) == 1 and not eligible[0].opt_in else None


def _eligible(site: Site) -> list[Any]:
    assert site.seen is not None
    return selection.eligible(site.call.entry.read(), site.seen)


def _key(site: Site) -> tuning.Key:
    assert site.seen is not None
    key = tuning.key_of(site.seen, _eligible(site))
    assert key is not None
    return key


def _row(site: Site) -> TunedCall:
    """The call as things stand."""
    assert site.seen is not None
    kernel = selection.choose(site.call.entry.read(), site.seen, site.call.pin).kernel
    why = _why_not(site)
    row = TunedCall(
        site.call.entry.name, site.arguments, kernel.name if kernel else None, why or ""
    )
    outcome = None if why else tuning.store().outcomes.get(_key(site))
    if outcome is None:
        return row
    reason = "the fastest" if outcome.winner else "first in order, and none is clearly faster"
    return dataclasses.replace(
        row, reason=reason, seconds=outcome.seconds, rejected=outcome.rejected
    )


def _tune(call: Recorded, rtol: float | None, atol: float | None) -> TunedCall:
    site, operands = call.site, filled_in(call)
    assert site.seen is not None
    operator, key, eligible = OPERATORS[site.call.entry.name], _key(site), _eligible(site)
    subject = Subject(operator, site.call.arguments, operands, Tolerance.of(operands, rtol, atol))
    names = [kernel.name for kernel in eligible]
    kernels, checked = Kernels(subject, site.seen), Outcomes()
    with exactly():
        for name in sorted(names, key=lambda name: name != CATCH_ALL):
            checked.run((name, functools.partial(kernels.check, name)))
    if CATCH_ALL in checked.failed or not checked.passed:
        reason = "not timed, as there is no result to check the kernels against"
        return dataclasses.replace(_row(site), reason=reason, rejected=checked.failed)
    rivals = {}
    for name in checked.passed:
        with use_kernel(operator, name), contexts.racing(True):
            program = subject.compiled.lower(*operands).compile()
        rivals[name] = functools.partial(program, *operands)
    times = race(rivals)
    seconds = {name: statistics.median(rounds) for name, rounds in times.items()}
    holder = next((kernel.name for kernel in eligible if not kernel.opt_in), None)
    better = [n for n in times if holder not in times or is_clearly_faster(times[n], times[holder])]
    winner = min(better, key=seconds.__getitem__, default=None)
    before = _row(site).kernel
    tuning.store().save(key, tuning.Outcome(winner, seconds, checked.failed))
    if (winner or holder) != before:
        site.call.entry.invalidate()
    return dataclasses.replace(_row(site), timed=True)
