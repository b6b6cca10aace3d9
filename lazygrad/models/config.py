"""Reads the fields of a config.json, and refuses those that ask for mathematics that the models lack."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

MAX_LAYERS, MAX_SIZE = 2048, 1 << 30

# What any architecture may be given, beside null.
_ALLOWED: dict[str, Sequence[Any]] = {
    "quantization_config": [],
    "compression_config": [],
    "add_cross_attention": [False],
    "is_encoder_decoder": [False],
    "is_causal": [True],
    "pruned_heads": [{}],
}


class Fields:
    """Checked access to a JSON object, in which null means the same as an absent field."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.prefix = prefix

    def size(self, name: str, default: int | None = None) -> int:
        value, most = self._get(name, default), MAX_LAYERS if name in ("n_layer", "num_hidden_layers") else MAX_SIZE
        self._expect(name, type(value) is int and value > 0, "a positive integer")
        self._expect(name, value <= most, f"at most {most:,}")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        self._expect(name, type(value) in (int, float) and 0 < value <= sys.float_info.max, "a positive number")
        return float(value)

    def probability(self, name: str, default: float) -> float:
        value = self._get(name, default)
        self._expect(name, type(value) in (int, float) and 0 <= value <= 1, "a number from 0 to 1")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        self._expect(name, type(value) is bool, "true or false")
        return value

    def tokens(self, name: str) -> list[int]:
        """A field that holds one token or several."""
        value = self._get(name, [])
        tokens = list(value) if isinstance(value, list | tuple) else [value]
        are_ids = all(type(token) is int and abs(token) <= MAX_SIZE for token in tokens)
        self._expect(name, are_ids, "a token id or a list of them")
        return tokens

    def section(self, name: str) -> Fields:
        value = self._get(name, {})
        self._expect(name, isinstance(value, Mapping), "an object")
        return Fields(value, f"{self.prefix}{name}.")

    def allow(self, name: str, allowed: Sequence[Any]) -> None:
        if name in self.values and self.values[name] not in allowed:
            choices = f". It may be {' or '.join(map(repr, allowed))}" if allowed else ""
            raise NotImplementedError(f"config: {self.prefix}{name}={self.values[name]!r} is not supported{choices}")

    def refuse_others(self, allowed: Mapping[str, Sequence[Any]]) -> None:
        """`allowed` lists the supported values of an architecture's own fields."""
        for name, values in {**_ALLOWED, **allowed}.items():
            self.allow(name, values)
        self.section("auto_map").allow("AutoModelForCausalLM", [])  # the model brings code of its own

    def check_multiple(self, name: str, value: int, of_name: str, of: int) -> None:
        if value % of:
            raise ValueError(f"config: {name}={value} must be a multiple of {of_name}={of}")

    def _get(self, name: str, default: Any) -> Any:
        if name not in self.values and default is None:
            raise ValueError(f"config: {self.prefix}{name} is missing")
        return self.values.get(name, default)

    def _expect(self, name: str, holds: bool, kind: str) -> None:
        if not holds:
            raise ValueError(f"config: {self.prefix}{name} must be {kind}, not {self.values.get(name)!r:.100}")
