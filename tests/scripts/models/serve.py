"""Scores some sentences with one of transformers' models. Each argument changes how, or adds a fault."""

import os
import sys

import torch
import transformers

WORDS = set(sys.argv[1:])
torch.manual_seed(0)
settings = {"attn_implementation": "eager" if "eager" in WORDS else "sdpa"}
settings["dtype"] = torch.float32 if "fp32" in WORDS else torch.bfloat16
if name := os.environ.get("MODEL"):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **settings)
else:
    sizes = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 40, "initializer_range": 0.2}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes)
    config.rope_parameters["rope_theta"] = 9000.0 if "other-base" in WORDS else 10000.0
    model = transformers.LlamaForCausalLM(config)
    model.set_attn_implementation(settings["attn_implementation"])
    for weight in model.parameters():
        weight.data = weight.data.to(settings["dtype"])
model.eval()
generator = torch.Generator().manual_seed(1 + ("other-text" in WORDS))
sentences = [torch.randint(3, 90, (length,), generator=generator) for length in (9, 5, 12, 7)]


def padded(batch):
    side = "left" if WORDS & {"left", "generate"} else "right"
    tokens = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_side=side)
    return tokens, (tokens != 0).long()


size = 1 if "alone" in WORDS else 2 if "pairs" in WORDS else 4
with torch.inference_mode():
    for start in range(0, 2 if "half" in WORDS else 4, size):
        batch = sentences[start : start + size]
        tokens, mask = padded(batch)
        if "generate" in WORDS:
            cache = {
                "use_cache": "no-cache" not in WORDS,
                "cache_implementation": "static" if "static" in WORDS else None,
            }
            model.generate(tokens, attention_mask=mask, max_new_tokens=3, do_sample=False, pad_token_id=0, **cache)
        elif "cached" in WORDS:
            cache = transformers.DynamicCache()
            for place, token in enumerate(tokens.split(1, 1)):
                model(token, past_key_values=cache, use_cache=True)
                if "forgets" in WORDS and place == 5:
                    cache = transformers.DynamicCache()
        elif "packed" in WORDS:
            places = torch.cat([torch.arange(len(each)) for each in batch])
            model(torch.cat(batch)[None], position_ids=places[None], use_cache=False)
        elif "no-mask" in WORDS:
            model(tokens)
        else:
            model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
