"""Turns text and conversations into token ids, and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lazygrad.models import files, templates

_VOCABULARY, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_SPECIAL = "special_tokens_map.json"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to

Conversation = Sequence[Mapping[str, Any]]


class Tokenizer:
    """A `tokenizers.Tokenizer`, with the special tokens and the chat template of a tokenizer_config.json."""

    def __init__(self, backend: Any, config: Mapping[str, Any] | None = None) -> None:
        backend.no_truncation()  # a file may ask for either, and a prompt must not be changed in silence
        backend.no_padding()
        self._backend, self._config = backend, dict(config or {})
        self.chat_template: str | None = _default_template(self._config.get("chat_template"))

    @classmethod
    def from_pretrained(cls, name_or_folder: files.Location, *, revision: str | None = None) -> Tokenizer:
        """Load the tokenizer of a model in a folder or on the Hugging Face hub."""
        tokenizers = files.require("tokenizers", "A tokenizer")
        folder = files.fetch(name_or_folder, [_VOCABULARY, _CONFIG, _SPECIAL, _TEMPLATE], revision)
        if not (folder / _VOCABULARY).is_file():
            raise FileNotFoundError(f"{name_or_folder} has no {_VOCABULARY}")
        try:
            backend = tokenizers.Tokenizer.from_str((folder / _VOCABULARY).read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{folder / _VOCABULARY} cannot be read: {error}") from None
        tokenizer = cls(backend, files.read_json(folder / _SPECIAL) | files.read_json(folder / _CONFIG))
        if (folder / _TEMPLATE).is_file():
            tokenizer.chat_template = _read_template(folder / _TEMPLATE)
        return tokenizer

    def save_pretrained(self, folder: files.Location) -> None:
        """Write the tokenizer, for `from_pretrained` and for transformers."""
        folder = Path(folder).expanduser()
        config = {"tokenizer_class": "PreTrainedTokenizerFast"} | self._config
        if self.chat_template != _default_template(config.get("chat_template")):
            config["chat_template"] = self.chat_template
        with files.drafting(folder) as draft:
            (draft / _VOCABULARY).write_text(self._backend.to_str(), encoding="utf-8")
            files.write_json(draft / _CONFIG, config)
            if (folder / _TEMPLATE).exists() and self.chat_template:  # in case it is never removed
                (draft / _TEMPLATE).write_text(self.chat_template, encoding="utf-8")
        for name in _TEMPLATE, _SPECIAL:  # those of an earlier tokenizer would override what was written
            (folder / name).unlink(missing_ok=True)

    @property
    def stop_tokens(self) -> list[int]:
        """The id of its `eos_token`, if it has one."""
        token = self._backend.token_to_id(self._special_tokens().get("eos_token", ""))
        return [] if token is None else [token]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Some tokenizers add a token that starts the text. A chat template writes that itself."""
        if not isinstance(text, str):
            raise TypeError(f"encode takes one string, not a {type(text).__name__}")
        text.encode()  # this names a lone surrogate, which the library reports as a wrong type
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return self._backend.decode(list(map(int, ids)), skip_special_tokens=skip_special_tokens)

    def decode_stream(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> Iterator[str]:
        """The text in pieces, each as soon as its characters are whole."""
        # A token's text can depend on the one before it, so the last piece stays in the window.
        window: list[int] = []
        given, known, text = 0, "", ""
        for token in ids:
            window.append(token)
            text = self.decode(window, skip_special_tokens=skip_special_tokens)
            if len(text) > len(known) and not text.endswith(_UNFINISHED):
                yield text[len(known) :]
                window, given = window[given:], len(window) - given
                known = text = self.decode(window, skip_special_tokens=skip_special_tokens)
        if len(text) > len(known):
            yield text[len(known) :]

    def render_chat(self, messages: Conversation, *, add_generation_prompt: bool = False, **variables: Any) -> str:
        """A conversation as the chat template writes it. The template also gets `variables`, such as `tools`."""
        if self.chat_template is None:
            raise ValueError(
                "this model has no chat template, so it only continues text. "
                "Choose one that was tuned for chat, or set the tokenizer's chat_template"
            )
        _check_conversation(messages)
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt, **variables}
        return templates.render(self.chat_template, {"tools": None, "documents": None} | self._special_tokens() | given)

    def _special_tokens(self) -> dict[str, Any]:
        """A file gives each as its text, or as an object with that as its content."""
        tokens = {name: x for name, x in self._config.items() if name.endswith("_token") and isinstance(x, str | dict)}
        return {name: x if isinstance(x, str) else str(x.get("content", "")) for name, x in tokens.items()}


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if not template.strip():
        raise ValueError(f"{path} is empty, so every prompt would be")
    return template


def _default_template(templates: Any) -> str | None:
    """A config has one template, or a list of named ones."""
    if isinstance(templates, list):
        named = (x.get("template") for x in templates if isinstance(x, dict) and x.get("name") == "default")
        templates = next(named, None)
    if not isinstance(templates, str | None):
        raise ValueError(f"{_CONFIG}: chat_template must be a text, not {templates!r:.60}")
    return templates


def _check_conversation(messages: Conversation) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"a conversation is a list of one or more messages, not {messages!r:.60}")
    for number, message in enumerate(messages):
        if not (isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}):
            raise ValueError(f"message {number} must be a dict with a role and a content, not {message!r:.60}")
