"""Generation gives transformers' tokens, stops where it should, and compiles nothing as it goes."""

import gc
import math
from itertools import chain

import numpy as np
import pytest
import torch
import transformers
from language import CONFIGS, CONTEXT, VOCABULARY, greedy, reference
from seeds import seed_as_the_cpu

import lazygrad
from lazygrad import models
from lazygrad.models import generation
from lazygrad.models.sampling import Sampler

PROMPTS = [[5, 80, 17, 200, 9, 33, 61], [300, 2, 44]]


@pytest.fixture
def load(tmp_path):
    def load(family, layers=2, **options):
        theirs = reference(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": layers})
        theirs.save_pretrained(tmp_path)
        return models.from_pretrained(tmp_path, **options), theirs

    return load


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_padded_batch_gives_each_prompts_own_tokens(family, load):
    ours, theirs = load(family)
    ours.train()  # GPT-2 has dropout, which generation leaves out
    assert models.generate(ours, PROMPTS, max_new_tokens=12) == [greedy(theirs, prompt, 12) for prompt in PROMPTS]


def test_each_device_generates_up_to_the_end_of_the_context(load, device):
    ours, theirs = load("llama", layers=1, device=device)
    assert models.generate(ours, [[5]]) == [greedy(theirs, [5], CONTEXT - 1)]  # one token shares the step's kernels


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_short_prompts_share_a_trace_as_on_a_gpu(family, load, monkeypatch):
    monkeypatch.setattr(generation, "runs_beside_host", lambda _: True)
    (ours, theirs), calls = load(family, layers=1), []
    ours.register_forward_hook(lambda *_: calls.append(1))
    for prompts in PROMPTS, [PROMPTS[1], [7] * 9], [[3], [9] * 11]:
        assert models.generate(ours, prompts, max_new_tokens=12) == [greedy(theirs, x, 12) for x in prompts]
    assert len(calls) == 2
    long = list(range(CONTEXT - 3))  # its filler ends with the context
    assert models.generate(ours, [long]) == [greedy(theirs, long, 3)]


def test_rows_stop_one_by_one(load):
    model, theirs = load("qwen3")
    first, second = (greedy(theirs, prompt, 8) for prompt in PROMPTS)
    model.stop_tokens = [first[2], second[5]]
    assert not set(model.stop_tokens) & {*first[:2], *second[:5]}
    assert models.generate(model, PROMPTS) == [first[:2], second[:5]]
    assert list(models.stream(model, PROMPTS)) == [[first[i] if i < 2 else None, second[i]] for i in range(5)]
    assert models.generate(model, PROMPTS, stop_tokens=[first[0], second[0]]) == [[], []]
    assert models.generate(model, PROMPTS, max_new_tokens=0) == [[], []]

    streams = [models.stream(model, PROMPTS, max_new_tokens=8, stop_tokens=[]) for _ in range(2)]
    for one, other, *want in zip(*streams, first, second, strict=True):  # two at once share no state
        assert one == other == want and lazygrad.is_grad_enabled()


def test_decoding_runs_no_python_compiles_nothing_and_gains_no_memory():
    config = CONFIGS["llama"] | {"max_position_embeddings": 1024, "num_hidden_layers": 1}
    model, calls = models.from_config(config, dtype=lazygrad.bfloat16), []
    lazygrad.realize(*model.parameters())
    model.register_forward_hook(lambda *_: calls.append(1))

    def sample(seed, count, **settings):
        lazygrad.manual_seed(seed)
        steps = models.stream(model, PROMPTS[:1], max_new_tokens=count, **settings)
        return [(token, lazygrad.stats()) for (token,) in steps]

    first = sample(0, 500, temperature=1.0, top_p=0.9)
    assert len(first) == 500 and len(calls) == 2
    assert len({(stats.kernels_compiled, stats.plans_built, stats.bytes_in_use) for _, stats in first[1:-1]}) == 1
    again, other = sample(0, 300, temperature=1.0, top_p=0.9), sample(0, 300, temperature=0.01, top_p=0.5)
    assert [token for token, _ in again] == [token for token, _ in first[:300]] != [token for token, _ in other]
    assert len(calls) == 5 and other[-1][1].kernels_compiled == again[-1][1].kernels_compiled


def test_new_prompt_lengths_compile_few_kernels_and_a_long_answer_none():
    config = CONFIGS["qwen2"] | {"max_position_embeddings": 1024, "num_hidden_layers": 1}
    model = models.from_config(config, dtype=lazygrad.bfloat16)
    lazygrad.realize(*model.parameters())

    def compiled(lengths, count):
        before = lazygrad.stats().kernels_compiled
        for length in lengths:
            assert len(models.generate(model, [[5] * length], max_new_tokens=count)[0]) == count
        return lazygrad.stats().kernels_compiled - before

    compiled([5, 6, 7], 3)
    assert compiled([1, 2, 3, 4, *range(8, 284, 6)], 3) <= 10
    assert compiled([9], 500) == 0


def test_steps_that_a_gpu_takes_after_the_end_use_up_no_random_numbers(load, device):
    def answer_and_next_draw(device):
        model, _ = load("llama", layers=1, device=device)
        seed_as_the_cpu(device, 0)
        tokens = models.generate(model, [[5]], temperature=1.0, stop_tokens=range(0, VOCABULARY, 6))[0]
        return tokens, lazygrad.randint(1 << 30, (), device=device).item()

    if device == "cpu":
        pytest.skip("it is the reference")
    want = answer_and_next_draw("cpu")
    assert len(want[0]) % generation._BURST and answer_and_next_draw(device) == want

    model, _ = load("llama", layers=1, device=device)
    seed_as_the_cpu(device, 0)
    steps = models.stream(model, [[5]], temperature=1.0, stop_tokens=range(0, VOCABULARY, 6))
    draws = [lazygrad.randint(1 << 30, (), device=device).item() for _ in chain(steps, range(12))]
    assert len(set(draws)) == len(draws)  # the end of the stream takes back none of the caller's


def test_a_model_that_has_generated_is_freed(load):
    model, _ = load("llama", layers=1)
    models.generate(model, [[5]], max_new_tokens=3)
    size = sum(x.nbytes for x in model.parameters())
    gc.collect()
    before = lazygrad.stats().bytes_in_use
    del model
    gc.collect()
    assert lazygrad.stats().bytes_in_use <= before - size


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_chances_of_tokens_are_those_of_transformers(dtype):
    logits = (torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)) * 3).to(getattr(torch, dtype)).float()
    logits[1] -= 64 * (dtype == "float32")  # all negative
    logits[2, ::2] = -math.inf
    given = lazygrad.tensor(logits.numpy(), dtype=getattr(lazygrad, dtype))
    for temperature, top_k, top_p in (0.7, 40, 0.8), (2.0, 5000, 0.5), (100.0, 1, 0.99), (1.0, 7, 1e-60):
        scores = transformers.TopKLogitsWarper(top_k)(None, logits / temperature)
        kept = transformers.TopPLogitsWarper(top_p)(None, scores).isfinite()
        kept = logits >= logits.masked_fill(~kept, math.inf).amin(-1, keepdim=True)  # with those that tie
        weights = Sampler.of(temperature, top_k, top_p, given.device).weights(given).numpy()
        want = scores.masked_fill(~kept, -math.inf).softmax(-1)
        np.testing.assert_allclose(weights / weights.sum(-1, keepdims=True), want, rtol=1e-4)


