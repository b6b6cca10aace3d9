"""The operators on boxes that torchvision's detection models call. A box is (left, top, right, bottom)."""

from __future__ import annotations

from lazygrad.core.base import Tensor
from lazygrad.graph import dtypes
from lazygrad.ops.creation import arange

_ROUNDS = 4  # of suppression between two reads


def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the boxes that no better one which is kept overlaps by more than the threshold, best first.

    The greedy choice is the one fixed point of "kept unless a kept better box overlaps it". Each round settles at
    least one more link of every chain of overlaps. It takes a byte for each pair of boxes.
    """
    if dets.ndim != 2 or dets.shape[1] != 4 or scores.shape != dets.shape[:1]:
        raise RuntimeError(f"nms needs N x 4 boxes and N scores, not {tuple(dets.shape)} and {tuple(scores.shape)}")
    order = scores.argsort(descending=True)
    left, top, right, bottom = dets.detach()[order].to(dtypes.widened(dets.dtype)).unbind(1)
    width = (right.minimum(right[:, None]) - left.maximum(left[:, None])).clamp_min(0)
    shared = width * (bottom.minimum(bottom[:, None]) - top.maximum(top[:, None])).clamp_min(0)
    area = (right - left) * (bottom - top)
    yields_to = (shared / (area + area[:, None] - shared) > iou_threshold).tril(-1).realize()
    kept = yields_to.new_ones(len(order))
    while True:
        for _ in range(_ROUNDS):
            before, kept = kept, ~(yields_to & kept).any(1)
        if kept.equal(before):
            return order[kept]


def _bin_taps(start: Tensor, length: Tensor, bins: int, samples: int, extent: int) -> tuple[Tensor, Tensor]:
    """For each region and bin along one axis, the pixels that its samples blend, and their weights in its mean."""
    size = (length / bins)[:, None, None]
    count = size.new_full((1, 1, 1), samples) if samples > 0 else size.ceil()
    most = samples if samples > 0 else max(int(count.max()), 1)
    sample, bin = (arange(n, dtype=start.dtype, device=start.device) for n in (most, bins))
    place = start[:, None, None] + bin[:, None] * size + (sample + 0.5) * size / count.clamp_min(1)
    share = ((sample < count) & (place >= -1) & (place <= extent)).to(start.dtype) / count.clamp_min(1)
    place = place.clamp(0, extent - 1)[..., None]
    pixels = place.floor() + arange(2, device=start.device)
    weights = (1 - (pixels - place).abs()) * share[..., None]
    return pixels.long().clamp_max(extent - 1).flatten(2), weights.flatten(2)


def roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """The mean of bilinear samples in each bin of each region, whose row is an image's number and then a box.

    Without a `sampling_ratio`, a bin takes a sample for each pixel, and the largest such number is read.
    """
    if input.ndim != 4 or rois.ndim != 2 or rois.shape[1] != 5:
        raise RuntimeError(
            f"roi_align needs images and K x 5 regions, not {tuple(input.shape)} and {tuple(rois.shape)}"
        )
    if not len(rois):
        return input[:0, :, :1, :1].expand(-1, -1, pooled_height, pooled_width).clone()
    boxes = rois.detach()[:, 1:].to(dtypes.widened(input.dtype)) * spatial_scale - (0.5 if aligned else 0)
    lengths = boxes[:, 2:] - boxes[:, :2]
    lengths = lengths if aligned else lengths.clamp_min(1)
    rows, down = _bin_taps(boxes[:, 1], lengths[:, 1], pooled_height, sampling_ratio, input.shape[2])
    columns, across = _bin_taps(boxes[:, 0], lengths[:, 0], pooled_width, sampling_ratio, input.shape[3])
    image = rois[:, 0].long().view(-1, 1, 1, 1, 1)
    pixels = input.permute(0, 2, 3, 1)[image, rows[:, :, None, :, None], columns[:, None, :, None]]
    weights = down[:, :, None, :, None, None] * across[:, None, :, None, :, None]
    return (pixels * weights).sum((3, 4)).permute(0, 3, 1, 2).to(input.dtype).contiguous()
