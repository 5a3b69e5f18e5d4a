"""Whatever a user's model, loss, `collate` or dataset draws, every cut takes the same step."""

import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep
from samestep.configs.load import load
from samestep.trainer.step.passes import running
from samestep.trainer.tasks.text.classification import Classification
from support import tiny
from support.cases import vector
from support.jobs import JOBS
from support.ranks import first_then_long, train
from support.scripts import under_torchrun
from support.toy import is_planned, toy, weights

pytestmark = pytest.mark.usefixtures("untraced")

SGD = "optim={name: sgd, lr: 0.05, clip: null, schedule: constant}"
ALONE = "has a pass to itself"
# The widths equal numbers of rows that passes have, so that no size tells which dimension holds them.
ROWS = [torch.randn(1 + at % 6, 6, generator=torch.Generator().manual_seed(at)) for at in range(14)]
GLOBAL = np.random.default_rng()


class Jitter(nn.Module):
    def forward(self, states):
        return states + torch.rand_like(states) / 10 if self.training else states


class Net(nn.Module):
    """`draw(net, states, is_real)` is the part that is tried."""

    def __init__(self, draw):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(0.2)) for _ in range(3))
        self.blocks[2].append(Jitter())
        self.encoder = nn.TransformerEncoderLayer(6, 2, 12, dropout=0.2)
        self.attention, self.lstm = nn.MultiheadAttention(6, 3, 0.3), nn.LSTM(6, 6, 2, batch_first=True, dropout=0.3)
        self.draw, self.generator, self.of_numpy = draw, torch.Generator(), np.random.default_rng()

    def forward(self, states, is_real):
        states = self.blocks[0](states)
        needs_graph = self.draw in (KEYED["jvp"], KEYED["a gradient penalty"])  # which evaluation does not have
        return (states if needs_graph and not self.training else self.draw(self, states, is_real))[is_real].sin().sum()


def task_of(draw):
    class Drawing(samestep.Task):
        def dataset(self, split):
            return ROWS if split != "test" else None

        def model(self):
            return Net(draw)

        def blocks(self, model):
            return list(model.blocks)

        def size(self, example):
            return samestep.Size(len(example))

        def collate(self, examples):
            lengths = torch.tensor(list(map(len, examples)))
            return nn.utils.rnn.pad_sequence(examples, True), torch.arange(max(lengths)) < lengths[:, None]

        def loss(self, model, batch):
            return model(*batch)

    return Drawing


def layerdrop(net, states, _):
    for block in net.blocks[1:]:
        states = states if torch.rand([]) < 0.5 else block(states)
    return states


def diffusion(net, states, _):
    times, weight = torch.randint(1, 100, (len(states),)) / 100, torch.rand(1)
    return weight * net.blocks[1](states + times[:, None, None] * torch.randn_like(states))


def time_major(net, states, is_real):
    states = net.encoder(states.transpose(0, 1), src_key_padding_mask=~is_real)
    return net.attention(states, states, states, key_padding_mask=~is_real)[0].transpose(0, 1)


KEYED = {
    "a function": lambda net, states, _: F.dropout(F.dropout(states, 0.3), 0.3),
    "flattened": lambda net, states, _: net.blocks[1](states.flatten(0, 1)).view_as(states),
    "channels": lambda net, states, _: F.dropout1d(states.mT, 0.4).mT,
    "drop path": lambda net, states, _: states * states.new_empty(len(states), 1, 1).bernoulli_(0.7),
    "layerdrop": layerdrop,
    "diffusion": diffusion,
    "torch's transformer": time_major,
    "gumbel": lambda net, states, _: F.gumbel_softmax(states),
    "a weight by numpy": lambda net, states, _: states * np.random.beta(2, 2) * random.uniform(0.5, 1),
    "a weight by torch": lambda net, states, _: states * torch.distributions.Beta(2.0, 2.0).sample(),
    "noise on a weight": lambda net, states, _: states @ (torch.eye(6) + torch.randn(6, 6) / 4),
    "the model's generator": lambda net, states, _: states + torch.randn(states.shape, generator=net.generator),
    "two draws in a line": lambda net, states, _: states * torch.rand(1) + torch.rand(len(states))[:, None, None],
    "jvp": lambda net, states, real: sum(torch.func.jvp(lambda x: time_major(net, x, real), (states,), (states,))),
    "a gradient penalty": lambda net, states, real: torch.autograd.grad(
        time_major(net, states, real)[real].sin().sum(), states, create_graph=True
    )[0],
    "a checkpoint": lambda net, states, _: checkpoint(net.blocks[1], net.blocks[1](states), use_reentrant=False),
    "a reentrant checkpoint": lambda net, states, _: checkpoint(net.blocks[1], states, use_reentrant=True),
}
UNKEYED = {
    "a recurrent layer": lambda net, states, _: net.lstm(states)[0],
    "numpy": lambda net, states, _: states + torch.from_numpy(np.random.randn(*states.shape)).float(),
    "the model's numpy generator": lambda net, states, _: (
        states * torch.tensor(net.of_numpy.random((len(states), 1, 1)))
    ),
    "a global generator": lambda net, states, _: states * torch.tensor(GLOBAL.random((len(states), 1, 1))),
    "a loop over rows": lambda net, states, _: torch.stack([row * torch.rand(()) for row in states]),
    "two views": lambda net, states, _: sum(net.blocks[1](torch.cat([states, 2 * states])).chunk(2)),
    "only real tokens": lambda net, states, real: states.masked_scatter(real[..., None], F.dropout(states[real])),
    "complex noise": lambda net, states, _: states * torch.randn(len(states), 1, 1, dtype=torch.cfloat).imag,
    "multinomial": lambda net, states, _: states * torch.ones(len(states), 3).multinomial(1)[..., None].add(1),
}


