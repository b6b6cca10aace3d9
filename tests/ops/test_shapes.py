"""Shapes and views: values, which results share storage, writes through views, gradients and errors."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise, raised

import lazygrad
from lazygrad.engine.record.lazy import next_serial


def block(T, *shape):
    return T.arange(float(T.Size(shape).numel())).reshape(shape).clone()


# Each takes a tensor of shape (2, 3, 4).
VIEWS_OR_COPIES = {
    "reshape": lambda T, x: x.reshape(4, -1),
    "reshape that splits a transposed axis": lambda T, x: x.mT.reshape(2, 2, 2, 3),
    "reshape that merges transposed axes": lambda T, x: x.mT.reshape(2, 12),
    "reshape of a slice of rows": lambda T, x: x[:, 1:].reshape(2, 8),
    "reshape of a slice of columns": lambda T, x: x[..., 1:].reshape(2, 9),
    "flatten of an even stride": lambda T, x: x[..., ::2].flatten(),
    "ravel of an even stride": lambda T, x: x[..., ::2].ravel(),
    "contiguous of a row": lambda T, x: x[1].contiguous(),
    "contiguous of a transpose": lambda T, x: x[1].T.contiguous(),
    "unflatten and movedim": lambda T, x: x.unflatten(-1, (2, -1)).movedim((0, 1), (-1, 0)),
    "squeeze and unsqueeze": lambda T, x: x[:1, :, 2:3].squeeze((0, 1)).unsqueeze(-1),
    "narrow and select": lambda T, x: x.narrow(2, -3, 2).select(0, -1),
    "split": lambda T, x: x.split(3, dim=-1)[1],
    "chunk and unbind": lambda T, x: x.chunk(2, 1)[0].unbind(2)[3],
    "tensor_split": lambda T, x: x.tensor_split([1, -1], 2)[1],
    "diagonal": lambda T, x: x.diagonal(-1, 2, 1),
    "diag": lambda T, x: x[0].diag(1),
    "unfold": lambda T, x: x.unfold(2, 2, 2)[:, 1],
    "atleast_3d": lambda T, x: T.atleast_3d(x[0, 1]),
    "einsum that transposes": lambda T, x: T.einsum("...ij->j...i", x),
    "flip": lambda T, x: x.flip(0, -1),
    "cat of one": lambda T, x: T.cat([x]),
    "repeat once": lambda T, x: x.repeat(1, 1, 1),
}
COPIES = {
    "cat": lambda T, x: T.cat([x, T.zeros(0), x[:, :1] * 2], dim=-2),
    "stack": lambda T, x: T.stack([x[0], x[1] * 2], axis=-1),
    "hstack and vstack": lambda T, x: T.vstack([T.hstack([x[0, 0], x[1, 1, 1]]), x[1].flatten()[:5]]),
    "roll": lambda T, x: x.roll((1, -5), (1, 2)).roll(7),
    "rot90": lambda T, x: x.rot90(-1, (2, 1)),
    "repeat and tile": lambda T, x: x.repeat(2, 1, 2, 1).tile((2,)),
    "repeat_interleave": lambda T, x: x.repeat_interleave(2, 1),
    "repeat_interleave by a tensor": lambda T, x: x.repeat_interleave(T.tensor([0, 3, 1]), 1),
    "triangles": lambda T, x: x.tril(1).triu(),
    "diag_embed": lambda T, x: x[0].diag_embed(-1, 2, 0),
    "overlapping windows": lambda T, x: x.unfold(-1, 3, 1),
    "expand": lambda T, x: x[:, :1].expand(2, -1, 5, -1),
    "meshgrid": lambda T, x: T.stack(T.meshgrid(x[0, 0], x[1, :, 0], indexing="xy")),
}
ERRORS = [
    lambda T, x: x.reshape(5, -1),
    lambda T, x: x.reshape(-1, -1),
    lambda T, x: x[:0].reshape(0, -1),
    lambda T, x: x.mT.view(-1),
    lambda T, x: x.flatten(2, 1),
    lambda T, x: x.unsqueeze(4),
    lambda T, x: x.permute(0, 1, 1),
    lambda T, x: x.transpose(0, 3),
    lambda T, x: x.t(),
    lambda T, x: x.expand(2, 6, 4),
    lambda T, x: x.expand(-1, 2, 3, 4),
    lambda T, x: x[:1].expand(2, 3, 4).add_(1),
    lambda T, x: x.narrow(1, 2, 2),
    lambda T, x: x.select(1, -4),
    lambda T, x: x.split([1, 1], 1),
    lambda T, x: x.chunk(0),
    lambda T, x: x.unfold(0, 3, 1),
    lambda T, x: x.diagonal(0, 1, -2),
    lambda T, x: x.repeat(2, 2),
    lambda T, x: x.roll((1, 2), 0),
    lambda T, x: x.repeat_interleave(T.tensor([1, -1]), 0),
    lambda T, x: x.repeat_interleave(T.tensor([1, 1]), 0, output_size=3).tolist(),
    lambda T, x: T.cat([x, x.mT]),
    lambda T, x: T.cat(x),
    lambda T, x: T.stack([x, 1.0]),
    lambda T, x: T.stack([x, x[:1]]),
    lambda T, x: x.requires_grad_()[0].zero_(),
    lambda T, x: x.requires_grad_().unsqueeze_(0),
]


@pytest.mark.parametrize("name", VIEWS_OR_COPIES)
def test_a_result_shares_writes_where_pytorch_shares_them(name):
    def program(T, device):
        x = block(T, 2, 3, 4)
        y = VIEWS_OR_COPIES[name](T, x)
        x += 100
        y *= -1
        return x, y, y.is_contiguous()

    compare(program)


@pytest.mark.parametrize("name", COPIES)
def test_values_and_gradients(name, device):
    def program(T, device):
        x = noise(T, device, 2, 3, 4, grad=True)
        y = COPIES[name](T, x)
        return y, T.autograd.grad(y, x, noise(T, device, *y.shape, seed=1))

    compare(program, device)


@pytest.mark.parametrize("case", range(len(ERRORS)))
def test_errors_have_pytorchs_class(case):
    def program(T, device):
        error = raised(lambda: ERRORS[case](T, block(T, 2, 3, 4)))
        assert error
        return error

    compare(program)


def test_two_orders_of_gradient_pass_a_write_through_a_view_of_a_view(device):
    def program(T, device):
        w = noise(T, device, 4, 6, grad=True)
        x = w * 2
        earlier = x[1]
        x.view(4, 2, 3).transpose(0, 2)[1:, 0].mul_(3)
        x[:, 2:].diagonal().copy_(w[0, :4] * w[1, :4])
        (first,) = T.autograd.grad((x * x).sum() + earlier.sum(), w, create_graph=True)
        return x, first, T.autograd.grad((first * first).sum(), w)

    compare(program, device)


RESHAPES_IN_PLACE = {
    "transpose_": lambda x: x.transpose_(0, 2),
    "an idle transpose_": lambda x: x.transpose_(1, 1),
    "squeeze_ and t_": lambda x: x.squeeze_().t_(),
    "unsqueeze_": lambda x: x.unsqueeze_(0),
}
WRITES = {"none": lambda *_: None, "base": lambda x, early: x.mul_(2), "view": lambda x, early: early.mul_(2)}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("reshape", RESHAPES_IN_PLACE.values(), ids=RESHAPES_IN_PLACE)
def test_gradients_of_views_pass_through_a_base_that_was_reshaped_in_place(reshape, write):
    def program(T, device):
        w = noise(T, device, 2, 1, 3, grad=True)
        x = w * 2
        early, twin = x[..., 1:], x.transpose(0, 2)
        late = reshape(x)[..., :1]
        write(x, early)
        loss = (early * early).sum() + late.sin().sum() + x.sum() + twin.cos().sum()
        return twin, T.autograd.grad(loss, (w, x, twin))

    compare(program)


def test_a_view_reshaped_in_place_takes_its_history_from_the_base():
    def program(T, device):
        x = noise(T, device, 2, 3, grad=True) * 2
        part = x[:, 1:]
        inner = part[0].unsqueeze_(0)
        return T.autograd.grad(part.sin().sum() + inner.cos().sum(), (x, part, inner))

    compare(program)


def test_a_retained_gradient_has_the_shape_that_its_tensor_was_given_in_place():
    x = lazygrad.ones(2, 3, requires_grad=True) * 2
    x.retain_grad()
    weights = lazygrad.arange(6.0).view(3, 2)
    (x.t_() * weights).sum().backward()
    assert x.grad.tolist() == weights.tolist()


def test_a_tensor_reshaped_in_place_keeps_its_views_and_its_history():
    def program(T, device):
        w = noise(T, device, 2, 3, grad=True)
        x = w * 2
        row = x[0]
        same = x.t_().unsqueeze_(0) is x
        row.mul_(3)
        x.squeeze_()[1] = 5
        return same, x, row, T.autograd.grad((x * x).sum() + row.sum(), w)

    compare(program)


def test_a_view_outlives_new_data_for_its_base():
    def program(T, device):
        x = block(T, 2, 3)
        row = x[1]
        x.data = x.data.t()
        x += 1
        return x, row

    compare(program)


def test_empty_and_zero_dimensional_tensors():
    def program(T, device):
        e, s = T.zeros(2, 0, 3), T.tensor(4.0)
        empty = e.view(-1, 6), e.roll(1, 1), e.chunk(3, 1), e.split(2, 1), e.repeat(2, 2, 2), T.cat([e, e], 2), e.triu()
        return empty, s.flatten(), s.transpose(0, -1), s.squeeze(0), s.flip(0), s.roll(1), s.unfold(0, 1, 1), s.tile(2)

    compare(program)


def test_joining_promotes():
    compare(lambda T, _: T.cat([T.tensor([True]), T.tensor([200], dtype=T.uint8), T.tensor([-3], dtype=T.int8)]))


def test_a_view_of_another_dtype_has_the_same_bits():
    compare(lambda T, _: T.tensor([1.0, -0.0]).view(T.int32))


def test_an_error_names_both_shapes():
    with pytest.raises(RuntimeError, match=r"cat: shapes \(2, 3\) and \(2, 4\)"):
        lazygrad.cat([lazygrad.ones(2, 3), lazygrad.ones(2, 4)])


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
def test_strided_views_share_storage(device):
    def program(T, device):
        x = T.arange(12.0).view(3, 4).clone()
        x.as_strided((2, 2), (5, 2), 1).mul_(-1)
        windows = x.t().as_strided((3, 2, 2), (1, 0, 4))
        x += 100
        grown, other = T.ones(2).resize_(2, 2), T.zeros(1).set_(x)
        other[0] = 7
        return x, windows, grown[0], x.clone().resize_(5), raised(lambda: x.as_strided((4, 4), (4, 1)))

    compare(program, device)


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
def test_combinations_and_coordinates():
    def program(T, device):
        chosen = [T.combinations(T.arange(3.0), r, repeats) for r in (0, 2, 4) for repeats in (False, True)]
        return chosen, T.unravel_index(T.tensor([[5, 23]]), (2, 3, 4))

    compare(program)


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
def test_viewing_a_dtype_of_another_width(device):
    def program(T, device):
        x = T.arange(8, dtype=T.int16).view(2, 4)
        return x.view(T.uint8), x.view(T.int64), (x > 2).view(T.uint8), raised(lambda: x[:, :1].view(T.int32))

    compare(program, device)


_STARTS = (7, 0, 3, 3, 11, 2, 9, 1, 5, 8)
_JOINS_OF_SLICES = {
    "chunks": lambda T, x: T.cat(x.split(2)[::-1]),
    "columns": lambda T, x: T.cat([x[:, n : n + n % 3] for n in _STARTS], 1),
    "windows": lambda T, x: T.stack([x[n : n + 4] for n in _STARTS], 1),
    "side by side": lambda T, x: T.cat([x[n : n + 4] for n in _STARTS], -1),
    "rows": lambda T, x: T.stack([x[n] for n in _STARTS]),
    "rows end to end": lambda T, x: T.cat(x.unbind(1)),
}


@pytest.mark.parametrize("name", _JOINS_OF_SLICES)
def test_many_slices_of_one_tensor_are_joined_by_one_kernel(name):
    def program(T, device):
        x = noise(T, device, 23, 15, grad=True)
        y = _JOINS_OF_SLICES[name](T, x)
        return y, y.is_contiguous(), T.autograd.grad(y.sin().sum(), x)

    compare(program)
    assert len(lazygrad.kernels(_JOINS_OF_SLICES[name](lazygrad, noise(lazygrad, "cpu", 23, 15).realize()))) == 1


@pytest.mark.parametrize("cut", [lambda x: x.split(2), lambda x: x.mT.unbind(1)], ids=["split", "unbind"])
def test_many_pieces_are_views_like_any_other(cut):
    def program(T, device):
        x, w = noise(T, device, 23, 3), noise(T, device, 3, seed=1, grad=True)
        pieces = cut(x)
        before, layouts = T.cat(pieces[::-1]), [(y.shape, y.stride(), y.storage_offset()) for y in pieces]
        mapped = T.vmap(lambda row: row * pieces[3])(x)
        pieces[1].add_(1)
        after = T.cat(pieces[::-1])
        leaf = cut(x.clone())[2].requires_grad_()
        own = T.autograd.grad(leaf.square().sum(), leaf)
        with T.no_grad():
            untracked = [(y.requires_grad, y + 1) for y in cut(w.expand(20, 3))]
        return before, layouts, mapped, after, own, untracked

    compare(program)


def test_many_pieces_record_no_call_until_they_are_used():
    x = lazygrad.ones(400, 2).realize()
    before = next_serial()
    lazygrad.cat(x.split(2)[::-1]), lazygrad.stack(x.unbind())
    assert next_serial() - before < 12


def test_joined_slices_show_earlier_writes_and_no_later_ones():
    def program(T, device):
        x = noise(T, device, 12, 3)
        rows = [x[n] for n in _STARTS]
        rows[1].add_(1)
        joined, strided = T.stack(rows), T.cat([x[n::5] for n in _STARTS])
        x.zero_()
        return joined, strided

    compare(program)
