"""Views of one storage by strides or as another dtype, storage that grows, and where a memory format copies."""

import copy
import warnings

import pytest
from oracle import compare, noise, raised

import lazygrad


def an_image_is_scaled_without_its_source(T):
    image = T.full((2, 2, 3), 255, dtype=T.uint8).permute(2, 0, 1).float()
    return image, image.contiguous().div_(255)


def contiguous_copies_a_clone_of_a_transpose(T):
    y = T.ones(2, 3).t().clone()
    return y.contiguous().add_(1), y.reshape(-1).add_(2), y.t().reshape(-1).add_(4), y, raised(lambda: y.view(-1))


def a_new_format_is_a_copy_and_the_same_one_is_not(T):
    x = T.ones(1, 2, 2, 2)
    y = x.to(memory_format=T.channels_last)
    y.to(memory_format=T.channels_last).zero_()
    return x, y, raised(lambda: x[0].to(memory_format=T.channels_last))


def a_module_takes_a_format_and_so_do_its_gradients(T):
    model = T.nn.Sequential(T.nn.Conv2d(2, 3, 2), T.nn.BatchNorm2d(3)).to(memory_format=T.channels_last)
    y = model(T.ones(2, 2, 3, 3))
    y.sum().backward()
    twin = copy.deepcopy(model).double()
    return y.stride(), [(p.stride(), p.grad.stride()) for p in model.parameters()], twin[0].weight.stride()


def as_strided_reads_memory_order(T):
    y = T.arange(6.0).view(2, 3).t() * 1
    return y.as_strided((2,), (1,)), copy.deepcopy(y).as_strided((2, 2), (1, 2), 1), y[1:].as_strided((3,), (2,), 0)


def as_strided_refuses_what_lies_outside(T):
    x = T.zeros(6)[2:]
    return [raised(lambda a=a: x.as_strided(*a)) for a in [((5,), (1,)), ((2,), (1,), 5), ((2,), (-1,)), ((2,), ())]]


def a_write_through_as_strided_has_gradients(T):
    leaf, w = T.arange(8.0).requires_grad_(), T.tensor([2.0, 3.0], requires_grad=True)
    x = leaf * 1
    x[4:].as_strided((2,), (3,), 1).mul_(w)
    return x, T.autograd.grad((x * x).sum(), [leaf, w])


def a_part_of_a_storage_is_the_base_of_a_strided_view(T):
    base, w = T.arange(8.0)[2:6].detach(), T.tensor([2.0, 3.0], requires_grad=True)
    wide = base[2:].as_strided((4,), (1,), 0)
    base[2:].as_strided((2,), (1,), 2).mul_(w)
    return wide, base, T.autograd.grad((wide * wide).sum() + base.sum(), w)


def a_sign_bit_is_cleared_through_integers(T):
    x = T.tensor([-1.0, 2.0])
    bits = x.view(T.int32).bitwise_and_(0x7FFFFFFF)
    return x.clone(), x.mul_(2), bits


def bytes_are_written_both_ways(T):
    x = T.zeros(2, 2)
    raw = x.view(T.uint8)
    raw[1, 6:] = T.tensor([128, 63], dtype=T.uint8)
    x[0, 0] = -2.5
    return (
        x,
        raw,
        x.view(T.float64).view(T.int16),
        raised(lambda: x.t().view(T.uint8)),
        raised(lambda: raw[:, 1:5].view(T.int32)),
    )


def a_write_keeps_the_bits_beside_it(T):
    patterns = T.tensor([0x7C01, -1, 0x7F81, 1, 2], dtype=T.int16)
    patterns.view(T.float16)[4] = 1
    patterns.view(T.bfloat16)[4] += 1
    patterns.view(T.bool)[7] = True
    return patterns


def storage_of_floats_holds_any_bits(T):
    found = []
    for dtype in (T.float16, T.bfloat16, T.float32):
        x = T.zeros(4, dtype=dtype)
        x.view(T.int16)[:4] = T.tensor([0x7C01, 0x7F81, 1, 0], dtype=T.int16)
        x[3] = 1
        found.append(x.view(T.int16))
    return found


def a_mask_is_written_as_bytes(T):
    mask = T.tensor([True, False, False])
    mask.view(T.uint8)[1:] = T.tensor([1, 0], dtype=T.uint8)
    return mask


