"""Asks for `torch` in the ways that programs and packages do."""

# ruff: noqa: UP045
import ctypes
import importlib.metadata
import importlib.util
import pickle
import sys
from typing import Optional
from unittest import TestCase

import torch
import torch.backends.cudnn as cudnn
import torch.nn.functional as F
import torch.nn.utils.weight_norm
from torch import Tensor, einsum, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.sparse import Embedding
from torch.nn.modules.utils import _pair
from torch.optim.adamw import AdamW
from torch.utils.data.dataloader import default_collate

import lazygrad
from lazygrad.compat import spellings, table

raises = TestCase().assertRaisesRegex

assert (Tensor, einsum, Embedding, AdamW) == (lazygrad.Tensor, lazygrad.einsum, nn.Embedding, lazygrad.optim.AdamW)
assert issubclass(nn.BatchNorm2d, _BatchNorm) and _pair(3) == (3, 3) and default_collate([1, 2]).tolist() == [1, 2]
assert vars(torch.optim)["SGD"] is lazygrad.optim.SGD and nn.utils.weight_norm is lazygrad.nn.utils.weight_norm
assert pickle.loads(pickle.dumps([F, torch.FloatTensor])) == [F, torch.FloatTensor]
assert torch.nn.functional is F is sys.modules["torch.nn.functional"]

assert importlib.metadata.version("torch") == torch.__version__ != lazygrad.__version__
assert torch.__version__ >= "2.9" and torch.__version__ > (1, 13) and torch.__version__.split(".")[:2] == ["2", "13"]
assert importlib.util.find_spec("torch") and importlib.util.find_spec("torch.nn.init")
assert importlib.util.find_spec("torch.nested") is None

x = torch.ones(2, dtype=torch.long)
assert (str(x.dtype), x.type(), repr(x.shape)) == ("torch.int64", "torch.LongTensor", "torch.Size([2])")
assert isinstance(x, torch.LongTensor | None) and not isinstance(x, torch.FloatTensor | torch.cuda.LongTensor)
assert x.device.type == "cpu" and not torch.cuda.is_available() and not torch.backends.mps.is_available()
with torch.autocast("cuda"):
    assert (x.float() @ x.float()).dtype is torch.float32


@torch.jit.script
@torch.fx.wrap
@torch.compiler.disable(recursive=False)
def double(x: Optional[torch.LongTensor]):
    return x if torch.jit.is_tracing() or torch.compiler.is_compiling() else 2 * x


assert double(x).tolist() == [2, 2] and lazygrad.jit(double)(x).tolist() == [2, 2]
assert torch.jit.isinstance({"a": [x]}, dict[str, list[Tensor]]) and not torch.jit.isinstance([1], list[Tensor])
for holder in nn.Module(), torch.jit.ScriptModule():
    holder.flag = torch.jit.Attribute(False, bool)
    assert torch.jit.script(holder).flag is False

matrix = torch.arange(6.0).view(2, 3).clone()
address = matrix.data_ptr()
assert matrix.add_(1)[1].data_ptr() == address + 12 != matrix.clone()[1].data_ptr()
assert ctypes.c_float.from_address(address + 12).value == 4 and matrix[1].untyped_storage().nbytes() == 24
pair = [torch.ones(1), torch.ones(1)]
torch._foreach_addcmul_(pair, torch._foreach_add(pair, pair, alpha=2), torch._foreach_pow(2, pair), [1, -1])
assert torch.cat(pair).tolist() == [7, -5]

assert torch.range(1, 2, 0.5).tolist() == [1, 1.5, 2] and torch.sqrt_(torch.ones(1) * 4).item() == 2
exec("from torch import *\nassert zeros and not {'stats', 'Any', 'random'} & set(dir())", {})

model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
model[1].weight = model[0].weight
torch.save({"model": model, "error": KeyError(1)}, "whole.pt")
with raises(RuntimeError, "weights_only=False"):
    torch.load("whole.pt")
again = torch.load("whole.pt", "cpu", weights_only=False)["model"]
assert again[1].weight is again[0].weight and again[0].weight.requires_grad
assert [p.tolist() for p in again.parameters()] == [p.tolist() for p in model.parameters()]


@torch.library.custom_op("own::scale", mutates_args=())
def scale(x: Tensor, factor: float = 3.0) -> Tensor:
    return torch.tensor(x.item() * factor)


scale.register_autograd(
    lambda ctx, g: (g * ctx.factor, None), setup_context=lambda ctx, inputs, _: setattr(ctx, "factor", inputs[1])
)
assert torch.func.grad(torch.ops.own.scale)(torch.tensor(1.0)).item() == 3

# A second spelling must not hide an operation that lazygrad has.
assert [name for name, x in vars(spellings).items() if name[0] != "_" and vars(lazygrad).get(name, x) is not x] == []
assert torch.vdot(torch.tensor([1j]), torch.tensor([1j])).item() == 1

cudnn.deterministic = True
assert lazygrad.backends.cudnn.deterministic
lazygrad.backends.cudnn.deterministic = False
assert not torch.backends.cudnn.deterministic
F.gelu = lambda x, *args, **kwargs: "replaced"
assert nn.GELU()(x) == "replaced"

files = [f"{package}.{name}" for package, names in table.FILES.items() for name in names.split()]
for name in [*table.ADDED, *files]:
    importlib.import_module(name)
modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
assert all("lazygrad" in repr(module) for module in modules)
print("checked")
