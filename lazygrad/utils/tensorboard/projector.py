"""Writes the files from which TensorBoard's projector reads an embedding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorboard.compat import tf
from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo

from lazygrad.utils.tensorboard import media


def write_file(folder: str, name: str, content: str | bytes) -> None:
    """The folder may be on any file system that TensorBoard knows."""
    with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def _table(rows: Any) -> str:
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def write_embedding(
    log_dir: str, tag: str, step: int, points: Any, labels: Any, images: Any, header: Sequence[str] | None
) -> Any:
    """Write the points, and a label or a row of labels and an NCHW image for each. Returns their config entry."""
    points = media.as_array(points)
    if points.ndim != 2 or any(x is not None and len(x) != len(points) for x in (labels, images)):
        raise AssertionError("an embedding is a matrix, with one label and one image for each row")
    name = tag.replace("%", "%25").replace("/", "%2f").replace("\\", "%5c")
    folder = f"{step:05}/{name}"
    tf.io.gfile.makedirs(f"{log_dir}/{folder}")
    entry = EmbeddingInfo(tensor_name=f"{tag}:{step:05}", tensor_path=f"{folder}/tensors.tsv")
    write_file(log_dir, entry.tensor_path, _table(points.tolist()))
    if labels is not None:
        entry.metadata_path = f"{folder}/metadata.tsv"
        write_file(log_dir, entry.metadata_path, _table([header, *labels] if header else ([x] for x in labels)))
    if images is not None:
        pixels, side = media.as_array(images).transpose(0, 2, 3, 1), math.ceil(math.sqrt(len(points)))
        entry.sprite.image_path = f"{folder}/sprite.png"
        entry.sprite.single_image_dim.extend([pixels.shape[2], pixels.shape[1]])
        write_file(
            log_dir, entry.sprite.image_path, media.png(media.as_picture(media.tiled(pixels, side, side), "HWC"))
        )
    return entry
