"""Pretrained PyTorch models, converted, against eager PyTorch; and the first touch of `aten`.

Needs transformers, and downloads the models. Arguments choose among them.
"""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
import transformers

from jdispatch.torch import from_exported

from .harness import Result, check_close, compile_bytecode, race, report
from .torch_peer import pinned

# The repository, the class, the input's shape, and the ratio that torchax 0.0.13 reached.
MODELS = {
    "distilgpt2": ("distilbert", "AutoModelForCausalLM", (1, 128), 2.4),
    "all-MiniLM-L6-v2": ("sentence-transformers", "AutoModel", (8, 64), 1.6),
    "resnet-50": ("microsoft", "AutoModelForImageClassification", (1, 3, 224, 224), 0.54),
    "dinov2-small": ("facebook", "AutoModel", (1, 3, 224, 224), 1.6),
}
FIRST_TOUCH = """
import time, jdispatch as jd
start = time.perf_counter()
jd.ops.aten.add
print(time.perf_counter() - start)
"""


def load(name: str) -> tuple[Any, dict[str, Any]]:
    """The model and its keyword arguments."""
    owner, kind, shape, _ = MODELS[name]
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


def compare(name: str) -> Result:
    model, inputs = load(name)
    apply, params = from_exported(torch.export.export(model, (), inputs))
    arrays = {key: jax.device_put(x.numpy()) for key, x in inputs.items() if torch.is_tensor(x)}
    ours = functools.partial(apply, params, **arrays)
    peers = {"eager": _eager(model, inputs)}
    if name == "resnet-50":
        images = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
        turned = load(name)[0].to(memory_format=torch.channels_last)
        peers["channels-last"] = _eager(turned, {"pixel_values": images})
    for peer in peers.values():
        check_close(ours(), peer())
    seconds = race({"ours": ours, **peers}, turn=0.3)
    best = min(peers, key=seconds.__getitem__)
    *_, shape, torchax = MODELS[name]
    return Result(
        f"{name}, {'x'.join(map(str, shape))}, against PyTorch",
        seconds[best] / seconds["ours"],
        at_least=max(torchax, 1),
        detail=f"{seconds['ours'] * 1e3:.1f} ms against {seconds[best] * 1e3:.1f} ({best})",
    )


def first_touch() -> Result:
    compile_bytecode()
    command = [sys.executable, "-c", FIRST_TOUCH]
    seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(5))
    name = "First touch of jd.ops.aten, as a share of 0.3 s"
    return Result(name, seconds / 0.3, at_most=1, detail=f"{seconds:.3f} s")


def run(names: Sequence[str] = tuple(MODELS)) -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    ratios = []
    for name in names:
        result = compare(name)
        ratios.append(result.ratio)
        yield result
    if set(names) == MODELS.keys():
        yield Result("Geometric mean of the four", statistics.geometric_mean(ratios), at_least=2)
        yield first_touch()


if __name__ == "__main__":
    report(run(sys.argv[1:] or tuple(MODELS)))
