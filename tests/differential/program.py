"""A generated program, as lines that can be left out, and as the text that is run."""

import re
import textwrap
from dataclasses import dataclass, replace
from typing import NamedTuple

_VARIABLE, _ARGUMENT = re.compile(r"\b[adv]\d+\b"), re.compile(r"\b[nc]\d\b")


class Line(NamedTuple):
    text: str  # which may first define a function that it calls
    features: tuple  # for a campaign's tally
    is_jitted: bool = False  # those that are lie together

    @property
    def target(self):
        """The variable that it sets, if that is one."""
        return self.text.partition(" = ")[0]


def _names(pattern, lines):
    return sorted({name for line in lines for name in pattern.findall(line)}, key=lambda name: (len(name), name))


def _function(header, lines):
    return [header, *(textwrap.indent(line, "    ") for line in lines), ""]


@dataclass(frozen=True)
class Program:
    lines: tuple
    runs: tuple  # the sizes and numbers of each
    held: frozenset  # the variables that outlive their last use. Only the others can be fused away or overwritten.

    @property
    def features(self):
        found = {feature for line in self.lines for feature in line.features}
        sizes = [[run[name] for run in self.runs] for name in self._arguments if name.startswith("n")]
        found |= {f"size {size}" for size in (0, 1) if any(size in history for history in sizes)}
        found |= {"sizes that change" for history in sizes if len(set(history)) > 1}
        return found | {"jit" for line in self.lines if line.is_jitted}

    @property
    def _arguments(self):
        return _names(_ARGUMENT, [line.text for line in self.lines])

    @property
    def source(self):
        texts, step = [line.text for line in self.lines], []
        if jitted := [place for place, line in enumerate(self.lines) if line.is_jitted]:
            start, end = jitted[0], jitted[-1] + 1
            step, call = self._step(texts[:start], texts[start:end], texts[end:])
            texts[start:end] = [call]
        runs = [f"    dict({', '.join(f'{name}={run[name]}' for name in self._arguments)})," for run in self.runs]
        program = _function(f"def program({', '.join(self._arguments)}):", self._with_deletions(texts))
        return "\n".join([*step, *program, "RUNS = [", *runs, "]", ""])

    def _step(self, before, inside, after):
        """The jitted function, and the line that calls it."""
        used, earlier, later = (_names(_VARIABLE, texts) for texts in (inside, before, after))
        call = f"step({', '.join([x for x in used if x in earlier] + _names(_ARGUMENT, inside))})"
        results = ", ".join(x for x in used if x in later and x not in earlier)
        body = self._with_deletions([*inside, f"return [{results}]"])
        return ["@jit", *_function(f"def {call}:", body)], f"[{results}] = {call}"

    def _with_deletions(self, texts):
        lines, seen = [], set(self.held)
        for text in reversed(texts):
            dropped = [name for name in _names(_VARIABLE, [text]) if name not in seen]
            seen.update(dropped)
            lines += [f"del {', '.join(dropped)}"] * bool(dropped and lines) + [text]
        return lines[::-1]

    def simpler(self):
        """The programs that lack one thing. PyTorch may refuse some."""
        for place in reversed(range(len(self.runs) if len(self.runs) > 1 else 0)):
            yield replace(self, runs=self.runs[:place] + self.runs[place + 1 :])
        if any(line.is_jitted for line in self.lines):
            yield replace(self, lines=tuple(line._replace(is_jitted=False) for line in self.lines))
        for place in reversed(range(len(self.lines))):
            yield replace(self, lines=self.lines[:place] + self.lines[place + 1 :])
        for place, line in enumerate(self.lines):
            if line.text.startswith(("read(", "realize(", "keep(")) and "," in line.text:
                for name in _VARIABLE.findall(line.text):
                    shorter = line._replace(
                        text=re.sub(rf"\b{name}, |, {name}\)", lambda m: m[0][-1].strip(), line.text)
                    )
                    yield replace(self, lines=(*self.lines[:place], shorter, *self.lines[place + 1 :]))
