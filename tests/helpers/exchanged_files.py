"""Checkpoints that go between PyTorch and lazygrad. Each case is a program that gets either package."""

import argparse
import io
import os
import tempfile

import numpy as np


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def rand(T, seed, *shape):
    return T.tensor(normal(seed, *shape))


def seeded(T, module, seed=0, scale=0.3):
    with T.no_grad():
        for i, (_, p) in enumerate(sorted(module.named_parameters(), key=lambda item: item[0])):
            p.copy_(rand(T, seed * 1000 + i, *p.shape) * scale)
    return module


def pytorch_file(build, **options):
    """What real PyTorch saves for build(torch), as an open file."""
    import torch

    file = io.BytesIO()
    torch.save(build(torch), file, **options)
    file.seek(0)
    return file


def mlp(T, seed=0):
    return seeded(T, T.nn.Sequential(T.nn.Linear(4, 6), T.nn.Tanh(), T.nn.Linear(6, 2)), seed)


class Settings(dict):
    """Stands for a training framework's own dictionary class."""


def case_load_old_format(T):
    file = pytorch_file(lambda t: mlp(t).state_dict(), _use_new_zipfile_serialization=False)
    model = mlp(T, 9)
    model.load_state_dict(T.load(file, map_location="cpu", weights_only=True))
    return model(rand(T, 1, 3, 4))


def case_load_namespace(T):
    file = pytorch_file(lambda t: {"args": argparse.Namespace(width=6, lr=0.1), "model": mlp(t).state_dict()})
    saved = T.load(file, weights_only=False)  # the file is this case's own
    return saved["args"].width, saved["model"]["0.weight"]


def case_load_array_in_hyper_parameters(T):
    file = pytorch_file(lambda t: {"hyper_parameters": {"offsets": np.arange(3.0)}, "state_dict": mlp(t).state_dict()})
    saved = T.load(file, weights_only=False)  # the file is this case's own
    return saved["hyper_parameters"]["offsets"].tolist(), saved["state_dict"]["2.bias"]


def case_load_dict_subclass(T):
    file = pytorch_file(lambda t: {"hyper_parameters": Settings(lr=0.1), "state_dict": mlp(t).state_dict()})
    saved = T.load(file, weights_only=False)  # the file is this case's own
    return saved["hyper_parameters"]["lr"], saved["state_dict"]["2.bias"]


def case_saved_file_opens_in_pytorch(T):
    import torch

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.pt")
        T.save({"epoch": 2, "model": mlp(T).state_dict()}, path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return saved["epoch"], saved["model"]["0.weight"].tolist()
