"""Adadelta takes PyTorch's steps and keeps its state."""

from oracle import compare, noise, raised


def test_steps_and_state():
    def program(T, device):
        p = noise(T, device, 3, 2, grad=True)
        optimizer = T.optim.Adadelta([p], 0.5, rho=0.8, eps=1e-3, weight_decay=0.1, maximize=True)
        for seed in range(1, 4):
            p.grad = noise(T, device, 3, 2, seed=seed)
            optimizer.step()
        return p, optimizer.state_dict()["state"], optimizer.defaults, raised(lambda: T.optim.Adadelta([p], rho=2))

    compare(program)