def older_views_follow_a_storage_that_grows(T):
    a = T.arange(6.0).view(2, 3).t() * 1
    row, twin = a[1], a.detach()
    a.resize_(8)[6:] = 7
    a.resize_(2, 5)[1, 3:] = 8
    row += 10
    twin[0, 0] = -1
    return a, row, twin, twin.as_strided((3,), (4,)), a._version == twin._version


def a_view_outlives_many_growths_and_keeps_its_base(T):
    a, w = T.ones(2), T.tensor(2.0, requires_grad=True)
    view = a[1:]
    for size in range(3, 40):
        a.resize_(size)[-1] = 1
    view.mul_(w)
    return a, T.autograd.grad(a.sum(), w)


def a_tensor_shrinks_and_grows_back(T):
    x = T.arange(8.0)
    part = x[2:7:2].resize_(2, 2)
    part += 10
    return (
        part,
        x.resize_(2).clone(),
        x.resize_as_(T.ones(2, 4)),
        raised(lambda: T.ones(2, requires_grad=True).resize_(3)),
    )


def out_is_resized_in_its_storage(T):
    whole = T.zeros(8)
    out = whole[2:4]
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        T.add(T.ones(2, 2), 1, out=out)
        T.add(T.ones(2, 1).expand(2, 2).t(), 2, out=whole[6:6])
    return out, whole, len(seen)


def set_takes_a_place_in_a_storage(T):
    source = T.arange(10.0)
    x, y = T.empty(0).set_(source[2:], 1, (2, 2), (1, 3)), T.empty(0).set_(source, 8, (4,), (1,))
    x += 100
    y.fill_(-1)
    return x, y, source, x.storage_offset(), x.is_set_to(y), T.empty(0).set_(x).is_set_to(x), x.set_().shape


def empty_strided_has_gaps_or_none(T):
    made = [T.empty_strided((2, 3), steps).fill_(1) for steps in [(1, 2), (8, 2), (0, 1)]]
    made.append(T.empty_permuted((2, 3, 4), (1, 2, 0)).fill_(2))
    return [(x, x.stride(), x.clone().stride(), x._base) for x in made]


def overlapping_windows_each_add_their_part(T):
    signal, image = T.zeros(9), T.ones(4, 5)
    signal.unfold(0, 5, 2).add_(T.arange(15.0).view(3, 5))
    image.unfold(0, 2, 1).unfold(1, 3, 1).mul_(2)
    return signal, image, raised(lambda: signal.expand(2, 9).add_(1))


def an_indexed_write_shows_in_every_window(T):
    x = T.arange(6.0)
    x.unfold(0, 3, 1)[[0, 3], [2, 0]] = T.tensor([-1.0, -2.0])
    return x


PROGRAMS = [x for name, x in dict(globals()).items() if getattr(x, "__module__", None) == __name__]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program(program, device):
    compare(lambda T, _: program(T), device)


def test_what_cannot_be_written_says_so():
    with pytest.raises(NotImplementedError, match="overlap"):
        lazygrad.zeros(4).unfold(0, 2, 1).cumsum_(0)
    mask = lazygrad.zeros(2, dtype=lazygrad.bool)
    with pytest.raises(NotImplementedError, match="made as bool"):
        mask.view(lazygrad.uint8).fill_(255).tolist()


def test_a_view_as_another_dtype_reads_nothing():
    x = lazygrad.empty(2, 4, device="meta")
    assert x.view(lazygrad.uint8)[:, 4:12].view(lazygrad.int32).add_(1).storage_offset() == 1


def test_a_memory_format_costs_no_kernel(device):
    def kernels(form):
        nn = lazygrad.nn
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 2)]
        model = nn.Sequential(*layers).to(device, memory_format=form)
        x = noise(lazygrad, device, 2, 3, 8, 8)
        lazygrad.realize(x, *model.state_dict().values())
        model(x.contiguous(memory_format=form)).sum().backward()
        assert not any(p._chain or p.grad._chain for p in model.parameters())
        return len(lazygrad.kernels(*(p.grad for p in model.parameters())))

    assert kernels(lazygrad.channels_last) == kernels(lazygrad.contiguous_format)


def test_a_write_with_history_through_a_view_that_has_outgrown_its_base_raises():
    base = lazygrad.ones(3)
    view = base[:].resize_(2, 2)
    with pytest.raises(NotImplementedError, match="outside its base"):
        view.copy_(lazygrad.ones(2, 2, requires_grad=True))
    assert view.fill_(5).sum().item() == 20 and base.tolist() == [5, 5, 5]
