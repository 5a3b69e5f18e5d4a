"""Every family of transformers that shrinks to a tiny model: a step, an export, and a start from the checkpoint.

The reference is plain transformers on each row alone. docs/models.md has the counts.
"""

import contextlib
import copy
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import samestep
from samestep.configs.load import load
from samestep.trainer.run import commands, config_loop
from samestep.trainer.run.setup import at_work
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.module_state import Snapshot
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.hugging_face import HuggingFaceTask
from samestep.trainer.tasks.text.causal_lm import CausalLM
from support.cases import vector
from support.families import NO_LORA, PLAIN, REFUSED, TRIED, UNKEYED, config_of, has_dropout, with_working_targets
from support.jobs import JOBS
from support.ranks import train

COMMON = [
    *[("causal_lm", family) for family in ("llama", "gpt2", "qwen3_moe", "gemma3", "mixtral", "bloom")],
    *[("seq2seq", family) for family in ("t5", "mt5", "bart", "marian", "pegasus", "m2m_100")],
    *[("classification", family) for family in ("bert", "roberta", "distilbert", "deberta-v2", "modernbert", "qwen3")],
    *[("ctc", family) for family in ("wav2vec2", "hubert", "wav2vec2-bert")],
]
#: CI takes each family of these tasks in one of the two sweeps, and those below in both. `make test-all` takes all.
IN_FULL = ("causal_lm", "seq2seq", "classification", "ctc", "vision_lm")
SAMPLED = [
    *[("token_classification", family) for family in ("roberta", "deberta-v2", "modernbert", "convbert", "qwen3")],
    *[("embedding", family) for family in ("xlm-roberta", "mpnet", "modernbert", "t5", "qwen3")],
    *[("preference", family) for family in ("gpt2", "gemma2", "qwen3_moe", "xlm")],
    *[("speech_seq2seq", family) for family in ("whisper", "speech_to_text", "voxtral")],
    *[("masked_lm", family) for family in ("roberta", "distilbert", "deberta-v2", "modernbert")],
    *[("audio_classification", family) for family in ("hubert", "whisper", "audio-spectrogram-transformer")],
    *[("image_classification", family) for family in ("vit", "swin", "resnet", "efficientnet")],
]
#: One of each kind of fault that release 0.1 had. `make test` runs these.
USUAL = [("classification", "funnel"), ("classification", "roformer"), ("causal_lm", "dory"), ("seq2seq", "marian")]


def check(job, only=None):
    expected = job.load("given")
    start = vector(expected)
    expected.requires_grad_(not only)
    for name, parameter in expected.named_parameters(remove_duplicate=False):
        parameter.requires_grad |= bool(only) and only in name
    job.step(expected)
    settings = job.settings(train_only=[only] if only else [])
    samestep.train(settings, "data.eval=null")
    exported = job.load("run/model")
    assert (vector(exported) - vector(expected)).norm() / (vector(expected) - start).norm() < 1e-4
    loss = job.loss(exported).item()
    for folder in "given", "run/model":
        shutil.rmtree(folder)
    assert samestep.evaluate(settings)["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    ("task", "family", "changes", "way"),
    [
        ("causal_lm", "bert", {"is_decoder": False}, "Set model.config.is_decoder=true"),
        ("causal_lm", "xlnet", {"attn_type": "bi"}, "Set model.config.attn_type=uni"),
        ("preference", "xlm", {"causal": False}, "Set model.config.causal=true"),
        ("causal_lm", "llama", {"is_causal": False}, "Set model.config.is_causal=true"),
    ],
)
def test_a_model_that_sees_later_tokens_is_refused(task, family, changes, way, untraced):
    job = JOBS[task](family)
    job.lr, config = 1, json.loads(Path("given/config.json").read_text())
    Path("given/config.json").write_text(json.dumps(config | changes))
    with pytest.raises(samestep.Refusal, match=f"depend on later tokens.*{way}"):
        samestep.train(job.settings())


def marks_of(pair, third):
    """In CI, each of the two sweeps takes another `third` of the families."""
    if pair in USUAL:
        return []
    is_swept = pair[0] in IN_FULL and TRIED.index(pair) % 3 == third
    return pytest.mark.long if is_swept or pair in SAMPLED + COMMON else pytest.mark.exhaustive


@pytest.mark.parametrize(("task", "family"), [pytest.param(*pair, marks=marks_of(pair, 0)) for pair in TRIED])
def test_a_family_is_exact_or_refused_before_step_1(task, family, capsys, request):
    if (task, family) not in COMMON:
        request.getfixturevalue("untraced")
    job = JOBS[task](family)
    if (task, family) not in REFUSED:
        check(job)
        assert ("each row goes alone through the model's own" in capsys.readouterr().out) == (
            family in PLAIN.get(task, ())
        )
        return
    job.lr = 1
    with pytest.raises(
        samestep.Refusal, match="later tokens" if family == "cpmant" else "needs an encoder and a decoder"
    ):
        next(samestep.steps(job.settings()))
    assert not Path("run/checkpoints").exists()


SPLIT = [("causal_lm", family) for family in ("llama", "gpt2", "qwen3_moe", "gemma3_text", "mistral")]


