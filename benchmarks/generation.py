"""`examples/generate_text.py` against transformers' `generate()`, and how soon it starts.

Needs transformers, and downloads SmolLM2.
"""

import argparse
import contextlib
import io
import pathlib
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from .harness import Result, compile_bytecode, race, report_and_tabulate
from .torch_peer import pinned

EXAMPLE = str(pathlib.Path(__file__).parents[1] / "examples/generate_text.py")
PROMPT, TOKENS = "Explain what a compiler does.", 24


def compare(dtype: str) -> Iterator[Result]:
    sys.argv = [EXAMPLE, PROMPT, dtype]
    with contextlib.redirect_stdout(io.StringIO()):
        example: Any = runpy.run_path(EXAMPLE)
    params, prompt, places = example["params"], example["ids"][: example["start"]], example["AT"]
    state = {"cache": example["cache"]}

    def step(program: str, ids: Any, at: Any) -> int:
        token, state["cache"] = example[program](params, np.int32(ids), at, state["cache"])
        return int(token)

    def ours() -> list[int]:
        ids = list(prompt)
        step("many", [*ids, *[0] * 32][:32], places[:32])
        for _ in range(TOKENS):
            ids.append(step("one", ids[-1:], places[[len(ids) - 1]]))
        return ids

    model = transformers.AutoModelForCausalLM.from_pretrained(example["name"], dtype=dtype)
    options = {"max_new_tokens": TOKENS, "do_sample": False}
    generate = torch.inference_mode()(lambda: model.generate(torch.tensor([prompt]), **options))
    # In bfloat16, rounding soon tips a close choice, after which the texts differ.
    same = len(prompt) + (TOKENS if dtype == "float32" else 4)
    assert ours()[:same] == generate()[0].tolist()[:same]
    seconds = race({"ours": ours, "theirs": pinned(generate)}, is_warm=True)
    rates = f"{TOKENS / seconds['ours']:.0f} against {TOKENS / seconds['theirs']:.0f} tokens/s"
    read = TOKENS * sum(weight.nbytes for weight in params.values()) / seconds["ours"]
    temporary = example["one"].memory_analysis().temp_size_in_bytes
    rates += f"; weights read at {read / 1e9:.0f} GB/s; {temporary / 1e6:.1f} MB temporary"
    ratio = seconds["theirs"] / seconds["ours"]
    yield Result(f"SmolLM2, {dtype}, against generate()", ratio, at_least=2, detail=rates)

    start = time.perf_counter()
    subprocess.run(
        [sys.executable, EXAMPLE, "Say only yes.", dtype], check=True, capture_output=True
    )
    elapsed = time.perf_counter() - start
    name = f"A second process with a short reply, {dtype}, as a share of 3 s"
    yield Result(name, elapsed / 3, at_most=1, detail=f"{elapsed:.1f} s")


def run(dtypes: Sequence[str], kept: str | None) -> Iterator[Result]:
    compile_bytecode()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(kept or folder):
        for dtype in dtypes:
            yield from compare(dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["float32", "bfloat16"])
    parser.add_argument("--folder", help="keeps the conversions, for the next run")
    options = parser.parse_args()
    report_and_tabulate(run(options.dtypes, options.folder))
