"""Convolutions and their transposes, beside PyTorch's."""

import pytest
from layer_checks import check, check_refused, check_twice
from oracle import compare

CASES = {
    "strided": ("conv2d", (2, 3, 10, 9), (4, 3, 3, 3), 4, {"stride": (2, 3), "padding": 1}),
    "dilated": ("conv1d", (2, 3, 11), (5, 3, 4), 5, {"dilation": 3, "padding": "same"}),
    "grouped": ("conv3d", (4, 4, 5, 3), (6, 2, 2, 3, 1), 6, {"groups": 2, "padding": [1, 0, 1]}),
    "depthwise": ("conv2d", (2, 5, 6, 6), (5, 1, 3, 3), 5, {"groups": 5, "padding": 1}),
    "doubling": ("conv_transpose2d", (2, 3, 6, 7), (3, 5, 4, 4), 5, {"stride": 2, "padding": 1}),
    "tripling": ("conv_transpose1d", (2, 3, 9), (3, 5, 6), 5, {"stride": 3, "padding": 5, "output_padding": 2}),
    "transposed": (
        "conv_transpose2d",
        (2, 4, 4, 5),
        (4, 3, 3, 2),
        6,
        {"stride": 2, "padding": (1, 2), "output_padding": (1, 0), "groups": 2},
    ),
}


def _call(name, settings):
    return lambda T, F, *operands: getattr(F, name)(*operands, **settings)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(device, case):
    name, image, weight, filters, settings = CASES[case]
    check(_call(name, settings), image, weight, (filters,), device=device, atol=1e-3)


@pytest.mark.parametrize("case", ["strided", "transposed"])
def test_second_gradients(case):
    name, image, weight, filters, settings = CASES[case]
    check_twice(_call(name, settings), image, weight, (filters,))


def test_output_padding_may_reach_the_stride_under_a_larger_dilation():
    check(_call("conv_transpose3d", {"dilation": 3, "output_padding": 2}), (2, 2, 3, 2), (2, 3, 2, 1, 2), atol=1e-4)


def test_padding_wider_than_the_kernel():
    check(_call("conv1d", {"padding": 4, "stride": 3}), (1, 2, 5), (3, 2, 2))


def test_empty_batch():
    check(_call("conv2d", {}), (0, 2, 4, 4), (3, 2, 2, 2), (3,))


def test_half_precision():
    check(_call("conv2d", {}), (2, 3, 5, 5), (4, 3, 3, 3), (4,), dtype="bfloat16", order=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x, w: F.conv2d(x[:, :3], w),
        lambda T, F, x, w: F.conv2d(x[:, :, :2], w),
        lambda T, F, x, w: F.conv2d(x[0, 0], w),
        lambda T, F, x, w: F.conv2d(x, w.double()),
        lambda T, F, x, w: F.conv2d(x, w, T.ones(3)),
        lambda T, F, x, w: F.conv2d(x, w, stride=0),
        lambda T, F, x, w: F.conv2d(x, w, padding=-1),
        lambda T, F, x, w: F.conv2d(x, w, stride=2, padding="same"),
        lambda T, F, x, w: F.conv2d(x, w, groups=3),
        lambda T, F, x, w: F.conv_transpose2d(x, w, output_padding=1),
    ],
)
def test_bad_arguments(call):
    check_refused(call, (1, 4, 5, 5), (4, 4, 3, 3))


def test_a_convolution_of_no_channels_has_none():
    def program(T, device):
        return [T.nn.functional.conv1d(T.ones(*batch, 0, 5), T.ones(3, 0, 2), T.ones(3)) for batch in ([2], [])]

    compare(program)
