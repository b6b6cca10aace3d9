"""`SummaryWriter` writes the events and files that PyTorch's does."""

import io

import numpy as np
import pytest
import torch
import torch.utils.tensorboard
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray

import lazygrad
import lazygrad.utils.tensorboard


def uniform(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def figure():
    made = Figure((1, 1), 30)
    made.add_subplot().plot([0, 1])
    return made


def after_closing(w, t):
    w.add_scalar("before", 1)
    w.close()
    w.add_scalar("after", 2)


CALLS = {
    "scalar": lambda w, t: w.add_scalar("a/b", t(uniform(1, 1)).requires_grad_(), t(np.int64(3))),
    "new scalar": lambda w, t: w.add_scalar("a", 0.1, 2, new_style=True, double_precision=True),
    "scalars": lambda w, t: w.add_scalars("a/b", {"x": 1, "y": t(uniform())}, 4),
    "closed": after_closing,
    "text": lambda w, t: w.add_text("note", "größer", 1),
    "tensor": lambda w, t: w.add_tensor("x", t(uniform(2, 3))),
    "histogram": lambda w, t: w.add_histogram("h", t(uniform(50) - 0.2), 1),
    "merged histogram": lambda w, t: w.add_histogram("h", t(uniform(50)), bins=11, max_bins=3),
    "raw histogram": lambda w, t: w.add_histogram_raw("h", 0, 2, 3, 3, 5, [1, 2], [2, 1]),
    "image": lambda w, t: w.add_image("i", t(uniform(3, 4, 5) * 1.2)),
    "gray image": lambda w, t: w.add_image("i", t((uniform(4, 5) * 255).astype(np.uint8)), dataformats="WH"),
    "images": lambda w, t: w.add_images("i", t(uniform(10, 1, 2, 3))),
    "boxes": lambda w, t: w.add_image_with_boxes("i", t(uniform(3, 9, 9)), t(np.array([[1.0, 2, 6, 7]])), rescale=2),
    "figure": lambda w, t: w.add_figure("f", figure()),
    "audio": lambda w, t: w.add_audio("s", t(uniform(1, 20) * 3 - 1), sample_rate=8000),
    "curve": lambda w, t: w.add_pr_curve("c", t(uniform(30)[::-1] > 0.5), t(uniform(30)), num_thresholds=7),
    "mesh": lambda w, t: w.add_mesh("m", t(uniform(1, 3, 3)), faces=t(np.array([[[0, 1, 2]]])), config_dict={"a": 1}),
    "layout": lambda w, t: w.add_custom_scalars({"c": {"a": ["Multiline", ["x"]], "b": ["Margin", ["x", "y", "z"]]}}),
    "hparams": lambda w, t: w.add_hparams({"a": 0.1, "b": "x", "c": None}, {"m": 2}, {"b": ["x", "y"]}, "run"),
    "embedding": lambda w, t: w.add_embedding(t(uniform(3, 2)), list("abc"), t(uniform(3, 3, 2, 2)), 1, "a/b"),
}


def pixels(file):
    return np.array(Image.open(io.BytesIO(file))).tolist()


def decoded(value):
    """A logged value, without the choices that its encoding leaves open."""
    kind, plugin = value.WhichOneof("value"), value.metadata.plugin_data
    content = HParamsPluginData.FromString(plugin.content) if plugin.plugin_name == "hparams" else plugin.content
    data = kind and getattr(value, kind)
    if kind == "tensor":
        data = data.dtype, make_ndarray(data).tolist()
    elif kind == "image":
        data = data.height, data.width, data.colorspace, pixels(data.encoded_image_string)
    return value.tag, plugin.plugin_name, content, data


def contents(folder):
    found = {}
    for path in sorted(x for x in folder.rglob("*") if x.is_file()):
        if "tfevents" in path.name:
            events = LegacyEventFileLoader(str(path)).Load()
            found.setdefault(str(path.parent.relative_to(folder)), []).extend(
                (event.step, event.WhichOneof("what"), *map(decoded, event.summary.value)) for event in events
            )
        else:
            found[str(path.relative_to(folder))] = (pixels if path.suffix == ".png" else bytes)(path.read_bytes())
    return {name: sorted(x, key=str) if isinstance(x, list) and "." not in name[1:] else x for name, x in found.items()}


@pytest.mark.parametrize("name", CALLS)
def test_the_files_have_what_pytorch_writes(name, tmp_path):
    for T in torch, lazygrad:
        with T.utils.tensorboard.SummaryWriter(tmp_path / T.__name__, purge_step=2) as writer:
            CALLS[name](writer, lambda array, T=T: T.tensor(np.array(array), device="cpu"))
    want = contents(tmp_path / "torch")
    assert sum(map(len, want.values())) > 3 and contents(tmp_path / "lazygrad") == want


def test_a_batch_of_videos_plays_side_by_side(tmp_path):
    videos = lazygrad.arange(12, dtype=lazygrad.uint8, device="cpu").view(4, 3, 1, 1, 1) * 20
    with lazygrad.utils.tensorboard.SummaryWriter(tmp_path) as writer:
        writer.add_video("v", videos)
    *_, event = LegacyEventFileLoader(str(next(tmp_path.iterdir()))).Load()
    film = Image.open(io.BytesIO(event.summary.value[0].image.encoded_image_string))
    film.seek(2)
    assert np.array(film.convert("L")).tolist() == [[40, 100], [160, 220]]


@pytest.mark.parametrize("count", [1, 3, 5, 9])
def test_videos_lie_in_pytorchs_grid(count):
    from torch.utils.tensorboard._utils import _prepare_video

    from lazygrad.utils.tensorboard.summary import video

    videos = np.arange(1, count + 1, dtype=np.uint8).reshape(count, 1, 1, 1, 1) * 20
    film = Image.open(io.BytesIO(video("v", videos).value[0].image.encoded_image_string))
    assert np.array(film.convert("L")).tolist() == (_prepare_video(videos)[0, ..., 0] * 255).round().tolist()


def test_bad_values_are_refused(tmp_path):
    with lazygrad.utils.tensorboard.SummaryWriter(tmp_path) as writer:
        for error, call in [
            (AssertionError, lambda: writer.add_scalar("a", np.ones(2))),
            (AssertionError, lambda: writer.add_image("a", np.ones((2, 2)))),
            (ValueError, lambda: writer.add_histogram("a", np.ones(0))),
            (ValueError, lambda: writer.add_hparams({"a": [1]}, {})),
            (NotImplementedError, lambda: writer.add_scalar("a", [1])),
            (NotImplementedError, lambda: writer.add_graph(lazygrad.nn.Tanh(), ())),
        ]:
            with pytest.raises(error):
                call()
