"""Renders a model's chat template. It is code from a stranger, so it runs in Jinja's sandbox."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from lazygrad.models.files import require

REASONING = ("reasoning_content", "thinking", "reasoning")  # names for one field of a message
_STOP = "LAZYGRAD_STOPS_HERE"


def render(template: str, variables: Mapping[str, Any]) -> str:
    environment, messages = _environment(), list(map(_with_reasoning, variables["messages"]))
    try:
        return _compiled(environment, template).render({**variables, "messages": messages})
    except Exception as error:  # a template can fail in any way
        raise ValueError(f"the chat template failed: {error}") from error


def render_unfinished(template: str, variables: Mapping[str, Any], field: str) -> str:
    """The text up to the end of a field of the last message, which is found by rendering it with a mark there."""
    *earlier, last = variables["messages"]
    last = _with_reasoning(last)
    text, marked = _marked(last.get(field), field)
    fields = [name for name in REASONING if last.get(name) == last[field]] if field in REASONING else [field]
    messages = [*earlier, last | dict.fromkeys(fields, marked)]
    before, mark, after = render(template, {**variables, "messages": messages}).rpartition(_STOP)
    if not mark or text.strip() not in before:
        raise ValueError(f"the last message cannot be continued, since the chat template drops or changes its {field}")
    return before if after.startswith(" ") else before.rstrip()  # the template trims the space after the mark, or not


def _marked(value: Any, field: str) -> tuple[str, Any]:
    """The last text in a field, which may be a list of parts, and the field with a mark after that text."""
    if isinstance(value, str):
        return value, f"{value}{_STOP} "
    parts = list(value) if isinstance(value, list | tuple) else []
    for place, part in reversed(list(enumerate(parts))):
        if isinstance(part, Mapping) and "text" in part:
            text, marked = _marked(part["text"], field)
            parts[place] = {**part, "text": marked}
            return text, parts
    raise ValueError(f"the last message cannot be continued, since its {field} has no text")


def _with_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    """The message with its reasoning under each name that templates look for."""
    thought = next((message[name] for name in REASONING if message.get(name) is not None), None)
    return dict(message) if thought is None else {"thinking": thought, **message, "reasoning_content": thought}


@functools.lru_cache(maxsize=8)
def _compiled(environment: Any, template: str) -> Any:
    return environment.from_string(template)


@functools.cache
def _environment() -> Any:
    """The Jinja sandbox, with the settings and helpers that templates on the hub are written for."""
    sandbox, extensions = (require(f"jinja2.{name}", "A chat template") for name in ("sandbox", "ext"))

    class AnswerMarks(extensions.Extension):  # type: ignore[name-defined]
        """Some templates mark answers with `generation` blocks, which change nothing in the text."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[AnswerMarks, extensions.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    return environment


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter. Jinja's own would sort keys, and escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
