"""Real checkpoints give transformers' logits and tokens."""

import numpy as np
import pytest
import torch
import transformers
from language import GPT2, SMOLLM, downloaded

import lazygrad
from lazygrad import models


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
@torch.no_grad()
@lazygrad.no_grad()
def test_logits_and_fifty_greedy_tokens(name):
    ours = models.from_pretrained(downloaded(name), dtype=lazygrad.float32)
    prompt = models.Tokenizer.from_pretrained(name).encode("The history of the printing press begins")
    (tokens,) = models.generate(ours, [prompt], max_new_tokens=50)

    # A token is the greedy one if it is the likeliest after those before it, so one pass checks all fifty.
    ids = [prompt + tokens[:-1]]
    want = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
        torch.tensor(ids)
    ).logits.numpy()
    assert len(tokens) == 50 and tokens == want[0, -50:].argmax(-1).tolist()
    assert np.abs(ours(lazygrad.tensor(ids)).numpy() - want).max() <= 1e-3 * np.ptp(want)
