"""Answers a conversation, from text to text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lazygrad.models.base import LanguageModel
from lazygrad.models.generation import stream
from lazygrad.models.tokenizer import Conversation, Tokenizer


def chat(
    model: LanguageModel,
    tokenizer: Tokenizer,
    messages: Conversation,
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    continue_final_message: bool | str = False,
    **options: Any,
) -> Iterator[str]:
    """The model's answer, in pieces of text as they are generated. `options` are those of `generate`."""
    text = tokenizer.render_chat(
        messages,
        tools=tools,
        add_generation_prompt=not continue_final_message,
        continue_final_message=continue_final_message,
    )
    prompt = tokenizer.encode(text, add_special_tokens=False)
    if options.get("stop_tokens") is None:
        options["stop_tokens"] = model.stop_tokens + tokenizer.stop_tokens
    tokens = (token for (token,) in stream(model, [prompt], **options) if token is not None)
    return tokenizer.decode_stream(tokens, skip_special_tokens=True)
