"""NLLB-MoE with a capacity that its rows exceed, against transformers with each row alone."""

import re

import pytest
import torch
import transformers

import samestep
from support.cases import vector
from support.jobs import JOBS

pytestmark = pytest.mark.long


def limit_capacity():
    config = transformers.AutoConfig.from_pretrained("given")
    config.expert_capacity = 2
    config.save_pretrained("given")


def errors_against_a_step_of_the_given_model(job):
    expected = job.load("given")
    start = vector(expected)
    job.step(expected)

    def error(run, *overrides):
        samestep.train(job.settings(), "data.eval=null", f"run.dir={run}", *overrides)
        return torch.dist(vector(job.load(f"{run}/model")), vector(expected)) / torch.dist(vector(expected), start)

    return error


def test_the_check_before_step_1_leaves_the_capacity_as_it_is_set():
    job = JOBS["seq2seq"]("nllb-moe")
    limit_capacity()
    error = errors_against_a_step_of_the_given_model(job)
    assert error("alone", "batch.micro=1") < 1e-4
    assert error("together") > 1e-2


def test_the_warning_is_repeated_and_its_advice_makes_the_step_exact(capsys):
    error = errors_against_a_step_of_the_given_model(JOBS["seq2seq"]("nllb-moe"))
    limit_capacity()
    assert error("limited") > 1e-2
    said = capsys.readouterr().out
    assert said.count("THE STEP DEPENDS ON HOW THE BATCH IS CUT") == 2
    assert error("advised", re.search(r"model\.config\.\S+", said)[0]) < 1e-4
    assert "THE STEP DEPENDS" not in capsys.readouterr().out
