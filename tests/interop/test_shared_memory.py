"""Memory that PyTorch shares with arrays, buffers, addresses and processes is shared here too, on every device."""

import array
import copy
import ctypes
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
from oracle import compare, raised

import lazygrad
from lazygrad.runtime import activity


@pytest.fixture
def check(default_device):
    return lambda program: compare(lambda T, _: program(T), default_device)


LAYOUTS = {
    "plain": lambda a: a,
    "transposed": lambda a: a.transpose(2, 0, 1),
    "gaps": lambda a: a[1:, ::2, 1],
    "one element": lambda a: a[1, 1, 1, ...],
    "new axis": lambda a: a[0, :, None],
}
WAYS_IN = {
    "from_numpy": lambda T, a: T.from_numpy(a),
    "as_tensor": lambda T, a: T.as_tensor(a),
    "asarray": lambda T, a: T.asarray(a),
    "from_dlpack": lambda T, a: T.from_dlpack(a),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
def test_a_tensor_and_its_array_see_each_others_writes(way, layout, check):
    def program(T):
        whole = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
        x = way(T, layout(whole))
        view, before = x[None], x * 1
        whole += 100
        between = view * 1
        x.mul_(2)
        view[..., :1].zero_()
        return before, between, x, whole.copy(), x.stride(), x.is_contiguous()

    check(program)


def test_copies_do_not_share(check):
    def program(T):
        a = np.zeros(3, np.float32)
        x = T.from_numpy(a)
        made = [T.tensor(a), T.as_tensor(a, dtype=T.float64), T.asarray(a, copy=True), x.clone(), copy.deepcopy(x)]
        made += [x[[0, 1]], x.double(), np.array(x), T.from_dlpack(a, copy=True)]
        a += 1
        return made, x

    check(program)


@pytest.mark.parametrize("way", [lambda x: x.numpy(), np.asarray, lambda x: x.detach().numpy()])
def test_an_array_and_its_tensor_see_each_others_writes(way, check):
    def program(T):
        x = T.arange(6.0).view(2, 3).t() + 1
        row, pending = x[1], x * 2
        a, part = way(x), way(x[1:, 1])
        a[1] = -1
        seen = row * 1
        x += 1
        row[0] = 7
        x[T.tensor([0])] = 9.0
        return pending, seen, a.copy(), part.copy(), a.strides, x, np.shares_memory(a, way(x))

    check(program)


def test_two_tensors_over_one_array_share(check):
    def program(T):
        x = T.zeros(4)
        y, z = T.from_numpy(x.numpy()[1:]), T.from_numpy(x.numpy()).view(T.int32)
        y += 1
        x[0] = -2
        z.bitwise_and_(0x7FFFFFFF)
        return x, y

    check(program)


@pytest.mark.parametrize("make", [lambda: bytearray(8), lambda: array.array("h", [0] * 4)])
def test_a_buffer_is_shared(make, check):
    def program(T):
        buffer = make()
        x, y = T.frombuffer(buffer, dtype=T.int16, offset=2), T.asarray(buffer, dtype=T.uint8)
        x[0] = 259
        view = memoryview(buffer).cast("B")
        del buffer
        x.sum().item()
        view[7] = 1
        return x, y, bytes(view)

    check(program)


def test_a_memory_map_is_written_through(check, tmp_path):
    def program(T):
        np.save(path := tmp_path / f"{T.__name__}.npy", np.zeros((3, 2), np.float32))
        x = T.from_numpy(np.load(path, mmap_mode="r+"))
        x += 1
        x[1] = 5
        return np.load(path)

    check(program)


def locked(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.filterwarnings("ignore:The given (NumPy array|buffer) is not writable")
def test_a_write_goes_through_to_a_read_only_array_or_buffer(check):
    def program(T):
        source, raw = np.ones(6, np.float32), bytes(range(4))
        x, gaps, picked = (T.from_numpy(locked(part)) for part in (source, source[::2], source))
        y, z = T.frombuffer(raw, dtype=T.uint8), T.frombuffer(raw, dtype=T.uint8)
        before = z * 1
        x.div_(2)
        gaps += 1
        picked[T.tensor([1])] = 7.0
        T.from_numpy(locked(source)).numpy()[5] = 9
        y[1:] += 1
        alone = T.from_numpy(np.frombuffer(bytes(8), np.float32)).add_(1)
        return source, x, list(raw), before, z, alone

    check(program)


def test_a_write_to_protected_memory_changes_the_tensor_alone(tmp_path):
    """PyTorch crashes at the first, and changes the interpreter's own `b"a"` at the second."""
    np.save(path := tmp_path / "ones.npy", np.ones(2))
    mapped = np.load(path, mmap_mode="r")
    x, letter = lazygrad.from_numpy(mapped), lazygrad.frombuffer(b"a", dtype=lazygrad.uint8)
    x[0] = 5
    letter += 1
    assert (x.tolist(), mapped.tolist(), letter.item(), bytes([97])[0]) == ([5, 1], [1, 1], 98, 97)


def test_an_address_is_shared_for_good(check):
    def program(T):
        x = T.arange(6.0).view(2, 3)
        raw = (ctypes.c_float * 3).from_address(x[1].data_ptr())
        x += 1
        seen = raw[:]
        raw[0] = -1
        return seen, x * 1, x[1].data_ptr() - x.untyped_storage().data_ptr(), x.data_ptr() == x.t().data_ptr()

    check(program)


def test_a_pointer_to_a_parameter_follows_its_training(check):
    def program(T):
        w = T.nn.Parameter(T.ones(2))
        optimizer, seen = T.optim.SGD([w], 0.1, momentum=0.9), []
        pointer = ctypes.cast(int(w.data_ptr()), ctypes.POINTER(ctypes.c_float))
        for step in range(3):
            w.square().sum().backward()
            optimizer.step()
            seen.append(pointer[:2])
            pointer[0] = step
        return seen, w

    check(program)


def test_a_search_for_tied_weights_leaves_them_ordinary():
    layer = lazygrad.nn.Linear(2, 1)
    saver = {"__name__": "safetensors.torch", "layer": layer}
    address = eval("layer.weight.untyped_storage().data_ptr()", saver)
    assert ctypes.string_at(address, 8) == np.array(layer.weight.detach()).tobytes()
    assert layer.bias.data_ptr() != address
    layer(lazygrad.ones(2)).item()
    assert layer.weight._storage.shared is None and layer.bias._storage.shared is None
    assert layer.weight.data_ptr() == address


def test_shared_parameters_train_and_keep_their_history(check):
    def program(T):
        weights, points = np.ones(2, np.float32), np.arange(4, dtype=np.float32).reshape(2, 2)
        w, x = T.nn.Parameter(T.from_numpy(weights)), T.from_numpy(points).requires_grad_()
        optimizer, column, seen = T.optim.Adam([w], 0.1), x[:, 0], []
        for _ in range(3):
            optimizer.zero_grad()
            loss = (column * w).square().sum()
            seen.append(T.autograd.grad(loss, column, retain_graph=True))
            loss.backward()
            optimizer.step()
            weights[0] += 1
            points += 1
        out = T.from_numpy(result := np.zeros(3, np.float32))
        part = out[1:]
        out[:2] = w * 3
        return weights, seen, T.autograd.grad(part.sum(), w), result

    check(program)


def test_a_look_at_the_array_leaves_the_history_of_older_views(check):
    def program(T):
        w = T.ones(3, requires_grad=True)
        y = w * 2
        part = y[1:]
        part.retain_grad()
        y.detach().numpy()
        (part * part).sum().backward()
        return part.grad, w.grad

    check(program)


def test_storage_that_an_array_shares_cannot_grow(check):
    def program(T):
        a = np.zeros(2, np.float32)
        x = T.from_numpy(a)
        x.resize_(1).fill_(3)
        return a, raised(lambda: x.resize_(5))

    check(program)


def test_a_failed_result_is_not_written_to_an_array():
    a = np.zeros(1, np.float32)
    with pytest.raises(IndexError):
        lazygrad.from_numpy(a).copy_(lazygrad.ones(2)[(lazygrad.ones(1, 9) @ lazygrad.ones(9)).long()])
    assert a[0] == 0


@pytest.fixture
def uploaded(monkeypatch):
    sizes = []
    monkeypatch.setattr(activity, "listeners", [lambda x: x.name[:3] == "to " and sizes.append(x.details["bytes"])])
    return sizes


@pytest.mark.parametrize("keeps_array", [True, False])
def test_a_large_data_set_is_copied_a_batch_at_a_time(keeps_array, check, uploaded):
    def program(T):
        source = np.arange(1 << 20, dtype=np.float32).reshape(-1, 64)
        data = T.from_numpy(source if keeps_array else source.copy())
        train, order = data[:10000], T.arange(8) * 7
        loader = T.utils.data.DataLoader(T.utils.data.TensorDataset(train), 4)
        batches = [train[8:16], train[order], train[[1, 5]], train.index_select(0, order), data[order, 3], data[5]]
        data[3] = 1
        return [batch.sum() for batch in [*batches, next(iter(loader))[0]]]

    check(program)
    assert 0 < sum(uploaded) < 20_000


def test_a_write_at_indices_touches_only_those_elements_of_an_array(check, uploaded):
    def program(T):
        array = np.zeros((300, 4, 30), np.float32)
        x, rows = T.from_numpy(array), T.tensor([5, -1])
        x[rows] = T.arange(30.0)
        x[rows, :, T.tensor([2, 3])] = T.arange(8.0).view(1, 2, 4)
        x[7:9, 1, [0, 4]] = 3
        x[rows] += 1
        wrong = [(T.tensor([300]), 1.0), (rows, T.ones(7)), (rows, T.ones(30, dtype=T.int64))]
        return [raised(lambda pair=pair: x.__setitem__(*pair)) for pair in wrong], x._version, array.tolist()

    check(program)
    assert max(uploaded) < 2000


def _fill_rows_of_buffer(buffer, first):
    x = lazygrad.from_dlpack(np.frombuffer(buffer, np.float32))
    for row in range(first, len(x), 2):
        x.index_fill_(0, lazygrad.tensor([row], device="cpu"), 1.0)


def test_forked_processes_write_their_own_rows_of_a_buffer():
    context = multiprocessing.get_context("fork")
    buffer = context.RawArray("f", 400)
    children = [context.Process(target=_fill_rows_of_buffer, args=(buffer, first)) for first in range(2)]
    for act in context.Process.start, context.Process.join:
        for child in children:
            act(child)
    assert sum(buffer) == 400


def test_a_view_in_another_dtype_follows_its_storage_into_shared_memory(check):
    def program(T):
        x = T.from_numpy(np.ones(3, np.float32))
        before = x.view(T.int32)
        after = x.share_memory_().view(T.uint8).view(T.int16).share_memory_()
        before[0], after[2:4] = 0, 0
        return x, before.is_shared(), after.is_shared()

    check(program)


def test_a_tensor_that_alone_holds_its_array_is_an_ordinary_one(uploaded):
    loaded = lazygrad.asarray(bytes(1 << 20), dtype=lazygrad.uint8).view(lazygrad.float32).reshape(-1, 4)
    tensors = [lazygrad.from_numpy(np.ones((4, 4)).T), lazygrad.frombuffer(bytearray(8), dtype=lazygrad.int32), loaded]
    tensors.append(lazygrad.ones(3))
    tensors[-1].numpy()[0] = 2
    for x in tensors * 3:
        x.sum().item()
    assert len(uploaded) == len(tensors) and not any(x._storage.shared for x in tensors)
    assert loaded._storage.spec.dtype is lazygrad.float32


def _fill_rows(x, first):
    for row in range(first, len(x), 2):
        x[lazygrad.tensor([row], device="cpu")] = float(row)


def test_forked_processes_write_their_own_rows_of_shared_memory():
    x, private = lazygrad.zeros(400, 8, device="cpu").share_memory_(), lazygrad.zeros(2, device="cpu")
    _fill_rows(x[:2], 1)
    jobs = [(x, 0), (x, 1), (private, 1)]
    children = [multiprocessing.get_context("fork").Process(target=_fill_rows, args=job) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert (x[:, 0].tolist(), private.tolist()) == ([*range(400)], [0, 0])
    assert x[1].is_shared() and not private.is_shared()


SENDING = """
import multiprocessing, {package} as torch

def work(model, flat, part, requests, replies):
    part.add_(1)
    replies.put(flat.tolist())
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    later = requests.get()
    later.fill_(4)
    replies.put(later)
    requests.get()

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    model, flat, later = torch.nn.Linear(2, 1, bias=False), torch.zeros(4), torch.zeros(2, 3).t()
    torch.nn.init.zeros_(model.weight)
    queues = context.Queue(), context.Queue()
    child = context.Process(target=work, args=(model, flat, flat[1::2], *queues), daemon=True)
    child.start()
    queues[0].put(later)
    print(queues[1].get(timeout=60), (back := queues[1].get(timeout=60)).stride())
    back += 1
    queues[0].put(None)
    child.join()
    print(flat.tolist(), model.weight.tolist(), later.tolist(), later.is_shared(), child.exitcode)
"""


def test_tensors_that_are_sent_to_a_process_are_shared(device, tmp_path):
    def printed(package):
        (script := tmp_path / f"with_{package}.py").write_text(SENDING.format(package=package))
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=90, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    environment = os.environ | {"LAZYGRAD_BACKEND": "llvm" if device == "cpu" else device}
    assert printed("lazygrad") == printed("torch")


def test_a_batch_and_a_part_in_another_dtype_have_pytorchs_layout(check):
    def program(T):
        a, raw = np.arange(24.0).reshape(4, 2, 3).T, np.arange(8, dtype=np.uint8)
        batch, part = T.from_numpy(a)[[0, 2]], T.from_numpy(raw)[4:].view(T.int8)
        raw += 1
        return batch, batch.stride(), part, part.storage_offset()

    check(program)