def test_tokens_are_drawn_with_their_chances():
    lazygrad.manual_seed(0)
    logits = lazygrad.tensor(np.log([[0.1, 0.6, 0.3]] * 4000), dtype=lazygrad.float32)
    tokens = Sampler.of(0.5, None, None, logits.device)(logits).numpy()
    assert np.bincount(tokens[:, 0]) / 4000 == pytest.approx(np.array([1, 36, 9]) / 46, abs=0.02)


@pytest.mark.parametrize("function", [models.generate, models.stream])
@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[1], [1] * 49], {}, ValueError, "prompt 1 has 49 tokens, .* context of 48"),
        ([[1] * 48], {}, ValueError, "leaves no room"),
        ([[1], []], {}, ValueError, "prompt 1 is empty"),
        ([], {}, ValueError, "no prompts"),
        ([[VOCABULARY]], {}, ValueError, "token 320, outside a vocabulary of 320"),
        ([1, 2], {}, TypeError, "prompts is a batch"),
        (["Hello"], {}, TypeError, "list of token ids, not 'Hello'"),
        ([[1]], {"stop_tokens": ["</s>"]}, TypeError, "stop_tokens must be"),
        ([[1]], {"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ([[1]], {"temperature": math.nan}, ValueError, "temperature"),
        ([[1]], {"top_k": 0}, ValueError, "top_k"),
        ([[1]], {"top_p": 1.5}, ValueError, "top_p"),
    ],
)
def test_bad_input_is_refused_by_the_call(function, prompts, options, error, message):
    with pytest.raises(error, match=message):
        function(models.from_config(CONFIGS["llama"]), prompts, **options)


def test_logits_that_cannot_be_sampled_raise(load, device):
    model, _ = load("llama", layers=1, device=device)
    steps = models.stream(model, [[5]], temperature=1.0, stop_tokens=[])
    next(steps)
    with lazygrad.no_grad():
        model.model.norm.weight.fill_(math.nan).realize()
    with pytest.raises(RuntimeError, match="multinomial"):
        list(steps)
