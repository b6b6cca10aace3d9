"""Whatever a folder's files hold, loading gives a model or a clear error, quickly and in little memory."""

import codecs
import contextlib
import json
import shutil

import pytest
import tokenizers
from capped import capped
from fuzzing import damaged, fuzzing, with_an_odd_value
from hypothesis import given
from hypothesis import strategies as st

from lazygrad import models

LLAMA = {"model_type": "llama", "vocab_size": 4, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 2, "head_dim": 2, "rms_norm_eps": 1e-5, "layer_types": ["full_attention"]}
LLAMA |= {"rope_scaling": {"rope_type": "linear", "factor": 2}, "pad_token_id": 0, "eos_token_id": [1]}
GPT2 = {"model_type": "gpt2", "vocab_size": 4, "n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 4, "n_inner": 4}
GPT2 |= {"activation_function": "gelu", "attn_pdrop": 0.1, "tie_word_embeddings": True}
TOKENS = {"eos_token": {"content": "a"}, "chat_template": [{"name": "default", "template": "{{ eos_token }}"}]}
TOKENS |= {"added_tokens_decoder": {"2": {"content": "c", "special": True}}, "additional_special_tokens": ["d"]}
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module", params=[LLAMA, GPT2], ids=["llama", "gpt2"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.from_config(request.param, device="cpu").save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / INDEX).write_text('{"weight_map": {"all": "part.safetensors"}}')
    vocabulary = tokenizers.models.WordLevel({"a": 0, "b": 1}, "a")
    models.Tokenizer(tokenizers.Tokenizer(vocabulary), TOKENS).save_pretrained(folder)
    load(folder)
    return folder


def load(folder):
    with capped():
        models.from_pretrained(folder, device="cpu")
        assert isinstance(models.Tokenizer.from_pretrained(folder).stop_tokens, list)


@contextlib.contextmanager
def holding(path, content):
    before = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(before)


@fuzzing
@given(data=st.data())
def test_any_damage_gives_a_model_or_a_refusal(folder, data):
    path = data.draw(st.sampled_from([folder / "config.json"] * 4 + sorted(folder.iterdir())))
    if path.suffix == ".json" and data.draw(st.integers(0, 3)) < 3:
        content = json.dumps(data.draw(with_an_odd_value(json.loads(path.read_bytes())))).encode()
    else:
        content = data.draw(damaged(path.read_bytes()))
    with holding(path, content), contextlib.suppress(ValueError, NotImplementedError, FileNotFoundError):
        load(folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ('"n_layer": 1000000000, "num_hidden_layers": 1000000000', "at most 2,048"),
        ('"vocab_size": 1000000000', "has the shape"),
        ('"vocab_size": 1' + "0" * 30, "at most"),
        ('"x": ' + "[" * 500 + "]" * 500, "nested too deeply"),
        ('"x": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=["layers", "large", "overflowing", "deep", "deeper"],
)
def test_absurd_configs_are_refused(folder, change, reason):
    path = folder / "config.json"
    with (
        holding(path, f"{path.read_text().rstrip()[:-1]}, {change}}}".encode()),
        pytest.raises(ValueError, match=reason),
    ):
        load(folder)


def test_a_byte_order_mark_changes_nothing(folder):
    for path in folder.glob("*.json"):
        with holding(path, codecs.BOM_UTF8 + path.read_bytes()):
            load(folder)


@pytest.mark.parametrize(("content", "reason"), [(b"\n", "is empty"), (b"caf\xe9", "is not UTF-8")])
def test_an_unusable_template_is_named(folder, tmp_path, content, reason):
    shutil.copy(folder / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_bytes(content)
    with pytest.raises(ValueError, match=f"chat_template.jinja {reason}"):
        models.Tokenizer.from_pretrained(tmp_path)
