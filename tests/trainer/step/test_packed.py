"""Packed rows and shared prefixes take the step that plain transformers takes on each row alone."""

from unittest import mock

import pytest
import torch
import transformers

import samestep
from samestep.configs.load import load
from samestep.trainer.tasks.text.causal_lm import CausalLM
from samestep.trainer.tasks.text.embedding import Embedding
from samestep.trainer.tasks.text.seq2seq import Seq2Seq
from support.cases import vector
from support.families import PLAIN, TRIED
from support.jobs import JOBS
from support.prefixed import POSITIONS, error_of_one_step, prefixed
from support.ranks import first_then_long, lines, train
from support.toy import is_planned

pytestmark = pytest.mark.usefixtures("untraced")

PACKED, SHARED = "Rows are packed", "computed once"


def saved():
    return lines("run/metrics.jsonl")[-1].get("train/tokens_saved")


USUAL = [("causal_lm", "gemma3_text"), ("classification", "roberta"), ("preference", "llama")]
DECODERS = ("llama", "gpt2", "mistral", "qwen3", "qwen3_moe", "gemma3_text")
ENCODERS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")
TASKS = ("causal_lm", "preference", "classification", "token_classification", "embedding")
PAIRS = [(task, family) for task, family in TRIED if task in TASKS and family not in PLAIN.get(task, ())]


def marks_of(pair):
    is_common = pair[1] in (DECODERS if pair[0] == "causal_lm" else (*ENCODERS, "qwen3"))
    return [] if pair in USUAL else pytest.mark.long if is_common else pytest.mark.exhaustive


@pytest.mark.parametrize(("task", "family"), [pytest.param(*pair, marks=marks_of(pair)) for pair in PAIRS])
def test_rows_that_are_longer_than_those_of_the_check(task, family, capsys):
    assert error_of_one_step(prefixed(task, family), samestep.train) < 1e-4
    said = capsys.readouterr().out
    assert (SHARED in said) == (saved() is not None)
    if family in DECODERS + ENCODERS:
        assert PACKED in said
    if family in DECODERS and task in ("causal_lm", "preference"):
        assert saved() > 0.15


@pytest.mark.parametrize(
    ("ranks", "setting"),
    first_then_long([(2, "memory={shard: full, recompute: true}"), (3, "batch.micro=2"), (2, "data.stream=true")]),
)
def test_on_several_ranks(ranks, setting):
    job = prefixed("causal_lm", "mistral")
    assert error_of_one_step(job, lambda settings: train(load(settings, [setting]), ranks)) < 1e-5
    assert saved() > 0


