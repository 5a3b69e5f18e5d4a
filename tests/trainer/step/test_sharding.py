import functools
import itertools
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from samestep.configs.errors import Refusal
from samestep.trainer.memory.estimate import Estimator
from samestep.trainer.run import commands, config_loop
from samestep.trainer.step.parallel import local
from samestep.trainer.step.plan import Depth, Plan
from support.cases import assert_is_reference, vector
from support.ranks import first_then_long, on_ranks, predict, train
from support.toy import Net, Toy, distance, toy, weights

pytestmark = pytest.mark.usefixtures("untraced")

TASKS = ["classification", "answers", "t5", "ctc_group_norm", "image_lm", "audio_visual"]
MORE_TASKS = ["balanced_experts", "embedding", "preference", "token_classification", "image_classification"]
MORE_TASKS += ["whisper", "vision_lm"]
MODES = {
    "optimizer": "memory.shard=optimizer",
    "full": "memory.shard=full",
    "offload": "memory={shard: none, offload: true}",
    "everything": "memory={shard: full, offload: true, recompute: true}",
    "recompute": "memory.recompute=true",
}
SGD = "optim={name: sgd, lr: 0.2}"


def grid():
    """In CI each of TASKS meets each mode, and each mode each number of ranks. `make test-all` takes the product."""
    for task, mode, ranks in itertools.product(MORE_TASKS, MODES, [1, 2, 3]):
        in_ci = (mode, ranks) == [("optimizer", 2), ("everything", 3)][MORE_TASKS.index(task) % 2]
        yield pytest.param(task, mode, ranks, marks=pytest.mark.long if in_ci else pytest.mark.exhaustive)
    for t, task in enumerate(TASKS):
        for m, mode in enumerate(MODES):
            usual = 2 + t % 2 if mode in ("optimizer", "full") else 1 + (t + m) % 3
            marks = [pytest.mark.long] if (t + m) % 3 else []
            for ranks in 1, 2, 3:
                yield pytest.param(task, mode, ranks, marks=marks if ranks == usual else [pytest.mark.exhaustive])


@pytest.mark.parametrize(("name", "mode", "ranks"), list(grid()))
def test_every_mode_takes_the_reference_step(cases, name, mode, ranks):
    case = cases[name]
    assert_is_reference(case, train(case.config(MODES[mode], f"batch.micro={3 * case.group}"), ranks))


@pytest.mark.long
def test_sharding_within_nodes_clips_by_the_true_norm():
    expected = train(toy(SGD, "optim.clip=0.05", "run.dir=one"), 1, Toy)
    reports = train(toy(SGD, "optim.clip=0.05", "memory={shard: full, within_node: true}"), 4, Toy, per_node=2)
    assert [r.grad_norm for r in reports] == pytest.approx([r.grad_norm for r in expected], rel=1e-5)
    assert distance("run", "one") < 1e-5


@pytest.mark.parametrize(
    "setting",
    first_then_long(["precision=bf16", "precision=fp16", "model.lora.rank=2", "model.train_only=[h.1., ln_f]"]),
)
@pytest.mark.parametrize("mode", first_then_long(["optimizer", "everything"]))
def test_precision_lora_and_freezing_work_as_without_sharding(cases, setting, mode):
    case = cases["answers"]
    train(case.config(setting, "batch.micro=1", "optim.clip=0.5", "run.dir=plain"))
    train(case.config(setting, "batch.micro=1", "optim.clip=0.5", MODES[mode]), ranks=2)
    if "precision" not in setting:
        assert case.error(expected=case.load("plain/model")) < 1e-5
        return
    # Sharded ranks exchange norms and embeddings in half precision too, so they round otherwise, but no worse.
    train(case.config("optim.clip=0.5", "run.dir=exact"))
    sharded, plain = (case.error(f"{run}/model", expected=case.load("exact/model")) for run in ("run", "plain"))
    assert 1e-5 < sharded < 1.5 * plain


@pytest.mark.long
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16", 2e-2)])
def test_preferences_through_a_frozen_head_work_as_without_sharding(cases, precision, error):
    case = cases["preference"]
    train(case.config("model.lora.rank=2", "run.dir=plain"))
    train(case.config("model.lora.rank=2", f"precision={precision}", MODES["everything"]), ranks=2)
    assert case.error(expected=case.load("plain/model")) < error


@pytest.mark.long
@pytest.mark.parametrize("name", ["answers", "t5"])
def test_generation_and_tied_weights_survive_full_sharding(cases, name):
    case = cases[name]
    config = case.config("memory.shard=full", "eval.beams=2", "batch.micro=2", "data.max_target_length=5")
    train(config, ranks=2)
    model, report = case.load("run/model", output_loading_info=True)
    assert not report["missing_keys"]
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert predict(config, ranks=3) == predict(config, ranks=1)


@pytest.mark.long
def test_recomputation_with_layerdrop_and_dropout_changes_nothing(cases):
    case, random = cases["ctc_layer_norm"], "model.config={layerdrop: 0.5, hidden_dropout: 0.1}"
    for mode in "none", "full":
        for recompute in "true", "false":
            train(
                case.config(random, f"memory={{shard: {mode}, recompute: {recompute}}}", f"run.dir={mode}{recompute}"),
                2,
            )
        assert torch.equal(*(vector(case.load(f"{mode}{recompute}/model")) for recompute in ("true", "false")))


