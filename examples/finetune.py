"""Fine-tune a chat model on conversations, with the loss on the assistant's answers only."""

import argparse
import math
import random
import sys

import texts
import training
from training import IGNORED, positive

import lazygrad as torch
from lazygrad import models


def tokens(tokenizer, messages, **options):
    return tokenizer.encode(tokenizer.render_chat(messages, **options), add_special_tokens=False)


def answer_span(tokenizer, messages, stop_tokens):
    """The tokens of a conversation that ends with an answer, up to its stop token, and where that answer starts."""
    ids, prompt = tokens(tokenizer, messages), tokens(tokenizer, messages[:-1], add_generation_prompt=True)
    start = next((i for i, (a, b) in enumerate(zip(ids, prompt, strict=False)) if a != b), len(prompt))
    end = max((i + 1 for i in range(start, len(ids)) if ids[i] in stop_tokens), default=len(ids))
    return ids[:end], start


def labelled(tokenizer, messages, stop_tokens):
    """Pairs of ids and labels, which are IGNORED outside the answers.

    There is one pair, unless the template writes an answer in another way once more messages follow it.
    """
    pairs = []
    for count in (i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"):
        ids, start = answer_span(tokenizer, messages[:count], stop_tokens)
        labels = [IGNORED] * start + ids[start:]
        if pairs and ids[: len(pairs[-1][0])] == pairs[-1][0]:
            earlier = pairs.pop()[1]
            labels[: len(earlier)] = earlier
        pairs.append((ids, labels))
    return pairs


def as_examples(conversations, tokenizer, stop_tokens, limit):
    examples, cut = [], []
    for where, messages in conversations:
        try:
            pairs = labelled(tokenizer, messages, stop_tokens)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        if any(len(ids) > limit + 1 for ids, _ in pairs):
            cut.append(where)
        shifted = ((ids[:-1][:limit], labels[1:][:limit]) for ids, labels in pairs)
        examples += [(ids, targets) for ids, targets in shifted if set(targets) - {IGNORED}]
    if not examples:
        raise ValueError(f"{conversations[0][0]}: no answer starts within {limit} tokens. Raise --max-length")
    if cut:
        print(f"cut to {limit} tokens: {len(cut)} of {len(conversations)}, such as {cut[0]}", file=sys.stderr)
    return examples


def split(options):
    """The conversations to train on, and the held-out ones."""
    conversations = texts.read_conversations(options.data)
    if options.held_out:
        return conversations, texts.read_conversations(options.held_out)
    if len(conversations) < 2:
        raise ValueError(f"{options.data} has one conversation, so none can be held out. Add more, or give --held-out")
    random.Random(0).shuffle(conversations)
    count = min(math.ceil(len(conversations) / 10), 200)
    return conversations[count:], conversations[:count]


def read_command_line(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help='JSON Lines of {"messages": [{"role": ..., "content": ...}, ...]}')
    parser.add_argument("--held-out", metavar="FILE", help="conversations to test on (default: a tenth of the data)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--epochs", type=positive(int), default=3, help="passes over the data (default: %(default)s)")
    parser.add_argument("--max-length", type=positive(int), default=1024, help="in tokens (default: %(default)s)")
    training.add_options(parser, output="finetuned", batch_size=4, rate=5e-5)
    return parser.parse_args(arguments)


def main(arguments=None):
    options = read_command_line(arguments)
    parts = split(options)
    training.check_output(options)
    torch.manual_seed(options.seed)
    tokenizer = models.Tokenizer.from_pretrained(options.model)
    tokenizer.render_chat([{"role": "user", "content": ""}])  # a missing template is no fault of the data
    model = models.from_pretrained(options.model, dtype=torch.float32)  # half precision would round small updates away
    stop_tokens, limit = model.stop_tokens + tokenizer.stop_tokens, min(options.max_length, model.context_length)
    examples, held_out = (as_examples(part, tokenizer, stop_tokens, limit) for part in parts)
    steps = options.epochs * math.ceil(len(examples) / (options.batch_size * options.accumulate))
    print(f"training on {len(examples):,} examples, testing on {len(held_out):,}, on {model.device}", flush=True)
    training.Trainer(model, tokenizer, examples, steps, options).train(held_out)
    print(f"the model is in {options.output}")


if __name__ == "__main__":
    training.run(main)