@pytest.mark.parametrize(("task", "family"), first_then_long([("preference", "llama"), ("embedding", "bert")]))
def test_sharded_ranks_check_a_task_whose_padded_rows_take_two_calls_of_the_model(task, family, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")  # a verdict that is remembered spares the check
    job = prefixed(task, family)
    assert error_of_one_step(job, lambda settings: train(load(settings, ["memory.shard=full"]), 2)) < 1e-5


def test_the_model_sees_each_common_token_once_and_the_log_says_so(monkeypatch):
    job, seen = prefixed("causal_lm", "llama"), []
    job.lr, rows = 0.1, [f"\0{row['text']}\n{row['label']}" for row in job.rows]  # a token for each character
    forward = transformers.models.llama.modeling_llama.LlamaMLP.forward
    target = "transformers.models.llama.modeling_llama.LlamaMLP.forward"
    monkeypatch.setattr(target, lambda self, states: seen.append(states.shape[:2]) or forward(self, states))
    samestep.train(job.settings(), "data.eval=null", "log.every=1")
    beginnings = {(row[:17], row[: end + 1]) for row in rows for end in range(len(row))}
    assert seen[-2] == (1, len(beginnings))
    assert saved() == pytest.approx(1 - len(beginnings) / sum(map(len, rows)))


def test_a_model_that_leaks_when_packed_is_padded(monkeypatch, capsys):
    """Each token gets a little of the one before it, as in a short convolution. Padding on the right does no harm."""
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm
    forward = norm.forward

    def leaking(self, states):
        return forward(self, states + 0.01 * torch.nn.functional.pad(states, (0, 0, 1, -1)))

    monkeypatch.setattr(norm, "forward", leaking)
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    assert error_of_one_step(prefixed("causal_lm", "llama"), samestep.train) < 1e-5
    said = capsys.readouterr().out
    assert PACKED not in said
    assert "each row goes alone" not in said


@pytest.mark.parametrize("dropout", first_then_long(["model.config.attention_dropout=0.1", "model.lora.dropout=0.1"]))
def test_rows_do_not_share_their_dropout(dropout, capsys):
    job = prefixed("causal_lm", "llama")
    job.lr = 0.1
    samestep.train(job.settings(lora={"rank": 2}), "data.eval=null", "log.every=1", dropout)
    said = capsys.readouterr().out
    assert (PACKED in said, SHARED in said, saved()) == (True, False, None)


def test_a_subclass_keeps_its_own_collate(capsys):
    class Own(CausalLM):
        def collate(self, examples):
            return super().collate(examples)

    job = prefixed("causal_lm", "llama")
    job.lr = 0.1
    samestep.train(job.settings(), "data.eval=null", task=Own)
    assert PACKED not in capsys.readouterr().out


def test_a_long_row_does_not_change_the_frequencies_of_a_short_one():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": POSITIONS / 32} | factors
    job = prefixed("causal_lm", "llama", head_dim=8, rope_parameters=rope)
    assert error_of_one_step(job, samestep.train) < 1e-5


def test_a_check_that_ran_out_of_memory_is_made_again_in_the_next_run(monkeypatch, capsys):
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    job = prefixed("causal_lm", "llama")
    job.lr = 0.1
    with mock.patch.object(CausalLM, "pack", side_effect=torch.OutOfMemoryError):
        samestep.train(job.settings(), "data.eval=null")
    assert PACKED not in capsys.readouterr().out
    samestep.train(job.settings(), "data.eval=null", "run.dir=next")
    assert PACKED in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "dropout", "setting"),
    first_then_long(
        [
            ("t5", "dropout_rate", "seed=0"),
            ("bert", "attention_probs_dropout_prob", "seed=0"),
            ("bert", "hidden_dropout_prob", "run.compile=true"),
        ]
    ),
)
def test_both_passes_of_an_embedding_draw_the_same_dropout(family, dropout, setting, monkeypatch):
    job, outputs, seen = prefixed("embedding", family, **{dropout: 0.3}), Embedding.outputs, {False: {}, True: {}}
    job.lr = 0.1

    def watched(self, model, batch):
        vectors, keys = outputs(self, model, batch)
        if model.training and is_planned():
            seen[torch.is_grad_enabled()][tuple(keys.flatten().tolist())] = vectors.detach()
        return vectors, keys

    monkeypatch.setattr(Embedding, "outputs", watched)
    samestep.train(job.settings(), "data.eval=null", "batch.micro=3", setting)
    twice = seen[False].keys() & seen[True].keys()
    assert len(twice) > 1
    torch.testing.assert_close(*({rows: each[rows] for rows in twice} for each in seen.values()))


T5_RUNS = first_then_long([("t5", 1, "shard: none"), ("mt5", 2, "shard: full, recompute: true")])
T5_TEXTS = [("red", "a cat"), ("green", "dog")], [("a dog runs " * 9, "far"), ("go", "on " * 3)]


@pytest.mark.parametrize(("family", "ranks", "memory"), T5_RUNS)
@pytest.mark.parametrize("texts", T5_TEXTS)
def test_t5_draws_the_same_masks_when_packed(family, ranks, memory, texts, monkeypatch, capfd):
    """The first rows have as many tokens for the encoder as for the decoder."""
    monkeypatch.setattr(JOBS["seq2seq"], "texts", texts * 2)
    job = JOBS["seq2seq"](family, dropout=True)
    job.lr, start = 0.1, vector(job.load("given"))
    train(load(job.settings(), ["batch.micro=1", "run.dir=alone"]))
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    with mock.patch.object(Seq2Seq, "pack", None):
        train(load(job.settings(), ["run.dir=padded"]))
    assert capfd.readouterr().out.count(PACKED) == 1
    monkeypatch.setenv("SAMESTEP_CACHE", "another")
    train(load(job.settings(), [f"memory={{{memory}}}"]), ranks)
    assert PACKED in capfd.readouterr().out
    padded = vector(job.load("padded/model"))
    for folder in "run", "alone":
        assert torch.dist(vector(job.load(f"{folder}/model")), padded) < 1e-5 * torch.dist(padded, start)
