"""Sums timings up, and sets each figure beside its target."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from ..harness import Result
from .measure import Timing

BIG = ("medium", "large")
NOT_SLOWER = 1 / 1.1
FIRST_CALL_SECONDS = 0.5


def result_of(timing: Timing) -> Result:
    forms = ", ".join(f"{name} {duration(seconds)}" for name, seconds in timing.forms.items())
    if timing.is_headline and timing.case.size in BIG:
        return Result(title(timing), timing.over_peers, at_least=1, detail=forms)
    return Result(f"{title(timing)} vs JAX", timing.over_stock, round(NOT_SLOWER, 2), detail=forms)


def title(timing: Timing) -> str:
    case = timing.case
    data = "" if case.data == "random" else f" {case.data}"
    return f"{case.operator} {case.shape}{data} {timing.mode}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.4g} ms"


def by_operator(timings: Sequence[Timing]) -> dict[str, list[Timing]]:
    groups: dict[str, list[Timing]] = {}
    for timing in timings:
        groups.setdefault(timing.case.operator, []).append(timing)
    return groups


def summary(timings: Sequence[Timing], first_calls: Mapping[str, float]) -> Iterator[Result]:
    """Every operator weighs the same in a mean, however many races it has."""
    headline = [timing for timing in timings if timing.is_headline]
    big = [timing for timing in headline if timing.case.size in BIG]
    if headline:
        yield Result("Geometric mean over the faster peer", _mean(headline), at_least=4)
    if big:
        yield Result("The same at medium and large sizes", _mean(big), at_least=4)
        groups = by_operator(big).values()
        ahead = sum(all(timing.over_peers >= 2 for timing in group) for group in groups)
        yield Result(
            "Operators always 2x or better at those sizes", ahead, 10, detail=f"of {len(groups)}"
        )
        worst = min(big, key=lambda timing: timing.over_peers)
        yield Result("Worst race at those sizes", worst.over_peers, 1, detail=title(worst))
    if timings:
        worst = min(timings, key=lambda timing: timing.over_stock)
        bound = round(NOT_SLOWER, 2)
        yield Result("Worst race against stock JAX", worst.over_stock, bound, detail=title(worst))
    if first_calls:
        operator = max(first_calls, key=first_calls.__getitem__)
        yield first_call_result("Worst first call", first_calls[operator], operator)


def first_call_result(name: str, seconds: float, detail: str = "") -> Result:
    name = f"{name}, seconds more than stock JAX"
    return Result(name, max(seconds, 0), at_most=FIRST_CALL_SECONDS, detail=detail)


def _mean(timings: Sequence[Timing]) -> float:
    return statistics.geometric_mean(
        statistics.geometric_mean(timing.over_peers for timing in group)
        for group in by_operator(timings).values()
    )
