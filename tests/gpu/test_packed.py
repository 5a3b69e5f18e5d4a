"""Packed rows on a GPU: the step, the kernel, and how many passes, waits and graphs they take."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from samestep.configs.load import load
from samestep.trainer.models.layout import sent
from samestep.trainer.run import commands
from support.gpu import NEAR, waits_of_three_steps
from support.prefixed import error_of_one_step, prefixed
from support.ranks import first_then_long


@pytest.mark.parametrize(
    ("task", "family", "precision"),
    first_then_long(
        [
            ("causal_lm", "gemma3_text", "bf16"),
            ("causal_lm", "gemma3_text", "fp32"),
            ("preference", "llama", "fp16"),
            ("token_classification", "roberta", "fp16"),
            ("classification", "modernbert", "fp32"),
        ]
    ),
)
def test_the_step_is_the_reference(gpus, task, family, precision):
    settings = "device=cuda", f"precision={precision}", "memory.recompute=true"
    error = error_of_one_step(prefixed(task, family), lambda given: gpus.train(load(given, settings)))
    assert error < NEAR.get(precision, 1e-5)


def rows_of_each_call(config, place):
    from standin import varlen

    counts = [len(varlen.calls) for _ in commands.train(config, place)]
    return varlen.calls[counts[0] : counts[1]]


@pytest.mark.parametrize(("old", "calls"), first_then_long([("", [12, 12]), ("0", [])]))
def test_a_step_is_one_call_of_the_kernel_for_each_layer_where_the_card_has_it(stand_ins, old, calls):
    job = prefixed("causal_lm", "llama")
    job.lr = 0.1
    config = load(job.settings(), ["device=cuda", "precision=fp16", "run.steps=2", "data.eval=null"])
    assert stand_ins.run(1, rows_of_each_call, config, STANDIN_OLD=old) == [calls]


@pytest.mark.parametrize(
    ("name", "precision"),
    first_then_long([("chat", "bf16"), ("capped_logits", "fp32"), ("classification", "bf16"), ("t5", "bf16")]),
)
def test_transformers_does_not_wait_for_the_device_either(stand_ins, cases, name, precision):
    settings = "device=cuda", f"precision={precision}", "run.steps=5", "data.eval=null", "batch={size: 7, micro: 4}"
    (waits,) = stand_ins.run(1, waits_of_three_steps, cases[name].config(*settings))
    assert waits.total() == 3, waits


def graphs_after_each_step(config, place):
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        return [len(graphs) for _ in commands.train(config, place)]


@pytest.mark.long
@pytest.mark.parametrize("name", ["chat", "classification"])
def test_new_lengths_are_not_compiled_again(gpus, cases, name):
    settings = "device=cuda", "precision=bf16", "run={compile: true, steps: 8}", "data.eval=null", "batch.size=3"
    (counts,) = gpus.run(1, graphs_after_each_step, cases[name].config(*settings), seconds=200)
    assert counts[0] > 0
    assert counts[-1] == counts[0], counts


def waits_to_send_an_index(place):
    from standin import card

    before = card.waits.total()
    sent(np.arange(65_536), replace(place, device_type="cuda").device)
    return card.waits.total() - before


def test_the_index_of_a_full_pass_is_sent_without_a_wait(stand_ins):
    assert stand_ins.run(1, waits_to_send_an_index) == [0]
