"""Renders a model's chat template. It is code from a stranger, so it runs in Jinja's sandbox."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from lazygrad.models.files import require


def render(template: str, variables: Mapping[str, Any]) -> str:
    environment = _environment()
    try:
        return _compiled(environment, template).render(variables)
    except Exception as error:  # a template can fail in any way
        raise ValueError(f"the chat template failed: {error}") from error


@functools.lru_cache(maxsize=8)
def _compiled(environment: Any, template: str) -> Any:
    return environment.from_string(template)


@functools.cache
def _environment() -> Any:
    """With the settings and helpers that templates on the hub are written for."""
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
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
