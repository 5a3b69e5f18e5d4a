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
from samestep.configs.errors import Restart
from samestep.configs.load import load
from samestep.trainer.step import stepper
from samestep.trainer.step.passes import running
from samestep.trainer.tasks import create_model, create_task
from support import tiny
from support.cases import next_token_loss
from support.masks import recorded, replayed
from support.ranks import lines, stop_at, train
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


class Text:
    """It is trained on each row's text. A recorded pass is one row, which the number at its start tells."""

    sources, task, auto, changes = (
        TABLES,
        None,
        transformers.AutoModelForCausalLM,
        {"attn_pdrop": 0.1, "resid_pdrop": 0.1},
    )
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


class Normed:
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


OBJECTIVES = [Text, Balanced, Contrastive, Normed]


def config(objective, source, *overrides):
    usual = {
        "device": "cpu",
        "batch": {"size": 6, "uneven": True},
        "optim": {"name": "sgd", "lr": RATE, "clip": None, "schedule": "constant"},
        "run": {"dir": "run", "steps": STEPS},
        "checkpoint": {"every": 1},
        "wandb": {"mode": "disabled"},
    }
    return load(usual | objective.settings, [*objective.sources[source], *overrides])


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
        for step in range(1, STEPS + 1):
            model.zero_grad()
            objective.loss(model, [each for _, each in sorted(steps[step].items())]).backward()
            torch.optim.SGD(model.parameters(), RATE).step()
        return objective, start, state(model)

    return root, reference


@dataclass
class Start:
    ranks: int
    memory: str
    micro: object
    log_every: int
    as_for_long_rows: bool

    def config(self, objective, source):
        micro = "auto" if isinstance(objective, Normed) else self.micro
        is_split = self.as_for_long_rows and type(objective) is Text
        memory = self.memory + f", tiles: true, context_parallel: {self.ranks}" * is_split
        return config(objective, source, f"memory={{{memory}}}", f"batch.micro={micro}", f"log.every={self.log_every}")


STARTS = st.builds(
    Start,
    st.sampled_from([2, 3, 1]),
    st.sampled_from(MEMORY),
    st.sampled_from(["auto", 1, 2]),
    st.sampled_from([1, 2, 100]),
    st.sampled_from([True, True, False]),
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


def check(references, job, first, resumed, fails_in):
    root, reference = references
    objective, start, expected = reference(*job)
    with contextlib.chdir(folder := tempfile.mkdtemp(dir=root)):
        if resumed:
            stop_at(1, first.config(objective, job[1]), first.ranks, objective.task, first=True)
        last = resumed or first
        with running_out_in(fails_in), contextlib.suppress(Restart):
            train(last.config(objective, job[1]), last.ranks, objective.task)
        if not Path("run/model").exists():  # as the launcher would
            train(last.config(objective, job[1]), last.ranks, objective.task)
        assert lines("run/metrics.jsonl")[-1]["step"] == STEPS
        assert torch.dist(state(objective.trained()), expected) < 1e-5 * torch.dist(expected, start)
    shutil.rmtree(folder)


def drawing(count):
    quick = settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    drawn = given(job=JOBS, first=STARTS, resumed=st.none() | STARTS, fails_in=st.sampled_from([2, 3, None]))
    return lambda test: quick(drawn(test))


@drawing(5)
def test_a_few_combinations(references, untraced, job, first, resumed, fails_in):
    check(references, job, first, resumed, fails_in)


@pytest.mark.long
@pytest.mark.timeout(900)
@drawing(22)
def test_many_combinations(references, untraced, job, first, resumed, fails_in):
    check(references, job, first, resumed, fails_in)
