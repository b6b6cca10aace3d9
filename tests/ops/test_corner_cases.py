"""Operations at NaNs, ties and empty operands, where the obvious formula is not PyTorch's."""

import math

import pytest
from oracle import compare, noise

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [2, 8])
def test_an_alpha_of_zero_hides_the_nans_of_a_product_that_pytorch_skips(size, dtype):
    def program(T, device):
        x = T.ones(size, size, dtype=getattr(T, dtype))
        batched = x[None].baddbmm(x[None] * NAN, x[None], alpha=0)
        return x.addmm(x * NAN, x, alpha=0, beta=2), x[0].addmv(x * NAN, x[0], alpha=0.0), batched

    compare(program)


@pytest.mark.parametrize("right", [False, True])
def test_a_search_goes_past_the_nans_that_it_meets(right, device):
    def program(T, device):
        rows = T.tensor([[1, 2, 3, 3, NAN], [1, 2, NAN, NAN, NAN], [3, 1, 2, -INF, INF]])
        x = T.tensor([0, 1.5, 2, 3, 4, INF, NAN])
        return T.searchsorted(rows, x.repeat(3, 1), right=right), T.bucketize(x, rows[0], right=right)

    compare(program, device)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, INF])
def test_pairwise_distances_at_ties_and_zeros(p):
    def program(T, device):
        x = T.tensor([[0.0, 0], [1, 1], [1, 1], [1, 3]], requires_grad=True)
        y = T.nn.functional.pdist(x, p)
        return y, T.autograd.grad(y.sum(), x)

    compare(program)


@pytest.mark.parametrize("factor", [1.2, 2.2])
@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 1, 3, 4), (1, 1, 130, 4), (1, 1, 2, 3, 4)])
def test_nearest_resizing_by_a_factor_that_rounds_to_a_whole_one(shape, factor):
    def program(T, device):
        x = noise(T, device, *shape, grad=True)
        y = T.nn.functional.interpolate(x, scale_factor=factor)
        return y, T.autograd.grad(y, x, noise(T, device, *y.shape, seed=1))

    compare(program)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_sampling_at_places_that_are_not_finite(padding, device):
    def program(T, device):
        image, grid = noise(T, device, 1, 1, 2, 2), T.tensor([[[[x, 0.1] for x in (NAN, INF, -INF, 0)]]])
        return T.nn.functional.grid_sample(image, grid, padding_mode=padding, align_corners=False)

    compare(program, device)


def test_a_volume_is_zero_at_places_that_are_not_finite():
    def program(T, device):
        x = noise(T, device, 1, 1, 1, 2, 2, grad=True)
        grid = T.tensor([[[[[x, 0.1, 0] for x in (NAN, INF, -INF, 0)]]]], requires_grad=True)
        y = T.nn.functional.grid_sample(x, grid, align_corners=False)
        return y, T.autograd.grad(y.sum(), (x, grid))

    compare(program)


def test_a_convolution_of_no_channels_has_none():
    def program(T, device):
        return [T.nn.functional.conv1d(T.ones(*batch, 0, 5), T.ones(3, 0, 2), T.ones(3)) for batch in ([2], [])]

    compare(program)


@pytest.mark.parametrize(("queries", "keys", "width"), [(0, 5, 4), (3, 0, 4), (3, 5, 0)])
def test_attention_with_nothing_to_mix_keeps_the_batch_of_the_query(queries, keys, width):
    def program(T, device):
        operands = T.ones(1, 2, queries, 4), T.ones(3, 2, keys, 4), T.ones(3, 2, keys, width)
        return T.nn.functional.scaled_dot_product_attention(*operands)

    compare(program)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", ["conv1d", "instance_norm", "attention"])