def run(task, name, ranks=1, *settings):
    """The weights, the eval loss, and whether each row went alone."""
    reports = train(toy(SGD, "run.steps=3", f"run.dir={name}", *settings), ranks, task)
    return (
        weights(name),
        reports[-1].scores["loss"],
        ALONE in Path(name, "logs/rank-0.log").read_text().split("step 1/")[0],
    )


def assert_same(first, second, task):
    train(toy("optim.lr=0", "run={dir: start, steps: 1}"), 1, task)
    assert torch.dist(first[0], second[0]) < 1e-5 * torch.dist(first[0], weights("start"))
    assert first[1:] == pytest.approx(second[1:], rel=1e-5)


@pytest.mark.parametrize("name", KEYED | UNKEYED)
def test_two_cuts_agree(name):
    task = task_of((KEYED | UNKEYED)[name])
    whole, cut = run(task, "whole"), run(task, "cut", 1, "batch={micro: 2, eval_size: 5}", "memory.recompute=true")
    assert_same(whole, cut, task)
    assert whole[2] == (name in UNKEYED)


@pytest.mark.parametrize(
    ("name", "setting"),
    first_then_long(
        [
            ("layerdrop", "memory.shard=full"),
            *itertools.product(
                ["diffusion", "a recurrent layer", "torch's transformer"], ["seed=0", "memory.shard=full"]
            ),
            ("a reentrant checkpoint", "seed=0"),
            ("layerdrop", "memory={shard: optimizer, recompute: true}"),
        ]
    ),
)
def test_so_do_one_rank_and_three(name, setting):
    task = task_of((KEYED | UNKEYED)[name])
    assert_same(
        run(task, "one", 1, "optim.weight_decay=0.1"), run(task, "three", 3, "optim.weight_decay=0.1", setting), task
    )


@pytest.mark.long
def test_compiled_blocks_draw_the_same_numbers():
    task = task_of(lambda net, states, _: net.blocks[2](states))
    compiled = run(task, "compiled", 1, "run.compile=true", "memory.recompute=true", "batch.micro=5")
    assert_same(run(task, "eager"), compiled, task)
    assert not re.search("slower|run again", Path("compiled/logs/rank-0.log").read_text())


@pytest.mark.parametrize("family", first_then_long(["wav2vec2", "hubert", "wavlm"]))
def test_sharded_speech_models_drop_the_same_layers(family):
    job, losses = JOBS["ctc"](family, dropout=True), []
    job.lr = 0.01
    for ranks, shard in (1, "none"), (2, "full"):
        words = [
            "data.eval=null",
            "model.config.layerdrop=0.5",
            f"run={{dir: {shard}, steps: 4}}",
            f"memory.shard={shard}",
        ]
        losses.append([report.loss for report in train(load(job.settings(), words), ranks)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_stock_gpt2_is_recomputed_without_its_cache():
    def gradient(recompute):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2))
        rows, settings = torch.randint(9, (6, 5)), {"memory.recompute": recompute}
        for step in samestep.Loop(model, rows, 6, steps=1, dir=str(recompute), settings=settings):
            step.backward(lambda model, ids: model(ids, labels=ids).loss * len(ids))
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradient(True), gradient(False))


@pytest.mark.parametrize("gate", ["a coin", "the step"])
def test_a_loss_that_mixes_rows_only_in_some_steps_is_refused(gate):
    def loss(model, points):
        if torch.rand(1) < 0.15 if gate == "a coin" else step.number > 7:
            mixed.append(is_planned())
            points = points.lerp(points.roll(1, 0), 0.4)
        return model(points).sin().sum()

    mixed = []
    torch.manual_seed(0)
    with pytest.raises(samestep.Refusal, match=r"(?s)mixes examples.*Step \d+ is saved"):
        for step in samestep.Loop(nn.Linear(4, 4), torch.randn(24, 4), 6, steps=60, dir="run"):
            step.backward(loss)
    assert not any(mixed)


