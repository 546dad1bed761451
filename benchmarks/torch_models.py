"""Pretrained PyTorch models, converted, against PyTorch and ONNX Runtime; and loading `aten`.

Needs transformers, onnxruntime and onnxscript, and downloads the models. Arguments choose
among them.
"""

import functools
import logging
import math
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
import transformers

from jdispatch.torch import from_exported

from .harness import Result, check_close, compile_bytecode, race, report
from .onnx_peer import onnx_runtime, report_against_peers
from .torch_peer import pinned

# The repository, the class and the input's shape.
MODELS = {
    "distilgpt2": ("distilbert", "AutoModelForCausalLM", (1, 128)),
    "all-MiniLM-L6-v2": ("sentence-transformers", "AutoModel", (8, 64)),
    "resnet-50": ("microsoft", "AutoModelForImageClassification", (1, 3, 224, 224)),
    "dinov2-small": ("facebook", "AutoModel", (1, 3, 224, 224)),
}
FIRST_TOUCH = """
import time, jdispatch as jd
start = time.perf_counter()
jd.ops.aten.add
print(time.perf_counter() - start)
"""


def load(name: str) -> tuple[Any, dict[str, Any]]:
    """The model and its keyword arguments."""
    owner, kind, shape = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(f"{owner}/{name}").eval()
    torch.manual_seed(0)
    if len(shape) == 4:
        return model, {"pixel_values": torch.randn(shape)}
    tokens = torch.randint(model.config.vocab_size, shape)
    if kind == "AutoModelForCausalLM":
        return model, {"input_ids": tokens, "use_cache": False}
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _eager(model: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    return pinned(torch.inference_mode()(lambda: model(**inputs).to_tuple()))


def _onnx(program: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(program, f=f"{folder}/model.onnx", verbose=False)
        arrays = [x.numpy() for x in inputs.values() if torch.is_tensor(x)]
        return onnx_runtime(f"{folder}/model.onnx", arrays)


def compare(name: str) -> dict[str, float]:
    """Seconds for jdispatch and for each peer."""
    model, inputs = load(name)
    program = torch.export.export(model, (), inputs)
    apply, params = from_exported(program)
    arrays = {key: jax.device_put(x.numpy()) for key, x in inputs.items() if torch.is_tensor(x)}
    ours = functools.partial(apply, params, **arrays)
    peers = {"PyTorch": _eager(model, inputs), "ONNX Runtime": _onnx(program, inputs)}
    if name == "resnet-50":
        images = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
        turned = load(name)[0].to(memory_format=torch.channels_last)
        peers["channels-last"] = _eager(turned, {"pixel_values": images})
    for peer in peers.values():
        check_close(ours(), peer())
    seconds = race({"jdispatch": ours, **peers}, turn=0.2, is_warm=True)
    seconds["PyTorch"] = min(seconds["PyTorch"], seconds.pop("channels-last", math.inf))
    return seconds


def first_touch() -> Result:
    compile_bytecode()
    command = [sys.executable, "-c", FIRST_TOUCH]
    seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(5))
    name = "First touch of jd.ops.aten, as a share of 0.3 s"
    return Result(name, seconds / 0.3, at_most=1, detail=f"{seconds:.3f} s")


def main(names: Sequence[str]) -> None:
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    found = {f"{name}, {'x'.join(map(str, MODELS[name][2]))}": compare(name) for name in names}
    report_against_peers(found, at_least=2)
    report([first_touch()])


if __name__ == "__main__":
    main(sys.argv[1:] or tuple(MODELS))
