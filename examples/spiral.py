"""Learn to tell three spiral arms apart, and plot the decision boundary."""

import argparse
import math

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import nn

COLORS = ["#0072b2", "#e69f00", "#009e73"]
ARMS = len(COLORS)


def spiral(count):
    labels = torch.arange(count) % ARMS
    radius = 0.05 + 0.95 * torch.rand(count)
    angle = 2 * math.pi * labels / ARMS + 5 * radius + 0.2 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def train(points, labels):
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ARMS))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(301):
        loss = F.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step:3}: loss {loss.item():.4f}")
    return model


@torch.no_grad()
def plot(model, points, labels):
    ticks = torch.linspace(-1.1, 1.1, 400)
    regions = model(torch.stack(torch.meshgrid(ticks, ticks, indexing="xy"), dim=-1)).argmax(-1)
    ticks, regions, points, labels = (x.cpu().numpy() for x in (ticks, regions, points, labels))
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.add_subplot(title="Training points and predicted classes", xlabel="x", ylabel="y", aspect="equal")
    axes.pcolormesh(ticks, ticks, regions, cmap=ListedColormap(COLORS), vmin=0, vmax=ARMS - 1, alpha=0.25)
    for arm, color in enumerate(COLORS):
        axes.scatter(*points[labels == arm].T, s=18, c=color, edgecolors="white", linewidths=0.4, label=f"class {arm}")
    axes.legend(loc="upper right")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="spiral.png", help="where the plot goes (default: %(default)s)")
    output = parser.parse_args().output
    torch.manual_seed(0)
    points, labels = spiral(600)
    model = train(points, labels)
    try:
        plot(model, points, labels).savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        parser.error(f"the plot cannot be written to {output}: {error}")
    print(f"wrote {output}")
    points, labels = spiral(600)
    print(f"test accuracy: {(model(points).argmax(1) == labels).float().mean().item():.4f}")


if __name__ == "__main__":
    main()
