"""Continues prompts, one token at a time."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import Tensor
from lazygrad.core import deferred_checks
from lazygrad.graph.index import round_up
from lazygrad.models.attention import Cache
from lazygrad.models.base import LanguageModel
from lazygrad.models.sampling import Sampler
from lazygrad.ops.random.defaults import generator_of, rewinder

_BURST = 8  # steps that a GPU is given at a time. It idles from a read until Python has launched the next.
_FINISHED = -1  # stands for the token of a row that has stopped

Prompts = Iterable[Sequence[int]] | Tensor
_Rewind = Callable[[], None]


class _State(NamedTuple):
    """What lives on the device from step to step."""

    cache: Cache
    left_padding: Tensor | None
    start: Tensor  # the column of `latest`
    latest: Tensor
    finished: Tensor
    is_stop: Tensor  # for each token of the vocabulary
    sampler: Sampler


def generate(
    model: LanguageModel,
    prompts: Prompts,
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Iterable[int] | None = None,
) -> list[list[int]]:
    """The new tokens for each prompt, up to but without its first stop token. A temperature of 0 is greedy."""
    rows = _checked_prompts(prompts, model)
    sampler = Sampler.of(temperature, top_k, top_p, model.device)
    steps = list(_steps(model, rows, _room(model, rows, max_new_tokens), sampler, _stops(model, stop_tokens)))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(rows))]


def stream(
    model: LanguageModel,
    prompts: Prompts,
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Iterable[int] | None = None,
) -> Iterator[list[int | None]]:
    """As `generate`, step by step: each item has the next token of every prompt, or None where it has stopped."""
    rows = _checked_prompts(prompts, model)
    sampler = Sampler.of(temperature, top_k, top_p, model.device)
    return _steps(model, rows, _room(model, rows, max_new_tokens), sampler, _stops(model, stop_tokens))


def _token_ids(tokens: Any, what: str) -> list[int]:
    try:
        return [operator.index(token) for token in (tokens.tolist() if isinstance(tokens, Tensor) else tokens)]
    except TypeError:
        raise TypeError(f"{what} must be a list of token ids, not {tokens!r:.60}") from None


def _checked_prompts(prompts: Prompts, model: LanguageModel) -> list[list[int]]:
    rows = [_token_ids(prompt, "prompts is a batch, so each of its items") for prompt in prompts]
    if not rows:
        raise ValueError("there are no prompts")
    for number, row in enumerate(rows):
        if not row:
            raise ValueError(f"prompt {number} is empty")
        if len(row) >= model.context_length:
            raise ValueError(
                f"prompt {number} has {len(row)} tokens, which leaves no room in the model's context of "
                f"{model.context_length}"
            )
        if outside := [token for token in row if not 0 <= token < model.vocab_size]:
            raise ValueError(f"prompt {number} has the token {outside[0]}, outside a vocabulary of {model.vocab_size}")
    return rows


def _room(model: LanguageModel, rows: list[list[int]], max_new_tokens: int) -> int:
    if not isinstance(max_new_tokens, numbers.Integral) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be 0 or a positive integer, not {max_new_tokens!r}")
    return min(int(max_new_tokens), model.context_length - max(map(len, rows)))


def _stops(model: LanguageModel, stop_tokens: Iterable[int] | None) -> np.ndarray:
    stops = _token_ids(model.stop_tokens if stop_tokens is None else stop_tokens, "stop_tokens")
    return np.isin(np.arange(model.vocab_size), stops)


def _steps(
    model: LanguageModel, rows: list[list[int]], count: int, sampler: Sampler, is_stop: np.ndarray
) -> Iterator[list[int | None]]:
    if not count:
        return
    step = model._jitted.setdefault(_decode, torch.jit(_decode))
    state, chosen = _prefill(model, rows, count, sampler, is_stop)
    burst, size = _read([chosen], []), 1 if model.device.type == "cpu" else _BURST
    while True:
        yield from filter(None, burst)
        count -= len(burst)
        if not (count and burst[-1]):
            return
        burst = _read(*_launch(lambda: step(model, state), min(size, count), sampler))


@torch.no_grad()
def _launch(step: Callable[[], Tensor], count: int, sampler: Sampler) -> tuple[list[Tensor], list[_Rewind]]:
    """Launch `count` steps. Return their tokens and, when sampling, a way to rewind the generator to each."""
    chosen, rewinds = [], []
    for _ in range(count):
        chosen.append(step())
        rewinds += [] if sampler.temperature is None else [rewinder([generator_of(chosen[-1]._spec.device)])]
    return chosen, rewinds


def _read(chosen: list[Tensor], rewinds: list[_Rewind]) -> list[list[int | None]]:
    """Read the steps' tokens. Once all rows have stopped, an empty step ends the list and the generator is rewound."""
    steps: list[list[int | None]] = []
    for tokens in (x.tolist() for x in chosen):
        if set(tokens) == {_FINISHED}:
            if rewinds:
                rewinds[len(steps)]()
            return [*steps, []]
        steps.append([None if token == _FINISHED else token for token in tokens])
    return steps


def _capacity(length: int) -> int:
    """A cache length, rounded up to one of four sizes for each doubling.

    That is few enough to share traces, and enough for the plan cache to see the size change.
    """
    unit = 1 << max(length.bit_length() - 3, 3)
    return round_up(length, unit)


@torch.no_grad()
def _prefill(
    model: LanguageModel, rows: list[list[int]], count: int, sampler: Sampler, is_stop: np.ndarray
) -> tuple[_State, Tensor]:
    width = max(map(len, rows))
    padding = [width - len(row) for row in rows]
    with model.device:
        ids = torch.tensor([[0] * pad + row for pad, row in zip(padding, rows, strict=True)])
        state = _State(
            cache=model.new_cache(len(rows), width),
            left_padding=torch.tensor(padding) if any(padding) else None,
            start=torch.tensor(width),
            latest=torch.tensor([[0]] * len(rows)),
            finished=torch.tensor([False] * len(rows)),
            is_stop=torch.tensor(is_stop),
            sampler=sampler,
        )
    chosen = _choose(model(ids, left_padding=state.left_padding, cache=state.cache, last_only=True), state)
    torch.realize(chosen, state.latest, state.finished, *(x for layer in state.cache for x in layer))
    # The cache grows apart from the prompt's plan, whose many kernels then depend on one length and not on two.
    room = min(_capacity(width + count), model.context_length) - width
    for layer, pair in enumerate(state.cache):
        keys, values = (F.pad(x, (0, 0, 0, room)).realize() for x in pair)
        state.cache[layer] = keys, values
    return state, chosen


def _decode(model: LanguageModel, state: _State) -> Tensor:
    with deferred_checks.trusting():  # the tokens are the model's own choices, and the cache has room for every step
        logits = model(state.latest, left_padding=state.left_padding, cache=state.cache, start=state.start)
    state.start.add_(1)
    return _choose(logits, state)


def _choose(logits: Tensor, state: _State) -> Tensor:
    tokens = state.latest.copy_(state.sampler(logits[:, -1]))[:, 0]
    state.finished.logical_or_(state.is_stop[tokens])
    return tokens.masked_fill(state.finished, _FINISHED)
