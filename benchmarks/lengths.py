"""Times programs that grow long. Run it with `python` for PyTorch, and with `lazygrad run`: lengths.py DEVICE CASE"""

import resource
import sys
import time

import numpy as np
import torch
from torch import nn


def tokens(device):
    """Each token of `generate` has a new length. The model is deep and narrow, so the host's cost shows."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 100}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=12, **sizes)).to(device).eval()

    def generate(prompt, count):
        ids, start = torch.ones(1, prompt, dtype=torch.long, device=device), time.perf_counter()
        model.generate(ids, max_new_tokens=count, min_new_tokens=count, pad_token_id=0).tolist()
        return f"{(time.perf_counter() - start) / count * 1e3:.2f} ms"

    generate(3, 5), generate(4, 5), generate(5, 5)  # which compile
    print("a token of 60:", generate(6, 60))
    print("a token of 600:", generate(7, 600))


def recurrence(device):
    layer, x = nn.LSTM(64, 128).to(device), torch.randn(2000, 8, 64, device=device)
    for call in ("first", "second"):
        start = time.perf_counter()
        layer(x)[0].sum().backward()
        layer.weight_hh_l0.grad.sum().item()
        print(f"{call} call of an LSTM over 2,000 steps, with its gradient: {time.perf_counter() - start:.2f} s")


def evaluation(device):
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)).to(device)
    rng, start = np.random.default_rng(0), time.perf_counter()
    with torch.no_grad():
        results = [model(torch.from_numpy(rng.random((64, 256), np.float32)).to(device)).mean() for _ in range(4000)]
    torch.stack(results).mean().item()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"4,000 unread results: {time.perf_counter() - start:.2f} s, and {resident:.0f} MiB resident")


if __name__ == "__main__":
    {case.__name__: case for case in (tokens, recurrence, evaluation)}[sys.argv[2]](sys.argv[1])
