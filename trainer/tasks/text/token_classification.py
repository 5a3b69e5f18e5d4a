"""A tag for each word, as in named-entity recognition. A word is scored on its first token."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, HuggingFaceTask, Pretrained, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.text import labels


class TokenClassification(HuggingFaceTask):
    self_contained = True
    takes_template = False
    auto_class = transformers.AutoModelForTokenClassification
    peft_task = "TOKEN_CLS"
    has_plain_path = True
    metric_names = ("f1", "precision", "recall", "accuracy")

    @dataclass(frozen=True)
    class Options:
        labels: list[str] = option([], "The tags, in order. Default: the model's own if they fit, else the data's.")

    def load_tokenizer(self) -> Any:
        tokenizer = super().load_tokenizer()
        if not tokenizer.is_fast:
            raise Refusal(f"The tokenizer of {self.files.name} cannot say which word a token is of. Use another model.")
        if getattr(tokenizer, "add_prefix_space", None) is False and _joins_words(tokenizer):  # as RoBERTa's does
            return self.files.holding("tokenizer_config.json").load(transformers.AutoTokenizer, add_prefix_space=True)
        return tokenizer

    def configure(self, config: Any) -> None:
        has_head = labels.has_head(config, self.auto_class)
        if self.config.data.train or not has_head:
            found = self.count_values("train", "tags", lambda row: map(str.strip, _items(row, self.target)))
            labels.fit_head(config, self.options.labels, labels.class_names(found), has_head)

    def load_pretrained(self, files: Pretrained, config: Any) -> Any:
        model = super().load_pretrained(files, config)
        return labels.reorder_head(model, self.pretrained_config.id2label) if files == self.files else model

    @cached_property
    def classes(self) -> labels.Classes:
        return labels.Classes(self.model_config.id2label)

    def cache_key(self) -> Any:
        return [super().cache_key(), self.model_config.id2label]

    def startup_warnings(self, precision: str) -> list[str]:
        found = super().startup_warnings(precision)
        if all(name.isdigit() for name in self.classes.names.values()):
            found.append("The tags are numbers, so F1 counts each word as an entity. Name them with options.labels.")
        return found

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        examples = [self._sentence(row, split) for row in rows]
        if len(rows) > 30 and all(len(example.fields["words"]) == 1 for example in examples):
            raise Refusal(
                f"{rows[0].file} has a row for each word, but a row has to be a sentence. Give lists of words, or save "
                "it as a .conll file, with a blank line after each sentence."
            )
        return [[example] for example in examples]

    def _sentence(self, row: Row, split: Split) -> Encoded:
        words, counts = _items(row, self.only_input("words")), dict[str, int]()
        if added := [word for word in (words[0], words[-1]) if self.bare(word) != word]:
            fault = f"has {added[0]} among its words, which the tokenizer adds itself. Remove it, with its tag."
            counts |= self.leave_out("control_tokens", fault)
        windows, firsts = zip(*self._windows(words), strict=True)
        counts |= self.token_counts([token for window in windows for token in window], truncated=False)
        counts["read in several windows"] = len(windows) > 1
        fields = {"words": words, "windows": list(windows), "firsts": list(firsts)}
        if split != "test":
            if len(tags := _items(row, self.target)) != len(words):
                raise BadRow(f"has {len(words)} words, but {len(tags)} tags.")
            if "-100" in tags and "-100" not in self.options.labels:
                fault = "has the tag -100, as if its words were tokens. Give whole words, each with its own tag."
                counts |= self.leave_out("control_tokens", fault)
            fields["tags"] = [self.classes.find(tag.strip(), counts) for tag in tags]
        return Encoded(fields, Size(len(windows) * max(map(len, windows)), len(words)), counts)

    def _windows(self, words: list[str]) -> Iterator[tuple[list[int], list[int]]]:
        """As many whole words as fit, again and again: their tokens, and where each word begins."""
        lengths = Counter(self.tokenizer(words, is_split_into_words=True, add_special_tokens=False).word_ids())
        unknown = self.tokenizer.unk_token or "?"  # for a word that has no token, such as a zero-width space
        words = [word if lengths[at] else unknown for at, word in enumerate(words)]
        start, room = 0, self.max_length - self.tokenizer.num_special_tokens_to_add()
        while start < len(words):
            totals = itertools.accumulate(lengths[at] or 2 for at in range(start, len(words)))
            count = max(sum(1 for _ in itertools.takewhile(room.__ge__, totals)), 1)
            part = words[start : start + count]
            window = self.tokenizer(part, is_split_into_words=True, truncation=True, max_length=self.max_length)
            owners = window.word_ids()
            yield window["input_ids"], [owners.index(at) for at in range(count)]
            start += count

    def shortened(self, example: Any, most: int) -> Any:
        if sum(map(len, example["windows"])) <= most:
            return example
        firsts = [at for at in example["firsts"][0] if at < most]
        words = {name: example[name][: len(firsts)] for name in ("words", "tags") if name in example}
        return example | words | {"windows": [example["windows"][0][:most]], "firsts": [firsts]}

    def collate(self, examples: list[Any]) -> Any:
        windows = [pair for e in examples for pair in zip(e["windows"], e["firsts"], strict=True)]
        inputs = kit.padded_inputs([ids for ids, _ in windows], self.tokenizer.pad_token_id)
        width = inputs["input_ids"].shape[1]
        words = torch.tensor([row * width + at for row, (_, firsts) in enumerate(windows) for at in firsts])
        tags = torch.tensor([tag for e in examples for tag in e["tags"]]) if "tags" in examples[0] else None
        return {"inputs": inputs, "words": words, "tags": tags, "lengths": [len(e["words"]) for e in examples]}

    def pack(self, examples: list[Any], share: float) -> Any:
        batch = self.collate(examples)
        return batch | {"inputs": self.packed(batch["inputs"], share)}

    def _logits(self, model: Any, batch: Any) -> Tensor:
        """Words x tags."""
        logits: Tensor = self.forward(model, batch["inputs"]).logits
        return logits.flatten(0, 1).index_select(0, batch["words"]).float()

    def loss(self, model: Any, batch: Any) -> Tensor:
        return F.cross_entropy(self._logits(model, batch), batch["tags"], reduction="sum")

    def predict(self, model: Any, batch: Any) -> list[Any]:
        return self._decide(self._logits(model, batch), batch)

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, list[Any]]:
        logits = self._logits(model, batch)
        return F.cross_entropy(logits, batch["tags"], reduction="sum"), self._decide(logits, batch)

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        return [self._logits(model, batch).sum(dim=0)]

    def _decide(self, logits: Tensor, batch: Any) -> list[Any]:
        return [self._names(tags.tolist()) for tags in logits.argmax(dim=1).cpu().split(batch["lengths"])]

    def _names(self, tags: list[int]) -> list[str]:
        return [self.classes.names[tag] for tag in tags]

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        return scores(predictions, list(map(self._names, dataset.column("tags"))))

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        given = [(" ".join(self.tokenizer.convert_ids_to_tokens(ids)), False) for ids in example["windows"]]
        return [*given, (_tagged(example["words"], self._names(example["tags"])), True)]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        words = example["words"]
        return {"prediction": _tagged(words, prediction), "target": _tagged(words, self._names(example["tags"]))}


def _items(row: Row, column: str) -> list[str]:
    """A list, or a text that holds one: in brackets, or with spaces between its items."""
    if not isinstance(items := row.value(column), list):
        items = labels.bracketed(text := row.text(column)) or re.findall(r"[^ \t\n]+", text)
    if not items or not all(isinstance(item, str | int) for item in items):
        raise BadRow(f"must have a list of words or tags in column {column!r}, none of them null.")
    return list(map(str, items))


def _joins_words(tokenizer: Any) -> bool:
    ids = tokenizer(["a", "b"], is_split_into_words=True, add_special_tokens=False)["input_ids"]
    return "ab" in tokenizer.decode(ids)


def _tagged(words: list[str], tags: list[str]) -> str:
    return " ".join(f"{word}/{tag}" for word, tag in zip(words, tags, strict=True))


def scores(predictions: list[list[str]], references: list[list[str]]) -> dict[str, float]:
    sides = predictions, references
    found, wanted = ({(at, *span) for at, tags in enumerate(side) for span in _spans(tags)} for side in sides)
    right = len(found & wanted)
    words = [guess == tag for pair in zip(*sides, strict=True) for guess, tag in zip(*pair, strict=True)]
    return {
        "f1": 2 * right / max(len(found) + len(wanted), 1),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(wanted), 1),
        "accuracy": sum(words) / len(words),
    }


def _spans(tags: list[str]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, start and end, in IOB1, BIO, BIOES or BILOU. A tag with no such prefix is one by itself."""
    start, kind = 0, None
    for at, tag in enumerate([*tags, "O"]):
        parts = re.fullmatch(r"([BIESLU])(?:[-_](.*))?", tag, re.IGNORECASE)
        prefix, new = (parts[1].upper(), parts[2] or "") if parts else ("S", None if tag.upper() == "O" else tag)
        if kind is not None and (new != kind or prefix in "BSU"):
            yield kind, start, at
            kind = None
        if kind is None:
            start, kind = at, new
        if kind is not None and prefix in "ESLU":
            yield kind, start, at + 1
            kind = None
