"""Train a network on MNIST, export it to the folder `exported`, and classify the test digits with a C++ program."""

import os
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import digits
import mnist
import numpy as np

import lazygrad as torch

SOURCE = Path(__file__).with_name("classify_digits.cpp")


def run(*command):
    print("$", shlex.join(map(str, command)), flush=True)
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    except OSError as error:
        sys.exit(f"error: {command[0]} cannot be run: {error.strerror}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {command[0]} ended with status {error.returncode}")


def classify_in_cpp(folder, images):
    """The program prints a line for each image: the digit, and then the logits."""
    program, image_file = folder / "classify_digits", folder / "images.idx"
    image_file.write_bytes(struct.pack(">4I", 0x803, *images.shape) + images.tobytes())
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    run(*compiler, "-O2", "-I", folder, SOURCE, folder / "mnist.o", "-o", program)
    rows = np.loadtxt(run(program, folder / "mnist.weights", image_file).splitlines(), ndmin=2)
    return rows[:, 0], rows[:, 1:]


def main():
    epochs, training_set, (images, labels) = mnist.read_command_line(__doc__)
    torch.manual_seed(0)
    model = mnist.build_model()
    mnist.train(model, *mnist.as_tensors(*training_set), epochs)
    model.eval()

    def logits(pixels):
        return model(pixels[:, None] / 255)

    folder = Path("exported")
    try:
        torch.export(logits, torch.zeros(1, digits.SIDE, digits.SIDE, dtype=torch.uint8), folder, name="mnist")
    except RuntimeError as error:
        sys.exit(f"error: {error}")
    answers, theirs = classify_in_cpp(folder, images)
    with torch.no_grad():
        ours = torch.cat([logits(batch) for batch in torch.tensor(images).split(500)]).numpy()
    print(f"largest difference from Python's logits: {np.abs(ours - theirs).max():.1e}")
    print(f"test accuracy: {(answers == labels).mean():.4f}")


if __name__ == "__main__":
    main()
