"""Turns text and conversations into token ids, and back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lazygrad.models import files, special_tokens, templates

_VOCABULARY, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates"  # a folder, with a file for each
_TOKENIZING = ("tokenize", "return_tensors", "return_dict", "return_assistant_tokens_mask", "padding", "truncation")
_SAYING = {"content", "tool_calls", *templates.REASONING}  # the fields in which a message can say something
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # they lose their spaces, in order
_MAY_BE_SPACED = re.compile(r"( [ 'nvr]*)?\Z")  # the end of a text, as far as it could become one of those

Conversation = Sequence[Mapping[str, Any]]


class Tokenizer:
    """A `tokenizers.Tokenizer`, with the special tokens and the chat template of a tokenizer_config.json."""

    def __init__(self, backend: Any, config: Mapping[str, Any] | None = None) -> None:
        backend.no_truncation()  # a file may ask for either, and a prompt must not be changed in silence
        backend.no_padding()
        self._backend, self._config = backend, dict(config or {})
        special_tokens.add_to(backend, self._config)
        backend.encode_special_tokens = bool(self._config.get("split_special_tokens"))
        self._templates = _by_name(self._config.pop("chat_template", None))

    @property
    def chat_template(self) -> str | None:
        """The default template. Setting it to a text, or to a dict of texts by name, replaces all the templates."""
        return self._templates.get("default")

    @chat_template.setter
    def chat_template(self, template: str | dict[str, str] | None) -> None:
        self._templates = _by_name(template)

    @classmethod
    def from_pretrained(cls, name_or_folder: files.Location, *, revision: str | None = None) -> Tokenizer:
        """Load the tokenizer of a model in a folder or on the Hugging Face hub."""
        tokenizers = files.require("tokenizers", "A tokenizer")
        names = [_VOCABULARY, _CONFIG, _TEMPLATE, f"{_MORE_TEMPLATES}/*.jinja", files.CONFIG]
        folder = files.fetch(name_or_folder, [*names, special_tokens.SPECIAL_MAP, special_tokens.ADDED], revision)
        if not (folder / _VOCABULARY).is_file():
            raise FileNotFoundError(f"{name_or_folder} has no {_VOCABULARY}")
        try:
            backend = tokenizers.Tokenizer.from_str((folder / _VOCABULARY).read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{folder / _VOCABULARY} cannot be read: {error}") from None
        tokenizer = cls(backend, special_tokens.completed(files.read_json(folder / _CONFIG), folder, backend))
        if paths := _template_files(folder):
            tokenizer._templates = {name: _read_template(path) for name, path in paths.items()}
        return tokenizer

    def save_pretrained(self, folder: files.Location) -> None:
        """Write the tokenizer, for `from_pretrained` and for transformers."""
        folder = Path(folder).expanduser()
        config = {"tokenizer_class": "PreTrainedTokenizerFast"} | self._config
        if self._templates:
            named = [{"name": name, "template": text} for name, text in self._templates.items()]
            config["chat_template"] = self.chat_template if list(self._templates) == ["default"] else named
        with files.drafting(folder) as draft:
            (draft / _VOCABULARY).write_text(self._backend.to_str(), encoding="utf-8")
            files.write_json(draft / _CONFIG, config)
            if (folder / _TEMPLATE).exists() and self.chat_template:  # in case it is never removed
                (draft / _TEMPLATE).write_text(self.chat_template, encoding="utf-8")
        older = folder / special_tokens.SPECIAL_MAP, folder / special_tokens.ADDED
        for path in *_template_files(folder).values(), *older:  # an earlier tokenizer's would override what was written
            path.unlink(missing_ok=True)

    @property
    def stop_tokens(self) -> list[int]:
        """The id of its `eos_token`, if it has one."""
        token = self._backend.token_to_id(special_tokens.by_role(self._config).get("eos_token", ""))
        return [] if token is None else [token]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text. One from a chat template has its start token, and needs `add_special_tokens=False`."""
        if not isinstance(text, str):
            raise TypeError(f"encode takes one string, not a {type(text).__name__}")
        text.encode()  # this names a lone surrogate, which the library reports as a wrong type
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        text = self._backend.decode(list(map(int, ids)), skip_special_tokens=skip_special_tokens)
        return _cleaned(text) if self._cleans_spaces else text

    def decode_stream(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> Iterator[str]:
        """The text in pieces, each as soon as its characters are whole."""
        pieces = self._pieces(ids, skip_special_tokens)
        return _cleaned_pieces(pieces) if self._cleans_spaces else pieces

    @property
    def _cleans_spaces(self) -> bool:
        """Whether to drop spaces before punctuation. As in transformers, BPE also needs a second setting for that."""
        is_forced = self._config.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
        is_wanted = self._config.get("clean_up_tokenization_spaces")
        return bool(is_wanted and (is_forced or type(self._backend.model).__name__ != "BPE"))

    def _pieces(self, ids: Iterable[int], skip_special_tokens: bool) -> Iterator[str]:
        # A token's text can depend on the one before it, so the last piece stays in the window.
        window: list[int] = []
        given, known, text = 0, "", ""
        for token in ids:
            window.append(int(token))
            text = self._backend.decode(window, skip_special_tokens=skip_special_tokens)
            if len(text) > len(known) and not text.endswith(_UNFINISHED):
                yield text[len(known) :]
                window, given = window[given:], len(window) - given
                known = text = self._backend.decode(window, skip_special_tokens=skip_special_tokens)
        if len(text) > len(known):
            yield text[len(known) :]

    def render_chat(
        self,
        messages: Conversation,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> str:
        """A conversation as the chat template writes it. The template also gets `tools` and `variables`.

        `continue_final_message` ends the text inside the last message: in its content, or in the field that it names.
        `chat_template` is a template, or the name of one of the tokenizer's. With `tools`, that is "tool_use".
        """
        template = self._choose_template(chat_template, tools is not None)
        _check_conversation(messages)
        if asked := [name for name in _TOKENIZING if variables.get(name)]:
            raise TypeError(f"render_chat gives text, so it takes no {asked[0]}. Pass its result to encode")
        if not all(isinstance(tool, Mapping) for tool in tools or ()):
            raise TypeError("each of the tools must be a dict with a JSON schema. Functions are not converted")
        if continue_final_message and add_generation_prompt:
            raise ValueError(
                "continue_final_message stays in the last message, and add_generation_prompt starts a new one"
            )
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt, **variables}
        given = {"documents": None} | special_tokens.by_role(self._config) | given
        if not continue_final_message:
            return templates.render(template, given)
        field = continue_final_message if isinstance(continue_final_message, str) else "content"
        return templates.render_unfinished(template, given, field)

    def _choose_template(self, wanted: str | None, has_tools: bool) -> str:
        if wanted is not None:
            return self._templates.get(wanted, wanted)
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name in self._templates:
            return self._templates[name]
        if self._templates:
            raise ValueError(
                f"this model has no default chat template. Pass one of {list(self._templates)} as chat_template"
            )
        raise ValueError(
            "this model has no chat template, so it only continues text. "
            "Choose one that was tuned for chat, or set the tokenizer's chat_template"
        )


def _cleaned(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def _cleaned_pieces(pieces: Iterable[str]) -> Iterator[str]:
    waiting = ""
    for piece in pieces:
        waiting += piece
        if settled := next(_MAY_BE_SPACED.finditer(waiting)).start():
            yield _cleaned(waiting[:settled])
            waiting = waiting[settled:]
    if waiting:
        yield _cleaned(waiting)


def _template_files(folder: Path) -> dict[str, Path]:
    paths = {"default": folder / _TEMPLATE}
    if not (folder / _MORE_TEMPLATES).is_symlink():  # saving removes these files, which must not be another folder's
        paths |= {path.stem: path for path in sorted(folder.glob(f"{_MORE_TEMPLATES}/*.jinja"))}
    return {name: path for name, path in paths.items() if path.is_file()}


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if not template.strip():
        raise ValueError(f"{path} is empty, so every prompt would be")
    return template


def _by_name(given: Any) -> dict[str, str]:
    """The chat templates by name. A config has one template, or a list of named ones."""
    if isinstance(given, list) and all(isinstance(x, dict) for x in given):
        given = {str(x.get("name")): x.get("template") for x in given}
    named = {} if given is None else given if isinstance(given, dict) else {"default": given}
    for template in named.values():
        if not isinstance(template, str):
            raise ValueError(f"{_CONFIG}: chat_template must be a text, not {template!r:.60}")
    return dict(named)


def _check_conversation(messages: Conversation) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"a conversation is a list of one or more messages, not {messages!r:.60}")
    for number, message in enumerate(messages):
        if not (isinstance(message, Mapping) and "role" in message and message.keys() & _SAYING):
            raise ValueError(f"message {number} must be a dict with a role and a content, not {message!r:.60}")
