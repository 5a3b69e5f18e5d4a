"""A step with one long row among short ones, and a limit that is too small for that row."""

from dataclasses import replace
from pathlib import Path

import transformers

from samestep.launch.check import check
from samestep.trainer.run import commands
from samestep.trainer.step.stepper import Stepper
from support import tiny
from support.cases import EVAL, TRAIN, next_token_loss, table_case

KIND = transformers.AutoModelForCausalLM


def with_a_long_row(length, family="llama", **shape):
    """There is one among the eval rows too."""
    usual = tiny.IDS | tiny.LAYERS | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, **usual | {"max_position_embeddings": 2**17} | shape)
    model = tiny.save(Path("model").absolute(), KIND, config, words := tiny.tokenizer("<s> $A"))
    texts = tiny.sentences(TRAIN + EVAL, 1)
    texts[3], texts[-2] = (" ".join(tiny.sentences(length, seed))[: length - 1] + "." for seed in (2, 3))

    def loss(model, row):
        return next_token_loss(model, [*words(row["text"]).input_ids, 1], 1)

    rows, data = [{"text": text} for text in texts], {"target": None, "test": None}
    return table_case(Path.cwd(), "causal_lm", model, rows, data, KIND.from_pretrained, loss, "jsonl")


def too_small(config, ranks, short=5):
    """A `memory.limit` in which the long row fits on no single rank, by one part in `short` of its activations."""
    memory = replace(config.memory, limit="1KiB", context_parallel=1)
    facts = check(replace(config, memory=memory), ranks, 1, shown=False)
    return f"memory.limit={int(facts['peak_bytes'] - facts['memory']['activations'] // short) // 1024}KiB"


def train_noting_splits(config, place):
    """The reports, and the rows that this rank has taken a slice of in its steps."""
    split, backward_pass = set(), Stepper.backward_pass

    def noting(self, source, micro, *arguments, **options):
        split.update(micro.rows.tolist() if micro.slice and not micro.filler else ())
        return backward_pass(self, source, micro, *arguments, **options)

    Stepper.backward_pass = noting
    try:
        return list(commands.train(config, place)), split
    finally:
        Stepper.backward_pass = backward_pass
