"""NLLB-MoE with a capacity that its rows exceed, against transformers with each row alone."""

import re
import shutil

import pytest
import transformers

import samestep
from support.jobs import JOBS
from support.prefixed import error_of_one_step

pytestmark = pytest.mark.long


def error(job, *overrides):
    shutil.rmtree("run", ignore_errors=True)
    return error_of_one_step(job, lambda settings: samestep.train(settings, *overrides))


def test_the_check_before_step_1_leaves_the_capacity_as_it_is_set():
    job = JOBS["seq2seq"]("nllb-moe")
    transformers.AutoConfig.from_pretrained("given", expert_capacity=2).save_pretrained("given")
    assert error(job, "batch.together=1") < 1e-4
    assert error(job, "batch.together=4") > 1e-2


def test_it_is_refused_and_the_advice_makes_the_step_exact():
    job, limited = JOBS["seq2seq"]("nllb-moe"), "model.config.expert_capacity=64"
    with pytest.raises(samestep.Refusal, match="would depend on how the batch is cut") as refusal:
        error(job, limited)
    assert error(job, limited, re.search(r"model\.config\.\S+", str(refusal.value))[0]) < 1e-4
