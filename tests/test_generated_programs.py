"""Random programs, compared with PyTorch. Each runs with several sizes and numbers, so it meets the plan cache.

LAZYGRAD_TEST_PROGRAMS=1000:2000 runs those seeds in place of the usual few, on OpenCL too.
A failure prints its program.
"""

import os
import random
import re

import numpy as np
import pytest
import torch
from conftest import BACKENDS
from oracle import assert_same

import lazygrad

CAMPAIGN = os.environ.get("LAZYGRAD_TEST_PROGRAMS")
FOUND_FAULTS = (390, 486)  # floor division of products of many run-time sizes
SEEDS = range(*map(int, CAMPAIGN.split(":"))) if CAMPAIGN else (*range(6), *FOUND_FAULTS)
DEVICES = [name for name in BACKENDS if CAMPAIGN or name != "opencl"]  # PoCL takes ten seconds to compile a program
RUNS = 4
MAX_ELEMENTS = 1 << 18

SHORT = (1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17)
MEDIUM = (*SHORT, 31, 32, 33, 63, 64, 65, 127, 129)
LONG = (1, 255, 257, 513, 1031, 4099, 8192, 17000)  # enough for a reduction to be split
DTYPES = ("float32",) * 8 + ("int64", "int32", "float16", "float64")

# {x} and {y} are tensors. {d} and {e} are different axes of {x}, and {axes} is a set of them.
# {n} is a size and {c} a small number, both of which change between runs. {k} is small, and does not.
ELEMENTWISE = (
    "{x} + {y}",
    "{x} * {y}",
    "{x} - {y} * {c}",
    "{x} * {c} + {k}",
    "T.maximum({x}, {y})",
    "T.where({x} > {c}, {x}, {y})",
    "({x} - {k}).relu()",
    "{x}.clamp(-{k}, {c}).abs()",
    "({x} == {y}).to({x}.dtype)",
    "{x} + new({x}.shape[{d}:])",
    "{x} * new({x}.sum({axes}, keepdim=True).shape)",
    "{x} + T.arange({x}.shape[-1]) % ({c} + 1)",
    "{x}.unsqueeze({d}) * new([{n}] + [1] * ({x}.ndim - {d}))",
    "{x}.to(T.{dtype})",
)
REDUCTIONS = (
    "{x}.sum({axes})",
    "{x}.sum({axes}, keepdim=True)",
    "{x}.sum()",
    "{x}.amax({axes})",
    "({x} * {y}).sum({d})",
    "{x} - {x}.amin({axes}, keepdim=True)",
    "{x} + {x}.sum({d}, keepdim=True)",
    "({x} - {x}.amax({d}, keepdim=True)).sum({d})",
    "({x} - {x}.amax({d}, keepdim=True)).amin({e})",
    "{x}.argmax({d})",
    "({x} > {c}).any({d}).float()",
    "{x}.cumsum({d})",
    "{x}.sort(dim={d}, stable=True).indices",
)
VIEWS = (
    "{x}.transpose({d}, {e})",
    "{x}.flatten(min({d}, {e}), max({d}, {e})).clone()",
    "{x}.reshape({x}.shape[::-1]).clone()",
    "{x}.reshape({k}, -1).clone()",
    "{x}.unsqueeze({d})",
    "{x}.flip({axes})",
    "{x}.roll({c}, {d})",
    "{x}.select({d}, {c} % {x}.shape[{d}])",
    "part({x}, {d}, {c}, {k})",
    "{x}.narrow({d}, {c} % {x}.shape[{d}], 1)",
    "{x}.diagonal(0, {d}, {e})",
    "{x}.unfold({d}, min({k}, {x}.shape[{d}]), {j}).clone()",
    "{x}.repeat_interleave({k}, {d})",
    "{x}.repeat([{k}] + [1] * ({x}.ndim - 1))",
    "{x}.tril({c} - 2)",
    "F.pad({x}, ({c}, {k}), value={j})",
    "F.pad({x}, ({k}, 0, {j} - 2, {c}))",
    "T.cat([{x}, {y}], {d})",
    "T.cat([{x} * 2, part({x}, {d}, {c}, {k}), {x}], {d})",
    "T.stack([{x}, {y}], {d})",
)
GATHERS = (
    "{x}.index_select({d}, places([{n}], {x}.shape[{d}]))",
    "{x}.gather({d}, places({x}.shape, {x}.shape[{d}]))",
    "{x}[places([{n}, {k}], len({x}))]",
    "{x}.scatter_add({d}, places({x}.shape, {x}.shape[{d}]), {x})",
    "{x}.index_add({d}, places([{y}.shape[{d}]], {x}.shape[{d}]), {y})",
)
PRODUCTS = (
    "{x} @ {y}",
    "{x} @ {y}.mT",
    "{x}.mT @ {y}",
    "{x} @ new([{x}.shape[-1], {n}])",
    "({x}.bfloat16() @ new([{x}.shape[-1], 8 * {n}]).bfloat16()).float()",
    "F.linear({x}.half(), new([8 * {n}, {x}.shape[-1]], 'float16')) + {k}",
    "F.linear({x}, new([{n}, {x}.shape[-1]]), new([{n}])).relu()",
    "F.conv2d({x}, new([{n}, {x}.shape[-3], {k}, {j}]), stride={i}, padding={j} - 1)",
    "F.conv2d({x}, new([{x}.shape[-3], 1, {k}, {k}]), padding={j}, dilation={i}, groups={x}.shape[-3])",
    "F.conv_transpose2d({x}, new([{x}.shape[-3], {k}, {j}, 2]), stride={i})",
    "F.max_pool2d({x}, {k}, {j}, {k} // 2)",
    "F.avg_pool2d({x}, {k}, {j}, {k} // 2, ceil_mode=True, divisor_override=1)",
)
# These round, so their results are only read or differentiated: a comparison of them could go either way.
INEXACT = (
    "({x} * 0.25).tanh() + {y}.sigmoid()",
    "{x}.float().mean({axes})",
    "{x}.float().var({d}, correction=0)",
    "({x}.float().softmax({d}) * {y}).sum({e})",
    "F.layer_norm({x}.float(), {x}.shape[{d}:], new({x}.shape[{d}:]), eps=1.0)",
    "F.batch_norm({x}.float(), None, None, new([{x}.shape[1]]), training=True, eps=1.0)",
    "F.cross_entropy({x}.float(), places({x}.sum(1).shape, {x}.shape[1]), reduction='sum')",
    "F.scaled_dot_product_attention({x}.float(), {y}.float(), {y}.float() - 1, is_causal={k} > 1, scale=0.02)",
    "F.scaled_dot_product_attention(*[{x}.float()] * 3, new([{x}.shape[-2]] * 2), scale=0.02)",
    "({x}.float() @ {y}.float().mT * 0.02).tril({c}).softmax(-1) @ {y}.float()",
)
# {z} is any tensor, exact or not.
GRADIENTS = (
    "gradient({z}, {y})",
    "gradient({z}, v0)",
    "gradient({z}, v1)",
)
# A source is cloned because PyTorch leaves a write undefined if it overlaps what it reads.
WRITES = (
    "{x}.add_({y}.clone())",
    "{x}.mul_(-1).add_({c})",
    "{x}.copy_({x}.flip({d}))",
    "{x}.copy_({x}.transpose({d}, {e}).clone())",
    "{x}.sub_({x}.amax({d}, keepdim=True))",
    "part({x}, {d}, {c}, {k}).fill_({j})",
    "part({x}, {d}, {c}, {k}).add_(part({y}, {d}, {c}, {k}).clone())",
    "{x}.select({d}, {c} % {x}.shape[{d}]).copy_({x}.select({d}, 0) + 1)",
    "{x}.masked_fill_({y} > 0, {c})",
    "{x}.index_fill_({d}, places([{k}], {x}.shape[{d}]), {c})",
)
EXPRESSIONS = (ELEMENTWISE, ELEMENTWISE, REDUCTIONS, REDUCTIONS, VIEWS, VIEWS, GATHERS, PRODUCTS, INEXACT)
QUADRATIC = re.compile("mT|attention")  # these can pair a long axis with itself, which takes gigabytes


