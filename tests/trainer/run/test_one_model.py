"""The model that is planned, trained, resumed, scored and exported is one and the same."""

import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from samestep.configs.errors import Refusal
from samestep.launch.check import check
from samestep.trainer.export import directory
from samestep.trainer.run import commands
from samestep.trainer.step.mesh import Mesh
from support import tiny
from support.cases import vector
from support.ranks import evaluate, first_then_long, on_ranks, predict, run_main, stop_at, train
from support.toy import Net, Toy, toy


def own_copy(case, *overrides):
    shutil.copytree(case.settings["model"]["name"], "given", dirs_exist_ok=True)
    return case.config("model.name=given", *overrides)


def with_own_head(case):
    """As flan-t5 and mT5 are published."""
    config, model = own_copy(case), case.initial()
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained("given")
    stored = json.loads(Path("given/config.json").read_text())
    del stored["scale_decoder_outputs"]
    Path("given/config.json").write_text(json.dumps(stored | {"tie_word_embeddings": False}))
    return config, AutoModelForSeq2SeqLM.from_pretrained("given")


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_t5_with_a_head_of_its_own_is_planned_at_its_size(cases, has_weights):
    config, model = with_own_head(cases["t5"])
    if not has_weights:
        Path("given/model.safetensors").unlink()
    assert check(config, 1, 1)["memory"]["weights"] == 4 * model.num_parameters()


@pytest.mark.parametrize("name", ["t5", "answers"])
def test_untying_the_embeddings_keeps_their_values(cases, name):
    case = cases[name]
    given = with_own_head(case)[1] if name == "t5" else case.load(own_copy(case).model.name)
    settings = "model={name: given, config: {tie_word_embeddings: false}}", "optim.lr=0", "run.steps=1"
    loss = train(case.config(*settings))[-1].scores["loss"]
    assert loss == pytest.approx(case.mean_loss(given, case.eval).item(), rel=1e-5)
    assert loss == pytest.approx(case.mean_loss(case.load("run/model"), case.eval).item(), rel=1e-5)


def test_weights_of_another_size_are_never_replaced_unless_they_are_named(cases):
    settings = "model.config={n_positions: 600, n_inner: 8}", "run.steps=1"
    with pytest.raises(Refusal, match="would start from random values") as refusal:
        train(cases["answers"].config(*settings))
    assert len(train(cases["answers"].config(*settings, str(refusal.value).rpartition(" set ")[2][:-1]))) == 1


@pytest.mark.parametrize(
    "settings", first_then_long([[], ["model.config.vocab_size=264"], ["model.lora={rank: 2, merge: false}"]])
)
def test_added_tokens_grow_the_embeddings_and_keep_the_old_rows(cases, settings):
    case = cases["plain_text"]
    words = AutoTokenizer.from_pretrained(own_copy(case).model.name)
    words.add_tokens(["<tag>"])
    words.add_special_tokens({"pad_token": "<new pad>"})
    words.save_pretrained("given")
    file = tiny.write_table("tags.csv", [{"text": "a <tag>"}, {"text": "<tag> and more"}])
    config = case.config("model.name=given", f"data={{train: {file}, eval: {file}}}", "optim.lr=1e-3", *settings)
    loss = train(config)[-1].scores["loss"]
    model = (peft.AutoPeftModelForCausalLM if "lora" in str(settings) else AutoModelForCausalLM).from_pretrained(
        "run/model"
    )
    rows, old = model.get_input_embeddings().weight, case.initial().get_input_embeddings().weight
    assert len(rows) >= 262
    torch.testing.assert_close(rows[:260], old, rtol=0, atol=0.01)
    ids = [torch.tensor([[*words(text).input_ids, 1]]) for text in ("a <tag>", "<tag> and more")]
    sums = [model(row, labels=row).loss.item() * (row.numel() - 1) for row in ids]
    assert loss == pytest.approx(sum(sums) / sum(row.numel() - 1 for row in ids), rel=1e-5)


def test_a_spare_token_that_no_row_has_changes_nothing(cases):
    case = cases["plain_text"]
    words = AutoTokenizer.from_pretrained(own_copy(case).model.name)
    words.add_tokens(["<spare>"])
    words.save_pretrained("given")
    train(case.config("model.name=given"))
    assert case.error() < 1e-5


@pytest.mark.parametrize("lora", ["{}", "{rank: 3}", "{rank: 2, alpha: 1, merge: false}"])
def test_training_goes_on_from_an_adapter(cases, lora):
    case = cases["plain_text"]
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(case.initial(), config)
    adapted.save_pretrained("adapter")
    expected = case.mean_loss(adapted, case.eval).item()
    config = case.config(f"model={{name: adapter, lora: {lora}}}", "optim.lr=1e-9", "run.steps=1")
    assert train(config)[-1].scores["loss"] == pytest.approx(expected, rel=1e-5)
    model = (peft.AutoPeftModelForCausalLM if "merge" in lora else AutoModelForCausalLM).from_pretrained("run/model")
    assert case.mean_loss(model, case.eval).item() == pytest.approx(expected, rel=1e-5)


