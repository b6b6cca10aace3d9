"""Writes event files for TensorBoard. It needs the `tensorboard` extra."""

import importlib.util

from lazygrad.runtime.extras import install_command

if importlib.util.find_spec("tensorboard") is None:
    raise ModuleNotFoundError(f"utils.tensorboard needs: {install_command('tensorboard')}", name="tensorboard")

from tensorboard.summary.writer.record_writer import RecordWriter  # noqa: E402

from lazygrad.utils.tensorboard.writer import FileWriter, SummaryWriter  # noqa: E402

__all__ = ["FileWriter", "RecordWriter", "SummaryWriter"]
