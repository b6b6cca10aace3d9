"""Continues prompts, one token at a time."""

from __future__ import annotations

import contextlib
import numbers
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import Generator, Tensor
from lazygrad.core import deferred_checks
from lazygrad.core.downloads import read_later
from lazygrad.engine.overlap import runs_beside_host
from lazygrad.graph.index import power_of_two, round_up
from lazygrad.models.attention import Cache
from lazygrad.models.base import LanguageModel
from lazygrad.models.sampling import Sampler
from lazygrad.ops.random.defaults import generator_of, rewinder

_BURST = 4  # steps whose tokens are read from a GPU at a time. It works on the next burst meanwhile.
# Python takes longer to record a short prompt than a GPU takes to run it. So that is traced, and filled up to a power
# of two, which leaves few traces. These are the least length, and the most tokens of a batch.
_MIN_TRACED, _MAX_TRACED = 16, 512
_GROWN_AT_ONCE = 8  # layers of the cache, which are in memory twice meanwhile
_FINISHED = -1  # stands for the token of a row that has stopped

Prompts = Iterable[Sequence[int]] | Tensor
_Rewind = Callable[[], None]


class _State(NamedTuple):
    """What lives on the device from step to step."""

    cache: Cache
    left_padding: Tensor | None
    start: Tensor  # the column of `latest`
    latest: Tensor
    chosen: Tensor  # the last tokens, as [_BURST, batch]. Those of a column are at its remainder.
    finished: Tensor
    is_stop: Tensor  # for each token of the vocabulary
    sampler: Sampler


class _Burst(NamedTuple):
    """Steps that have been launched."""

    columns: range  # of their tokens
    chosen: Callable[[], np.ndarray]  # waits for them
    rewinds: list[_Rewind]  # when sampling, a way to take the generator back to the end of each

    def steps(self) -> list[list[int | None]]:
        """Their tokens. Once all rows have stopped, an empty step ends the list and the generator is rewound."""
        chosen, steps = self.chosen().tolist(), list[list[int | None]]()
        for tokens in (chosen[column % _BURST] for column in self.columns):
            if set(tokens) == {_FINISHED}:
                if self.rewinds:
                    self.rewinds[len(steps)]()
                return [*steps, []]
            steps.append([None if token == _FINISHED else token for token in tokens])
        return steps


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
    is_stop = np.zeros(model.vocab_size, bool)
    is_stop[[token for token in stops if 0 <= token < model.vocab_size]] = True
    return is_stop


def _steps(
    model: LanguageModel, rows: list[list[int]], count: int, sampler: Sampler, is_stop: np.ndarray
) -> Iterator[list[int | None]]:
    if not count:
        return
    state = _prefill(model, rows, count, sampler, is_stop)
    size, ahead = (1, 0) if model.device.type == "cpu" else (_BURST, 1)
    generator = None if sampler.temperature is None else generator_of(state.latest._spec.device)
    column = max(map(len, rows))
    bursts, end = deque([_Burst(range(column, column + 1), read_later(state.chosen), [])]), column + count
    column += 1
    while bursts:
        steps, before = _read_oldest(bursts), generator and generator._save()
        yield from filter(None, steps)
        if not steps[-1]:
            return
        if generator and generator._save() != before:  # the caller's own draws must not be taken back
            for burst in bursts:
                burst.rewinds[:] = [rewinder([generator])] * len(burst.columns)
        while column < end and len(bursts) <= ahead:
            bursts.append(_launch(model, state, range(column, min(column + size, end)), generator))
            column += size


def _read_oldest(bursts: deque[_Burst]) -> list[list[int | None]]:
    try:
        return bursts.popleft().steps()
    except RuntimeError:
        for burst in bursts:  # they fail alike, and unread errors are raised at exit
            with contextlib.suppress(RuntimeError):
                burst.chosen()
        raise