@pytest.mark.parametrize(
    ("task", "family"),
    [
        pytest.param(*pair, marks=pytest.mark.long if pair in SPLIT else pytest.mark.exhaustive)
        for pair in TRIED
        if pair[0] == "causal_lm" and pair not in REFUSED
    ],
)
def test_split_over_ranks_and_in_tiles_a_family_is_exact_or_refused(task, family, untraced, record_property):
    job = JOBS[task](family)
    start = vector(expected := job.load("given"))
    job.step(expected)
    for tiles in "true", "false":
        memory = f"memory={{context_parallel: 2, recompute: {tiles}, tiles: {tiles}}}"
        try:
            train(load(job.settings(), ["data.eval=null", "batch.uneven=true", memory]), 2)
        except samestep.Refusal as refusal:
            if "memory.tiles" in str(refusal) or "memory.recompute" in str(refusal):
                continue
            is_clear = "memory.context_parallel" in str(refusal) and not Path("run/checkpoints").exists()
            assert (is_clear, (task, family) in SPLIT) == (True, False), str(refusal)
            return record_property("split", False)
        break
    assert (vector(job.load("run/model")) - vector(expected)).norm() < 1e-4 * (vector(expected) - start).norm()
    return record_property("split", True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("task", "family"), [pair for pair in TRIED if pair[0] in ("causal_lm", "vision_lm") and pair not in REFUSED]
)
def test_tiles_cost_no_family_its_shortcuts(task, family, untraced, monkeypatch, capfd):
    monkeypatch.setattr(CausalLM, "pack", None)
    job = JOBS[task](family)
    start = vector(expected := job.load("given"))
    job.step(expected)
    try:
        train(load(job.settings(), ["data.eval=null", "memory.tiles=true"]))
    except samestep.Refusal as refusal:
        pytest.skip(str(refusal)) if "memory.tiles" in str(refusal) else pytest.fail(str(refusal))
    assert (vector(job.load("run/model")) - vector(expected)).norm() < 1e-4 * (vector(expected) - start).norm()
    if "goes alone" in (said := capfd.readouterr().out):
        train(load(job.settings(), ["data.eval=null", "run.dir=whole"]))
        assert "goes alone" in capfd.readouterr().out, next(line for line in said.splitlines() if "goes alone" in line)


@contextlib.contextmanager
def gradients_of(job):
    """The plan, and a function from a seed and changes to that plan to the gradient of step 1."""
    job.lr, mesh, stop = 0, Mesh(), StopRequest()
    task = create_task(load(job.settings(), ["data.eval=null"]))
    sources = commands.prepare(task, ["train"], mesh)
    with at_work(task.config, mesh, stop), config_loop.training(task, sources, mesh, stop) as (trainer, *_):
        stepper, loader = trainer.stepper, trainer.loaders["train"]
        share, buffers = next(trainer.shares()), Snapshot(stepper.model.buffers())

        def gradient(seed, **changes):
            stepper.plan, loader.source = replace(stepper.plan, **changes), replace(loader.source, seed=seed)
            trainer.losses = 0  # or it would count as a further loss of the step, with other masks
            trainer.backward(stepper.refilled(loader, share))
            buffers.restore()
            held = stepper.strategy.trained.values()
            return torch.cat([(0 * p if p.grad is None else p.grad).detach().flatten() for p in held])

        yield stepper.plan, gradient


@pytest.mark.parametrize(
    ("task", "family"), [pytest.param(*pair, marks=marks_of(pair, 1)) for pair in TRIED if pair not in REFUSED]
)
def test_with_its_own_dropout_two_cuts_agree_and_another_seed_does_not(task, family, untraced):
    job = JOBS[task](family, dropout=True)
    with gradients_of(job) as (plan, gradient):
        whole = gradient(0)
        seeds = range(1, 9 if plan.traits.is_random else 2)
        # Drop path has few draws, which two seeds may well make alike.
        is_random = any(torch.dist(gradient(seed), whole) > 1e-5 * whole.norm() for seed in seeds)
        assert torch.dist(gradient(0, micro=1, packs=False, reuses_prefixes=False), whole) < 1e-5 * whole.norm()
    if not is_random and task != "preference":  # which turns dropout off
        with torch.no_grad():
            model = job.load("given").train()
            assert job.loss(model).item() == pytest.approx(job.loss(model).item(), rel=1e-5)
    assert plan.unoptimised == (family in PLAIN.get(task, ()))
    assert plan.rows_alone or not plan.traits.together or family in UNKEYED


def test_at_least_95_percent_of_the_families_with_dropout_are_keyed():
    """The sweep above shows that no others take the fallback."""
    pairs = [pair for pair in TRIED if pair not in REFUSED and pair[0] not in ("preference", "vision_lm")]
    with_dropout = {family for task, family in pairs if has_dropout(config_of(task, family, dropout=True))}
    assert with_dropout >= UNKEYED
    assert len(UNKEYED) < 0.05 * len(with_dropout)


def usually(*pairs):
    return [pytest.param(*pair, marks=[] if pair in pairs else [pytest.mark.long]) for pair in COMMON]


