"""Answers a conversation, from text to text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lazygrad.models.base import LanguageModel
from lazygrad.models.generation import stream
from lazygrad.models.tokenizer import Conversation, Tokenizer


def chat(model: LanguageModel, tokenizer: Tokenizer, messages: Conversation, **options: Any) -> Iterator[str]:
    """The model's answer, in pieces of text as they are generated. `options` are those of `generate`."""
    prompt = tokenizer.encode(tokenizer.render_chat(messages, add_generation_prompt=True), add_special_tokens=False)
    if options.get("stop_tokens") is None:
        options["stop_tokens"] = model.stop_tokens + tokenizer.stop_tokens
    tokens = (token for (token,) in stream(model, [prompt], **options) if token is not None)
    return tokenizer.decode_stream(tokens, skip_special_tokens=True)
