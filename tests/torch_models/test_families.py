"""Small random models of other families: outputs and gradients."""

import pytest

import jdispatch as jd

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch_models.peer import assert_same, check, convert, module  # noqa: E402

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
TEXT = {"vocab_size": 50, "num_hidden_layers": 1, "initializer_range": 0.2, **SIZES}
SPEECH = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "num_conv_pos_embeddings": 4}
FAMILIES = {
    "llama": ("text", {**TEXT, "num_key_value_heads": 2}),
    "t5": ("pair", {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1}),
    "wav2vec2": ("sound", {**TEXT, **SPEECH}),
    "swin": ("image", {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2],
                       "num_heads": [2], "window_size": 4, "initializer_range": 0.2}),
    "regnet": ("image", {"embedding_size": 8, "hidden_sizes": [16], "depths": [1],
                         "groups_width": 8}),
}  # fmt: skip


def inputs(kind):
    if kind == "image":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    if kind == "sound":
        return {"input_values": torch.randn(2, 60)}
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    text = {"input_ids": torch.randint(50, (2, 7)), "attention_mask": mask, "use_cache": False}
    return text | ({"decoder_input_ids": torch.randint(50, (2, 5))} if kind == "pair" else {})


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers(family):
    kind, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **settings)
    check(transformers.AutoModel.from_config(config).eval(), **inputs(kind))


def test_repeated_heads_are_not_copied():
    config = transformers.AutoConfig.for_model("llama", **FAMILIES["llama"][1])
    given = inputs("text")
    apply, params = convert(transformers.AutoModel.from_config(config).eval(), **given)
    calls = jd.explain(lambda params: apply(params, **given), params).calls
    [shapes] = [call.shapes for call in calls if call.op == "nn::attention"]
    assert [shape[2] for shape in shapes[:3]] == [4, 2, 2]


def test_decoding_with_a_cache():
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    register_dynamic_cache_export_support()
    config = transformers.AutoConfig.for_model("llama", **TEXT)
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.randint(50, (2, 6))
    prefill, params = convert(model, ids[:, :5])
    with torch.no_grad():
        _, (name, cache) = model(ids[:, :5]).items()
    step, _ = convert(model, ids[:, 5:], **{name: cache})
    ours = step(params, ids[:, 5:], **{name: prefill(params, ids[:, :5])[name]})
    assert_same(ours.last_hidden_state, model(ids).last_hidden_state[:, 5:])


@pytest.mark.parametrize("mask_heads", [1, 4])
def test_attention_over_a_long_cache(mask_heads):
    def forward(self, mask):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(self.query, self.key, self.value, mask, enable_gqa=True)

    shapes = {"query": (2, 4, 2, 5), "key": (2, 2, 9, 5), "value": (2, 2, 9, 3)}
    weights = {name: torch.nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    check(module(forward, **weights), torch.randn(2, mask_heads, 2, 9) > 0)


def test_a_recurrent_network():
    check(torch.nn.LSTM(4, 3, bidirectional=True), torch.randn(3, 2, 4))
