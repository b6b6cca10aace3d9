"""Each architecture computes what transformers does, and refuses a config that asks for anything else."""

import copy
import re

import pytest
import torch
import transformers
from language import CONFIGS, CONTEXT, VOCABULARY, edit_json, reference
from oracle import assert_same

import lazygrad
from lazygrad import models

IDS = [[(7 * i + 13 * row) ** 2 % VOCABULARY for i in range(12)] for row in range(2)]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
TOLERANCE = {"rtol": 1e-3, "atol": 2e-4}


@torch.no_grad()
@lazygrad.no_grad()
def assert_same_logits(ours, theirs):
    assert_same(ours(lazygrad.tensor(IDS, device=ours.device)), theirs(torch.tensor(IDS)).logits, **TOLERANCE)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in CONFIGS),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 40, "activation_function": "gelu"}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    ],
)
def test_a_model_goes_from_transformers_and_back(family, changes, tmp_path):
    theirs = reference(family, **changes)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="30KB")
    assert len(list(tmp_path.glob("theirs/*.safetensors"))) > 1
    ours = models.from_pretrained(tmp_path / "theirs")
    assert_same_logits(ours, theirs)
    assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()

    ours.save_pretrained(tmp_path / "ours")
    back, notes = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(notes.values())
    assert torch.equal(back(torch.tensor(IDS)).logits, theirs(torch.tensor(IDS)).logits)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": None, "rope_theta": 50, "rope_scaling": None},
        {"rope_parameters": None, "rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": None, "rope_theta": 50, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_theta": 50, "rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", **LLAMA3}, "original_max_position_embeddings": 8},
        {"rope_parameters": {"rope_theta": 50, "rope_type": "linear", "factor": 1.5}, "max_position_embeddings": 8},
    ],
)
def test_rotary_variants_in_both_spellings(rope, tmp_path):
    reference("llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **rope)
    assert_same_logits(models.from_pretrained(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_gradients_reach_tied_weights_and_skip_the_padding_token(tmp_path):
    theirs = reference("qwen2", pad_token_id=IDS[0][1], num_hidden_layers=1)
    theirs.save_pretrained(tmp_path)
    ours = models.from_pretrained(tmp_path)
    theirs(torch.tensor(IDS)).logits.square().mean().backward()
    ours(lazygrad.tensor(IDS)).square().mean().backward()
    lazygrad.realize(*(x.grad for x in ours.parameters()))
    assert_same(*({name: x.grad for name, x in model.named_parameters()} for model in (ours, theirs)), **TOLERANCE)


@torch.no_grad()
@lazygrad.no_grad()
def test_a_cache_takes_several_tokens_at_a_time(tmp_path):
    theirs = reference("llama")
    theirs.save_pretrained(tmp_path)
    model, ids = models.from_pretrained(tmp_path), lazygrad.tensor(IDS)
    cache = model.new_cache(2, CONTEXT)
    model(ids[:, :9], cache=cache)
    logits = model(ids[:, 9:], cache=cache, start=lazygrad.tensor(9))
    assert_same(logits, theirs(torch.tensor(IDS)).logits[:, 9:], **TOLERANCE)


def test_random_weights_have_the_spread_of_transformers():
    config = CONFIGS["gpt2"] | {"initializer_range": 0.5}
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    lazygrad.manual_seed(0)
    ours = models.from_config(config)
    lazygrad.realize(*ours.parameters())
    for name, x in copy.deepcopy(ours).named_parameters():
        got, want = x.detach().numpy(), theirs.get_parameter(name).detach().numpy()
        assert (got.mean(), got.std()) == pytest.approx((want.mean(), want.std()), abs=0.07), name


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.type='dynamic'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"rope_scaling": {"type": "default", "mrope_section": [2, 2]}}, "mrope_section"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types='sliding_attention'"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "rope_parameters.rope_type='yarn'"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_other_mathematics_is_refused_by_name(family, changes, named):
    with pytest.raises(NotImplementedError, match=re.escape(named)):
        models.from_config(CONFIGS[family] | changes)


def test_a_window_that_is_turned_off_is_accepted():
    config = CONFIGS["qwen2"] | {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1}
    assert models.from_config(config).context_length == CONTEXT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "unknown architecture model_type='mamba'. Supported: gpt2, llama, qwen2, qwen3"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "32"}, "hidden_size must be a positive integer, not '32'"),
        ({"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads=3"),
        ({"head_dim": 7}, "even head_dim"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
    ],
)
def test_a_broken_config_is_explained(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        models.from_config(CONFIGS["llama"] | changes)


def test_bad_arguments_of_a_call_are_explained():
    model, ids = models.from_config(CONFIGS["llama"]), lazygrad.tensor(IDS)
    for message, call in {
        "49 tokens are more than the model's context of 48": lambda: model(lazygrad.tensor([[1] * 49])),
        "shape .batch, length.": lambda: model(ids[0]),
        "left_padding must be": lambda: model(ids, left_padding=ids),
        "no cache was given": lambda: model(ids, start=ids[0, 0]),
        "do not fit a cache": lambda: model(ids, cache=model.new_cache(2, 8)),
        "longer than the model's context": lambda: model.new_cache(1, 49),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
