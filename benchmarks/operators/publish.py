"""Stores a run's timings, and writes the tables and the chart of `docs/operator-speed.md`."""

import dataclasses
import importlib.metadata
import json
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import matplotlib.figure

from ..harness import duration, table
from .measure import Timing
from .targets import by_namespace, by_operator, counted, mean

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "operator-speed.md"
MARKER = "<!-- The benchmark writes everything below this line. -->"
# A file for each minor version of JAX, since one process can time only one of them.
_RESULTS = pathlib.Path(__file__).with_name("results")
_GUARDS: dict[str, Callable[[Timing], bool]] = {
    "Tiny": lambda timing: timing.size == "tiny",
    "Between elementwise steps": lambda timing: timing.mode == "fused",
    "Sorted, constant or skewed data": lambda timing: timing.data != "random",
}
Runs = Mapping[str, Sequence[Timing]]


def publish(
    timings: Sequence[Timing], first_calls: Mapping[str, float], torch: str | None, is_whole: bool
) -> None:
    """A run that is not whole replaces only its own operators' stored races."""
    path = _RESULTS / f"jax-{jax.__version__.rpartition('.')[0]}.json"
    stored = (
        json.loads(path.read_text())
        if path.exists() and not is_whole
        else {"races": {}, "first_calls": {}}
    )
    versions = {name: importlib.metadata.version(name) for name in ("NumPy", "SciPy", "Numba")}
    stored["versions"] = {"JAX": jax.__version__, "PyTorch": torch, **versions}
    stored["races"] |= {n: list(map(_record, group)) for n, group in by_operator(timings).items()}
    stored["first_calls"] |= {name: round(seconds, 2) for name, seconds in first_calls.items()}
    _RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps(stored).replace('{"operator"', '\n{"operator"') + "\n")
    _write([json.loads(path.read_text()) for path in sorted(_RESULTS.glob("*.json"))])


def _record(timing: Timing) -> dict[str, Any]:
    forms = {name: float(f"{seconds:.4g}") for name, seconds in timing.forms.items()}
    return dataclasses.asdict(timing) | {"forms": forms}


def _write(stored: Sequence[Any]) -> None:
    names = [f"JAX {run['versions']['JAX']}" for run in stored]
    runs = {
        name: [Timing(**race) for group in run["races"].values() for race in group]
        for name, run in zip(names, stored)
    }
    everything = [timing for timings in runs.values() for timing in timings]
    sections = [
        PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER,
        "## Summary\n\nEach figure is a geometric mean of speed-ups.",
        _summary(runs),
        f"![Speed-up of each operator over its fastest peer]({PAGE.stem}.svg)",
        "These versions ran together:",
        "\n".join(
            "- " + ", ".join(f"{n} {v}" if v else f"no {n}" for n, v in run["versions"].items())
            for run in stored
        ),
    ]
    for namespace, timings in by_namespace(everything).items():
        sections += [f"## {namespace}", _races(timings, runs)]
    sections += [
        "## Where a kernel could lose\n\nEach figure is the operator's lowest speed-up over stock "
        "JAX in races of that kind, on any of the versions.",
        _guards(everything),
        "## First calls\n\nHow much longer than stock JAX's a first call takes in a new process.",
        _first_calls(dict(zip(names, (run["first_calls"] for run in stored)))),
    ]
    PAGE.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    _draw(runs)


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    text = f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}x"
    return f"**{text}**" if round(ratio, 2) < 1 else text


def _summary(runs: Runs) -> str:
    groups = [counted(timings) for timings in runs.values()]
    ratios = {"over_stock": "stock JAX", "over_peers": "the fastest peer"}
    rows = [
        [name, *(_ratio(mean(group.get(name, ()), ratio)) for group in groups for ratio in ratios)]
        for name in dict.fromkeys(name for group in groups for name in group)
    ]
    return table(["Operators", *(f"{v}: over {p}" for v in runs for p in ratios.values())], rows)


def _races(timings: Sequence[Timing], runs: Runs) -> str:
    def key(timing: Timing) -> tuple[str, str, str]:
        name = f"`{timing.operator.partition('::')[2]}`" + " (plain JAX)" * timing.is_accelerated
        return name, timing.shape, timing.mode

    def cells(timing: Timing | None) -> list[str]:
        if timing is None:
            return [""] * 3
        ratio, library = timing.over_library or (None, "")
        time = duration(timing.forms["ours"])
        return [time, _ratio(timing.over_stock), f"{_ratio(ratio)} {library}".strip()]

    found = [{key(t): t for t in run if t.is_headline and t in timings} for run in runs.values()]
    rows = [
        [*race, *(cell for run in found for cell in cells(run.get(race)))]
        for race in dict.fromkeys(race for run in found for race in run)
    ]
    columns = [name for v in runs for name in (f"Time on {v}", "Over stock JAX", "Over others")]
    return table(["Operator", "Size", "Pass", *columns], rows)


def _guards(timings: Sequence[Timing]) -> str:
    rows = [
        [f"`{operator}`"]
        + [_ratio(min((t.over_stock for t in filter(kind, group)), default=None)) for kind in kinds]
        for operator, group in by_operator(t for t in timings if not t.is_headline).items()
        for kinds in [_GUARDS.values()]
    ]
    return table(["Operator", *_GUARDS], rows)


def _first_calls(runs: Mapping[str, Mapping[str, float]]) -> str:
    rows = [
        [f"`{name}`", *(f"{run[name]:+.2f} s" if name in run else "" for run in runs.values())]
        for name in dict.fromkeys(name for run in runs.values() for name in run)
    ]
    return table(["Operator", *runs], rows)


def _draw(runs: Runs) -> None:
    raced = {v: [t for t in run if t.is_headline and t.over_peers] for v, run in runs.items()}
    groups = by_operator(timing for run in raced.values() for timing in run)
    operators = sorted(groups, key=lambda name: mean(groups[name]))
    size = 8, 1.5 + 0.25 * len(operators)
    figure = matplotlib.figure.Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    for shift, (version, run) in enumerate(raced.items()):
        heights = [operators.index(t.operator) + 0.1 - 0.2 * shift for t in run]
        axes.scatter([t.over_peers for t in run], heights, s=14, label=version, zorder=3)
    axes.set_xscale("log", base=2)
    left = min(0.7, axes.get_xlim()[0])
    axes.axvspan(left, 1, color="#fde0dd")
    axes.set(xlim=(left, None), ylim=(-0.6, len(operators) - 0.4))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(operators)), operators)
    axes.set_xlabel("Speed-up over the fastest peer, a dot for each race; shaded is a loss")
    axes.grid(color="#dddddd")
    figure.legend(loc="outside upper center", ncols=len(runs), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": PAGE.stem}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
