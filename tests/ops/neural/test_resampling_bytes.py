"""Images of uint8 are resized to the very bytes that PyTorch gives."""

import numpy as np
import pytest
from oracle import compare


def resized(T, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 19, 23, 3), dtype=np.uint8)
    y = T.nn.functional.interpolate(T.tensor(pixels).permute(0, 3, 1, 2), **options)
    return y, y.stride()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(
    "options", [{"size": (7, 50)}, {"size": (19, 2), "align_corners": True}, {"scale_factor": (2.3, 0.7)}], ids=str
)
def test_each_filter(mode, antialias, options):
    compare(lambda T, _: resized(T, mode=mode, antialias=antialias, **options))


def test_on_each_device(device):
    compare(lambda T, _: resized(T, size=(8, 9), mode="bicubic", antialias=True), device)
