"""Train a small GPT and its tokenizer from scratch on a text file, and print a sample of what it writes."""

import argparse

import numpy as np
import texts
import tokenizers
import training
from training import positive

import lazygrad as torch
from lazygrad import models

END = "<|endoftext|>"


def in_pieces(text, lines=1000):
    """The tokenizer needs many times the memory of the text that it is given at once."""
    parts = text.splitlines(keepends=True)
    return ["".join(parts[start : start + lines]) for start in range(0, len(parts), lines)]


def train_tokenizer(text, size):
    """Byte pairs over bytes, so that it can write any text. The result is the tokenizer and its true size."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator(in_pieces(text), trainer)
    return models.Tokenizer(backend, {"eos_token": END}), backend.get_vocab_size()


def windows(text, tokenizer, context):
    ids = np.concatenate([np.array(tokenizer.encode(piece), np.int32) for piece in in_pieces(text)])
    starts = range(0, len(ids) - context, context)
    return [(ids[start : start + context], ids[start + 1 : start + context + 1]) for start in starts]


def build_model(options, vocab_size, end):
    sizes = {
        "n_layer": options.layers,
        "n_head": options.heads,
        "n_embd": options.width,
        "n_positions": options.context,
    }
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], options.dropout)
    tokens = {"vocab_size": vocab_size, "bos_token_id": end, "eos_token_id": end}
    return models.from_config({"model_type": "gpt2", **sizes, **dropouts, **tokens})


def read_command_line(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a text file, whose last twentieth is held out")
    sizes = {"steps": 1000, "layers": 4, "heads": 4, "width": 128, "context": 128, "vocabulary": 2048}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive(int), default=default, help="(default: %(default)s)")
    parser.add_argument("--dropout", type=float, default=0.0, help="(default: %(default)s)")
    training.add_options(parser, output="pretrained", batch_size=16, rate=2e-3)
    options = parser.parse_args(arguments)
    if options.width % options.heads:
        parser.error("--width must be a multiple of --heads")
    if options.context < 2 or not 0 <= options.dropout < 1:
        parser.error("--context must be 2 or more, and --dropout at least 0 and below 1")
    return options


def main(arguments=None):
    options = read_command_line(arguments)
    text = texts.read_text(options.data).lstrip("\n")
    training.check_output(options)
    torch.manual_seed(options.seed)
    border = len(text) * 19 // 20
    tokenizer, vocab_size = train_tokenizer(text[:border], options.vocabulary)
    examples, held_out = (windows(part, tokenizer, options.context) for part in (text[:border] or " ", text[border:]))
    if not examples or not held_out:
        raise ValueError(
            f"{options.data} is too short: its last twentieth must exceed --context {options.context} tokens"
        )
    model = build_model(options, vocab_size, *tokenizer.stop_tokens)
    count = sum(x.numel() for x in model.parameters())
    print(f"training {count:,} weights on {len(examples) * options.context:,} tokens, on {model.device}", flush=True)
    training.Trainer(model, tokenizer, examples, options.steps, options).train(held_out[:200])
    prompt = held_out[0][0][: min(8, options.context - 1)].tolist()
    (sample,) = models.generate(model, [prompt], temperature=0.8)
    print(f"the model is in {options.output}. A sample:\n{tokenizer.decode(prompt + sample)}")


if __name__ == "__main__":
    training.run(main)
