"""Whole scripts, which print the same and end with the same status under `python` and under `lazygrad run`."""

from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parent / "programs" / "as_in_pytorch").glob("*.py"))
# These compute on the CPU whatever the default device is: in a forked worker, or in a kernel for "cpu" alone.
ON_THE_CPU = {"worker_error_swallowed", "custom_op_kernel"}
_under_pytorch = {}  # each script's outcome, which serves for every device


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_script(script, device, python, run, write):
    if device != "cpu" and script.stem in ON_THE_CPU:
        pytest.skip("it computes on the CPU")
    text = script.read_text()
    moved = (
        text if device == "cpu" else text.replace("import torch\n", 'import torch\ntorch.set_default_device("cuda")\n')
    )
    if script not in _under_pytorch:
        _under_pytorch[script] = python(script, status=None)
    want, got = _under_pytorch[script], run(write(script.name, moved), status=None, LAZYGRAD_BACKEND=device)
    assert (got.stdout, got.returncode) == (want.stdout, want.returncode), got.stderr


def test_a_gpu_tensor_whose_address_was_taken_still_moves_as_in_pytorch(device, run, write):
    if device == "cpu":
        pytest.skip("it takes a second device")
    program = """
        import torch
        x = torch.zeros(2, device="cuda")
        x.data_ptr()
        copied, same = x.cpu(), x.to("cuda")
        x += 1
        print(copied.tolist(), same is x)
    """
    assert run(write("moves.py", program), LAZYGRAD_BACKEND=device).stdout == "[0.0, 0.0] True\n"
