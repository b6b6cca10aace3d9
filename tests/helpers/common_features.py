"""Ordinary programs that each need a feature beyond layers and losses. Each stands for a kind."""

import numpy as np
from exchanged_files import mlp, normal, rand, seeded


def fit(T, model, optimizer, steps, start=0, after=None):
    losses = []
    for i in range(start, start + steps):
        optimizer.zero_grad()
        loss = (model(rand(T, 50 + i, 8, 4)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        if after:
            after()
        losses.append(loss.item())
    return losses


def case_ema_with_foreach(T):
    model = mlp(T)
    shadow = [p.detach().clone() for p in model.parameters()]

    def update():
        with T.no_grad():
            T._foreach_lerp_(shadow, list(model.parameters()), 0.1)

    fit(T, model, T.optim.SGD(model.parameters(), 0.1), 4, after=update)
    return shadow


def case_optimizers_on_transposed_parameter(T):
    results = []
    for kind in ("Adam", "Rprop", "RMSprop", "Adagrad", "NAdam"):
        p = T.nn.Parameter(rand(T, 0, 3, 4).t())
        optimizer = getattr(T.optim, kind)([p], lr=0.05)
        for i in range(3):
            optimizer.zero_grad()
            (rand(T, i + 1, 5, 4) @ p).square().sum().backward()
            optimizer.step()
        results.append(p)
    return results


def case_grad_cam_with_older_hook(T):
    nn = T.nn
    model = seeded(
        T,
        nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
        ),
    )
    kept = {}
    model[0].register_forward_hook(lambda m, i, o: kept.update(maps=o))
    model[0].register_backward_hook(lambda m, gi, go: kept.update(grads=go[0]))
    model(rand(T, 1, 1, 3, 6, 6))[0, 1].backward()
    return (kept["maps"] * kept["grads"].mean((2, 3), keepdim=True)).sum(1).relu()


def case_saved_tensor_hooks(T):
    model = mlp(T)
    with T.autograd.graph.saved_tensors_hooks(lambda t: (t.device, t.detach().cpu()), lambda p: p[1].to(p[0])):
        loss = model(rand(T, 1, 5, 4)).square().sum()
    loss.backward()
    return [p.grad for p in model.parameters()]


def case_hook_for_all_modules(T):
    names = []
    handle = T.nn.modules.module.register_module_forward_pre_hook(lambda m, args: names.append(type(m).__name__))
    try:
        y = mlp(T)(rand(T, 1, 2, 4))
    finally:
        handle.remove()
    return names, y


def case_resize_byte_image(T):
    from PIL import Image

    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 24, 3), dtype=np.uint8))
    x = T.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
    y = T.nn.functional.interpolate(x, size=(8, 9), mode="bilinear", antialias=True)
    expected = np.array(picture.resize((9, 8), Image.BILINEAR)).astype(int)
    return y.dtype == T.uint8, bool(np.abs(y[0].permute(1, 2, 0).cpu().numpy() - expected).max() <= 1)


def case_frequency_loss(T):
    x = rand(T, 0, 1, 2, 8, 8).requires_grad_()
    loss = (T.fft.fft2(x, norm="ortho") - T.fft.fft2(rand(T, 1, 1, 2, 8, 8), norm="ortho")).abs().mean()
    loss.backward()
    return loss, x.grad


def case_sparse_buffer(T):
    model = mlp(T)
    model.register_buffer("heads", T.tensor(normal(0, 3, 4) > 0).to_sparse(), persistent=False)
    return model.to("cpu").heads.indices().T