class Run:
    """The variables of one run of a program, in one framework."""

    def __init__(self, T, arguments):
        self.T, self.random, self.results = T, np.random.default_rng(0), []
        helpers = {name: getattr(self, name) for name in ("new", "places", "part", "gradient", "read")}
        self.names = {"T": T, "F": T.nn.functional, **helpers, **arguments}

    def new(self, shape, dtype="float32"):
        return self.T.tensor(self.random.integers(-3, 4, tuple(shape)).astype(dtype))

    def places(self, shape, extent):
        return self.T.tensor(self.random.integers(0, extent, tuple(shape)))

    def part(self, x, axis, start, step):
        return x[(slice(None),) * axis + (slice(start % x.shape[axis], None, step),)]

    def gradient(self, y, x):
        return self.T.autograd.grad(y, x, self.new(y.shape).to(y.dtype), retain_graph=True)[0].clone()

    def read(self, *tensors):
        if self.T is lazygrad:
            lazygrad.realize(*tensors)
        self.results += [x.detach().clone() for x in tensors]

    def execute(self, lines):
        for line in lines:
            exec(line, self.names)
        return self


def is_exact(x):
    """Sums and products of small integers round alike in any order, so a comparison of them cannot go either way."""
    return bool(((x == x.double().round()) & (x.abs() <= 100)).all())