def test_an_adapter_that_is_trained_further_keeps_its_head_and_finds_its_moved_base(cases):
    case, lora = cases["classification"], "model.lora={rank: 2, merge: false}"
    train(own_copy(case, lora, "run={dir: first, steps: 1}"))
    Path("given").rename("moved")
    loss = train(case.config(lora, "model.name=moved", "run.dir=first"))[-1].scores["loss"]
    further = lora, "model.name=first/model", "optim.lr=1e-9"
    assert train(case.config(*further))[-1].scores["loss"] == pytest.approx(loss, rel=1e-5)
    with pytest.raises(Refusal, match="Set model.lora.rank"):
        train(case.config(*further, "model.lora.rank=null", "run.dir=no-rank"))
    case.reference[0].save_pretrained("moved")
    with pytest.raises(Refusal, match="The adapter first/model was trained on other weights"):
        train(case.config(*further, "run.dir=other"))
    assert train(case.config(*further, "run={dir: other, accept_changes: true}"))[-1].scores["loss"] != pytest.approx(
        loss
    )


def test_a_resume_and_its_export_take_the_tokenizer_and_config_from_the_run(cases):
    case = cases["answers"]
    stop_at(1, config := own_copy(case), task=None, first=True)
    words = tiny.tokenizer("<s> <s> $A")
    words.save_pretrained("given")
    Path("given/config.json").write_text("{}")
    assert train(config, 2)[-1].scores["loss"] == pytest.approx(case.reference[2], rel=1e-5)
    assert case.error() < 1e-5


def test_a_resume_prepares_no_row_again_and_takes_the_model_from_anywhere(cases, monkeypatch):
    case = cases["answers"]
    train(own_copy(case, "run.steps=1"))
    Path("given").rename("moved")
    monkeypatch.setattr("samestep.data.sources.prepare.Writer", None)
    assert len(train(case.config("model.name=given", "run.steps=2"))) == 1
    assert case.error() < 1e-5
    assert len(train(case.config("model.name=moved", "run.steps=3"))) == 1
    shutil.copytree("run/model", "other")
    with pytest.raises(Refusal, match="model.name: 'moved' then, 'other' now"):
        train(case.config("model.name=other", "run.steps=4"))


def test_the_model_may_go_away_before_the_first_save(cases):
    for report in commands.train(own_copy(cases["answers"]), Mesh()):
        if report.step == 1:
            shutil.rmtree("given")
    assert cases["answers"].error() < 1e-5


def test_an_adapter_run_is_scored_on_the_weights_that_it_trained_with(cases):
    case = cases["answers"]
    loss = train(config := own_copy(case, "model.lora={rank: 2, merge: false}"))[-1].scores["loss"]
    type(case.initial())(case.initial().config).save_pretrained("given")
    assert evaluate(config)["loss"] == pytest.approx(loss, rel=1e-5)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(Refusal, match="was trained on other weights"):
        evaluate(config)


def test_a_stopped_run_scores_and_predicts_with_its_latest_checkpoint_and_not_an_older_export(cases):
    case = cases["classification"]
    train(case.config("run.steps=1"))
    stop_at(2, config := case.config("run.steps=9"), task=None, first=True)
    model, _, loss = case.reference
    assert evaluate(config, 2)["loss"] == pytest.approx(loss, rel=1e-5)
    pipeline = transformers.pipeline("text-classification", model, tokenizer=case.settings["model"]["name"])
    assert predict(config) == [pipeline(row["text"])[0]["label"] for row in case.eval]


def test_a_stopped_run_scores_with_its_best_checkpoint():
    class FirstIsBest(Toy):
        def metrics(self, predictions, dataset):
            return {"same": 0}

    stop_at(7, config := toy("eval={every: 2, best: same}"), task=FirstIsBest)
    second = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[2])
    assert (second["step"], second["eval/loss"]) == (2, pytest.approx(evaluate(config, 1, FirstIsBest)["loss"]))


def test_the_export_keeps_the_settings_for_sampling_and_predictions_are_greedy(cases):
    case = cases["answers"]
    greedy = predict(case.config())
    config = own_copy(case, "optim.lr=0")
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    transformers.GenerationConfig(**sampling).save_pretrained("given")
    train(config)
    assert transformers.GenerationConfig.from_pretrained("run/model").to_dict().items() >= sampling.items()
    assert predict(config) == greedy


def test_the_exported_tokenizer_truncates_nothing(cases):
    train(cases["classification"].config("data.max_length=9", "run.steps=1"))
    assert json.loads(Path("run/model/tokenizer.json").read_text())["truncation"] is None


def test_gradient_checkpointing_in_a_models_config_leaves_the_choice_to_the_plan(cases, monkeypatch):
    config = own_copy(cases["classification"], "memory.recompute=false")
    stored = json.loads(Path("given/config.json").read_text())
    Path("given/config.json").write_text(json.dumps(stored | {"gradient_checkpointing": True}))
    monkeypatch.setattr(transformers.PreTrainedModel, "gradient_checkpointing_enable", None)
    train(config)
    assert cases["classification"].error() < 1e-5


