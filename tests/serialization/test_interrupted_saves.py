"""A save that is killed, or that meets a full disk, leaves the old state whole.

A limit on the size of files stops a write in its middle, for root too: with an error, or by killing the process.
"""

import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest
from capped import limited

import lazygrad as lg
from lazygrad import drafts, models

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
CONFIG = {"model_type": "gpt2", "vocab_size": 2000, "n_layer": 1, "n_head": 2, "n_positions": 4}


class Checkpoint:
    def __init__(self, width):
        self.state = lg.ones(2000, width, device="cpu").realize()

    def save(self, folder):
        lg.save(self.state, folder / "state.pt")

    @staticmethod
    def width(folder):
        return lg.load(folder / "state.pt").shape[1]


class Model:
    def __init__(self, width):
        model = models.from_config(CONFIG | {"n_embd": width}, device="cpu")
        lg.realize(*model.parameters())
        self.save = model.save_pretrained

    @staticmethod
    def width(folder):
        return models.from_pretrained(folder, device="cpu").config["n_embd"]


def exit_code(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("kind", [Checkpoint, Model])
def test_a_full_disk(kind, tmp_path):
    kind(2).save(tmp_path)
    before, new = set(tmp_path.iterdir()), kind(4)
    with pytest.raises((RuntimeError, OSError), match="too large"), limited(resource.RLIMIT_FSIZE, 20_000):
        new.save(tmp_path)
    assert kind.width(tmp_path) == 2 and set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("kind", [Checkpoint, Model])
def test_a_process_that_is_killed_while_it_writes(kind, tmp_path):
    def save_and_die():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        with limited(resource.RLIMIT_CORE, 0), limited(resource.RLIMIT_FSIZE, 20_000):
            new.save(tmp_path)

    kind(2).save(tmp_path)
    before, new = set(tmp_path.iterdir()), kind(4)
    assert exit_code(save_and_die) == -signal.SIGXFSZ
    assert kind.width(tmp_path) == 2

    (left,) = set(tmp_path.iterdir()) - before
    for is_old in False, True:  # a new draft may be a living process's
        for path in [left, *left.iterdir()] * is_old:
            os.utime(path, (0, 0))
        drafts._remove_abandoned_hourly.cache_clear()
        new.save(tmp_path)
        assert kind.width(tmp_path) == 4 and left.exists() != is_old


@pytest.mark.parametrize("moved", [0, 1, 2])
def test_a_process_that_is_killed_between_two_files(moved, tmp_path):
    def save_and_die():
        replace, turns = Path.replace, iter(range(moved, -1, -1))
        Path.replace = lambda *paths: replace(*paths) if next(turns) else os.kill(os.getpid(), signal.SIGKILL)
        new.save(tmp_path)

    Model(2).save(tmp_path)
    before, new = set(tmp_path.iterdir()), Model(4)
    assert exit_code(save_and_die) == -signal.SIGKILL
    assert Model.width(tmp_path) == 4 and set(tmp_path.iterdir()) == before
