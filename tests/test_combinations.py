"""Features drawn together, in training mode, against plain PyTorch with the masks of one samestep run replayed.

A new source, objective or mode belongs in the tables below.
"""

import contextlib
import functools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import samestep
from samestep.configs.errors import Restart, Stopped
from samestep.configs.load import load
from samestep.trainer.checkpoint import manifest
from samestep.trainer.models import nf4
from samestep.trainer.run import commands
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step import stepper
from samestep.trainer.step.passes import running
from samestep.trainer.tasks import create_model, create_task
from support import tiny
from support.cases import next_token_loss
from support.four_bits import in_4_bits
from support.masks import recorded, replayed
from support.ranks import lines, on_ranks, train
from support.toy import is_planned

STEPS, RATE = 3, 0.05
ROWS = [
    {"text": f"{at} {a}", "other": f"{b} {at}"}
    for at, a, b in zip(range(16), *map(tiny.sentences, (16, 16), (1, 2)), strict=True)
]
POINTS = torch.randn(16, 5, generator=torch.Generator().manual_seed(0))

TABLES = {
    "table": ["data.train=../all.jsonl"],
    "steps in tokens": ["data.train=../all.jsonl", "batch={size: null, tokens: 300}"],
    "stream": ["data={train: ../all.jsonl, stream: true}"],
    "mixture": ["data={train: [../few.jsonl, ../rest.jsonl], weights: [1, 5]}"],
    "streamed mixture": ["data={train: [../few.jsonl, ../rest.jsonl], weights: [1, 2], stream: true}"],
}
DATASETS = {"dataset": [], "iterable": ["options.iterable=true"]}
MEMORY = [
    "shard: none",
    "shard: none, recompute: true",
    "shard: optimizer",
    "shard: full, recompute: true",
    "shard: full, offload: true",
]


class Objective:
    task, tolerance = None, 1e-5

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), RATE)


class Text(Objective):
    """It is trained on each row's text. A recorded pass is one row, which the number at its start tells."""

    sources, auto, changes = TABLES, transformers.AutoModelForCausalLM, {"attn_pdrop": 0.1, "resid_pdrop": 0.1}
    make = staticmethod(tiny.gpt2)

    def __init__(self):
        self.folder = str(Path(self.make(Path(type(self).__name__))).absolute())
        self.auto.from_pretrained(self.folder, **self.changes).config.save_pretrained(self.folder)
        self.words = transformers.AutoTokenizer.from_pretrained(self.folder)
        self.settings = {"task": "causal_lm", "model": {"name": self.folder}, "data": {"target": None}}

    def initial(self):
        return self.auto.from_pretrained(self.folder, attn_implementation="eager").train()

    def trained(self):
        return self.auto.from_pretrained("run/model")

    def row_of(self, inputs):
        return ROWS[int(self.words.decode(inputs["input_ids"][0], skip_special_tokens=True).split()[0])]

    def ids(self, batch):
        return [*self.words(self.row_of(batch[0])["text"]).input_ids, self.words.eos_token_id]

    def loss(self, model, passes):
        sums = []
        for batch, masks in passes:
            with replayed(masks):
                sums.append(next_token_loss(model, self.ids(batch), 1))
        return sum(loss for loss, _ in sums) / sum(terms for _, terms in sums)


class FourBits(Text):
    """LoRA, on weights that transformers has rounded to 4 bits."""

    def __init__(self):
        super().__init__()
        self.settings["model"] |= {"frozen_dtype": "nf4", "lora": {"rank": 2, "dropout": 0, "merge": False}}
        with contextlib.chdir(tempfile.mkdtemp(dir=Path.cwd())):
            train(config(self, "table", "optim.lr=0", "run.steps=1"))
            self.first_adapter = Path("run/model").absolute()

    def initial(self):
        return self.adapted(self.first_adapter).train()

    def trained(self):
        return self.adapted("run/model")

    def adapted(self, adapter):
        base = self.auto.from_pretrained(self.folder, attn_implementation="eager", **in_4_bits())
        return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)


class EightBits(Text):
    """Its rows are whole blocks, so bitsandbytes' own optimizer is the reference."""

    make = staticmethod(functools.partial(tiny.gpt2, width=256))
    tolerance = 1e-3  # rounding may tip a moment into the next code. AdamW's update is seven times as far

    def __init__(self):
        super().__init__()
        self.settings["optim"] = {"name": "adamw8bit", "lr": 1e-3, "eps": 1e-3, "weight_decay": 0}

    def optimizer(self, model):
        nf4.library()
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(model.parameters(), lr=1e-3, eps=1e-3, weight_decay=0)


