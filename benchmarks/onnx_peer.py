"""ONNX Runtime in its best form on a CPU, and the report of a model against several peers."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from .cores import CORES, on_first_core
from .harness import Result, Rival, duration, report, table


def onnx_runtime(path: Any, inputs: Sequence[np.ndarray]) -> Rival:
    """With every optimization, and each thread spinning on a core of its own."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(CORES), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # After each run.
    if workers := ";".join(str(core + 1) for core in CORES[1:]):
        options.add_session_config_entry("session.intra_op_thread_affinities", workers)
    session = onnxruntime.InferenceSession(path, options)
    feed = {declared.name: x for declared, x in zip(session.get_inputs(), inputs, strict=True)}

    def call() -> Any:
        return session.run(None, feed)

    return on_first_core(call)


def report_against_peers(models: Mapping[str, Mapping[str, float]], at_least: float) -> None:
    """Takes each model's seconds by rival, of which one is "jdispatch"."""
    peers = sorted({rival for seconds in models.values() for rival in seconds} - {"jdispatch"})
    ratios = {name: [s[peer] / s["jdispatch"] for peer in peers] for name, s in models.items()}
    means = [statistics.geometric_mean(column) for column in zip(*ratios.values())]
    report(Result(f"{name}, against the fastest peer", min(r)) for name, r in ratios.items())
    best = statistics.geometric_mean(map(min, ratios.values()))
    report([Result("Geometric mean, against the fastest peer", best, at_least=at_least)])
    rows = [
        [
            name,
            duration(s["jdispatch"]),
            *(f"{duration(s[p])}, {s[p] / s['jdispatch']:.1f}x" for p in peers),
        ]
        for name, s in models.items()
    ]
    rows.append(["Geometric mean", "", *(f"{mean:.1f}x" for mean in means)])
    print("\n" + table(["Model and input", "jdispatch", *peers], rows) + "\n")
