"""A small Llama of transformers. The flaw: it is loaded with eager attention."""

import torch
import transformers
from models import IS_FLAWED

STEPS = 12
sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "num_hidden_layers": 2}
config = transformers.LlamaConfig(
    num_attention_heads=4, attn_implementation="eager" if IS_FLAWED else "sdpa", **sizes
)
model, tokens = transformers.LlamaForCausalLM(config), torch.randint(512, (1, 1024))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(STEPS):
    model(tokens, labels=tokens).loss.backward()  # cause
    optimizer.step()
    optimizer.zero_grad()
print("steps:", STEPS)