class Balanced(Text):
    changes, make = {"attention_dropout": 0.1}, staticmethod(tiny.mixtral)

    def loss(self, model, passes):
        layers = []
        with model.register_forward_hook(lambda _, __, output: layers.extend(output.router_logits)):
            loss = super().loss(model, passes)
        balancing = load_balancing_loss_func(tuple(layers), model.num_experts, model.num_experts_per_tok)
        return loss + model.router_aux_loss_coef * balancing


class Contrastive(Text):
    auto, changes = transformers.AutoModel, {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    make = staticmethod(functools.partial(tiny.bert, head=False))

    def __init__(self):
        super().__init__()
        self.settings |= {"task": "embedding", "data": {"input": ["text", "other"]}}

    def loss(self, model, passes):
        rows, vectors = [self.row_of(batch[0][0]) for batch, _ in passes], []
        for row, (_, masks) in zip(rows, passes, strict=True):
            with replayed(masks):
                inputs = (self.words(text, return_tensors="pt") for text in row.values())
                vectors.append(F.normalize(torch.cat([model(**each).last_hidden_state.mean(1) for each in inputs])))
        anchors, positives = torch.stack(vectors).unbind(1)
        is_repeat = torch.tensor([[row is other for other in rows] for row in rows]).fill_diagonal_(False)
        return F.cross_entropy((20 * anchors @ positives.T).masked_fill(is_repeat, -torch.inf), torch.arange(len(rows)))


class Points(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(POINTS)


class OwnTask(samestep.Task):
    @dataclass
    class Options:
        iterable: bool = False

    def dataset(self, split):
        return None if split != "train" else Points() if self.options.iterable else POINTS

    def model(self):
        layers = [nn.Linear(5, 5), nn.BatchNorm1d(5, eps=0.01), nn.Tanh(), nn.Dropout(0.2)]
        return nn.Sequential(nn.Sequential(*layers), nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.1)))

    def loss(self, model, batch):
        return (model(batch) - batch).square().sum()


class Normed(Objective):
    """A user's task with batch norm. The recorded pass is the whole step."""

    sources, task, settings = DATASETS, OwnTask, {}

    def initial(self):
        return create_model(create_task(load({}), OwnTask))

    def trained(self):
        (model := self.initial()).load_state_dict(load_file("run/model/model.safetensors"))
        return model

    def loss(self, model, passes):
        ((batch, masks),) = passes
        with replayed(masks):
            return (model(batch) - batch).square().sum() / len(batch)


OBJECTIVES = [Text, Balanced, Contrastive, Normed, FourBits, EightBits]


def config(objective, source, *overrides):
    usual = {
        "device": "cpu",
        "batch": {"size": 6, "uneven": True},
        "optim": {"name": "sgd", "lr": RATE},
        "run": {"dir": "run", "steps": STEPS},
        "checkpoint": {"every": 1},
        "wandb": {"mode": "disabled"},
    }
    steady = "optim={clip: null, schedule: constant}"
    return load(usual | objective.settings, [steady, *objective.sources[source], *overrides])


def state(model):
    return torch.cat([value.double().flatten() for _, value in sorted(model.state_dict().items())])


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """For an objective and a source: the objective, and the model's state at the start and at the end."""
    root = tmp_path_factory.mktemp("combinations")
    for name, rows in {"all": ROWS, "few": ROWS[:4], "rest": ROWS[4:]}.items():
        tiny.write_table(root / f"{name}.jsonl", rows)
    with contextlib.chdir(root):
        objectives = {kind: kind() for kind in OBJECTIVES}

    @functools.cache
    def reference(kind, source):
        objective = objectives[kind]
        with contextlib.chdir(tempfile.mkdtemp(dir=root)), recorded() as steps:
            train(config(objective, source, f"batch.micro={'auto' if kind is Normed else 1}"), 1, objective.task)
        start = state(model := objective.initial())
        optimizer = objective.optimizer(model)
        for step in range(1, STEPS + 1):
            model.zero_grad()
            objective.loss(model, [each for _, each in sorted(steps[step].items())]).backward()
            optimizer.step()
        return objective, start, state(model)

    return root, reference


