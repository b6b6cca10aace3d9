"""Reading and writing a model's folder, sound or damaged."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from language import edit_json, reference
from oracle import assert_same

import lazygrad
from lazygrad import models

TABLE, NORM = "model.embed_tokens.weight", "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    reference("qwen2").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def rewrite(folder, change):
    """Returns the weights as they were."""
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    changed = {name: x.clone() for name, x in change(weights).items() if x is not None}
    safetensors.torch.save_file(changed, folder / "model.safetensors")
    return dict(sorted(weights.items()))


def weights_of(folder, **options):
    return dict(sorted(models.from_pretrained(folder, **options).state_dict().items()))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {name.removeprefix("model."): x for name, x in weights.items()},
        lambda weights: weights | {"lm_head.weight": weights[TABLE]},
        lambda weights: weights | {"lm_head.weight": weights[TABLE], TABLE: None},
        lambda weights: weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
    ],
)
def test_other_layouts_of_a_file_give_the_same_weights(folder, change):
    weights = rewrite(folder, change)
    assert_same(weights_of(folder), weights, 0, 0)


def test_the_dtype_is_the_stored_one_unless_another_is_asked_for(folder, device):
    weights = rewrite(folder, lambda weights: {name: x.bfloat16() for name, x in weights.items()})
    compiled = lazygrad.stats().kernels_compiled
    assert_same(weights_of(folder, device=device)[NORM], weights[NORM].bfloat16(), 0, 0)
    model = models.from_pretrained(str(folder), dtype=lazygrad.float32, device=device)
    assert (model.dtype, model.device.type, model.training) == (lazygrad.float32, device, False)
    assert_same(model.get_parameter(NORM), weights[NORM].bfloat16().float(), 0, 0)
    assert lazygrad.stats().kernels_compiled == compiled  # no random weights were made first
    with pytest.raises(TypeError, match="floating-point dtype of lazygrad"):
        models.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({NORM: None}, ValueError, f"lacks weights that its config needs: {NORM}"),
        ({NORM: torch.ones(31)}, ValueError, f"{NORM} has the shape (31,), but the config needs (32,)"),
        ({"model.norm.bias": torch.ones(32)}, ValueError, "has no place for: model.norm.bias"),
        ({"lm_head.weight": torch.ones(320, 32)}, ValueError, "tie_word_embeddings is true, but lm_head.weight"),
        ({NORM: torch.ones(32, dtype=torch.int8)}, NotImplementedError, f"{NORM} is stored as I8"),
    ],
)
def test_weights_that_do_not_fit_are_named(folder, change, error, message):
    rewrite(folder, lambda weights: weights | change)
    with pytest.raises(error, match=re.escape(message)):
        models.from_pretrained(folder)


def test_damaged_and_missing_files_are_named(folder):
    def refused(error, message, source=folder):
        with pytest.raises(error, match=message):
            models.from_pretrained(source)

    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    refused(ValueError, "model.safetensors is damaged")
    refused(NotADirectoryError, "is a file", weights)
    weights.rename(folder / "pytorch_model.bin")
    refused(FileNotFoundError, "safetensors only")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part-1.safetensors"}}')
    refused(FileNotFoundError, "has no part-1.safetensors")
    (folder / "config.json").write_text("{")
    refused(ValueError, "config.json is not valid JSON")
    refused(FileNotFoundError, "has no config.json", folder.parent)
    refused(FileNotFoundError, "there is no folder", str(folder / "nowhere"))


def test_an_index_reaches_nothing_outside_its_folder(folder):
    model = models.from_pretrained(folder)
    outside = (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text("{}")
    for name in "../outside.safetensors", str(outside):
        edit_json(folder / "model.safetensors.index.json", weight_map={NORM: name})
        with pytest.raises(ValueError, match="not a safetensors file in the same folder"):
            models.from_pretrained(folder)
    model.save_pretrained(folder)
    assert outside.exists()


def test_saving_replaces_shards_and_keeps_other_files(tmp_path):
    reference("llama").save_pretrained(tmp_path, max_shard_size="30KB")
    (tmp_path / "notes.txt").write_text("mine")
    edit_json(tmp_path / "generation_config.json", eos_token_id=[5, 6], do_sample=True, top_k=7)
    model = models.from_pretrained(tmp_path, dtype=lazygrad.bfloat16)
    assert model.stop_tokens == [5, 6]
    model.stop_tokens.append(9)
    model.save_pretrained(tmp_path)
    assert set(contents(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert theirs.dtype == torch.bfloat16
    assert (theirs.generation_config.eos_token_id, theirs.generation_config.top_k) == ([5, 6, 9], 7)


def test_a_failed_save_changes_nothing(folder, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    before, model = contents(folder), models.from_pretrained(folder, dtype=lazygrad.float16)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space left"):
        model.save_pretrained(folder)
    assert contents(folder) == before


def test_the_extra_is_imported_on_use(folder, monkeypatch):
    program = "import sys, lazygrad.models; print({'huggingface_hub', 'tokenizers', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2]).strip() == b"set()"
    for name in "huggingface_hub", "tokenizers":
        monkeypatch.setitem(sys.modules, name, None)
    assert models.from_pretrained(folder).vocab_size == 320
    with pytest.raises(ImportError, match=r"needs huggingface_hub.*llm extra: pip install"):
        models.from_pretrained("openai-community/gpt2")
    with pytest.raises(ImportError, match=r"needs tokenizers.*llm extra: pip install"):
        models.Tokenizer.from_pretrained(folder)
