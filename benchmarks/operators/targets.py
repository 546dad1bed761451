"""Sums timings up, and sets each figure beside its target."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..harness import Result, duration
from .measure import Timing

BIG = ("medium", "large")
NOT_SLOWER = 0.91
FIRST_CALL_SECONDS = 0.5
ACCELERATED = "Plain JAX calls under `jd.accelerate`"
_MEANS = {"`array`": 4, "`nn`": 2.5, ACCELERATED: 3}


def result_of(timing: Timing) -> Result:
    forms = ", ".join(f"{name} {duration(seconds)}" for name, seconds in timing.forms.items())
    if timing.over_peers is None:
        return Result(f"{title(timing)}, no peer", float("nan"), detail=forms)
    if timing.is_headline:
        target = timing.target if timing.size in BIG else NOT_SLOWER
        return Result(title(timing), timing.over_peers, target, detail=forms)
    return Result(f"{title(timing)} vs JAX", timing.over_peers, NOT_SLOWER, detail=forms)


def title(timing: Timing) -> str:
    data = "" if timing.data == "random" else f" {timing.data}"
    return f"{timing.operator} {timing.shape}{data} {timing.mode}"


def grouped(timings: Iterable[Timing], key: Callable[[Timing], str]) -> dict[str, list[Timing]]:
    groups: dict[str, list[Timing]] = {}
    for timing in timings:
        groups.setdefault(key(timing), []).append(timing)
    return groups


def by_operator(timings: Iterable[Timing]) -> dict[str, list[Timing]]:
    return grouped(timings, lambda timing: timing.operator)


def by_namespace(timings: Iterable[Timing]) -> dict[str, list[Timing]]:
    return grouped(timings, lambda timing: f"`{timing.operator.partition('::')[0]}`")


def counted(timings: Iterable[Timing]) -> dict[str, list[Timing]]:
    """The races behind each mean. One that has no outside peer counts in none."""
    races = [timing for timing in timings if timing.is_headline and timing.over_peers]
    accelerated = [timing for timing in races if timing.is_accelerated]
    return by_namespace(races) | ({ACCELERATED: accelerated} if accelerated else {})


def mean(timings: Iterable[Timing], ratio: str = "over_peers") -> float | None:
    """Every operator weighs the same, however many races it has."""
    groups = by_operator(timing for timing in timings if getattr(timing, ratio)).values()
    means = [statistics.geometric_mean(getattr(t, ratio) for t in group) for group in groups]
    return statistics.geometric_mean(means) if means else None


def summary(timings: Sequence[Timing]) -> Iterator[Result]:
    for name, races in counted(timings).items():
        detail = f"{len(by_operator(races))} operators, {len(races)} races"
        yield Result(f"{name}: over the fastest peer", mean(races), _MEANS.get(name), detail=detail)
        if big := [timing for timing in races if timing.size in BIG]:
            worst = min(big, key=lambda timing: timing.over_peers)
            yield Result("  Worst medium or large race", worst.over_peers, 1, detail=title(worst))
    if raced := [timing for timing in timings if timing.over_stock]:
        worst = min(raced, key=lambda timing: timing.over_stock)
        yield Result(
            "Worst race against stock JAX", worst.over_stock, NOT_SLOWER, None, title(worst)
        )


def first_call_result(operator: str, seconds: float) -> Result:
    name = f"First call of {operator}, seconds more than stock JAX"
    return Result(name, max(seconds, 0), at_most=FIRST_CALL_SECONDS)
