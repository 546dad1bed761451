"""Pretrained models from Hugging Face: outputs and gradients, at other sizes than the export's."""

import pathlib
import re
import runpy
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch_models.peer import check, convert  # noqa: E402

ANY = torch.export.Dim.DYNAMIC


def load(kind, name, **depth):
    """With the first layers alone, since the others repeat them."""
    return getattr(transformers, kind).from_pretrained(name, **depth).eval()


def test_distilgpt2():
    model = load("AutoModelForCausalLM", "distilbert/distilgpt2", n_layer=2)
    dynamic = {"input_ids": {0: ANY, 1: ANY}, "use_cache": None}
    converted = convert(model, torch.randint(999, (2, 5)), use_cache=False, dynamic=dynamic)
    assert "lm_head.weight" not in converted[1]
    check(model, torch.randint(50257, (1, 19)), use_cache=False, converted=converted)


def test_minilm():
    def batch(rows, length):
        mask = torch.arange(length) < torch.randint(2, length, (rows, 1))
        return {"input_ids": torch.randint(30522, (rows, length)), "attention_mask": mask.long()}

    model = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=2)
    dynamic = {name: {0: ANY, 1: ANY} for name in ("input_ids", "attention_mask")}
    check(model, **batch(3, 11), converted=convert(model, **batch(2, 5), dynamic=dynamic))


def test_resnet():
    model = load("AutoModelForImageClassification", "microsoft/resnet-50", depths=[2, 1, 1, 1])
    check(model, torch.randn(1, 3, 64, 64))


def test_dinov2():
    model = load("AutoModel", "facebook/dinov2-small", num_hidden_layers=2)
    check(model, torch.randn(1, 3, 56, 70), tolerance=1e-4)


def test_the_example_fine_tunes(monkeypatch, capsys):
    pytest.importorskip("optax")
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "3"])
    example = pathlib.Path(__file__).parents[2] / "examples/finetune_torch_model.py"
    runpy.run_path(str(example), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2