@pytest.mark.long
@pytest.mark.parametrize(("name", "key"), [("ctc_layer_norm", "layerdrop"), ("bart", "decoder_layerdrop")])
def test_a_dropped_layer_counts_for_nothing_when_sharded(cases, name, key):
    case = cases[name]
    for mode in "none", "full":
        train(
            case.config(f"model.config.{key}=0.999999", f"memory.shard={mode}", f"run.dir={mode}", "data.eval=null"), 2
        )
    assert case.error("full/model", expected=case.load("none/model")) < 1e-5
    assert case.error("full/model") > 0.01


@pytest.mark.long
def test_ranks_load_in_turn_and_keep_only_their_part(monkeypatch):
    create, inner = Estimator.built, config_loop.train

    def counted(*arguments):
        Path("loading").touch(exist_ok=False)
        model = create(*arguments)
        Path("loading").unlink()
        return model

    def held(place):
        runs = []
        config_loop.train = lambda trainer, *rest: runs.append(trainer) or inner(trainer, *rest)
        list(commands.train(toy("memory.shard=full"), place, Toy))
        return sum(local(parameter).numel() for parameter in runs[0].model.parameters())

    monkeypatch.setattr(Estimator, "built", counted)
    counts, whole = on_ranks(3, held), sum(parameter.numel() for parameter in Net(0).parameters())
    assert sum(counts) == whole
    assert max(counts) < 0.4 * whole


class Tower(Net):
    """Like a model whose vision blocks run only for rows with a picture."""

    def __init__(self, dropout):
        super().__init__(dropout)
        self.rare = nn.Sequential(nn.Sequential(nn.Linear(13, 13)))


class Sometimes(Toy):
    def model(self):
        return Tower(0)


def test_blocks_that_only_some_rows_use_are_refused_at_the_start_or_left_whole():
    with pytest.raises(Refusal, match=r"rare.0.*blocks\(model\)"):
        train(toy("memory.shard=full"), 2, Sometimes)
    assert not Path("run/metrics.jsonl").exists()

    class Declared(Sometimes):
        def blocks(self, model):
            return list(model.blocks)

    train(toy(SGD, "memory.shard=full"), 2, Declared)
    train(toy(SGD, "run.dir=one"), 1, Declared)
    assert distance("run", "one") < 1e-5


def test_adafactor_is_refused_with_the_reason():
    with pytest.raises(Refusal, match="Adafactor averages over whole rows"):
        train(toy("optim.name=adafactor", "memory.offload=true"), 1, Toy)


def test_nodes_that_each_have_a_copy_exchange_gradients_once_a_step(monkeypatch):
    def exchanges(place):
        calls, all_reduce = [], torch.distributed.all_reduce
        monkeypatch.setattr(torch.distributed, "all_reduce", lambda *a, **k: calls.append(1) or all_reduce(*a, **k))
        config = toy(SGD, "memory={shard: full, within_node: true}", "batch.micro=1", "run.steps=2")
        first, second = (len(calls) for _ in commands.train(config, place, Toy))
        return second - first

    train(toy(SGD, "run={dir: one, steps: 2}"), 1, Toy)
    assert on_ranks(4, exchanges, per_node=2) == [3] * 4  # for two blocks and the rest, after three passes
    assert distance("run", "one") < 1e-5


def test_within_nodes_a_block_may_run_twice_and_have_an_unused_parameter():
    class Twice(Toy):
        def model(self):
            model = super().model()
            model.blocks[0].spare = nn.ParameterList([torch.ones(13, 13), torch.ones(13)])
            model.blocks[0].forward = lambda x, block=model.blocks[0]: block[0](x).tanh()
            return model

        def loss(self, model, batch):
            return super().loss(model, batch) + super().loss(model, batch | {"x": -batch["x"]})

    expected = train(toy(SGD, "run={dir: one, steps: 2}"), 1, Twice)
    config = toy(SGD, "memory={shard: full, within_node: true}", "batch.micro=1", "run.steps=2")
    reports = train(config, 4, Twice, per_node=2)
    assert [r.grad_norm for r in reports] == pytest.approx([r.grad_norm for r in expected], rel=1e-5)


class Remembering(nn.Sequential):
    def forward(self, states, cache):
        states = super().forward(states)
        return states if cache is None else cache.update(*[states[:, None, None]] * 2, self.slot)[0].mean(dim=(1, 2))


class WithCache(Toy):
    slots = 0, 1

    def model(self):
        blocks = nn.ModuleList(Remembering(nn.Linear(7, 7), nn.Tanh()) for _ in self.slots)
        for block, slot in zip(blocks, self.slots, strict=True):
            block.slot = slot
        return blocks

    def loss(self, model, batch):
        states, cache = batch["x"], transformers.DynamicCache()
        for block in model:
            states = block(states, cache=cache)
        return (states - 1).square().sum()

    def predict(self, model, batch):
        return batch["y"]


class SharingItsCache(WithCache):
    slots = 0, 0


def test_recomputed_blocks_go_without_their_cache():
    for folder, recompute in ("plain", "false"), ("run", "true"):
        train(toy(SGD, f"memory.recompute={recompute}", f"run={{dir: {folder}, steps: 2}}"), task=WithCache)
    torch.testing.assert_close(weights(), weights("plain"))


@pytest.mark.parametrize("depth", Depth)
def test_blocks_that_read_each_others_cache_are_refused_however_little_memory_the_checks_have(depth, monkeypatch):
    monkeypatch.setattr("samestep.trainer.memory.estimate.Plan", functools.partial(Plan, depth=depth))
    with pytest.raises(Refusal, match="through its cache.*memory.recompute=false"):
        train(toy("memory.recompute=true"), task=SharingItsCache)
