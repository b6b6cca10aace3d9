"""The training loop of finetune.py and pretrain.py: mixed precision, accumulation, clipping, a schedule and resuming.

An example is a pair of sequences of one length: token ids, and for each the next token or IGNORED.
"""

import argparse
import functools
import math
import sys
import zlib
from pathlib import Path

import numpy as np
from tqdm import tqdm

import lazygrad as torch
import lazygrad.nn.functional as F

IGNORED = -100
STATE = "training_state.pt"
_MAY_CHANGE = {"data", "held_out", "output", "resume", "save_every"}  # when a run is resumed


def positive(kind):
    """A type for argparse."""

    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def add_options(parser, output, batch_size, rate):
    def add(name, help, **options):
        parser.add_argument(name, help=help + (" (default: %(default)s)" if "default" in options else ""), **options)

    add("--output", "the folder for the model", type=Path, default=Path(output))
    add("--batch-size", "examples in one pass", type=positive(int), default=batch_size)
    add("--accumulate", "passes in one step", type=positive(int), default=1)
    add("--lr", "the peak learning rate", type=positive(float), default=rate)
    add("--clip", "the greatest norm of the gradient", type=positive(float), default=1.0)
    add("--precision", "of products: bfloat16 on CUDA, else float32", choices=["float32", "bfloat16", "float16"])
    add("--save-every", "steps between checkpoints", type=positive(int), default=200)
    add("--resume", "go on from the checkpoint in the output folder", action="store_true")
    add("--seed", "of the order of examples, and of random weights", type=int, default=0)


def run(main):
    """Report bad input in a line, not a traceback."""
    try:
        main()
    except (OSError, ValueError, NotImplementedError, ImportError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted. Add --resume to go on from the last checkpoint, if one was saved")


def check_output(options):
    """Before any work, so that no run overwrites another, or finds at its end that it cannot save."""
    if options.resume and not (options.output / STATE).is_file():
        raise ValueError(f"{options.output} has no {STATE} to resume from")
    if not options.resume and any((options.output / name).exists() for name in (STATE, "config.json")):
        raise ValueError(f"{options.output} holds a model already. Add --resume, or choose another --output")
    options.output.mkdir(parents=True, exist_ok=True)


def _padded(examples, context):
    """No token sees the padding after it, so there is no mask. Rounded lengths give fewer shapes to plan for."""
    width = min(math.ceil(max(len(ids) for ids, _ in examples) / 32) * 32, context)
    inputs, targets = np.zeros((len(examples), width), np.int64), np.full((len(examples), width), IGNORED)
    for row, (ids, following) in enumerate(examples):
        inputs[row, : len(ids)], targets[row, : len(ids)] = ids, following
    return torch.tensor(inputs), torch.tensor(targets)


def _count_targets(examples):
    return sum(int(np.not_equal(targets, IGNORED).sum()) for _, targets in examples)


def _rate_factor(step, steps):
    """A linear rise over the first twentieth of the steps, and then half a cosine down to a tenth."""
    rise = math.ceil(steps / 20)
    if step < rise:
        return (step + 1) / rise
    return 0.55 + 0.45 * math.cos(math.pi * (step - rise) / max(steps - rise, 1))


class Trainer:
    def __init__(self, model, tokenizer, examples, steps, options):
        self.model, self.tokenizer, self.examples, self.steps, self.options = model, tokenizer, examples, steps, options
        self.device = model.device.type
        self.precision = getattr(torch, options.precision or ("bfloat16" if self.device == "cuda" else "float32"))
        matrices, vectors = ([x for x in model.parameters() if (x.ndim > 1) == wanted] for wanted in (True, False))
        self.optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], options.lr)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: _rate_factor(step, steps))
        self.scaler = torch.GradScaler(self.device, enabled=self.precision is torch.float16)
        self.step, self._orders = 0, {}

    def train(self, held_out):
        if self.options.resume:
            self.restore()
        self.report(held_out)
        with tqdm(total=self.steps, initial=self.step, unit="step") as progress:
            while self.step < self.steps:
                loss = self.finite(self.take_step())
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress.update()
                if self.step % self.options.save_every == 0 or self.step == self.steps:
                    self.report(held_out)
                    self.save()

    def take_step(self):
        examples = self.next_examples()
        count = _count_targets(examples)  # so that each token weighs the same, whichever pass it is in
        self.model.train()
        total = 0
        for loss in self.summed_losses(examples):
            self.scaler.scale(loss / count).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.options.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.step += 1
        return total.item() / count

    def next_examples(self):
        """They follow from the number of the step, so a resumed run sees the same ones."""
        size = self.options.batch_size * self.options.accumulate
        epoch, place = divmod(self.step, math.ceil(len(self.examples) / size))
        if epoch not in self._orders:
            self._orders = {
                epoch: np.random.default_rng([self.options.seed % 2**64, epoch]).permutation(len(self.examples))
            }
        return [self.examples[index] for index in self._orders[epoch][place * size :][:size]]

    def summed_losses(self, examples):
        """One for each batch."""
        for start in range(0, len(examples), self.options.batch_size):
            inputs, targets = _padded(examples[start : start + self.options.batch_size], self.model.context_length)
            with torch.autocast(self.device, self.precision, enabled=self.precision is not torch.float32):
                loss = F.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
            yield loss

    @torch.no_grad()
    def report(self, held_out):
        self.model.eval()
        loss = sum(loss.item() for loss in self.summed_losses(held_out)) / _count_targets(held_out)
        tqdm.write(f"step {self.step}: held-out loss {self.finite(loss):.4f}")

    def finite(self, loss):
        """A model that has diverged must not replace the last checkpoint."""
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss is {loss} at step {self.step}. Try a lower --lr, or another --precision"
            )
        return loss

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule, "scaler": self.scaler}

    @functools.cached_property
    def recipe(self):
        """What a resumed run must share with the first."""
        checksum = 0
        for example in self.examples:
            checksum = zlib.crc32(np.asarray(example, np.int64), checksum)
        fixed = {name: x for name, x in vars(self.options).items() if name not in _MAY_CHANGE}
        return {f"--{name.replace('_', '-')}": x for name, x in fixed.items()} | {"the data's checksum": checksum}

    def save(self):
        """The state is one file with its own copy of the weights, so no crash can leave its parts out of step."""
        self.tokenizer.save_pretrained(self.options.output)
        self.model.save_pretrained(self.options.output)
        state = {name: part.state_dict() for name, part in self.parts().items()}
        state |= {"step": self.step, "random": torch.get_rng_state(), "recipe": self.recipe}
        try:
            torch.save(state, self.options.output / STATE)
        except RuntimeError as error:
            raise OSError(error) from None

    def restore(self):
        try:
            state = torch.load(self.options.output / STATE)
        except RuntimeError as error:
            raise ValueError(error) from None
        for name, value in self.recipe.items():
            if (saved := state["recipe"].get(name)) != value:
                raise ValueError(f"cannot resume: {name} was {saved} in the saved run, and is {value} now")
        for name, part in self.parts().items():
            part.load_state_dict(state[name])
        self.step = state["step"]
        torch.set_rng_state(state["random"])
