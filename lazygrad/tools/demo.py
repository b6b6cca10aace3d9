"""`lazygrad demo`: a small convolutional network learns to read distorted digits, which are drawn as it goes."""

from __future__ import annotations

import argparse
import time
from typing import Any

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import Tensor, nn
from lazygrad.runtime.backends import default_device_name, open_device
from lazygrad.tools.ending import errors_in_one_line

FONT = """
.###. ..#.. .###. ####. ...#. ##### ..##. ##### .###. .###.
#...# .##.. #...# ....# ..##. #.... .#... ....# #...# #...#
#...# ..#.. ....# ....# .#.#. ####. #.... ...#. #...# #...#
#...# ..#.. ...#. .###. #..#. ....# ####. ..#.. .###. .####
#...# ..#.. ..#.. ....# ##### ....# #...# .#... #...# ....#
#...# ..#.. .#... ....# ...#. #...# #...# .#... #...# ...#.
.###. .###. ##### ####. ...#. .###. .###. .#... .###. .##..
"""
SIDE = 16
BATCH = 64
STEPS = 300
REPORTS = 10
TEST_IMAGES = 1000
SHOWN = 4  # digits, which then fit in 80 columns
SHADES = "  .:+#@"
LEARNT = 0.9  # the least accuracy of a working installation


def add_parser(subparsers: Any) -> None:
    summary = "train a small network to read digits, with nothing to download"
    subparsers.add_parser("demo", help=summary, description=f"{summary.capitalize()}.").set_defaults(run=run)


@errors_in_one_line("demo")
def run(options: argparse.Namespace) -> None:
    device, start = open_device(default_device_name()), time.perf_counter()
    print(f"Device: {device.name} ({device.describe()})")
    torch.manual_seed(0)
    model = _build_model()
    print(f"A convolutional network of {sum(x.numel() for x in model.parameters()):,} weights learns to read digits.")
    print("Each one is new: turned, stretched, shifted and noisy. The first steps compile.\n", flush=True)
    glyphs = _glyphs()
    images, labels = _draw(glyphs, TEST_IMAGES)
    _train(model, glyphs, images, labels)
    _show_readings(model, images[:SHOWN])
    _show_kernels(model, images[:BATCH])
    accuracy, counts = _accuracy(model, images, labels), torch.stats()
    print(f"\nIn {time.perf_counter() - start:.1f} s, {counts.kernels_launched:,} launches ran", end=" ")
    print(f"{counts.kernels_compiled} kernels, of which {counts.kernels_loaded} came from the cache.")
    print("To read their source, run: LAZYGRAD_DUMP=kernels lazygrad demo")
    print(f"test accuracy: {accuracy:.4f}")
    if accuracy < LEARNT:
        raise RuntimeError(f"the network should have reached {LEARNT}, so {device.name} computes wrong numbers")


def _build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (SIDE // 4) ** 2, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def _glyphs() -> Tensor:
    rows = [[[float(dot == "#") for dot in part] for part in line.split()] for line in FONT.strip().splitlines()]
    return torch.tensor(rows).transpose(0, 1)[:, None]


def _draw(glyphs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Images and their labels. Each image samples a glyph through a random affine map."""
    labels = torch.randint(10, (count,))
    maps = torch.tensor([[1.6, 0.0, 0.0], [0.0, 1.25, 0.0]]) + 0.6 * (torch.rand(count, 2, 3) - 0.5)
    grid = F.affine_grid(maps, [count, 1, SIDE, SIDE], align_corners=False)
    images = F.grid_sample(glyphs[labels], grid, align_corners=False)
    return images + 0.12 * torch.randn_like(images), labels


def _train(model: nn.Module, glyphs: Tensor, test_images: Tensor, test_labels: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    print("step    loss   accuracy on digits that it is not trained on", flush=True)
    for step in range(STEPS + 1):
        images, labels = _draw(glyphs, BATCH)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % (STEPS // REPORTS) == 0:
            accuracy = _accuracy(model, test_images, test_labels)
            print(f"{step:4}  {loss.item():.4f}  {accuracy:6.1%}  {'#' * round(50 * accuracy)}", flush=True)


def _accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    with torch.no_grad():
        return (model(images).argmax(1) == labels).float().mean().item()


def _show_readings(model: nn.Module, images: Tensor) -> None:
    """Draw some digits, and what the model reads. A character stands for two rows, being twice as tall as wide."""
    with torch.no_grad():
        certainties, digits = model(images).softmax(1).max(1)
    pictures = images.reshape(-1, SIDE // 2, 2, SIDE).mean(2).mul(len(SHADES)).clamp(0, len(SHADES) - 1).long()
    print()
    for row in pictures.transpose(0, 1).tolist():
        print("|" + "| |".join("".join(SHADES[shade] for shade in part) for part in row) + "|")
    readings = (f"{digit} ({sure:.0%} sure)" for digit, sure in zip(digits.tolist(), certainties.tolist(), strict=True))
    print(" ".join(reading.center(SIDE + 2) for reading in readings).rstrip())


def _show_kernels(model: nn.Module, images: Tensor) -> None:
    with torch.no_grad():
        kernels = torch.kernels(model(images))
    print(f"\nTo read a batch, it launches these {len(kernels)} kernels, which were written for this device:")
    for kernel in kernels:
        print(f"  {kernel.name}")
