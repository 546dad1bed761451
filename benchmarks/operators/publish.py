"""Writes the measured part of `docs/operator-speed.md`, and its chart."""

import importlib.metadata
import pathlib
from collections.abc import Iterable, Mapping, Sequence

import jax
import matplotlib.figure

from .case import SIZES
from .measure import Timing
from .targets import by_operator, duration, summary

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "operator-speed.md"
MARKER = "<!-- The benchmark writes everything below this line. -->"


def publish(timings: Sequence[Timing], first_calls: Mapping[str, float], hardware: str) -> None:
    headline = [timing for timing in timings if timing.is_headline]
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name.lower())}"
        for name in ("JAX", "Torch", "NumPy", "Numba")
    )
    sections = [
        PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER,
        f"## Summary\n\nMeasured on {hardware} ({jax.default_backend()}), with {versions}.",
        f"![Speed-up of each operator over the faster peer]({PAGE.stem}.svg)",
        _targets_table(timings, first_calls),
        "## Against both peers\n\nA ratio in bold is a loss.",
        _races_table(headline),
        "## Against stock JAX where a kernel could lose\n\n"
        "Each ratio is the operator's worst of that kind.",
        _guards_table(timings, first_calls),
    ]
    PAGE.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    _draw(headline)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
    return f"**{text}**" if round(ratio, 2) < 1 else text


def _targets_table(timings: Sequence[Timing], first_calls: Mapping[str, float]) -> str:
    rows = [
        (
            result.name,
            f"{result.ratio:.3g}",
            f"at least {result.at_least}" if result.at_least else f"at most {result.at_most}",
            "met" if result.met else "**missed**",
            result.detail,
        )
        for result in summary(timings, first_calls)
    ]
    return _table(("Figure", "Measured", "Target", "Verdict", "Detail"), rows)


def _races_table(timings: Sequence[Timing]) -> str:
    rows = [
        (
            f"`{timing.case.operator}`",
            timing.case.shape,
            timing.mode,
            duration(timing.ours),
            _ratio(timing.over_stock),
            _ratio(timing.torch and timing.torch / timing.ours),
        )
        for timing in timings
    ]
    return _table(("Operator", "Size", "Pass", "Time", "Over stock JAX", "Over PyTorch"), rows)


def _guards_table(timings: Sequence[Timing], first_calls: Mapping[str, float]) -> str:
    kinds = {
        "Tiny": lambda timing: timing.case.size == "tiny",
        "Between fusable neighbours": lambda timing: timing.mode == "fused",
        "Sorted, constant or skewed": lambda timing: timing.case.data != "random",
    }
    rows = [
        (
            f"`{operator}`",
            *(
                _ratio(min((timing.over_stock for timing in filter(kind, group)), default=None))
                for kind in kinds.values()
            ),
            f"{first_calls[operator]:+.2f} s" if operator in first_calls else "",
        )
        for operator, group in by_operator(timings).items()
    ]
    return _table(("Operator", *kinds, "First call"), rows)


def _draw(timings: Sequence[Timing]) -> None:
    groups = by_operator(timings)
    operators = sorted(groups, key=lambda name: max(t.over_peers for t in groups[name]))
    figure = matplotlib.figure.Figure(figsize=(8, 1.5 + 0.3 * len(operators)), layout="constrained")
    axes = figure.subplots()
    for size, colour in zip(SIZES[1:], ("#9ecae1", "#3182bd", "#08306b")):
        for mode, marker in (("forward", "o"), ("gradient", "^")):
            points = [t for t in timings if (t.case.size, t.mode) == (size, mode)]
            axes.scatter(
                [timing.over_peers for timing in points],
                [operators.index(timing.case.operator) for timing in points],
                color=colour,
                marker=marker,
                label=f"{size}, {mode}",
                zorder=3,
            )
    axes.set_xscale("log", base=2)
    left = min(0.7, axes.get_xlim()[0])
    axes.axvspan(left, 1, color="#fde0dd")
    axes.set(xlim=(left, None), ylim=(-0.6, len(operators) - 0.4))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(operators)), operators)
    axes.set_xlabel("Speed over the faster of stock JAX and PyTorch; shaded is a loss")
    axes.grid(color="#dddddd")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": PAGE.stem}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
