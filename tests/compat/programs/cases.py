"""What the programs that are compared with PyTorch share: each case prints one line."""

import warnings

import torch


def plain(x):
    if isinstance(x, torch.Tensor):
        return [plain(item) for item in x] if x.dim() else plain(x.item())
    if isinstance(x, list | tuple):
        return [plain(item) for item in x]
    if isinstance(x, dict):
        return {key: plain(item) for key, item in x.items()}
    return round(x, 3) + 0.0 if isinstance(x, float) else x


def case(function, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        print(function.__name__, plain(function(*args)))


def error_of(function, *args, **kwargs):
    """The name of the class of what a call raises."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
    return None


def counting(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).sin()


def filled(module):
    """The module with the same weights in both frameworks."""
    with torch.no_grad():
        for n, x in enumerate(module.parameters()):
            x.copy_(counting(*x.shape).add(n).cos() / 2)
    return module
