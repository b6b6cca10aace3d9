"""Trains a model of each package that is named, and prints the losses. Weights and data come from NumPy."""

import json
import sys
import tempfile

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32)).to(DEVICE)


def train(model, loss_of):
    with torch.no_grad():
        for seed, p in enumerate(model.to(DEVICE).parameters()):
            p.copy_(normal(*p.shape, seed=seed) * 0.3 + 0.4 * (p.ndim == 1))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def regression(*shape):
    return lambda model: nn.functional.mse_loss(model(x := normal(*shape)), x.sin())


def conformer():
    from conformer import ConformerBlock

    return train(ConformerBlock(dim=16, dim_head=8, heads=2, conv_kernel_size=5), regression(2, 10, 16))


def mambapy():
    from mambapy.mamba import Mamba, MambaConfig

    return train(Mamba(MambaConfig(d_model=8, n_layers=1)), regression(2, 12, 8))


def pytorch_tcn():
    from pytorch_tcn import TCN

    return train(TCN(3, [8, 3], dropout=0.0), regression(2, 3, 20))


def torchdiffeq():
    from torchdiffeq import odeint_adjoint

    class Flow(nn.Linear):
        def forward(self, t, y):
            return super().forward(y).tanh()

    times, start = torch.linspace(0, 1, 3, device=DEVICE), normal(3, 2)
    return train(Flow(2, 2), lambda flow: odeint_adjoint(flow, start, times, rtol=1e-5, atol=1e-6).square().mean())


def transformers():
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=30, tie_word_embeddings=True, **sizes))
    ids = normal(2, 6).mul(8).abs().long()
    losses = train(model, lambda model: model(ids, labels=ids).loss)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
        return [*losses, loaded(ids, labels=ids).loss.item()]


torch.backends.cudnn.allow_tf32 = False
print(json.dumps({"version": torch.__version__, "device": DEVICE} | {name: globals()[name]() for name in sys.argv[1:]}))
