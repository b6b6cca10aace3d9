"""Text, streaming and chat templates."""

import json
import random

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


def both(folder, **config):
    """Ours and that of transformers, for a small tokenizer with these changes to its config."""
    with_word_marks().save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", **{"eos_token": "<s>"} | config)
    return load_both(folder)


def load_both(folder):
    return Tokenizer.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_chat(ours, theirs, messages=MESSAGES, **options):
    assert ours.render_chat(messages, **options) == theirs.apply_chat_template(messages, tokenize=False, **options)


def test_one_of_several_templates_is_chosen_wherever_they_are_kept(tmp_path):
    named = {"tool_use": "{{ tools | tojson }}", "default": "{{ eos_token }}", "rag": "{{ documents[0].text }}"}
    listed = both(tmp_path, chat_template=[{"name": name, "template": text} for name, text in named.items()])
    listed[1].save_pretrained(tmp_path / "files")
    assert (tmp_path / "files/additional_chat_templates/rag.jinja").exists()
    in_files = load_both(tmp_path / "files")
    in_files[0].save_pretrained(tmp_path / "files")
    choices = [{}, {"tools": []}, {"tools": [{"name": "add"}]}, {"chat_template": "{{ 1 }}"}]
    for pair in listed, in_files, load_both(tmp_path / "files"):
        for options in *choices, {"chat_template": "rag", "documents": [{"text": "bees"}]}:
            assert_same_chat(*pair, **options)
    listed[0].chat_template = "mine"
    assert listed[0].render_chat(MESSAGES, tools=[]) == "mine"


@pytest.mark.parametrize("shown", ["m.content", "m.content | trim", "m.content[0].text"])
def test_the_final_message_can_be_continued(tmp_path, shown):
    template = "{% for m in messages %}[{{ m.thinking }}]{{ " + shown + " }}{{ eos_token }} {% endfor %}"
    pair = both(tmp_path, chat_template=template)
    for text in "It is", "It is ", "", "s":
        content = [{"text": text}, {"type": "image"}] if "text" in shown else text
        messages = [{"role": "assistant", "content": content, "reasoning_content": "Hm "}] * 2
        for option in False, True, "reasoning_content":
            assert_same_chat(*pair, messages, continue_final_message=option)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, ValueError, "starts a new one"),
        ({"continue_final_message": True, "chat_template": "nothing"}, ValueError, "drops or changes its content"),
        ({"continue_final_message": "thinking"}, ValueError, "thinking has no text"),
        ({"tools": [len]}, TypeError, "JSON schema"),
        ({"tokenize": True}, TypeError, "takes no tokenize"),
    ],
)
def test_options_that_cannot_be_followed_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        with_word_marks().render_chat(MESSAGES, **{"chat_template": "{{ messages }}"} | options)


@pytest.mark.parametrize(
    "config, older_files",
    [
        (
            {
                "added_tokens_decoder": {
                    "261": {"content": "<y>", "lstrip": True},
                    "260": {"content": "<x>", "special": True},
                }
            },
            {},
        ),
        ({"added_tokens_decoder": {"0": {"content": "<s>", "special": True, "lstrip": True}}}, {}),
        ({"added_tokens_decoder": {"260": {"content": "<x>", "special": False}}, "eos_token": "<x>"}, {}),
        ({"pad_token": "<x>", "bos_token": "<y>", "image_token": "b"}, {}),
        ({"additional_special_tokens": ["<y>", "<x>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<y>"}}, {}),
        ({"split_special_tokens": True}, {}),
        ({}, {"added_tokens.json": {"<y>": 261, "<x>": 260}, "special_tokens_map.json": {"eos_token": "<y>"}}),
    ],
)
def test_tokens_that_only_the_other_files_list_are_added(tmp_path, config, older_files):
    both(tmp_path, chat_template="{{ bos_token }},{{ eos_token }},{{ image_token }}", **config)
    for name, content in older_files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (ours, theirs), text = load_both(tmp_path), "a<x> ab  <y> a <s>"
    ours.save_pretrained(tmp_path)
    for tokenizer in ours, Tokenizer.from_pretrained(tmp_path):
        ids = tokenizer.encode(text)
        assert ids == theirs.encode(text) and tokenizer.stop_tokens == [theirs.eos_token_id]
        assert tokenizer.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
        assert_same_chat(tokenizer, theirs)


def test_a_tokenizers_class_supplies_the_tokens_that_its_files_leave_out():
    assert_same_chat(*load_both(downloaded(GPT2)), chat_template="{{ bos_token }} {{ eos_token }}")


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


@pytest.mark.parametrize("is_bpe", [False, True])
@pytest.mark.parametrize("cleans", [False, True])
def test_spaces_are_cleaned_up_as_in_transformers(tmp_path, is_bpe, cleans):
    words = {word: n for n, word in enumerate(["<s>", "do", "n", "'", "t", "n't", ".", ",", "'s", "'ve", "re", "run"])}
    model = tokenizers.models.BPE(words, []) if is_bpe else tokenizers.models.WordLevel(words, "<s>")
    Tokenizer(tokenizers.Tokenizer(model), {"clean_up_tokenization_spaces": cleans}).save_pretrained(tmp_path)
    (ours, theirs), choose = load_both(tmp_path), random.Random(0)
    for _ in range(200):
        ids = choose.choices(range(len(words)), k=7)
        assert ours.decode(ids) == "".join(ours.decode_stream(ids)) == theirs.decode(ids)
