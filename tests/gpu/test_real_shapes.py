"""Models of published shapes, whose kernels and memory differ from those of tiny ones."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from synthetic import SYNTHETIC
from workloads import AUTO_CLASSES

from samestep.configs.load import load
from samestep.launch.check import check
from samestep.trainer.run import commands
from samestep.trainer.step import devices
from support.gpu import RealGpus

# One at a time, so that a card of 16 GiB is enough.
pytestmark = [pytest.mark.exhaustive, pytest.mark.real_shapes, pytest.mark.xdist_group("large")]

ROWS = 6


def plain_step(workload):
    """The loss and the gradient's norm in fp32, with each row alone."""
    model = AUTO_CLASSES[workload.task].from_pretrained(workload.model, dtype=torch.float32, use_kernels=False)
    tokenizer, sums, terms = transformers.AutoTokenizer.from_pretrained(workload.model), 0, 0
    model.to(devices.gpu(0))
    for row in map(json.loads, Path(workload.file).read_text().splitlines()):
        ids = tokenizer(row["text"]).input_ids
        if workload.task == "classification":
            labels, count = model.config.label2id[row["target"]], 1
        else:
            labels = [*tokenizer(row["target"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
            count = len(labels)
        if workload.task == "causal_lm":
            ids, labels = ids + labels, [-100] * len(ids) + labels
        ids, labels = (torch.tensor([values], device=model.device) for values in (ids, labels))
        loss = model(input_ids=ids, labels=labels).loss * count
        loss.backward()
        sums, terms = sums + loss.item(), terms + count
    return sums / terms, torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item() / terms


def both_steps(workload, config, place):
    plan, reports = check(config, 1, 1), commands.train(config, place)
    report = next(reports)
    reports.close()
    return plan, report, plain_step(workload)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize("name", ["bert-base", "SmolLM2-360M", "t5-base"])
def test_the_first_step_is_the_reference_and_takes_the_planned_memory(gpus, name, precision, tolerance):
    gpus.require(1)
    synthetic = SYNTHETIC[name] if isinstance(gpus, RealGpus) else SYNTHETIC[name].shallow()
    workload = synthetic.write(Path.cwd(), ROWS, dropout=False)
    settings = "device=cuda", f"precision={precision}", f"batch.size={ROWS}", "run.dir=run", "memory.limit=15GiB"
    config = load(workload.settings(Path.cwd()), settings)
    ((plan, report, expected),) = gpus.run(1, both_steps, workload, config, seconds=200)
    assert (report.loss, report.grad_norm) == pytest.approx(expected, rel=tolerance)
    assert report.peak_bytes == pytest.approx(plan["peak_bytes"] - plan["memory"]["runtime"], rel=0.15)
