"""Tiny language models that transformers makes and saves, as the oracle for lazygrad's."""

import functools
import json

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
VOCABULARY, CONTEXT = 320, 48
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
_DECODER = _COMMON | {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
CONFIGS = {
    "gpt2": _COMMON | {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT},
    "llama": _DECODER | {"model_type": "llama"},
    "qwen2": _DECODER | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _DECODER | {"model_type": "qwen3", "head_dim": 16},
}


def reference(family, **changes):
    """Its biases and gains are random too, so that a missing one shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, x in model.named_parameters():
            x.normal_(float(x.ndim == 1 and name.endswith("weight")), 0.3)
    return model


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@functools.cache
def downloaded(name):
    try:
        snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name