@pytest.mark.parametrize(
    ("task", "family"), [pair for pair in usually(("seq2seq", "mt5")) if pair.values[0] in ("causal_lm", "seq2seq")]
)
def test_with_a_head_of_its_own(task, family, untraced):
    check(JOBS[task](family, own_head=True))


@pytest.mark.parametrize(("task", "family"), usually(("seq2seq", "pegasus")))
def test_with_frozen_parts(task, family, untraced):
    check(JOBS[task](family), only="decoder." if task == "seq2seq" else ".1.")


@pytest.mark.parametrize(("task", "family"), usually(("causal_lm", "qwen3_moe"), ("causal_lm", "gemma3")))
def test_with_lora(task, family, untraced):
    """A step at rate 0 exports the adapter as it starts. From there, peft takes the reference's step."""
    import peft

    job = JOBS[task](family, own_head=family == "mt5")
    job.lr, lora = 0, {"rank": 2, "merge": False}
    start = samestep.train(job.settings(lora=lora), "run.dir=start", "data.eval=null")
    expected = peft.PeftModel.from_pretrained(job.load("given"), start, is_trainable=True)
    before = vector(copy.deepcopy(expected).merge_and_unload())
    job.step(expected)
    adapted = {name for name, parameter in expected.named_parameters() if "lora_B" in name and parameter.any()}
    assert len(adapted) == sum("lora_B" in name for name, _ in expected.named_parameters())
    assert any("experts" in name for name in adapted) == (family in ("qwen3_moe", "mixtral"))

    loss, after = job.loss(expected).item(), vector(expected.merge_and_unload())
    assert (vector(job.load(samestep.train(job.settings(lora={"rank": 2})))) - after).norm() < 1e-4 * (
        after - before
    ).norm()
    adapter = samestep.train(job.settings(lora=lora), "run.dir=adapter", "data.eval=null")
    if task == "ctc":  # peft has no Auto class for it
        loaded = peft.PeftModel.from_pretrained(job.load("given"), adapter)
    else:
        loaded = getattr(peft, job.auto.__name__.replace("AutoModel", "AutoPeftModel")).from_pretrained(adapter)
    assert job.loss(loaded).item() == pytest.approx(loss, rel=1e-4)


def test_an_adapter_is_loaded_whole_where_peft_would_lose_a_part(untraced):
    job = JOBS["causal_lm"]("laguna")
    job.lr, lora = 1, {"rank": 2, "targets": ["up_proj"]}
    loss = job.loss(job.load(samestep.train(job.settings(lora=lora), "run.dir=merged", "data.eval=null"))).item()
    adapter = samestep.train(job.settings(lora=lora | {"merge": False}), "data.eval=null")
    assert samestep.evaluate(job.settings(name=str(adapter)), "run.dir=new")["loss"] == pytest.approx(loss, rel=1e-6)


NO_LORA_IN_BF16 = NO_LORA | {"deberta", "xmod"}  # which fail under autocast, with frozen weights in fp32 too


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("task", "family"), [p for p in TRIED if p[0] in IN_FULL and p[1] not in NO_LORA_IN_BF16 and p not in REFUSED]
)
def test_with_frozen_weights_in_bf16(task, family, capsys, untraced):
    """The checks before step 1 compute with them in fp32, and the step in bf16."""
    job = JOBS[task](family)
    job.lr, loss = 0.1, job.loss(job.load("given")).item()
    lora, settings = {"rank": 2}, ("precision=bf16", "data.eval=null")
    report = with_working_targets(lambda: next(samestep.steps(job.settings(lora=lora), *settings)), lora)
    assert (report.loss, report.skipped) == (pytest.approx(loss, rel=0.05), False)
    assert family in PLAIN.get(task, ()) or "each row goes alone through the model's own" not in capsys.readouterr().out


def test_the_manual_has_the_counts_and_the_refused_families():
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    if f"transformers {transformers.__version__}" not in page:
        pytest.skip("the manual's counts are for another version of transformers")
    assert re.search(rf"Of {len(TRIED)}\s.*?{len(TRIED) - len(REFUSED)}\s", page, re.S)
    assert all(f"`{family}`" in page for _, family in REFUSED)


def test_an_adapter_on_a_layer_whose_name_ends_like_the_heads_is_exported_whole(untraced):
    """peft takes `pre_classifier` for one of the modules that are saved in full."""
    import peft

    job = JOBS["classification"]("distilbert")
    job.lr, lora = 10, {"rank": 2}
    with mock.patch.object(HuggingFaceTask, "trained_in_full", lambda *_: ["classifier"]):
        merged = samestep.train(job.settings(lora=lora), "run.dir=merged", "data.eval=null")
        adapter = samestep.train(job.settings(lora=lora | {"merge": False}), "data.eval=null")
    loaded = peft.PeftModel.from_pretrained(job.load("given"), adapter)
    assert not job.load(merged).pre_classifier.weight.equal(job.load("given").pre_classifier.weight)
    assert job.loss(loaded).item() == pytest.approx(job.loss(job.load(merged)).item(), rel=1e-6)