class Program:
    """It grows by trial: a line stays if PyTorch accepts it in every run."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.is_long = seed % 4 == 3
        choices = {"n0": SHORT, "n1": SHORT, "n2": MEDIUM, "n3": LONG if self.is_long else MEDIUM}
        choices |= dict.fromkeys(("c0", "c1"), range(5))
        self.arguments = [{name: rng.choice(values) for name, values in choices.items()}]
        while len(self.arguments) < RUNS:
            changes = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}
            self.arguments.append(self.arguments[-1] | changes)
        self.lines, self.variables, self.operands, self.unread = [], [], [], []
        self.trials = [Run(torch, arguments) for arguments in self.arguments]
        while len(self.operands) < 2:
            self.add_input()
        length = rng.randint(6, 16)
        while len(self.lines) < length:
            self.add_step()
        self.lines.append(f"read({', '.join(self.unread + self.operands[-1:])})")

    def attempt(self, line):
        try:
            for trial in self.trials:
                trial.execute([line])
        except (RuntimeError, IndexError, ValueError, TypeError):
            self.rewind()
            return False
        self.lines.append(line)
        return True

    def rewind(self):
        self.trials = [Run(torch, arguments).execute(self.lines) for arguments in self.arguments]

    def define(self, expression, is_exact_formula=True):
        name = f"v{len(self.lines)}"
        if not self.attempt(f"{name} = {expression}"):
            return
        values = [trial.names[name] for trial in self.trials]
        if any(x.numel() > MAX_ELEMENTS or x.ndim > 5 for x in values):
            self.lines.pop()
            self.rewind()
            return
        self.variables.append(name)
        if is_exact_formula and all(map(is_exact, values)):
            self.operands.append(name)
        if name not in self.operands or self.random.random() < 0.4:
            self.unread.append(name)

    def add_input(self):
        rng = self.random
        shape = rng.choices(["n0", "n1", "n2"], k=rng.randint(0, 2)) + ["n3"] * (rng.random() < 0.7)
        shape = rng.sample(shape, len(shape)) + ["n0"] * (not shape or rng.random() < 0.2)
        dtype = rng.choice(DTYPES)
        tracked = ".requires_grad_()" * (dtype == "float32" and rng.random() < 0.5)
        self.define(f"new([{', '.join(shape)}], '{dtype}'){tracked}")

    def add_step(self):
        rng, chance = self.random, self.random.random()
        if chance < 0.05:
            self.attempt(f"read({', '.join(rng.sample(self.operands, rng.randint(1, 2)))})")
        elif chance < 0.2:
            self.attempt(self.filled(rng.choice(WRITES)))
        elif chance < 0.4:
            self.define(self.filled(rng.choice(GRADIENTS)), self.variables == self.operands)
        else:
            family = rng.choice(EXPRESSIONS)
            formulas = [formula for formula in family if not (self.is_long and QUADRATIC.search(formula))]
            self.define(self.filled(rng.choice(formulas)), family is not INEXACT)

    def filled(self, formula):
        rng = self.random
        x = rng.choice(self.operands[-rng.choice((1, 2, 8)) :])
        axes = list(range(self.trials[0].names[x].ndim)) or [0]
        rng.shuffle(axes)
        small = {name: rng.randint(1, 3) for name in "ijk"}
        return formula.format(
            x=x,
            y=rng.choice(self.operands),
            z=rng.choice(self.variables[-3:]),
            d=axes[0],
            e=axes[-1],
            axes=sorted(rng.sample(axes, rng.randint(1, len(axes)))),
            n=rng.choice(("n0", "n1", "n2")),
            c=rng.choice(("c0", "c1")),
            dtype=rng.choice(DTYPES[7:]),
            **small,
        )

    def dropping_variables(self):
        """Most variables go after their last use: only what the program does not hold is fused away or overwritten."""
        lines, seen = [], set()
        for line in reversed(self.lines):
            last = sorted(set(re.findall(r"\bv\d+", line)) - seen)
            seen.update(last)
            dropped = [name for name in last if self.random.random() < 0.85]
            lines += [f"del {', '.join(dropped)}"] * bool(dropped) + [line]
        return lines[::-1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("seed", SEEDS)
def test_program_agrees_with_pytorch(device, seed, request):
    if device == "opencl" and seed % 3:
        request.getfixturevalue("gpu_schedules")
    program = Program(seed)
    lines = program.dropping_variables()
    print("\n".join(lines))
    for arguments in program.arguments:
        print("with", arguments)
        want = Run(torch, arguments).execute(lines).results
        with lazygrad.device(device):
            got = Run(lazygrad, arguments).execute(lines).results
        for position, (a, b) in enumerate(zip(got, want, strict=True)):
            tolerance = 4e-3 if b.dtype is torch.float16 else 1e-4
            scale = max(b.abs().max().item(), 10) if b.numel() else 0
            assert_same(a, b, tolerance, tolerance * scale / 10, f"result {position}")
