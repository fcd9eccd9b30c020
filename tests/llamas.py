"""Small random Llamas, made and saved by transformers, and its results for them."""

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
}


def save_tiny(folder, max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | settings)).eval()
    with torch.no_grad():
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


@torch.no_grad()
def logits(model, prompt):
    return model(torch.tensor([prompt])).logits[0].float().numpy()


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    config = transformers.GenerationConfig(max_new_tokens=count, eos_token_id=-1, pad_token_id=0)
    out = model.generate(ids, config, attention_mask=torch.ones_like(ids))
    return out[0, len(prompt) :].tolist()