@torch.no_grad()
def _launch(model: LanguageModel, state: _State, columns: range, generator: Generator | None) -> _Burst:
    step, rewinds = _jitted(model, _decode), []
    for _ in columns:
        step(model, state)
        rewinds += [rewinder([generator])] if generator else []
    return _Burst(columns, read_later(state.chosen), rewinds)


def _jitted(model: LanguageModel, function: Callable[..., Any]) -> Callable[..., Any]:
    return model._jitted.get(function) or model._jitted.setdefault(function, torch.jit(function))


def _capacity(length: int) -> int:
    """A cache length, rounded up to one of four sizes for each doubling.

    That is few enough to share traces, and enough for the plan cache to see the size change.
    """
    unit = 1 << max(length.bit_length() - 3, 3)
    return round_up(length, unit)


@torch.no_grad()
def _prefill(model: LanguageModel, rows: list[list[int]], count: int, sampler: Sampler, is_stop: np.ndarray) -> _State:
    """The state after the prompts, with their first tokens chosen."""
    width = max(map(len, rows))
    padding = [width - len(row) for row in rows]
    filled = min(max(power_of_two(width), _MIN_TRACED), model.context_length)
    is_traced = len(rows) * filled <= _MAX_TRACED and runs_beside_host(model._embeddings.weight._spec.device)
    filled = filled if is_traced else width
    with model.device:
        ids = torch.tensor([[0] * pad + row + [0] * (filled - width) for pad, row in zip(padding, rows, strict=True)])
        state = _State(
            cache=[],
            left_padding=torch.tensor(padding) if any(padding) else None,
            start=torch.tensor(width),
            latest=torch.tensor([[0]] * len(rows)),
            chosen=torch.tensor([[0] * len(rows)] * _BURST),
            finished=torch.tensor([False] * len(rows)),
            is_stop=torch.tensor(is_stop),
            sampler=sampler,
        )
    state.cache.extend((_jitted(model, _read_prompts) if is_traced else _read_prompts)(model, ids, state))
    torch.realize(state.chosen, state.latest, state.finished, *chain(*state.cache))
    # The cache grows apart from the prompt's plan, whose many kernels then depend on one length and not on two.
    room = min(_capacity(max(width + count, filled + 1)), model.context_length) - filled
    for first in range(0, len(state.cache), _GROWN_AT_ONCE):
        some = slice(first, first + _GROWN_AT_ONCE)
        state.cache[some] = [(F.pad(k, (0, 0, 0, room)), F.pad(v, (0, 0, 0, room))) for k, v in state.cache[some]]
        torch.realize(*chain(*state.cache[some]))
    return state


def _read_prompts(model: LanguageModel, ids: Tensor, state: _State) -> Cache:
    """Choose the first tokens. No step sees the filler after the prompts before it has overwritten it in the cache."""
    cache = model.new_cache(*ids.shape)
    with deferred_checks.trusting():  # the tokens have been checked
        logits = model(ids, left_padding=state.left_padding, cache=cache, column=state.start - 1)
    _choose(logits, state)
    return cache


def _decode(model: LanguageModel, state: _State) -> None:
    with deferred_checks.trusting():  # the tokens are the model's own choices, and the cache has room for every step
        logits = model(state.latest, left_padding=state.left_padding, cache=state.cache, start=state.start)
    state.start.add_(1)
    _choose(logits, state)


def _choose(logits: Tensor, state: _State) -> None:
    # A row that has stopped keeps its token. So `latest` is written in place, and a step's launches never change.
    tokens = state.latest.copy_(torch.where(state.finished[:, None], state.latest, state.sampler(logits[:, -1])))[:, 0]
    with deferred_checks.trusting():
        state.finished.logical_or_(state.is_stop[tokens])
    is_next = torch.arange(_BURST, device=tokens.device)[:, None] == state.start % _BURST
    state.chosen.copy_(torch.where(is_next, tokens.masked_fill(state.finished, _FINISHED), state.chosen))
