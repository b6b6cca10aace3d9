"""Prints, as JSON, results of three users of complex numbers in transformers."""

import json

import numpy as np
import torch
from transformers import FNetConfig, FNetModel, WhisperFeatureExtractor
from transformers.models.llama4.modeling_llama4 import apply_rotary_emb

random = np.random.default_rng(0)


def noise(*shape):
    return torch.tensor(random.standard_normal(shape), dtype=torch.float32)


def whisper():
    sound = np.sin(np.arange(12000) ** 1.3 / 200) + 0.1 * random.standard_normal(12000)
    features = WhisperFeatureExtractor(chunk_length=1)(sound, sampling_rate=16000, return_tensors="pt")
    return features.input_features[0, ::9, ::11]


def fnet():
    model = FNetModel(FNetConfig(vocab_size=30, hidden_size=24, num_hidden_layers=1, intermediate_size=16)).eval()
    for parameter in model.parameters():
        parameter.data = noise(*parameter.shape) / 3
    hidden = model(torch.tensor(random.integers(30, size=(2, 10)))).last_hidden_state
    (hidden * noise(*hidden.shape)).sum().backward()
    return torch.cat([hidden[0, 3], model.embeddings.projection.weight.grad[0]])


def rotary():
    angles = torch.outer(torch.arange(5.0), 0.1 ** torch.arange(4.0))[None]
    q = noise(1, 5, 2, 8).requires_grad_()
    turned, keys = apply_rotary_emb(q, noise(1, 5, 2, 8), torch.polar(torch.ones_like(angles), angles))
    (turned * keys).sum().backward()
    return torch.cat([turned, q.grad])


print(json.dumps([part().flatten().tolist() for part in (whisper, fnet, rotary)]))
