"""`nms` and `roi_align` beside their definitions, written as loops."""

import itertools
import math

import numpy as np
import pytest
import torch
from oracle import assert_same, noise

import lazygrad
from lazygrad.ops.neural.boxes import nms, roi_align


def overlap(a, b):
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def test_nms_is_greedy_even_along_a_chain():
    rng, kept = np.random.default_rng(0), []
    corners = np.concatenate([rng.uniform(0, 20, (60, 2)), [[50 + 3 * n, 50] for n in range(21)]])
    boxes, scores = np.concatenate([corners, corners + 8], 1), np.concatenate([rng.random(60), -np.arange(21)])
    for n in np.argsort(-scores).tolist():
        kept += [n] * all(overlap(boxes[n], boxes[other]) <= 0.3 for other in kept)
    boxes, scores = (lazygrad.tensor(x, device="cpu") for x in (boxes, scores))
    assert nms(boxes, scores, 0.3).tolist() == kept and nms(boxes[:0], scores[:0], 0.3).tolist() == []


def bilinear(image, y, x):
    (height, width), total = image.shape[1:], image[:, 0, 0] * 0
    if -1 <= y <= height and -1 <= x <= width:
        y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
        for i, j in itertools.product({math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)}):
            total = total + image[:, i, j] * (1 - abs(y - i)) * (1 - abs(x - j))
    return total


@pytest.mark.parametrize(("samples", "aligned"), [(2, False), (-1, True)])
def test_roi_align(samples, aligned):
    regions = [[1, 1.0, 2.2, 11.0, 8.5], [0, -5.3, 6.1, 17.0, 14.9], [1, 4.0, 4.0, 4.6, 5.0]]
    images, bins = noise(torch, "cpu", 2, 2, 6, 7, grad=True), []
    for (image, *box), row, column in itertools.product(regions, range(2), range(3)):
        left, top, right, bottom = (x / 2 - aligned / 2 for x in box)
        places = []
        for start, length, at, count in (top, bottom - top, row, 2), (left, right - left, column, 3):
            size = max(length, 0 if aligned else 1) / count
            n = samples if samples > 0 else math.ceil(size)
            places.append([start + size * (at + (i + 0.5) / n) for i in range(n)])
        bins.append(torch.stack([bilinear(images[image], y, x) for y, x in itertools.product(*places)]).mean(0))
    want, ours = torch.stack(bins).view(3, 2, 3, 2).permute(0, 3, 1, 2), noise(lazygrad, "cpu", 2, 2, 6, 7, grad=True)
    got = roi_align(ours, lazygrad.tensor(regions, device="cpu"), 0.5, 2, 3, samples, aligned)
    assert_same(got, want)
    assert_same(lazygrad.autograd.grad(got.square().sum(), ours), torch.autograd.grad(want.square().sum(), images))
