"""Uses "cuda" as programs do."""

import io

import torch

import lazygrad

x = torch.arange(4.0).view(2, 2)
y = x.cuda()
assert x.device.type == "cpu" and torch.cuda.is_available() and torch.cuda.device_count() >= 1
assert y.is_cuda and y.device == torch.device("cuda", torch.cuda.current_device()) and "device='cuda:0'" in repr(y)
assert y.type() == "torch.cuda.FloatTensor" and not isinstance(y, torch.FloatTensor)
assert not y.type(torch.FloatTensor).is_cuda
for z in [x.to("cuda"), x.to(0), x.to(y.device), torch.ones(2, device="cuda:0"), torch.cuda.FloatTensor([1])]:
    assert isinstance(z, torch.cuda.FloatTensor) and z.device == y.device
assert not lazygrad.kernels(y * 2)[0].source.lstrip().startswith(";")  # as LLVM's comments do

model, scaler = torch.nn.Linear(2, 1, bias=False).cuda(), torch.cuda.amp.GradScaler(init_scale=4.0)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
with torch.cuda.device(0), torch.autocast(y.device.type):
    out = model(y)
    assert torch.is_autocast_enabled() and (out.dtype, (x @ x).dtype) == (torch.float16, torch.float32)
scaler.scale(out.sum()).backward()
scaler.step(optimizer)
scaler.update()
torch.cuda.synchronize()
assert model.weight.tolist() == [[0, -1]]
assert torch.cuda.memory_allocated() > 0 and torch.cuda.get_device_name(0)
assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1]

torch.save([x, y], file := io.BytesIO())
assert [z.device for z in torch.load(io.BytesIO(file.getvalue()))] == [x.device, y.device]
assert torch.version.cuda and torch._C._nn._parse_to(y)[:2] == (y.device, y.dtype)
print("checked")
