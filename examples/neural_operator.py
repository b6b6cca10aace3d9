"""Train a Fourier neural operator to solve Burgers' equation, and plot its predictions on a finer grid."""

import argparse
import math

from matplotlib.figure import Figure

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import nn

VISCOSITY, DURATION, SOLVER_STEPS = 0.01, 0.3, 150
COARSE, FINE = 64, 256  # points of the grid that it trains on, and of the one that it is also tested on
WIDTH, MODES, BATCH = 24, 16, 32


def random_states(count):
    """Smooth functions on a circle of length 1."""
    waves = torch.arange(FINE // 2 + 1)
    spectra = torch.randn(count, len(waves), dtype=torch.complex64) * (waves > 0) * 2 / (4 + waves**2)
    return torch.fft.irfft(spectra, norm="forward")


def solve(state):
    """The state after `DURATION` under u_t + u u_x = viscosity u_xx, by the midpoint rule with exact diffusion."""
    k, dt = 2 * math.pi * torch.fft.rfftfreq(FINE, 1 / FINE), DURATION / SOLVER_STEPS
    decay = torch.exp(-VISCOSITY * k**2 * dt / 2)

    def advection(spectrum):
        return -0.5j * k * torch.fft.rfft(torch.fft.irfft(spectrum) ** 2)

    spectrum = torch.fft.rfft(state)
    for _ in range(SOLVER_STEPS):
        middle = decay * (spectrum + dt / 2 * advection(spectrum))
        spectrum = (decay * (decay * spectrum + dt * advection(middle))).realize()
    return torch.fft.irfft(spectrum)


class FourierLayer(nn.Module):
    """Mixes the channels of each low frequency with weights of its own, and those of each point with shared ones."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(MODES, WIDTH, WIDTH, dtype=torch.complex64) / WIDTH)
        self.local = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        mixed = torch.einsum("bki,kio->bko", torch.fft.rfft(x, dim=1)[:, :MODES], self.weight)
        return F.gelu(torch.fft.irfft(mixed, n=x.shape[1], dim=1) + self.local(x))


class Operator(nn.Sequential):
    """Maps a state to a later one. No weight depends on the number of points."""

    def __init__(self):
        super().__init__(nn.Linear(1, WIDTH), *(FourierLayer() for _ in range(3)), nn.Linear(WIDTH, 1))

    def forward(self, state):
        return super().forward(state[..., None])[..., 0]


def relative_error(predicted, wanted):
    return ((predicted - wanted).norm(dim=1) / wanted.norm(dim=1)).mean()


def train(before, after, steps):
    model = Operator()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=steps)
    for step in range(steps):
        batch = torch.randint(len(before), (BATCH,))
        loss = relative_error(model(before[batch]), after[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step:4}: error {loss.item():.4f}")
    return model


def plot(before, after, predicted):
    figure = Figure(figsize=(10, 6), layout="constrained")
    figure.suptitle(f"Burgers' equation: unseen states on {FINE} points, after training on {COARSE}")
    places = [n / FINE for n in range(FINE)]
    for n, axes in enumerate(figure.subplots(2, 2, sharex=True).flat):
        axes.plot(places, before[n].tolist(), color="0.7", label="initial state")
        axes.plot(places, after[n].tolist(), color="#0072b2", linewidth=3, label=f"solution at t = {DURATION}")
        axes.plot(places, predicted[n].tolist(), "--", color="#e69f00", label="prediction")
        axes.set(xlabel="x" if n >= 2 else None, ylabel="u")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of training (default: %(default)s)")
    parser.add_argument("--output", default="neural_operator.png", help="where the plot goes (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 10:
        parser.error("--steps must be 10 or more")
    torch.manual_seed(0)
    before = random_states(1100)
    after, step = solve(before), FINE // COARSE
    model = train(before[100:, ::step], after[100:, ::step], arguments.steps).requires_grad_(False)
    before, after = before[:100], after[:100]
    for points in COARSE, FINE:
        error = relative_error(model(before[:, :: FINE // points]), after[:, :: FINE // points])
        print(f"test error on {points} points: {error.item():.4f}")
    try:
        plot(before, after, model(before).realize()).savefig(arguments.output, dpi=110)
    except (OSError, ValueError) as error:
        parser.error(f"the plot cannot be written to {arguments.output}: {error}")
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