def test_a_draw_without_rows_is_the_steps_and_one_with_rows_the_examples():
    seen = {}

    def draw(net, states, is_real):
        weight, noise = torch.rand(2), torch.rand(len(states), 2)
        if is_planned() and net.training:
            seen.setdefault(running().micro.step, []).append((weight.tolist(), noise.tolist()))
        return states

    train(toy("run.steps=3", "batch={size: 4, micro: 2}"), 1, task_of(draw))
    weights = [{tuple(weight) for weight, _ in seen[step]} for step in (2, 3)]
    assert [len(each) for each in (*weights, weights[0] | weights[1])] == [1, 1, 2]
    assert len({tuple(row) for step in (2, 3) for _, noise in seen[step] for row in noise}) == 8


def test_a_generator_that_the_loss_seeds_itself_gives_its_own_numbers():
    def draw(net, states, _):
        fixed = torch.randn(6, generator=torch.Generator().manual_seed(5))
        if is_planned() and net.training:
            seen.add(tuple(fixed.tolist()))
        return states * fixed

    seen = set()
    train(toy("run.steps=2"), 1, task_of(draw))
    assert seen == {tuple(torch.randn(6, generator=torch.Generator().manual_seed(5)).tolist())}


def test_so_does_one_that_it_seeds_for_each_row_or_in_a_fork():
    def draw(net, states, is_real):
        lengths = is_real.sum(dim=1).tolist()
        own = [torch.rand((), generator=torch.Generator().manual_seed(length)).item() for length in lengths]
        with torch.random.fork_rng([]):
            torch.manual_seed(99)
            own.append(torch.rand(()).item())
        seen.update(zip([*lengths, 99], own, strict=True))
        return states

    seen = set()
    train(toy("run.steps=2"), 1, task_of(draw))
    assert seen == {
        (at, torch.rand((), generator=torch.Generator().manual_seed(at)).item()) for at in [*range(1, 7), 99]
    }


class Branching(nn.Module):
    """Only rare rows, which the checks before step 1 do not meet, make it call `rarely`."""

    def __init__(self, rarely):
        super().__init__()
        self.first, self.dropout, self.rarely = nn.Linear(4, 4), nn.Dropout(0.3), rarely

    def forward(self, points, is_rare):
        states = self.first(points) * random.uniform(0.5, 1)
        return self.dropout(self.rarely(self, states, is_rare[:, None]) if is_rare.any() else states).sin().sum()


RARELY = {
    "the same dropout": lambda net, states, is_rare: states + net.dropout(states) * is_rare,
    "numpy": lambda net, states, is_rare: (
        states + torch.tensor([[each and np.random.randn()] for each in is_rare.flatten().tolist()]).float()
    ),
    "a kernel": lambda net, states, is_rare: torch.where(is_rare, F.rrelu(states, training=True), states),
    "a generator of the script": lambda net, states, is_rare: (
        states + is_rare * torch.tensor(GLOBAL.random(states.shape)).float()
    ),
}


@pytest.mark.parametrize("name", RARELY)
def test_what_only_rare_rows_draw_changes_with_no_cut_and_no_resume(name):
    def trained(folder, micro, steps):
        torch.manual_seed(0)
        model, rows = Branching(RARELY[name]), [(torch.randn(4), at in (13, 17, 22)) for at in range(48)]
        loop = samestep.Loop(model, rows, 12, steps=steps, shuffle=False, dir=folder, settings={"batch.micro": micro})
        for step in loop:
            step.backward(lambda model, batch: model(*batch))
            torch.optim.SGD(model.parameters(), 0.1).step()
        return model.state_dict()

    trained("cut", 3, 2)
    torch.testing.assert_close(trained("cut", 5, 4), trained("whole", "auto", 4), rtol=0, atol=1e-6)


def test_a_model_that_draws_nothing_is_not_intercepted():
    class Watched(task_of(lambda net, states, _: states)):
        def model(self):
            model = super().model()
            model.blocks[0][2].p = 0
            return model

        def loss(self, model, batch):
            if is_planned() and model.training:
                intercepted.append(torch.overrides.has_torch_function(batch[:1]))
            return super().loss(model, batch)

    intercepted = []
    train(toy("run.steps=2"), 1, Watched)
    assert set(intercepted) == {False}


