"""Text, streaming and chat templates."""

import pytest
import tokenizers
import transformers
from language import GPT2, SMOLLM, downloaded, edit_json

from lazygrad.models import Tokenizer

TEXT = "Grüße aus 東京 👩‍🔬,  2 spaces\r\nand 1234."
MESSAGES = [
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": "<b>Yes</b>"},
    {"role": "user", "content": "{{ 1 + 1 }}"},
]
WITH_HELPERS = """{{ bos_token }}{{ strftime_now('%%') }}
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
{% endfor %}
{{ tools is none }} {{ mood }}{{ eos_token }}
"""


def with_word_marks():
    """As in Llama 2: a mark stands for the space before a word, and rare characters are spelled in bytes."""
    pieces = ["<s>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces], 0, byte_fallback=True))
    backend.add_special_tokens(["<s>"])
    backend.pre_tokenizer, steps = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(3)
    return Tokenizer(backend, {"eos_token": {"content": "<s>"}})


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoTokenizer.from_pretrained(downloaded(SMOLLM))


def test_tokens_and_chats_are_those_of_transformers(theirs):
    ours = Tokenizer.from_pretrained(SMOLLM)
    assert ours.encode("Grüße 👩‍🔬, 1234.") == theirs.encode("Grüße 👩‍🔬, 1234.")
    assert ours.stop_tokens == [theirs.eos_token_id]
    for template in theirs.chat_template, WITH_HELPERS:
        for options in {}, {"add_generation_prompt": True, "mood": "calm"}:
            want = theirs.apply_chat_template(MESSAGES, tokenize=False, chat_template=template, **options)
            assert ours.render_chat(MESSAGES, **options) == want
        ours.chat_template = WITH_HELPERS


def test_a_tokenizer_goes_from_transformers_and_back(theirs, tmp_path):
    theirs.save_pretrained(tmp_path)
    assert (tmp_path / "chat_template.jinja").exists()
    ours = Tokenizer.from_pretrained(tmp_path)
    assert ours.render_chat(MESSAGES) == theirs.apply_chat_template(MESSAGES, tokenize=False)
    ours.chat_template = "{{ messages[0].content }}{{ eos_token }}"
    ours.save_pretrained(tmp_path)
    back = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert back.apply_chat_template(MESSAGES, return_dict=False) == theirs.encode(TEXT + theirs.eos_token)


def test_the_default_of_several_templates_is_used(tmp_path):
    with_word_marks().save_pretrained(tmp_path)
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ eos_token }}"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert Tokenizer.from_pretrained(tmp_path).render_chat(MESSAGES) == "<s>"


@pytest.mark.parametrize("make", [with_word_marks, lambda: Tokenizer.from_pretrained(downloaded(GPT2))])
def test_streamed_text_has_whole_characters(make):
    tokenizer, text = make(), f"ab a  a {TEXT} a"
    ids = tokenizer.encode(text)
    pieces = list(tokenizer.decode_stream(ids, skip_special_tokens=True))
    assert "".join(pieces) == text and len(pieces) > 10
    assert "�" in "".join(tokenizer.decode([token]) for token in ids)
    cut = tokenizer.encode("a 🔬", add_special_tokens=False)[:-1]
    assert "".join(tokenizer.decode_stream(cut)) == tokenizer.decode(cut) != "a "


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, MESSAGES, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", MESSAGES, "template failed: roles must alternate"),
        ("{% for %}", MESSAGES, "template failed"),
        ("{{ messages.__class__.__name__ }}", MESSAGES, "unsafe"),
        ("{{ messages.clear() }}", MESSAGES, "unsafe"),
        ("", "Hello", "a conversation is a list"),
        ("", [{"role": "user", "text": "Hello"}], "message 0 must be a dict with a role and a content"),
    ],
)
def test_what_cannot_be_rendered_is_explained(template, messages, message):
    tokenizer = with_word_marks()
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=message):
        tokenizer.render_chat(messages)


def test_a_missing_or_damaged_vocabulary_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no tokenizer.json"):
        Tokenizer.from_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match="tokenizer.json cannot be read"):
        Tokenizer.from_pretrained(tmp_path)
