"""The ways in which people write their own decoding loops all settle on a few kernels."""

import pytest
from oracle import compare, noise

import lazygrad


def attend(T, q, keys):
    return T.nn.functional.scaled_dot_product_attention(q, keys, keys * 2, is_causal=q.shape[2] > 1).tanh()


def by_concatenation(T, text, cache, token, position):
    cache = token if position == 0 else T.cat([cache, token], 2)
    return attend(T, token, cache), cache


def by_slices(T, text, cache, token, position):
    cache[:, :, position : position + 1] = token
    return attend(T, token, cache[:, :, : position + 1]), cache


def from_the_start(T, text, cache, token, position):
    return attend(T, text[:, :, : position + 1], text[:, :, : position + 1])[:, :, -1:], cache


@pytest.mark.parametrize("step", [by_concatenation, by_slices, from_the_start])
def test_later_positions_compile_nothing(step):
    compiled = []

    def program(T, device):
        text, cache, results = noise(T, device, 1, 3, 40, 16), T.zeros(1, 3, 40, 16), []
        for position in range(40):
            result, cache = step(T, text, cache, text[:, :, position : position + 1], position)
            results += result.flatten().tolist()
            compiled.append(lazygrad.stats().kernels_compiled)
        return T.tensor(results)

    compare(program)
    assert compiled[-1] == compiled[-32] > 0
