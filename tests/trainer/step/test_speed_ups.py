"""Each speed-up gives what the plain way gives."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.flop_counter import FlopCounterMode

from samestep.trainer.memory.trace import Tracker
from samestep.trainer.models.token_loss import IGNORE, token_log_probs, token_loss, token_targets
from samestep.trainer.step.passes import running
from support import tiny
from support.cases import assert_is_reference, vector
from support.faults import Faulty
from support.ranks import first_then_long, lines, train
from support.toy import Speaker, Toy, distance, toy


def in_place(_, logits):
    logits *= 0.5
    logits[..., :3] = -30
    return logits


TAILS = {
    "plain": lambda _, logits: logits,
    "capped": lambda _, logits: (logits / 2).tanh().float() * 2,
    "branching": lambda _, logits: logits * logits.sigmoid() + torch.ones(3000, device=logits.device),
    "in place": in_place,
    "learnt": lambda model, logits: logits * model.heat,
}


@pytest.mark.parametrize("tail", TAILS)
def test_the_chunked_loss_keeps_what_a_model_does_to_its_logits(tail):
    torch.manual_seed(0)
    model, ids, labels = Speaker(TAILS[tail]), torch.randint(3000, (4, 200)), torch.randint(3, 3000, (4, 200))
    labels[:, :50] = IGNORE

    def gradients(loss):
        return [loss, *torch.autograd.grad(loss / 600, model.parameters(), materialize_grads=True)]

    want = gradients(F.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten(), reduction="sum"))
    with Tracker() as tracker:
        got = gradients(token_loss(model, {"ids": ids}, token_targets(labels)))
    torch.testing.assert_close(got, want)
    assert tail == "learnt" or tracker.peak < 600 * 3000 * 4 / 2


@pytest.mark.parametrize("tail", ["plain", "capped", "learnt"])
@pytest.mark.parametrize("head_trains", [False, True])
def test_log_probabilities_take_any_weights_and_a_frozen_head_projects_once(tail, head_trains):
    torch.manual_seed(0)
    model, (ids, labels), weights = Speaker(TAILS[tail], tied=False), torch.randint(3000, (2, 2, 20)), torch.randn(40)
    model.head.requires_grad_(head_trains)

    def gradients(log_probs):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return [log_probs, *torch.autograd.grad(log_probs @ weights / 40, trained, materialize_grads=True)]

    with FlopCounterMode(display=False) as plain:
        want = gradients(-F.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten(), reduction="none"))
    with FlopCounterMode(display=False) as ours:
        got = gradients(token_log_probs(model, {"ids": ids}, token_targets(labels)))
    torch.testing.assert_close(got, want)
    assert head_trains or tail == "learnt" or ours.get_total_flops() < 1.1 * plain.get_total_flops()


def frozen_files():
    return {path for path in Path("cache/frozen").glob("*/*") if path.name != "samestep-entry"}


@pytest.mark.parametrize("trained", first_then_long(["lm_head", "[lm_head, .encoder.]"]))
@pytest.mark.parametrize("name", first_then_long(["ctc_group_norm", "ctc_layer_norm"]))
def test_a_frozen_part_runs_once_per_clip_and_changes_nothing(cases, monkeypatch, name, trained):
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    case, settings = cases[name], (f"model.train_only={trained}", "run.epochs=2", "data.test=null")
    train(case.config(*settings, "options.cache_encoder=false", "run.dir=plain"))
    assert not frozen_files()
    train(case.config(*settings), ranks=2)
    assert case.error(expected=case.load("plain/model")) < 1e-5
    assert len(frozen_files()) == len(case.train) + len(case.eval)

    real, forward = [], transformers.models.wav2vec2.modeling_wav2vec2.Wav2Vec2FeatureEncoder.forward
    target = "transformers.models.wav2vec2.modeling_wav2vec2.Wav2Vec2FeatureEncoder.forward"
    monkeypatch.setattr(target, lambda self, x: real.append(type(x) is torch.Tensor) or forward(self, x))
    next(iter(frozen_files())).write_bytes(b"damaged")
    train(case.config(*settings, "run.dir=again"))
    assert sum(real) == 1


@pytest.mark.long
def test_the_switch_turns_off_dropout_in_the_frozen_part_in_every_mode(cases):
    case, dropout = cases["ctc_group_norm"], "model={train_only: lm_head, config: {hidden_dropout: 0.5}}"
    train(case.config("model.train_only=lm_head", "run.dir=plain"))
    train(case.config(dropout, "run.dir=auto"))
    train(case.config(dropout, "options.cache_encoder=true"))
    train(case.config(dropout, "options.cache_encoder=true", "memory.shard=full", "run.dir=sharded"), ranks=2)
    errors = [case.error(f"{run}/model", case.load("plain/model")) for run in ("run", "sharded", "auto")]
    assert max(errors[:2]) < 1e-5 < 1e-2 < errors[2]


def test_a_run_is_the_same_from_a_cold_cache_and_a_warm_one(cases, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    case = cases["ctc_group_norm"]
    for run in "cold", "warm":
        train(case.config("model={train_only: lm_head, config: {final_dropout: 0.5}}", f"run.dir={run}"))
    assert torch.equal(vector(case.load("cold/model")), vector(case.load("warm/model")))


@pytest.mark.long
def test_compiling_takes_the_same_step_without_a_graph_for_each_shape():
    graphs = []
    train(toy("run.dir=plain"), 1, Toy)
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        train(toy("run.compile=true"), 1, Toy)
    assert 1 <= len(graphs) <= 2  # a single row is a case of its own
    assert distance("run", "plain") < 1e-5


def test_fused_clipping_is_plain_clipping():
    train(toy("optim.clip=0.05", "run.dir=fused"), 1, Toy)
    train(toy("optim.clip=0.05", "memory.shard=full"), 2, Toy)
    train(toy("optim.clip=null", "run.dir=unclipped"), 1, Toy)
    assert distance("run", "fused") < 1e-5 < 1e-2 < distance("unclipped", "fused")


def test_the_profile_and_the_waits_are_written():
    train(toy("log.profile=true", "run.steps=5"), 2, Faulty)
    events = json.loads(Path("run/logs/trace-rank-1.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("ProfilerStep") for event in events) == 3
    record = lines("run/metrics.jsonl")[3]
    assert 0 < record["train/data_wait"] < record["train/data_wait"] + record["train/rank_wait"] < 1


def test_a_start_records_its_phases():
    train(toy("run.steps=1"), 1, Toy)
    seconds = lines("run/starts.jsonl")[0]["seconds"]
    assert {"preparing data", "planning memory", "loading the model", "checking the model"} < seconds.keys()


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_a_classifiers_last_layer_works_on_first_tokens_only(cases, family, untraced):
    sizes = {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    case, lengths = cases["classification"], []
    if family == "distilbert":
        config = transformers.DistilBertConfig(
            **tiny.IDS | tiny.LAYERS | sizes, id2label=case.initial().config.id2label
        )
        kind, words = transformers.AutoModelForSequenceClassification, tiny.tokenizer("<s> $A </s>")
        case = replace(case, settings=case.settings | {"model": {"name": tiny.save("given", kind, config, words)}})

    def note(module, inputs, output):
        if getattr(module, "in_features", 0) == 48 and running().micro.packed:
            lengths.append(output.shape[1])

    with torch.nn.modules.module.register_module_forward_hook(note):
        assert_is_reference(case, train(case.config()))
    assert set(lengths[1::2]) == {1} and min(lengths[::2]) > 1
