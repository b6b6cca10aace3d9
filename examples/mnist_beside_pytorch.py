"""Run mnist.py in lazygrad and in PyTorch, from the same weights and batches. PyTorch must be installed."""

import inspect
import time
import types

import mnist
import torch

import lazygrad


def on_pytorch(module):
    """A second copy of a module, which imports PyTorch wherever it imported lazygrad."""
    copy = types.ModuleType(module.__name__)
    exec(compile(inspect.getsource(module).replace("lazygrad", "torch"), module.__file__, "exec"), vars(copy))
    return copy


def run(script, device, weights, epochs, training_set, test_set):
    """The seconds that training takes, compilation included, and the test accuracy."""
    model = script.build_model().to(device)
    model.load_state_dict({name: script.torch.tensor(array) for name, array in weights.items()})
    with script.torch.device(device):
        images, labels = script.as_tensors(*training_set)
        start = time.perf_counter()
        script.train(model, images, labels, epochs)  # each step reads its loss, so no work is left in flight
        seconds = time.perf_counter() - start
        return seconds, script.accuracy(model, *script.as_tensors(*test_set))


def main():
    task = mnist.read_command_line(__doc__)
    lazygrad.manual_seed(0)
    weights = {name: x.cpu().numpy() for name, x in mnist.build_model().state_dict().items()}
    ours = lazygrad.get_default_device().type
    theirs = "cuda" if ours == "cuda" and torch.cuda.is_available() else "cpu"
    rows = [
        (name, device, *run(script, device, weights, *task))
        for name, script, device in [("lazygrad", mnist, ours), ("PyTorch", on_pytorch(mnist), theirs)]
    ]
    print(f"{'':10}{'device':8}{'seconds':>8}{'test accuracy':>15}")
    for name, device, seconds, accuracy in rows:
        print(f"{name:10}{device:8}{seconds:8.1f}{accuracy:15.4f}")


if __name__ == "__main__":
    main()
