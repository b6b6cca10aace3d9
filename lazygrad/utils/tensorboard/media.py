"""Turns tensors into arrays, and arrays into the picture and sound files that TensorBoard shows."""

from __future__ import annotations

import io
import wave
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.graph import dtypes
from lazygrad.tensors.tensor import Tensor


def as_array(x: Any) -> np.ndarray:
    if isinstance(x, Tensor):
        x = x.detach()
        return np.array((x.float() if x.dtype is dtypes.bfloat16 else x).cpu())  # a copy, which leaves `x` unshared
    if isinstance(x, np.ndarray) or np.isscalar(x):
        return np.asarray(x)
    raise NotImplementedError(f"only tensors, arrays and numbers can be logged, not a {type(x).__name__}")


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Pixels from 0 to 255. Those of any dtype but uint8 range from 0 to 1."""
    return pixels if pixels.dtype == np.uint8 else (pixels.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)


def tiled(images: np.ndarray, columns: int, rows: int | None = None) -> np.ndarray:
    """One HWC image of a batch of them, row by row. Places that are left over are black."""
    count, height, width, channels = images.shape
    rows = rows or -(-count // columns)
    padded = np.pad(images, [(0, rows * columns - count), (0, 0), (0, 0), (0, 0)])
    grid = padded.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return grid.reshape(rows * height, columns * width, channels)


def as_picture(x: Any, dataformats: str, columns: int = 8) -> np.ndarray:
    """The bytes of one HWC image in color, from one or a batch whose dimensions are named as in "NCHW" or "HW"."""
    array, order = as_array(x), dataformats.upper()
    if len(set(order)) != array.ndim or len(order) != array.ndim or not {"H", "W"} <= set(order) <= set("NCHW"):
        raise AssertionError(f"dataformats {dataformats!r} does not describe an image of shape {array.shape}")
    full = order + "".join(letter for letter in "NC" if letter not in order)
    images = array.reshape(array.shape + (1,) * (4 - array.ndim)).transpose([full.index(letter) for letter in "NHWC"])
    picture = as_bytes(tiled(images, min(columns, len(images))))
    return picture.repeat(3, 2) if picture.shape[2] == 1 else picture


def png(picture: np.ndarray, boxes: Any = (), labels: Sequence[str] | None = None, rescale: float = 1) -> bytes:
    """The file of an image, with the outlines of boxes that are given as (left, top, right, bottom)."""
    from PIL import Image, ImageDraw

    image, file = Image.fromarray(picture), io.BytesIO()
    for n, (left, top, right, bottom) in enumerate(boxes):
        pen = ImageDraw.Draw(image)
        pen.line([(left, top), (left, bottom), (right, bottom), (right, top), (left, top)], width=2, fill="red")
        if labels:
            pen.rectangle(pen.textbbox((left, bottom), labels[n], anchor="lb"), fill="red")
            pen.text((left, bottom), labels[n], fill="black", anchor="lb")
    size = int(image.width * rescale), int(image.height * rescale)
    image.resize(size, Image.Resampling.LANCZOS).save(file, "PNG")
    return file.getvalue()


def gif(frames: Sequence[np.ndarray], fps: float) -> bytes:
    from PIL import Image

    (first, *others), file = map(Image.fromarray, frames), io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=1000 / fps, loop=0)
    return file.getvalue()


def wav(samples: np.ndarray, sample_rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, sample_rate, len(samples), "NONE", "not compressed"))
        sound.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def rendered(figure: Any, close: bool) -> np.ndarray:
    """The HWC pixels of a Matplotlib figure."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.array(canvas.buffer_rgba())[..., :3]
    if close:
        pyplot.close(figure)
    return pixels
