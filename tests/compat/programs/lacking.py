"""What PyTorch has and lazygrad lacks can be imported, is not found by probes, and raises when it is used."""

# ruff: noqa: B009, F401, F403, F405, I001
import abc
import collections.abc
import contextlib
import dataclasses
import importlib
import importlib.util
from unittest import TestCase

import torch
import torch.nn.quantized
import torch.package.analyze
from torch import nn, quantize_per_tensor
from torch._dynamo.exc import Unsupported
from torch._higher_order_ops.associative_scan import associative_scan
from torch._tensor import Tensor
from torch.fx._compatibility import compatibility
from torch.nn.modules.linear import F, math
from torch.nn.modules.padding import _ReflectionPadNd
from torch.nn.modules.loss import Callable
from torch.nn.utils.weight_norm import WeightNorm
from torch.package import *
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import functional_datapipe

from lazygrad.compat import catalog

raises = TestCase().assertRaisesRegex
x = torch.ones(2)

# A name that one file imports from another is the real thing, and a namesake is not.
assert Tensor is torch.Tensor and F.relu is nn.functional.relu and math.pi and Callable is collections.abc.Callable
assert torch.nn.quantized.Linear is not nn.Linear
assert isinstance(nn.ReflectionPad1d(1), _ReflectionPadNd) and not isinstance(nn.ZeroPad1d(1), _ReflectionPadNd)
assert isinstance(*nn.utils.weight_norm(nn.Linear(1, 1))._forward_pre_hooks.values(), WeightNorm)

# What packages do while they are imported.
SIZES = {torch.qint8: 1, getattr(torch, "quint8"): 1, torch.Tensor.q_scale: 0, torch.Tag.pointwise: 0}
assert torch.qint8 in SIZES and x.dtype not in SIZES and not isinstance(x, (torch.SymInt, torch.fx.Proxy))


@dataclasses.dataclass
class Counting(TorchDispatchMode, abc.ABC, option=1):
    graph: torch.fx.Graph | None = None
    nodes: list[torch.fx.Node] | torch.jit._Await[int] = ()


@functional_datapipe("twice")
def piped():
    return 1


@compatibility(is_backward_compatible=True)
@torch._dynamo.dont_skip_tracing
def compiled():
    return 2


assert compiled() == 2
torch._C._jit_set_profiling_mode(False)
with contextlib.suppress(KeyError):
    try:
        raise KeyError
    except Unsupported:
        raise AssertionError from None

for use, name in [
    (lambda: quantize_per_tensor(x, 1, 0, torch.qint8), "torch.quantize_per_tensor"),
    (lambda: associative_scan(torch.add, x, 0), "torch._higher_order_ops.associative_scan.associative_scan"),
    (lambda: PackageImporter("file"), "torch.package.*PackageImporter"),
    (lambda: torch.jit.save(compiled, "file"), "torch.jit.save"),
    (lambda: torch.export.export(compiled, ()), "torch.export.export"),
    (lambda: list(torch.fx.node.base_types), "torch.fx.node.base_types"),
    (lambda: isinstance(1, torch.types.py_sym_types), "torch.types.py_sym_types"),
    (lambda: eval("torch.fx.Graph()"), "torch.fx.Graph"),
    (lambda: not torch.qint8.is_floating_point, "torch.qint8.is_floating_point"),
    (Counting, "torch.utils._python_dispatch.TorchDispatchMode"),
    (piped, "torch.utils.data.functional_datapipe"),
]:
    with raises(NotImplementedError, f"lazygrad lacks {name}"):
        use()

# Probes get a true answer, even about what other code has imported.
assert not hasattr(torch, "quantize_per_tensor") and getattr(torch, "qint8", None) is None
assert not hasattr(torch, "package") and not hasattr(torch.Tensor, "q_scale") and not hasattr(x, "q_scale")
assert not hasattr(torch.fx.Graph, "lint") and importlib.util.find_spec("torch.nested") is None
assert not torch.backends.nnpack.is_available() and not torch.is_vulkan_available() and not torch._C._has_mkldnn
assert torch.distributed.is_gloo_available() == torch.distributed.is_available()
found = []
try:
    import torch.nested

    found.append("a module")
except ImportError:
    pass
try:
    from torch import quantize_per_tensor

    found.append("a name")
except ImportError:
    pass
try:
    found.append(importlib.import_module("torch.nested"))
except Exception as error:
    assert "lazygrad lacks torch.nested" in str(error)
with contextlib.suppress(AttributeError):
    found.append(torch.qint8)
with contextlib.suppress(Exception):
    dtype = torch.qint8
    found.append(dtype)
assert not found

# A handler that is there for other errors, or that gives up, makes no probe.
with contextlib.suppress(Exception):
    found.append(x.dtype != torch.qint8)
try:
    import torch.monitor
except ImportError as error:
    raise RuntimeError("PyTorch is too old") from error
assert found == [True]

# What PyTorch lacks too fails as it does there.
for code, error in [
    ("nn.Lineer", AttributeError),
    ("x.q_scale()", AttributeError),
    ("import torch.absent", ModuleNotFoundError),
    ("from torch.nn import absent", ImportError),
]:
    with raises(error, "lazygrad lacks"):
        exec(code)


def use_all(package):
    module = importlib.import_module(package)
    for name in catalog.entries(package):
        getattr(module, name.replace("*", "any_name"))
    children = catalog._catalog()["packages"].get(package, "").split()
    return 1 + sum(use_all(f"{package}.{child}") for child in children)


assert use_all("torch") > 2000
print("checked")
