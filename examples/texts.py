"""Data for the language examples: plain text, and conversations as JSON Lines or as a JSON array."""

import json
import re
from pathlib import Path

ROLES = ("system", "user", "assistant", "tool")
_SPACE, _SPACE_AND_COMMAS = re.compile(r"\s*"), re.compile(r"[\s,]*")


def read_text(path):
    """The text with plain line ends, and without a byte-order mark or blank lines at its end."""
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8, or the UTF-16 of Windows
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not {error.encoding} text. Save the file as UTF-8") from None
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return re.sub(r"\r\n?", "\n", text).rstrip()


def read_conversations(path):
    """A list of pairs: where a conversation is in the file, and its messages."""
    conversations = [(where, _messages(record, where)) for where, record in _records(read_text(path), path)]
    if not conversations:
        raise ValueError(f"{path} has no conversations")
    return conversations


def _records(text, path):
    """Each JSON value of the text, or each item if it is one array, with the line on which it starts."""
    is_array = text.lstrip().startswith("[")
    gap, end = (_SPACE_AND_COMMAS, text.index("[") + 1) if is_array else (_SPACE, 0)
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (start := gap.match(text, end).end()) < len(text):
        if is_array and text[start] == "]" and start == len(text) - 1:
            return
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: this is not valid JSON ({error})") from None
        yield f"{path}, line {line}", record
    if is_array:
        last = text.count("\n") + 1
        raise ValueError(f"{path}, line {last}: the array is not closed, so the file may be truncated")


def _messages(record, where):
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError(f'{where}: expected {{"messages": [{{"role": ..., "content": ...}}, ...]}}')
    if record.get("tools"):
        raise ValueError(f'{where}: "tools" is not supported. Describe them in a system message')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("content"), str):
            raise ValueError(f'{where}: message {number} needs a "content" that is a string')
        if message.get("role") not in ROLES:
            raise ValueError(f"{where}: message {number} has the role {message.get('role')!r}, not one of {ROLES}")
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise ValueError(f"{where}: there is no message of the assistant to learn from")
    if roles[0] == "assistant":
        raise ValueError(f"{where}: the assistant speaks first. Put a system or a user message before it")
    return messages
