"""Where the fast path that PyTorch takes for inference changes a Transformer's results."""

import math

import pytest
from oracle import compare, noise
from weights import seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:.*mismatched")
LAST = [[False, False, True], [False, True, True]]
PADDINGS = {
    "last": LAST,
    "first": [[True, False, False], [False, False, True]],
    "a whole row": [[False, False, True], [True, True, True]],
    "a whole row, and first": [[True, False, False], [True, True, True]],
    "floats": [[0, 0, -1.0], [0, 0, 0]],
}


def layer(T, heads=2, kind=None, **options):
    return seeded(T, (kind or T.nn.TransformerEncoderLayer)(4, heads, 8, **{"batch_first": True} | options)).eval()


def encoded(T, device, first, padding=LAST, mask=None, **options):
    encoder = T.nn.TransformerEncoder(first, 2, **options).eval().to(device)
    return encoder(noise(T, device, 2, 3, 4), mask, T.tensor(padding))


def infers(program, device="cpu"):
    compare(lambda T, device: T.no_grad()(program)(T, device), device)


@pytest.mark.parametrize("padding", PADDINGS)
def test_padding_comes_out_as_zeros_if_it_all_comes_last(padding, device):
    infers(lambda T, device: encoded(T, device, layer(T), PADDINGS[padding]), device)


@pytest.mark.parametrize(
    "options",
    [{"norm_first": True}, {"bias": False}, {"heads": 1}, {"activation": abs}, {"activation": "gelu"}],
    ids=str,
)
def test_settings_of_the_layer(options):
    infers(lambda T, device: encoded(T, device, layer(T, **options)))


def test_settings_of_the_encoder():
    def program(T, device):
        settings = [{"norm": seeded(T, T.nn.LayerNorm(4))}, {"enable_nested_tensor": False}, {"mask": T.eye(3) > 1}]
        unchecked = encoded(T, device, layer(T), PADDINGS["first"], mask_check=False)
        return unchecked, [encoded(T, device, layer(T), **options) for options in settings]

    infers(program)


def test_a_wanted_gradient_keeps_the_padding_and_frozen_weights_do_not():
    compare(lambda T, device: [encoded(T, device, layer(T).requires_grad_(wanted)) for wanted in (True, False)])


def test_the_switch():
    def program(T, device):
        T.backends.mha.set_fastpath_enabled(False)
        try:
            return T.backends.mha.get_fastpath_enabled(), encoded(T, device, layer(T))
        finally:
            T.backends.mha.set_fastpath_enabled(True)

    infers(program)


def test_a_nan_in_the_padding_is_left_out():
    def program(T, device):
        x = noise(T, device, 2, 3, 4).masked_fill(T.tensor(LAST)[..., None], math.nan)
        return T.nn.TransformerEncoder(layer(T), 2).eval()(x, src_key_padding_mask=T.tensor(LAST))

    infers(program)


def test_a_layer_takes_any_nonzero_mask_for_a_ban_and_calls_no_part_unless_it_has_a_hook():
    def program(T, device):
        own, x, mask = layer(T), noise(T, device, 2, 3, 4), noise(T, device, 3, 3).tril(-1)
        own.dropout1 = T.nn.Tanh()
        fast = own(x, mask)
        own.linear1.register_forward_hook(lambda *_: None)
        return fast, own(x, mask)

    infers(program)


def test_attention_gives_nan_to_a_query_with_no_key():
    def program(T, device):
        attention, x, padding = layer(T).self_attn, noise(T, device, 2, 3, 4), T.tensor(PADDINGS["a whole row"])
        return [attention(x, key, key, padding, need_weights=False)[0] for key in (x, x.clone())]

    infers(program)


def test_a_layer_of_the_program_gets_additive_masks_and_learns_that_one_is_causal():
    def program(T, device):
        seen = []

        class Own(T.nn.TransformerEncoderLayer):
            def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
                seen.append((src_mask, src_key_padding_mask, is_causal))
                return src

        for mask in (T.ones(3, 3).triu(1).bool(), T.eye(3).bool()):
            encoded(T, device, layer(T, kind=Own), mask=mask)
        return seen

    compare(program)
