"""Step counts are on the device that PyTorch gives them, and a step on another device does not move them."""

import copy
import io

import pytest
import torch
from oracle import assert_same

import lazygrad
from lazygrad.optim import counts


@pytest.fixture(autouse=True)
def on_the_cpu_by_default():
    with lazygrad.device("cpu"):
        yield


def trainer(T, device, name="Adam", **options):
    w = T.ones(3, device=device, requires_grad=True)
    optimizer = getattr(T.optim, name)([w], lr=0.1, **options)

    def step():
        optimizer.zero_grad()
        (w * w).sum().backward()
        optimizer.step()

    return w, optimizer, step


@pytest.mark.parametrize(
    "name, options, is_on_cpu",
    [("NAdam", {}, True), ("Adagrad", {}, True), ("Adam", {"fused": True}, False), ("ASGD", {}, False)],
)
def test_the_device_of_a_count(device, name, options, is_on_cpu):
    w, optimizer, step = trainer(lazygrad, device, name, **options)
    step()
    assert optimizer.state[w]["step"].device == (lazygrad.device("cpu") if is_on_cpu else w.device)
    assert optimizer.state[w]["step"].item() == 1


@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_count_is_read_written_saved_and_loaded(device, is_jitted):
    def program(T, device):
        w, optimizer, step = trainer(T, device)
        step = lazygrad.jit(step) if is_jitted and T is lazygrad else step
        step()
        count, seen = optimizer.state_dict()["state"][0]["step"], []
        for n in range(6):
            step()
            seen.append(count.clone())
            if n == 3:
                count.mul_(2)
            if n == 4:
                seen.append(float(count.numpy()))
        T.save(copy.deepcopy(optimizer.state_dict()), file := io.BytesIO())
        step()
        optimizer.load_state_dict(T.load(io.BytesIO(file.getvalue())))
        for _ in range(4):
            step()
        last = optimizer.state[w]["step"]
        return w, seen, count, last, str(count.device), str(last.device), float(last.numpy())

    assert_same(program(lazygrad, device), program(torch, "cpu"))


@pytest.mark.parametrize("is_jitted", [False, True])
def test_an_array_follows_its_count(device, is_jitted):
    def program(T, device):
        w, optimizer, step = trainer(T, device)
        step = lazygrad.jit(step) if is_jitted and T is lazygrad else step
        step(), step(), step()
        array, seen = optimizer.state[w]["step"].numpy(), []
        for n in range(5):
            step()
            seen.append(float(array))
            array[...] += n
        return w, seen

    assert_same(program(lazygrad, device), program(torch, "cpu"))


def test_a_loaded_count_is_moved_once(device, monkeypatch, tmp_path):
    _, optimizer, step = trainer(lazygrad, device)
    step()
    lazygrad.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    optimizer.load_state_dict(lazygrad.load(tmp_path / "optimizer.pt", mmap=True))
    step()
    monkeypatch.setattr(counts, "move", None)
    step()


@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_step_moves_no_count(device, is_jitted, monkeypatch):
    monkeypatch.setattr(counts, "move", None)
    _, _, step = trainer(lazygrad, device)
    step = lazygrad.jit(step) if is_jitted else step
    for _ in range(5):
        step()
