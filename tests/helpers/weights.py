"""Gives a model the same weights in both frameworks."""

from oracle import noise


def seeded(T, model, device="cpu", scale=0.3):
    with T.no_grad():
        for seed, (name, p) in enumerate(model.named_parameters(), 100):
            gain = p.ndim == 1 and name.endswith("weight")
            p.copy_(noise(T, "cpu", *p.shape, seed=seed) * scale + gain)
    return model.to(device)


def with_gradients(T, model, output, *inputs):
    """The output, and the gradients of a weighted sum of it."""
    (output * noise(T, output.device, *output.shape, seed=99)).sum().backward()
    return output, [x.grad for x in inputs], {name: p.grad for name, p in model.named_parameters()}


def filled(T, module):
    """The module with positive noise in all of its state, buffers included."""
    state = module.state_dict()
    module.load_state_dict({k: noise(T, "cpu", *x.shape, seed=len(k)).abs().to(x.dtype) for k, x in state.items()})
    return module