def test_w2v_bert_as_published_has_no_tokenizer_and_no_vocabulary(cases):
    sizes = tiny.LAYERS | {"output_hidden_size": 32, "vocab_size": None}
    transformers.Wav2Vec2BertModel(transformers.Wav2Vec2BertConfig(**sizes)).save_pretrained("bare")
    transformers.SeamlessM4TFeatureExtractor().save_pretrained("bare")
    clip = tiny.write_audio("a.wav", torch.randn(1, 9000).numpy() / 9)
    file = tiny.write_table("a.csv", [{"audio": clip, "text": "ab"}])
    train(cases["ctc_unpadded"].config("model.name=bare", f"data={{train: {file}, eval: null, test: null}}"))
    words = transformers.AutoProcessor.from_pretrained("run/model").tokenizer
    assert transformers.AutoModelForCTC.from_pretrained("run/model").lm_head.out_features == len(words) == 7


class Counting(Toy):
    """Its model and its export need what `dataset` found."""

    def dataset(self, split):
        if split == "train":
            self.classes = 2
        return super().dataset(split)

    def model(self):
        return Net(self.classes - 2)

    def export(self, model, folder):
        super().export(model, folder)
        (folder / "classes").write_text(str(self.classes))


def test_export_and_eval_have_what_the_dataset_set(monkeypatch):
    monkeypatch.setattr("support.toy.Counting", Counting, raising=False)
    Path("rows.csv").touch()
    loss = train(config := toy("task=support.toy:Counting", "data.train=rows.csv"))[-1].scores["loss"]
    assert run_main("export", "run", "--to", "again") == 0
    assert Path("run/model/classes").read_text() == Path("again/classes").read_text() == "2"
    assert evaluate(config)["loss"] == pytest.approx(loss)
    Path("rows.csv").write_text("other")
    assert run_main("export", "run") == 2


class Distilling(Toy):
    """The teacher has dropout, and follows the student as an EMA copy."""

    def model(self):
        return nn.ModuleDict({"student": Net(0), "teacher": Net(0.9).requires_grad_(False).eval()})

    def loss(self, model, batch):
        assert not any(module.training for module in model.teacher.modules())
        with torch.no_grad():
            for ours, theirs in zip(model.student.parameters(), model.teacher.parameters(), strict=True):
                theirs.lerp_(ours, 0.5 * model.training)
        return (model.student(batch["x"], batch["row"]) - model.teacher(batch["x"], batch["row"])).square().sum()

    def dataset(self, split):
        return [row | {"row": 1} for row in super().dataset(split)] if split == "train" else None


def test_a_teacher_stays_in_eval_mode_and_its_changing_weights_are_saved():
    settings = "optim={name: sgd, lr: 0.1, clip: null, schedule: constant}", "checkpoint.every=1", "data.shuffle=false"
    task = Distilling(toy())
    train(toy(*settings, "optim.lr=0", "run={dir: start, steps: 1}"), 1, type("Still", (Distilling,), {"loss": still}))
    model, rows = task.load(Path("start/model")), task.dataset("train")
    optimizer = torch.optim.SGD(model.student.parameters(), 0.1)
    for start in 0, 12, 24, 36:
        optimizer.zero_grad()
        (task.loss(model, task.collate(rows[start : start + 12])) / 12).backward()
        optimizer.step()
    for steps in 3, 4:
        train(toy(*settings, f"run.steps={steps}"), 1, Distilling)
    torch.testing.assert_close(load_file("run/model/model.safetensors"), model.state_dict())


def still(self, model, batch):
    return model.student(batch["x"], batch["row"]).sum()


@pytest.mark.parametrize("name", ["t5", "marian", "moe_lora"])
def test_what_release_0_1_trained_exports_as_it_was_scored(name):
    shutil.copytree(Path(__file__).parents[2] / "release_0_1" / name, "run")
    assert run_main("export", "run") == 0
    stored = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    model = (AutoModelForCausalLM if name == "moe_lora" else AutoModelForSeq2SeqLM).from_pretrained("run/model")
    words = AutoTokenizer.from_pretrained("run/model")
    ids = torch.tensor([words("red cat").input_ids + [1] * (name == "moe_lora")])
    assert model(input_ids=ids, labels=ids).loss.item() == pytest.approx(stored["eval/loss"], rel=1e-5)
    assert vector(model).isfinite().all()


def test_no_other_rank_reads_the_export_while_the_leader_writes_it():
    def work(place):
        with mock.patch.object(directory, "read_note", wraps=directory.read_note) as read_note:
            list(commands.train(toy("run.steps=2"), place, Toy))
        return read_note.called

    assert on_ranks(2, work) == [True, False]
    assert directory.read_note(Path("run/model"))["step"] == 2
