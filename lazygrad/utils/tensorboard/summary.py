"""Makes TensorBoard's `Summary` message for each kind of thing that can be logged."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.mesh import metadata as mesh_metadata
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData
from tensorboard.plugins.pr_curve.plugin_data_pb2 import PrCurvePluginData
from tensorboard.util.tensor_util import make_tensor_proto

from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.tensorboard import media
from lazygrad.utils.tensorboard.media import as_array

# The field of a protobuf `Value` that holds each type of setting, and the type of its column. A bool is an int too.
_SETTINGS = [
    (bool | np.bool_, "bool_value", api_pb2.DATA_TYPE_BOOL),
    (int | float | np.number | Tensor, "number_value", api_pb2.DATA_TYPE_FLOAT64),
    (str, "string_value", api_pb2.DATA_TYPE_STRING),
]


def _of(tag: str, **fields: Any) -> Any:
    return Summary(value=[Summary.Value(tag=tag, **fields)])


def _for_plugin(tag: str, plugin: str, data: Any = None, content: bytes = b"") -> Any:
    described = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin, content=content))
    return _of(tag, metadata=described, tensor=None if data is None else make_tensor_proto(data))


def _number(x: Any) -> float:
    if (array := as_array(x)).size != 1:
        raise AssertionError(f"a scalar has one element, but this has the shape {array.shape}")
    return float(array.item())


def scalar(
    name: str, tensor: Any, collections: Any = None, new_style: bool = False, double_precision: bool = False
) -> Any:
    if not new_style:
        return _of(name, simple_value=_number(tensor))
    return _for_plugin(name, "scalars", np.array(_number(tensor), np.float64 if double_precision else np.float32))


def tensor_proto(tag: str, tensor: Any) -> Any:
    return _for_plugin(tag, "tensor", as_array(tensor))


def text(tag: str, text: str) -> Any:
    return _for_plugin(f"{tag}/text_summary", "text", [text.encode()])


def histogram_raw(
    name: str, min: Any, max: Any, num: Any, sum: Any, sum_squares: Any, bucket_limits: Any, bucket_counts: Any
) -> Any:
    totals = {"min": min, "max": max, "num": num, "sum": sum, "sum_squares": sum_squares}
    buckets = {"bucket_limit": list(map(float, bucket_limits)), "bucket": list(map(float, bucket_counts))}
    return _of(name, histo=HistogramProto(**{key: float(x) for key, x in totals.items()}, **buckets))


def histogram(name: str, values: Any, bins: Any, max_bins: int | None = None) -> Any:
    """Empty buckets at both ends are left out, but for one on the left: a bucket has only its right limit."""
    x = as_array(values).astype(np.float64).reshape(-1)
    if not x.size:
        raise ValueError("a histogram needs at least one value")
    counts, limits = np.histogram(x, bins)
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, limits = np.add.reduceat(counts, starts), np.append(limits[starts], limits[-1])
    if not (filled := np.flatnonzero(counts)).size:
        raise ValueError("no value falls into a bucket of the histogram")
    first, end = filled[0], filled[-1] + 1
    return histogram_raw(
        name, x.min(), x.max(), x.size, x.sum(), x @ x, limits[first : end + 1], [0, *counts[first:end]]
    )


def _picture(tag: str, pixels: np.ndarray, file: bytes) -> Any:
    height, width, channels = pixels.shape
    return _of(tag, image=Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=file))


def image(tag: str, tensor: Any, rescale: float = 1, dataformats: str = "NCHW") -> Any:
    return image_boxes(tag, tensor, np.empty((0, 4)), rescale, dataformats)


def image_boxes(
    tag: str,
    tensor_image: Any,
    tensor_boxes: Any,
    rescale: float = 1,
    dataformats: str = "CHW",
    labels: Sequence[str] | None = None,
) -> Any:
    pixels = media.as_picture(tensor_image, dataformats)
    return _picture(tag, pixels, media.png(pixels, as_array(tensor_boxes).tolist(), labels, rescale))


def video(tag: str, tensor: Any, fps: float = 4) -> Any:
    """The videos of an NTCHW batch play side by side, in a grid whose sides are powers of two."""
    videos = as_array(tensor)
    rows, places = 1 << (len(videos).bit_length() - 1) // 2, 1 << (len(videos) - 1).bit_length()
    videos = np.pad(videos, [(0, places - len(videos))] + [(0, 0)] * (videos.ndim - 1))
    frames = [media.as_picture(x, "NCHW", places // rows) for x in videos.swapaxes(0, 1)]
    return _picture(tag, frames[0], media.gif(frames, fps))


def audio(tag: str, tensor: Any, sample_rate: int = 44100) -> Any:
    if (samples := as_array(tensor).squeeze()).ndim != 1:
        raise AssertionError(f"a sound has one channel, but this has the shape {samples.shape}")
    sizes = {"sample_rate": sample_rate, "num_channels": 1, "length_frames": len(samples)}
    file = media.wav(samples, sample_rate)
    return _of(tag, audio=Summary.Audio(**sizes, encoded_audio_string=file, content_type="audio/wav"))


def pr_curve_raw(
    tag: str, tp: Any, fp: Any, tn: Any, fn: Any, precision: Any, recall: Any, num_thresholds: int = 127
) -> Any:
    rows = np.stack([as_array(x) if isinstance(x, Tensor) else x for x in (tp, fp, tn, fn, precision, recall)])
    content = PrCurvePluginData(version=0, num_thresholds=min(num_thresholds, 127)).SerializeToString()
    return _for_plugin(tag, "pr_curves", rows.astype(np.float32), content)


def pr_curve(tag: str, labels: Any, predictions: Any, num_thresholds: int = 127, weights: Any = None) -> Any:
    count, truth = min(num_thresholds, 127), as_array(labels).astype(np.float64)
    buckets = np.floor(as_array(predictions) * (count - 1))
    weights = 1.0 if weights is None else as_array(weights)

    def at_or_above(share: np.ndarray) -> np.ndarray:
        return np.histogram(buckets, count, (0, count - 1), weights=share * weights)[0][::-1].cumsum()[::-1]

    tp, fp = at_or_above(truth), at_or_above(1 - truth)
    precision, recall = tp / np.maximum(tp + fp, 1e-7), tp / np.maximum(tp[0], 1e-7)
    return pr_curve_raw(tag, tp, fp, fp[0] - fp, tp[0] - tp, precision, recall, count)


def mesh(tag: str, vertices: Any, colors: Any, faces: Any, config_dict: Mapping[str, Any] | None) -> Any:
    given = {MeshPluginData.VERTEX: vertices, MeshPluginData.FACE: faces, MeshPluginData.COLOR: colors}
    parts = {kind: as_array(x).astype(np.float32) for kind, x in given.items() if x is not None}
    config, present = json.dumps(config_dict or {}, sort_keys=True), mesh_metadata.get_components_bitmask(list(parts))
    values = [
        Summary.Value(
            tag=mesh_metadata.get_instance_name(tag, kind),
            tensor=make_tensor_proto(x),
            metadata=mesh_metadata.create_summary_metadata(tag, None, kind, present, x.shape, json_config=config),
        )
        for kind, x in parts.items()
    ]
    return Summary(value=values)


def custom_scalars(layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> Any:
    """`layout` has the charts of each category by title. Each is ("Multiline", tags) or ("Margin", three tags)."""

    def chart(title: str, kind: str, tags: Sequence[str]) -> Any:
        if kind != "Margin":
            return layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=tags))
        series = dict(zip(("value", "lower", "upper"), tags, strict=True))
        return layout_pb2.Chart(title=title, margin=layout_pb2.MarginChartContent(series=[series]))

    categories = [
        layout_pb2.Category(title=name, chart=[chart(title, *x) for title, x in charts.items()])
        for name, charts in layout.items()
    ]
    encoded = layout_pb2.Layout(category=categories).SerializeToString()
    return _for_plugin("custom_scalars__config__", "custom_scalars", np.array(encoded, object))


def hparams(
    hparam_dict: dict[str, Any], metric_dict: dict[str, Any], hparam_domain_discrete: dict[str, list[Any]] | None = None
) -> tuple[Any, ...]:
    """Three summaries: the columns of the experiment, the start of this run with its settings, and its end."""
    if not (isinstance(hparam_dict, dict) and isinstance(metric_dict, dict)):
        raise TypeError("the hyperparameters and the metrics must be dicts")
    experiment = api_pb2.Experiment(metric_infos=[{"name": {"tag": tag}} for tag in metric_dict])
    start = plugin_data_pb2.SessionStartInfo()
    for name, x in hparam_dict.items():
        if x is None:
            continue
        field, kind = next((row[1:] for row in _SETTINGS if isinstance(x, row[0])), (None, None))
        if field is None:
            raise ValueError(f"the hyperparameter {name} must be a number, a bool, a string or a tensor")
        setattr(start.hparams[name], field, x if isinstance(x, str) else as_array(x).item())
        column = experiment.hparam_infos.add(name=name, type=kind)
        for choice in (hparam_domain_discrete or {}).get(name, ()):
            column.domain_discrete.append(choice)
    end = plugin_data_pb2.SessionEndInfo(status=api_pb2.STATUS_SUCCESS)
    parts = {
        metadata.EXPERIMENT_TAG: {"experiment": experiment},
        metadata.SESSION_START_INFO_TAG: {"session_start_info": start},
        metadata.SESSION_END_INFO_TAG: {"session_end_info": end},
    }
    return tuple(
        _for_plugin(tag, metadata.PLUGIN_NAME, content=plugin_data_pb2.HParamsPluginData(**part).SerializeToString())
        for tag, part in parts.items()
    )