def test_by_pass_takes_torchs_own_dropout_and_sharded_ranks_still_skip_the_same_layers():
    def draw(net, states, is_real):
        assert not is_planned() or "_Dropout" not in str(states.grad_fn and states.grad_fn.next_functions)
        return layerdrop(net, net.lstm(states)[0], is_real)

    task, by_pass = task_of(draw), "run.randomness=by_pass"
    one, again = run(task, "one", 1, by_pass), run(task, "again", 1, by_pass)
    two = run(task, "two", 2, by_pass, "memory.shard=full")
    assert (one[0].equal(again[0]), one[0].allclose(two[0]), one[2]) == (True, False, False)


def loop_that_begins_to_draw_later(name, micro, steps=5):
    torch.manual_seed(0)
    task, model = task_of(None)(toy()), Net(lambda net, states, _: states).eval()
    loop = samestep.Loop(model, ROWS, 6, steps=steps, dir=name, collate=task.collate, settings={"batch.micro": micro})
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in loop:
        model.train(step.number > 1)
        model.draw = diffusion if step.number > 2 else model.draw
        step.backward(task.loss)
        optimizer.step()
    return load_file(f"{name}/model/model.safetensors")


def test_draws_that_begin_in_mid_run_are_keyed_too_and_a_resume_finds_the_same():
    whole = loop_that_begins_to_draw_later("whole", "auto")
    under_torchrun(2, lambda: loop_that_begins_to_draw_later("cut", 2, steps=3) and None)
    torch.testing.assert_close(loop_that_begins_to_draw_later("cut", 4), whole, rtol=0, atol=1e-6)
    assert ALONE not in Path("whole/logs/rank-0.log").read_text().split("Step 2")[0]
    assert "cannot be keyed" not in Path("whole/logs/rank-0.log").read_text()


@pytest.mark.parametrize(("seed", "workers"), first_then_long([(None, 1), (7, 0), (7, 2)]))
def test_transformers_masking_collator_follows_the_example(seed, workers):
    words = tiny.tokenizer("<s> $A </s>")
    words.mask_token = "<unk>"

    class Masked(samestep.Task):
        collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.3, seed=seed)

        def dataset(self, split):
            return [dict(words(text)) for text in tiny.sentences(14, 1)] if split != "test" else None

        def model(self):
            sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
            config = transformers.BertConfig(vocab_size=len(words), tie_word_embeddings=False, **sizes)
            return transformers.BertForMaskedLM(config)

        def collate(self, examples):
            return self.collator(examples)

        def loss(self, model, batch):
            logits = model(batch["input_ids"], batch["attention_mask"]).logits
            return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")

    whole = run(Masked, "whole")
    assert_same(whole, run(Masked, "cut", 1 if seed else 2, "batch.micro=2", f"data.workers={workers}"), Masked)
    assert seed or not whole[2]


class Augmenter:
    def __init__(self):
        self.of_python, self.of_torch = random.Random(), torch.Generator()

    def __call__(self):
        return [self.of_python.random(), torch.rand((), generator=self.of_torch).item(), GLOBAL.random()]


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms, self.late = [Augmenter()], None

    def __len__(self):
        return 8

    def __getitem__(self, row):
        self.late = self.late or np.random.RandomState()
        return torch.tensor([row, *self.transforms[0](), self.late.rand()], dtype=torch.float64)


def test_generators_that_a_dataset_holds_follow_the_row_and_the_epoch():
    def drawn(workers):
        def loss(model, batch):
            if is_planned():
                found.update({(step.epoch, row): numbers for row, *numbers in batch.tolist()})
            return model(batch.float()).sum()

        found, dataset = {}, torch.utils.data.Subset(Augmented(), range(8))
        settings = {"data.workers": workers, "batch.micro": 4 - workers}
        for step in samestep.Loop(nn.Linear(5, 1), dataset, 4, epochs=2, dir=f"run{workers}", settings=settings):
            step.backward(loss)
        return found

    here = drawn(0)
    assert drawn(2) == here
    assert len({number for numbers in here.values() for number in numbers}) == 2 * 8 * 4


@pytest.mark.parametrize("lora", first_then_long([{"rank": 2, "dropout": 0.2}, {}]))
def test_who_wrote_the_class_and_whether_it_packs_changes_nothing(lora, capsys):
    class Empty(Classification):
        pass

    class Padded(Classification):
        def collate(self, examples):
            return super().collate(examples)

    job, models = JOBS["classification"]("bert", dropout=True), []
    job.lr = 1
    for task in None, Empty, Padded:
        folder = samestep.train(job.settings(lora=lora), "data.eval=null", f"run.dir={len(models)}x", task=task)
        models.append(vector(job.load(folder)))
        assert ("Rows are packed" in capsys.readouterr().out) == (task is not Padded)
    assert models[0].equal(models[1])
    assert torch.dist(models[0], models[2]) < 1e-5 * torch.dist(models[0], vector(job.load("given")))