@dataclass
class Start:
    ranks: int
    memory: str
    micro: object
    log_every: int
    as_for_long_rows: bool
    on_cards: bool

    def config(self, objective, source):
        micro, memory = "auto" if isinstance(objective, Normed) else self.micro, [f"memory={{{self.memory}}}"]
        if self.as_for_long_rows and type(objective) in (Text, FourBits, EightBits):
            memory.append(f"memory={{tiles: true, context_parallel: {self.ranks}}}")
        if self.as_for_long_rows and self.on_cards:
            memory.append("memory={recompute: true, offload_activations: true}")
        device = "device=cuda" if self.on_cards else "device=cpu"
        others = f"batch.micro={micro}", f"log.every={self.log_every}", device, "precision=fp32"
        return config(objective, source, *memory, *others)

    def run(self, cards, objective, source, stops=False, fails_in=None):
        arguments = self.config(objective, source), objective.task, stops, fails_in
        if self.on_cards:
            return cards.run(self.ranks, on_one_rank, *arguments)
        return on_ranks(self.ranks, functools.partial(on_one_rank, *arguments))


STARTS = st.builds(
    Start,
    st.sampled_from([2, 3, 1]),
    st.sampled_from(MEMORY),
    st.sampled_from(["auto", 1, 2]),
    st.sampled_from([1, 2, 100]),
    st.sampled_from([True, True, False]),
    st.sampled_from([False, False, True]),
)
JOBS = st.sampled_from([(kind, source) for kind in OBJECTIVES for source in kind.sources])


def running_out_in(step):
    """Once, on the first rank to have a pass of that step that can be halved."""
    named_sums = stepper.named_sums

    def failing(value):
        micro = running().micro
        if is_planned() and micro.step == step and len(micro.rows) > 1 and micro.traits.is_cut_free:
            with contextlib.suppress(FileExistsError):
                Path("struck").touch(exist_ok=False)
                raise torch.OutOfMemoryError("injected")
        return named_sums(value)

    return mock.patch.object(stepper, "named_sums", failing)


def on_one_rank(config, task, stops, fails_in, place):
    """`stops` after step 1."""
    if stops:
        Path("stop").touch()
    with running_out_in(fails_in), pytest.raises(Stopped) if stops else contextlib.nullcontext():
        list(commands.train(config, place, task, StopRequest([Path("stop")] if stops else [])))


def check(references, cards, job, first, resumed, fails_in):
    root, reference = references
    (objective, start, expected), source = reference(*job), job[1]
    with contextlib.chdir(folder := tempfile.mkdtemp(dir=root)):
        if resumed:
            first.run(cards, objective, source, stops=True)
            assert manifest.saved_steps(Path("run")) == [1]
        last = resumed or first
        with contextlib.suppress(Restart):
            last.run(cards, objective, source, fails_in=fails_in)
        if not Path("run/model").exists():  # as the launcher would
            last.run(cards, objective, source)
        assert lines("run/metrics.jsonl")[-1]["step"] == STEPS
        assert torch.dist(state(objective.trained()), expected) < objective.tolerance * torch.dist(expected, start)
    shutil.rmtree(folder)


def drawing(count):
    quick = settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    drawn = given(job=JOBS, first=STARTS, resumed=st.none() | STARTS, fails_in=st.sampled_from([2, 3, None]))
    return lambda test: quick(drawn(test))


@drawing(5)
def test_a_few_combinations(references, gpus, untraced, job, first, resumed, fails_in):
    check(references, gpus, job, first, resumed, fails_in)


@pytest.mark.long
@pytest.mark.timeout(900)
@drawing(22)
def test_many_combinations(references, gpus, untraced, job, first, resumed, fails_in):
    check(references, gpus, job, first, resumed, fails_in)


@pytest.mark.exhaustive
@pytest.mark.timeout(2400)
@drawing(150)
def test_very_many_combinations(references, gpus, untraced, job, first, resumed, fails_in):
    check(references, gpus, job, first, resumed, fails_in)


@pytest.mark.long
@pytest.mark.parametrize("kind", [FourBits, EightBits])
def test_all_that_saves_memory_at_once(references, gpus, untraced, kind):
    first, resumed = (Start(ranks, "shard: full", "auto", 1, True, True) for ranks in (3, 2))
    check(references, gpus, (kind, "stream"), first, resumed, 2)
