"""Long rows on a GPU: the same step with block inputs on the host, and a plan that can be believed."""

import itertools
import json
from pathlib import Path

import pytest
import transformers

from samestep.configs.errors import Restart
from samestep.launch.check import check
from samestep.trainer.run import commands
from samestep.trainer.tasks.text.causal_lm import CausalLM
from support import tiny
from support.cases import assert_is_reference
from support.gpu import NEAR
from support.long_rows import with_a_long_row
from support.ranks import first_then_long, lines, train
from support.toy import toy

ALL = "recompute: true, tiles: true, offload_activations: true"


@pytest.mark.long
@pytest.mark.parametrize(
    ("count", "memory"), first_then_long([(2, f"{ALL}, context_parallel: 2, shard: full"), (1, ALL)])
)
def test_the_step_is_the_same_with_block_inputs_on_the_host(gpus, count, memory):
    case = with_a_long_row(101, num_hidden_layers=3)
    assert_is_reference(case, gpus.train(case.config("device=cuda", "precision=fp32", f"memory={{{memory}}}"), count))


@pytest.mark.long
def test_4_bit_weights_and_8_bit_moments_are_sharded_in_half_precision(gpus):
    case = with_a_long_row(101, hidden_size=128)
    settings = "model={frozen_dtype: nf4, lora: {rank: 2}}", "optim={name: adamw8bit, lr: 0.01, eps: 0.01}"
    train(case.config(*settings, "run.dir=straight"))
    gpus.train(case.config(*settings, "device=cuda", "memory={shard: full, context_parallel: 2}"), 2)
    train(case.config(*settings, "optim.lr=0", "run.dir=start"))
    case.settings["model"]["name"] = "start/model"  # which has the rounded weights
    assert case.error(expected=case.load("straight/model")) < NEAR["bf16"]


def planned_and_measured(config, place):
    from standin import card

    plan = check(config, place.ranks, 1, shown=False)
    peak = max(report.peak_bytes for report in commands.train(config, place))
    return plan["peak_bytes"] - plan["memory"]["runtime"], peak, plan["memory"]["host_tensors"], card.pinned_peak


MODES = {
    "tiles": (1, "recompute: true, tiles: true"),
    "scores": (1, "recompute: true, tiles: true"),
    "host": (1, ALL),
    "split": (2, "recompute: true, context_parallel: 2"),
    "all": (2, f"{ALL}, context_parallel: 2, shard: full"),
    "4 bits": (2, "recompute: true, shard: full", "model.frozen_dtype=nf4"),
    "8 bits": (2, "recompute: true, tiles: true, shard: full", "optim.name=adamw8bit", "model.lora.rank=null"),
}


def sizes():
    for mode, length in itertools.product(MODES, (512, 2048, 8192)):
        marks = [pytest.mark.long if (mode, length) == ("all", 512) else pytest.mark.exhaustive]
        yield pytest.param(mode, length, marks=marks)


@pytest.mark.parametrize(("mode", "length"), list(sizes()))
def test_the_plan_is_within_a_tenth_of_the_peak(stand_ins, mode, length, record_property):
    (count, memory, *more), shape = MODES[mode], {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8}
    case = with_a_long_row(
        length,
        "gemma2" if mode == "scores" else "llama",
        head_dim=64,
        **shape,
        vocab_size=8192 if mode == "8 bits" else 260,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    Path("long.jsonl").write_text("".join(Path("train.jsonl").read_text().splitlines(keepends=True)[3:4] * 2))
    settings = "data={train: long.jsonl, eval: null}", "batch={size: 2, micro: 1}", "model.lora.rank=4"
    config = case.config("device=cuda", *settings, *more, f"memory={{{memory}}}")
    planned, peak, host, pinned = stand_ins.run(count, planned_and_measured, config, seconds=200)[0]
    record_property("bytes", {"planned": planned, "measured": peak, "host": host, "pinned": pinned})
    assert planned == pytest.approx(peak, rel=0.1)


@pytest.mark.long
def test_packed_t5_keeps_within_its_plan_with_one_long_row_among_many_of_half_its_length(stand_ins):
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 4, "num_heads": 4, "decoder_start_token_id": 0}
    tiny.save("t5", transformers.AutoModelForSeq2SeqLM, transformers.T5Config(**tiny.IDS, **shape), tiny.tokenizer())
    rows = tiny.write_table("rows.jsonl", [{"text": "a" * (260 if at % 8 else 500), "label": "bb"} for at in range(32)])
    settings = "task=seq2seq", "model.name=t5", f"data.train={rows}", "batch.size=16", "run.steps=1", "device=cuda"
    config = toy(*settings, "memory={recompute: true, limit: 700MiB}")
    planned, peak, *_ = stand_ins.run(1, planned_and_measured, config)[0]
    assert peak < planned


def on_a_card_with_less_than_planned(config, share, place):
    """Only a pass over the long row runs out, unless it has at most `share` of that row."""
    import torch

    from samestep.trainer.step import passes, stepper

    named_sums = stepper.named_sums

    def failing(value):
        if (micro := passes.running().micro).tokens > share * 1101 and 3 in micro.rows and micro.step:
            raise torch.OutOfMemoryError("injected")
        return named_sums(value)

    stepper.named_sums = failing
    return list(commands.train(config, place))


@pytest.mark.long
def test_running_out_of_memory_leads_to_a_wider_split(stand_ins):
    case, widths = with_a_long_row(1100), []
    memory = "memory={shard: none, offload: false, recompute: true, tiles: false, offload_activations: false}"
    config = case.config("device=cuda", "precision=fp32", memory, "batch.micro=1")
    for _ in range(2):
        with pytest.raises(Restart) as restart:
            stand_ins.run(4, on_a_card_with_less_than_planned, config, 0.3)
        widths.append(restart.value.args[0].rstrip(".").rpartition(" ")[2])
    assert_is_reference(case, stand_ins.run(4, on_a_card_with_less_than_planned, config, 0.3)[0])
    assert (widths, "context_parallel 4" in lines("run/starts.jsonl")[-1]["plan"]) == (["2", "4"], True)


class Regularised(CausalLM):
    def loss(self, model, batch):
        return super().loss(model, batch) + len(batch[0]["input_ids"]) * model.lm_head.weight.square().sum()


def plan_or_restart(config, kind, place):
    try:
        list(commands.train(config, place, kind))
    except Restart as restart:
        return str(restart)
    return lines("run/starts.jsonl")[-1]["plan"]


@pytest.mark.long
def test_a_split_goes_before_offload_unless_the_model_cannot_be_split(stand_ins):
    case = with_a_long_row(1100, hidden_size=256, intermediate_size=1024)
    settings = "device=cuda", "precision=fp32", "optim={name: adamw}", "data.eval=null", "run.steps=1"
    unsplit = case.config(*settings, "memory={limit: 1KiB, context_parallel: 1, offload: false}")
    limit = check(unsplit, 2, 1, shown=False)["peak_bytes"] // 1024 - 1024
    config = case.config(*settings, f"memory.limit={limit}KiB")
    plan = check(config, 2, 1, shown=False)["setting"]
    assert (plan["context_parallel"], plan["offload"]) == (2, False)
    assert "cannot be split" in stand_ins.run(2, plan_or_restart, config, Regularised)[0]
    plan = stand_ins.run(2, plan_or_restart, config, Regularised)[0]
    assert "offload true" in plan and "context_parallel" not in plan
    assert json.loads(Path("run/logs/plan-train.json").read_text())["may_split"] is False  # so no later plan goes back
