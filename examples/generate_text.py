"""`generate_text.py PROMPT [float32|bfloat16]` asks SmolLM2. Only the first run needs PyTorch."""

import os
import sys

import jax
import numpy as np

import jdispatch as jd

prompt, dtype, name = *[*sys.argv[1:], "float32"][:2], "HuggingFaceTB/SmolLM2-135M-Instruct"
AT = np.arange(ROOM := 256, dtype=np.int32)  # The places for the prompt and the reply.
cache = list(np.zeros((60, 1, 3, ROOM, 64), dtype))  # The keys and the values of 30 layers.
if not os.path.exists(saved := f"smollm2-{dtype}.jd"):
    import torch
    import transformers as hf

    from jdispatch.torch import from_module

    class Step(torch.nn.Sequential):  # With `update`, it also serves the model as its cache.
        def forward(self, ids, at, c):
            put, see = lambda i, x: c[i].index_copy_(2, at, x), torch.arange(ROOM) <= at[:, None]
            self.update = lambda keys, values, layer, **_: (put(layer, keys), put(~layer, values))
            return self[0](ids[None], see[None, None], at[None], self, logits_to_keep=1)[0].argmax()

    model, n = Step(hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)), torch.arange(2)
    zeros, free = [torch.zeros(1, 3, ROOM, 64).to(model[0].dtype)] * 60, {0: torch.export.Dim.AUTO}
    apply, params = from_module(model, (n, n, zeros), None, (free, free, [None] * 60))
    step = jax.jit(lambda *a: ((y := apply(*a))[0], [*y[2].values()]), donate_argnums=3)
    steps = [step.lower(params, n, n, cache) for n in (AT[:1], AT[:32])]
    jd.save(saved, (steps, params, hf.AutoTokenizer.from_pretrained(name).backend_tokenizer))
(one, many), params, tokenizer = jd.load(saved)
ids = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n").ids
for at in AT.reshape(-1, 32)[: ((start := len(ids)) + 30) // 32]:  # The prompt, padded to blocks.
    _, cache = many(params, np.int32(ids + [0] * 32)[at], at, cache)
while len(ids) < ROOM and ids[-1] != tokenizer.token_to_id("<|im_end|>"):
    token, cache = one(params, np.int32(ids[-1:]), AT[[len(ids) - 1]], cache)
    ids.append(int(token))
print(tokenizer.decode(ids[start:]) or f"There is no room for a reply in {ROOM} tokens.")
