"""Padding, resizing and rearranging images, beside PyTorch's."""

import pytest
from layer_checks import check, check_refused, functional
from oracle import compare


@pytest.mark.parametrize("widths", [(2, 1, 0, 3), (-1, 2, 1, -2)])
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(mode, widths):
    check(lambda T, F, x: F.pad(x, widths, mode, 1.5 if mode == "constant" else None), (2, 5, 4))


def test_padding_by_nothing_still_copies():
    def program(T, device):
        x = T.ones(3)
        return functional(T).pad(x, (0, 0)).add_(1), x

    compare(program)


def test_pad_then_resize(device):
    def call(T, F, x):
        return F.interpolate(F.pad(x, (1, 2, 2, 0), "reflect"), (5, 11), mode="bilinear")

    check(call, (2, 2, 4, 5), device=device, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_factor": (2, 3)},
        {"scale_factor": 1.7},
        {"size": (4, 10), "mode": "nearest-exact"},
        {"size": (3, 4), "mode": "area"},
        {"size": (1, 9), "mode": "bilinear", "align_corners": True},
        {"scale_factor": (1.1, 1.6), "mode": "bilinear"},
        {"scale_factor": (1.1, 0.6), "mode": "bicubic"},
        {"scale_factor": 1.7, "mode": "bicubic", "recompute_scale_factor": True},
        {"size": (2, 9), "mode": "bilinear", "antialias": True},
        {"size": (9, 3), "mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_interpolate(settings):
    check(lambda T, F, x: F.interpolate(x, **settings), (1, 2, 6, 7), atol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x: F.pixel_shuffle(x, 2),
        lambda T, F, x: F.pixel_unshuffle(x, 3),
        lambda T, F, x: F.unfold(x, (2, 3), (2, 1), 1, (1, 2)),
    ],
)
def test_rearranging(call):
    check(call, (2, 8, 3, 6))


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x: F.pad(x, (1, 2, 3)),
        lambda T, F, x: F.pad(x, (-3, -2)),
        lambda T, F, x: F.pad(x, (4, 0), "reflect"),
        lambda T, F, x: F.pad(x, (5, 0), "circular"),
        lambda T, F, x: F.pad(x, (1, 1), "replicate", 2.0),
        lambda T, F, x: F.interpolate(x),
        lambda T, F, x: F.interpolate(x, (2, 2)),
        lambda T, F, x: F.interpolate(x, 0),
        lambda T, F, x: F.interpolate(x, 2, mode="bilinear"),
        lambda T, F, x: F.interpolate(x, 2, align_corners=True),
        lambda T, F, x: F.pixel_shuffle(x, 2),
        lambda T, F, x: F.unfold(x, 4),
    ],
)
def test_bad_arguments(call):
    check_refused(call, (2, 3, 4))


@pytest.mark.parametrize("height, order", [(8, 1), (9, 0)])
def test_nearest_with_factors_that_round_to_the_same_size_and_to_twice_it(height, order):
    check(lambda T, F, x: F.interpolate(x, scale_factor=(1.1, 2.01)), (1, 1, height, 60), order=order)