def test_an_operand_that_pytorch_copies_may_change_before_backward(name):
    def program(T, device):
        F, leaf, other = T.nn.functional, noise(T, device, 2, 2, 4, grad=True), noise(T, device, 2, 2, 4, grad=True)
        x = leaf * 2
        y = {
            "conv1d": lambda: F.conv1d(x, other, padding="same"),
            "instance_norm": lambda: F.instance_norm(other, weight=x[0, 0, :2]),
            "attention": lambda: F.scaled_dot_product_attention(x, other, other),
        }[name]()
        x.zero_()
        return T.autograd.grad(y, (leaf, other), noise(T, device, *y.shape, seed=1))

    compare(program)


@pytest.mark.parametrize(("mode", "antialias"), [("bicubic", False), ("bicubic", True), ("bilinear", True)])
@pytest.mark.parametrize("width", [4, 9])
def test_blending_by_a_factor_that_leaves_a_size_as_it_is(mode, antialias, width):
    def program(T, device):
        x = noise(T, device, 1, 1, 4, width, grad=True)
        y = T.nn.functional.interpolate(x, scale_factor=1.2, mode=mode, antialias=antialias)
        return y, T.autograd.grad(y, x, noise(T, device, *y.shape, seed=1))

    compare(program)


def test_a_nan_has_no_equal_no_sign_and_no_hinge_gradient():
    def program(T, device):
        x = T.tensor([0, NAN], requires_grad=True)
        loss = T.nn.functional.margin_ranking_loss(x, T.zeros(2), T.ones(2), reduction="none")
        most = T.tensor([NAN, NAN, NAN, 2, 2]).mode().values
        return loss, T.autograd.grad(loss.sum(), x), most, T.tensor([[NAN, 1], [1, 1]]).slogdet()

    compare(program)


@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_an_excluded_element_that_ties_takes_its_share_of_a_scattered_gradient(reduce):
    def program(T, device):
        x, source = T.zeros(4, requires_grad=True), T.tensor([0.0, 0, 0, 1, 1], requires_grad=True)
        y = x.scatter_reduce(0, T.tensor([0, 0, 1, 2, 2]), source, reduce, include_self=False)
        return y, T.autograd.grad(y.sum(), (x, source))

    compare(program)


def smoothed(T, x):
    return T.nn.functional.cross_entropy(x[None], T.tensor([0]), T.tensor([0.0, 1.0]), label_smoothing=0.1)


@pytest.mark.parametrize(
    ("values", "function"),
    [
        ([-math.inf, -math.inf, 1, -math.inf, 2], lambda T, x: x.logcumsumexp(0)),
        ([math.nan, 1, 0, 3], lambda T, x: T.cdist(x.view(2, 2), T.zeros(1, 2), p=1)),
        ([1, 2, 3], lambda T, x: x.var(correction=3)),
        ([-math.inf, math.inf], lambda T, x: T.nn.BCEWithLogitsLoss(reduction="none")(x, T.tensor([1, 0.5]))),
        ([1, 2], smoothed),
        ([0, math.inf, 2], lambda T, x: x.prod()),
        ([0, 0, math.inf], lambda T, x: x.prod()),
        ([math.nan, 0, 2, 0, 0, math.inf], lambda T, x: x.view(2, 3).prod(1)),
    ],
)
@pytest.mark.filterwarnings("ignore:var")
def test_values_and_gradients_at_degenerate_inputs(device, values, function):
    def program(T, device):
        x = T.tensor(values, dtype=T.float32, requires_grad=True)
        y = function(T, x)
        return y, T.autograd.grad(y.sum(), x)

    compare(program, device)


def test_the_curvature_of_log_ndtr_where_erfc_nearly_underflows():
    def program(T, device):
        x = T.tensor([-100, -30, -29, -25, -9, 0, 3], dtype=T.float64, requires_grad=True)
        (slope,) = T.autograd.grad(T.special.log_ndtr(x).sum(), x, create_graph=True)
        return slope, T.autograd.grad(slope.sum(), x)

    compare(program, rtol=1e-7)
