"""For each task a tiny model, data, and the reference: plain PyTorch, each example run alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DistributedSampler

from samestep.configs.load import dump, load
from support import tiny

TRAIN, EVAL, BATCH, LR = 14, 11, 12, 0.2  # so the second step is a short one


@dataclass
class Case:
    settings: dict
    train: list
    eval: list
    load: Callable  # folder -> model
    loss: Callable  # model, row -> (sum, count)
    group: int = 1

    def config(self, *overrides):
        plain = {
            "device": "cpu",
            "batch": {"size": BATCH * self.group},
            "optim": {"name": "sgd", "lr": LR, "clip": None, "schedule": "constant"},
            "run": {"dir": "run", "epochs": 1},
            "log": {"every": 1},
            "wandb": {"mode": "disabled"},
        }
        return load(plain | self.settings, overrides)

    def file(self, *overrides):
        Path("my.yaml").write_text(dump(self.config(*overrides)))
        return "my.yaml"

    def initial(self):
        return self.load(self.settings["model"]["name"])

    @functools.cached_property
    def reference(self):
        """The model after one epoch, each step's loss, and the eval loss."""
        model, losses = self.initial().eval(), []
        order = list(DistributedSampler(self.train, num_replicas=1, rank=0, seed=0))
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        for start in range(0, len(order), BATCH):
            optimizer.zero_grad()
            loss = self.mean_loss(model, [self.train[row] for row in order[start : start + BATCH]])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return model, losses, self.mean_loss(model, self.eval).item()

    def mean_loss(self, model, rows):
        sums, counts = zip(*(self.loss(model, row) for row in rows), strict=True)
        return sum(sums) / sum(counts)

    def error(self, folder="run/model", expected=None):
        """How far the exported model's update is from the expected one, relative to it."""
        expected = self.reference[0] if expected is None else expected
        start, want, got = (vector(model) for model in (self.initial(), expected, self.load(folder)))
        return ((got - want).norm() / (want - start).norm()).item()


def vector(model):
    return torch.cat([p.detach().double().flatten() for _, p in sorted(model.named_parameters())])


def next_token_loss(model, ids, first):
    """The sum over the tokens from position `first` on."""
    ids = torch.tensor(ids)
    return F.cross_entropy(model(ids[None]).logits[0, first - 1 : -1], ids[first:], reduction="sum"), len(ids) - first


class Cases:
    def __init__(self, root):
        self.root = root

    @functools.cache  # noqa: B019
    def __getitem__(self, name):
        folder = self.root / name
        folder.mkdir()
        return CASES[name](folder)


def table_case(folder, task, model, rows, data, load_model, loss, suffix="csv", **settings):
    parts = {"train": rows[:TRAIN], "eval": rows[TRAIN:], "test": rows[TRAIN:]}
    files = {split: tiny.write_table(folder / f"{split}.{suffix}", part) for split, part in parts.items()}
    settings |= {"task": task, "model": {"name": model}, "data": files | data}
    return Case(settings, parts["train"], parts["eval"], load_model, loss)


def pairs():
    return zip(tiny.sentences(TRAIN + EVAL, 1), tiny.sentences(TRAIN + EVAL, 2, longest=6), strict=True)


def classification(folder):
    model = tiny.bert(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"text": text, "label": "abc"[at % 3]} for at, (text, _) in enumerate(pairs())]

    def loss(model, row):
        label = torch.tensor(["abc".index(row["label"])])
        return F.cross_entropy(model(**words(row["text"], return_tensors="pt")).logits, label), 1

    kind = transformers.AutoModelForSequenceClassification
    return table_case(folder, "classification", model, rows, {}, kind.from_pretrained, loss)


def pair_regression(folder):
    model = tiny.bert(folder / "model", labels=["score"])
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"a": a, "b": b, "label": at / 40} for at, (a, b) in enumerate(pairs())]

    def loss(model, row):
        return (model(**words(row["a"], row["b"], return_tensors="pt")).logits[0, 0] - row["label"]) ** 2, 1

    kind = transformers.AutoModelForSequenceClassification
    return table_case(folder, "classification", model, rows, {"input": ["a", "b"]}, kind.from_pretrained, loss)


def answers(folder, make=tiny.gpt2):
    model = make(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"text": prompt, "label": answer} for prompt, answer in pairs()]

    def loss(model, row):
        prompt = words(row["text"] + "\n").input_ids
        answer = words(row["label"], add_special_tokens=False).input_ids
        return next_token_loss(model, [*prompt, *answer, words.eos_token_id], len(prompt))

    kind = transformers.AutoModelForCausalLM
    return table_case(folder, "causal_lm", model, rows, {"max_target_length": 6}, kind.from_pretrained, loss)


def plain_text(folder):
    model = tiny.llama(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows, data = [{"text": text} for text, _ in pairs()], {"target": None, "max_target_length": 6}

    def loss(model, row):
        return next_token_loss(model, [*words(row["text"]).input_ids, words.eos_token_id], 1)

    return table_case(folder, "causal_lm", model, rows, data, transformers.AutoModelForCausalLM.from_pretrained, loss)


def chat(folder):
    model = tiny.llama(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model, add_bos_token=False)
    turns = [[("user", a), ("assistant", b)] * (1 + at % 2) for at, (a, b) in enumerate(pairs())]
    rows = [{"messages": [{"role": role, "content": text} for role, text in talk]} for talk in turns]

    def loss(model, row):
        ids, labels = [], []
        for message in row["messages"]:
            parts = f"<s>{message['role']}\n", f"{message['content']}</s>", "\n"
            for part, learn in zip(parts, (False, message["role"] == "assistant", False), strict=True):
                ids += (new := words(part, add_special_tokens=False).input_ids)
                labels += new if learn else [-100] * len(new)
        logits, labels = model(torch.tensor([ids])).logits[0, :-1], torch.tensor(labels[1:])
        return F.cross_entropy(logits, labels, reduction="sum"), int((labels >= 0).sum())

    data, kind = (
        {"input": "messages", "target": None, "max_target_length": 6},
        transformers.AutoModelForCausalLM,
    )
    return table_case(folder, "causal_lm", model, rows, data, kind.from_pretrained, loss, "jsonl")


CASES = {
    "classification": classification,
    "pair_regression": pair_regression,
    "answers": answers,
    "capped_logits": functools.partial(answers, make=tiny.gemma2),
    "plain_text": plain_text,
    "chat": chat,
}
