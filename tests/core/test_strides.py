"""Strides, storage offsets and sharing through random chains of views and copies, against PyTorch."""

import math
import os
import random

import numpy as np
import pytest
import torch

import lazygrad

PROGRAMS = int(os.environ.get("LAZYGRAD_STRIDE_PROGRAMS", "0"))
WIDTHS = ["uint8", "int16", "int32", "int64", "float32", "float16", "bfloat16", "float64"]
FORMATS = ["contiguous_format", "preserve_format", "channels_last", "channels_last_3d"]


def _factors(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return (*shape, count, *[1] * rng.randrange(2))


def _subscript(rng, shape):
    key = []
    for extent in shape[: rng.randint(0, len(shape))]:
        key += [None] * (rng.random() < 0.2)
        span = slice(rng.choice([None, 0, 1]), rng.choice([None, None, -1]), rng.choice([1, 1, 2]))
        key.append(rng.choice([slice(None), span, rng.randrange(extent) if extent else span]))
    return tuple(key)


def _views(rng, x):
    shape, rank = tuple(x.shape), x.ndim
    dim, other = (rng.randrange(max(rank, 1)) for _ in range(2))
    size = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
    return [
        f"x.permute({rng.sample(range(rank), rank)})",
        f"x.transpose({dim}, {other})",
        f"x[{_subscript(rng, shape)}]",
        f"x[{_subscript(rng, shape)}]",
        f"x.select({dim}, -1)",
        f"x.narrow({dim}, 1, 1)",
        f"x.unsqueeze({rng.randint(0, rank)})",
        rng.choice(["x.squeeze()", f"x.squeeze({dim})"]),
        f"x.expand({[*size[:1], *(rng.randint(1, 2) if n == 1 else n for n in shape)]})",
        f"x.diagonal({rng.randint(-2, 2)}, {dim}, {other})",
        f"x.unfold({dim}, {rng.randint(1, 2)}, {rng.randint(1, 2)})",
        f"x.{rng.choice(['view', 'reshape'])}({_factors(rng, math.prod(shape))})",
        f"x.flatten({min(dim, other)}, {max(dim, other)})",
        f"x.as_strided({size}, {[rng.randint(0, 4) for _ in size]}, {rng.choice([None, None, 0, 1, 3])})",
        "x.contiguous()",
    ]


def _copies(rng, x):
    form = f"memory_format=T.{rng.choice(FORMATS)}"
    calls = ["x.clone({})", "x.contiguous({})", "x.to({})", "x.to(copy=True, {})", "x.double({})"]
    return [
        *(call.format(rng.choice([form, form, ""])) for call in [*calls, "T.ones_like(x, {})"]),
        rng.choice(["x * 1", "x.abs()", "x.neg()", "x + x.clone()", "x + x[..., :1]", "x.contiguous() + x"]),
        "x.ravel()",
    ]


def _bytes(rng, x):
    return [f"x.view(T.{rng.choice(WIDTHS)})"] * 4


def _program(seed, *families):
    """Lines that each make a tensor from an earlier one, with what PyTorch made of them, or None for an error."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 2, 3, 4]) for _ in range(rng.choice([1, 2, 3, 4, 4, 4, 5]))]
    made, lines = [_start(torch, "cpu", shape)], []
    for _ in range(7):
        source = rng.choice([len(made) - 1] * 3 + [rng.randrange(len(made))])
        line = rng.choice([line for family in families for line in family(rng, made[source])])
        try:
            made.append(eval(line, {"T": torch, "x": made[source]}))
            lines.append((source, line, made[-1]))
        except (RuntimeError, IndexError):
            lines.append((source, line, None))
    return rng, shape, lines


def _start(T, device, shape):
    return T.tensor(np.arange(1, 1 + math.prod(shape), dtype=np.float32).reshape(shape), device=device)


def _run(T, first, lines):
    made = [first]
    for source, line, want in lines:
        if want is not None:
            made.append(eval(line, {"T": T, "x": made[source]}))
    return made


def _story(shape, lines):
    return f"{shape}: " + "; ".join(f"{line} of {source}" for source, line, want in lines if want is not None)


def _layout(T, x):
    formats = [x.is_contiguous(memory_format=getattr(T, name)) for name in FORMATS]
    return tuple(x.shape), x.stride(), x.storage_offset(), formats


def _bits(T, x):
    integer = {1: T.uint8, 2: T.int16, 4: T.int32, 8: T.int64}[x.itemsize]
    return x.detach().view(integer).tolist()


def test_strides_offsets_and_errors_are_pytorchs():
    for seed in range(PROGRAMS * 10 or 1500):
        _, shape, lines = _program(seed, _views, _copies, _bytes)
        made, wanted = [_start(lazygrad, "cpu", shape)], [None]
        for at, (source, line, want) in enumerate(lines):
            if want is None:
                with pytest.raises((RuntimeError, IndexError)):
                    eval(line, {"T": lazygrad, "x": made[source]})
                continue
            made.append(eval(line, {"T": lazygrad, "x": made[source]}))
            wanted.append(want)
            story = _story(shape, lines[: at + 1])
            assert _layout(lazygrad, made[-1]) == _layout(torch, want), story
            assert not source or (made[-1] is made[source]) == (want is wanted[source]), story


@pytest.mark.parametrize("families", [(_views, _copies), (_views, _bytes)], ids=["copies", "dtypes"])
def test_a_write_shows_in_the_tensors_that_pytorch_shares(device, families):
    for seed in range(PROGRAMS or (25 if device == "cpu" else 5)):
        rng, shape, lines = _program(seed, *families)
        seen, place = [], rng.randrange(1 + sum(want is not None for *_, want in lines))
        for T, where in ((torch, "cpu"), (lazygrad, device)):
            made = _run(T, _start(T, where, shape), lines)
            made[place].fill_(77)
            seen.append([_bits(T, x) for x in made[-3:] + made[:1]])
        assert seen[0] == seen[1], f"a write to {place} in {_story(shape, lines)}"


def test_gradients_pass_through_views_of_storage(device):
    for seed in range(PROGRAMS or (25 if device == "cpu" else 5)):
        _, shape, lines = _program(seed, _views, lambda rng, x: _views(rng, x)[-2:-1] * 5)
        found = []
        for T, where in ((torch, "cpu"), (lazygrad, device)):
            leaf = _start(T, where, shape).requires_grad_()
            last = _run(T, leaf * 2, lines)[-1]
            (last * _start(T, where, last.shape)).sum().backward()
            found.append(leaf.grad.tolist())
        np.testing.assert_allclose(found[1], found[0], rtol=1e-5, err_msg=_story(shape, lines))


@pytest.mark.parametrize(
    "line",
    [
        "T.ones(1, 4).long().expand(3, 4) / T.ones(4, 3).long().T",
        "T.ones(3, 1).half().expand(3, 4) * T.ones(4, 3).T",
        "T.ones(3, 1).long().expand(3, 4) < T.ones(4, 3).T",
        "T.where(T.ones(3, 1).bool().expand(3, 4), T.ones(4, 3).T, 0)",
        "T.ones(4, 2).long()[:, ::2].T.sqrt()",
        "T.ones(1, 2, 3).permute(1, 2, 0).add(T.ones(2, 3, 1), alpha=2)",
        "T.nn.functional.rrelu(T.ones(3, 4).T)",
        "T.select_scatter(T.ones(4, 6)[:, ::2], T.ones(3), 0, 0)",
        "T.slice_scatter(T.ones(4, 6).T[1:], T.ones(2, 4), 0, 3)",
        "T.tensor(np.ones((3, 1)).T)",
        "T.tensor(np.ones((2, 3))[None])",
        "T.conv1d(T.ones(1, 3).T, T.ones(1, 3, 2), padding=2)",
        "T.conv2d(T.ones(3, 2, 1, 1)[:, ::2].permute(0, 3, 1, 2), T.ones(1, 1, 2, 2), padding=1)",
    ],
)
def test_operands_that_pytorch_copies_first_or_leaves_alone(line):
    with lazygrad.device("cpu"):
        assert eval(line, {"T": lazygrad, "np": np}).stride() == eval(line, {"T": torch, "np": np}).stride()


@pytest.mark.parametrize("shape", [(2, 1, 3, 1), (2, 3, 1, 2), (2, 3, 2, 2), (6, 8, 1, 1, 1)])
@pytest.mark.parametrize(("shifts", "dims"), [(0, 1), (1, 2), (1, 3), ((1, 0), (1, 2)), ((1, 1), (2, 3))])
def test_roll_has_the_format_of_the_parts_that_it_joins(shape, shifts, dims):
    def strides(T):
        x = T.zeros(shape[0], *shape[2:], shape[1], device="cpu").movedim(-1, 1)
        return x.roll(shifts, dims).stride()

    assert strides(lazygrad) == strides(torch)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("affine", [0, 1, 2])
def test_batch_norm_of_no_elements_has_pytorchs_strides(training, affine):
    def strides(T):
        inputs = T.zeros(0, 2, 0, 3, device="cpu"), T.zeros(2, 0, 2, device="cpu").movedim(1, 2)
        operands = [T.ones(2, device="cpu") for _ in range(2 + affine)]
        return [T.nn.functional.batch_norm(x, *operands, training=training).stride() for x in inputs]

    assert strides(lazygrad) == strides(torch)
