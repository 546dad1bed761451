"""Converts a pretrained PyTorch language model, and fine-tunes it in JAX on a few lines.

Needs PyTorch, transformers and Optax. The model is downloaded at the first run.
"""

import argparse

import jax
import optax
import torch
import transformers

import jdispatch as jd
from jdispatch.torch import from_module

LINES = [
    "The dispatcher picks a kernel for each operator when the program is compiled.",
    "An operator is declared once, and then it works under every transformation.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").eval()
    rows = tokenizer(LINES).input_ids
    tokens = torch.tensor([row[: min(map(len, rows))] for row in rows])

    apply, params = from_module(model, (tokens,), {"use_cache": False})
    weights = {name: params[name] for name in apply.trainable}
    optimizer = optax.adam(1e-4)

    def loss_of(weights, tokens):
        logits = apply(params | weights, tokens).logits
        return jd.ops.nn.cross_entropy(logits[:, :-1], tokens[:, 1:]).mean()

    @jax.jit
    def train(weights, state, tokens):
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    state = optimizer.init(weights)
    for step in range(options.steps):
        weights, state, loss = train(weights, state, tokens.numpy())
        print(f"step {step}: loss {loss:.4f}")

    # The names are those of the state_dict, so the weights go straight back.
    model.load_state_dict({k: torch.from_dlpack(w) for k, w in weights.items()}, strict=False)
    with torch.no_grad():
        print(f"back in PyTorch: loss {model(tokens, labels=tokens).loss:.4f}")


if __name__ == "__main__":
    main()
