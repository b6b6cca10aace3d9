"""The tokens that a tokenizer's other files add to its tokenizer.json, read as transformers reads them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lazygrad.models import files

SPECIAL_MAP, ADDED = "special_tokens_map.json", "added_tokens.json"  # both from before `added_tokens_decoder`
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END = "<|endoftext|>"
# What a tokenizer class of transformers assumes for the roles that its files leave out, by the start of its name.
_DEFAULTS = {
    "gpt2": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "qwen": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
}


def completed(config: dict[str, Any], folder: Path, backend: Any) -> dict[str, Any]:
    """A tokenizer_config.json, with what the older files and the tokenizer's class add to it."""
    older = files.read_json(folder / SPECIAL_MAP)
    config = older | config if "added_tokens_decoder" in config else config | older
    if "added_tokens_decoder" not in config and (added := files.read_json(folder / ADDED)):
        special = set(map(_text, [*_named(config).values(), *_extra(config)]))
        new = {str(number): text for text, number in added.items() if backend.token_to_id(text) is None}
        config["added_tokens_decoder"] = {n: {"content": text, "special": text in special} for n, text in new.items()}
    kind = str(config.get("tokenizer_class") or files.read_json(folder / files.CONFIG).get("model_type")).lower()
    defaults = next((tokens for name, tokens in _DEFAULTS.items() if kind.startswith(name)), {})
    return {role: text for role, text in defaults.items() if backend.token_to_id(text) is not None} | config


def by_role(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of each token that has a name, such as `eos_token`."""
    return {role: _text(token) for role, token in _named(config).items()}


def add_to(backend: Any, config: Mapping[str, Any]) -> None:
    """Add the config's tokens to the tokenizer. Their order matters, since each new one gets the next id."""
    listed = config.get("added_tokens_decoder") or {}
    if not (isinstance(listed, dict) and all(str(n).isdecimal() and isinstance(x, dict) for n, x in listed.items())):
        raise ValueError(f"added_tokens_decoder must map ids to tokens, not be {listed!r:.60}")
    present = {x.content: repr(x) for x in backend.get_added_tokens_decoder().values()}
    tokens = [_added_token(listed[number]) for number in sorted(listed, key=int)]
    tokens = [x for x in tokens if present.get(x.content) != repr(x)]
    named = by_role(config).values()
    for token in tokens:
        token.special |= token.content in named
    known = {*present, *(x.content for x in tokens)}
    tokens += [
        _added_token(x, special=True) for x in [*_named(config).values(), *_extra(config)] if _text(x) not in known
    ]
    backend.add_tokens([x for x in tokens if x.content])


def _named(config: Mapping[str, Any]) -> dict[str, Any]:
    own = config.get("extra_special_tokens")
    tokens = {name: config.get(name) for name in (*_ROLES, *config) if name.endswith("_token")}
    return {
        name: x for name, x in (tokens | (own if isinstance(own, dict) else {})).items() if isinstance(x, str | dict)
    }


def _extra(config: Mapping[str, Any]) -> list[Any]:
    tokens = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    return tokens if isinstance(tokens, list) else []


def _text(token: Any) -> str:
    """A token's text. A file gives it as a string, or as an object with a `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise ValueError(f"a token must be a text, or an object with a text as its content, not {token!r:.60}")
    text.encode()  # this names a lone surrogate, which the library reports as a wrong type
    return text


def _added_token(token: Any, **fixed: bool) -> Any:
    flags = {name: bool(token[name]) for name in _FLAGS if name in token} if isinstance(token, dict) else {}
    return files.require("tokenizers", "A tokenizer").AddedToken(_text(token), **flags | fixed)
