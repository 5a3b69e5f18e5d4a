"""Text embeddings, by a contrastive loss whose negatives are all the other texts of the global batch."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, HuggingFaceTask, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.text import labels
from samestep.trainer.tasks.text.sentence_model import SentenceModel

_MISSING = 0  # the key of a negative that a row lacks
_SAMPLE = 200_000  # rows of a stream
_MATCHES = ("1", "true", "yes", "positive", "entailment")
_LABELS = re.compile(  # columns
    r"(?i)(gold_)?labels?|((similarity|relevance|relatedness)_)?score|relevan(ce|t)|similarity"
    r"|is_(duplicate|match|relevant|positive|similar)"
)
_ANCHORS_AT_ONCE = 256  # that are ranked


class Embedding(HuggingFaceTask):
    self_contained = True
    takes_template = False
    peft_task = "FEATURE_EXTRACTION"
    has_plain_path = True
    metric_names = ("recall@1", "mrr")

    @dataclass(frozen=True)
    class Options:
        scale: float = option(20.0, "What cosines are multiplied by: one over the temperature.", low=1e-9)
        document_prefix: str | None = option(None, "Text before each positive and negative. Default: the model's own.")

    @property
    def auto_class(self) -> Any:
        """Of T5 and its kin, only the encoder is used."""
        is_pair = self.pretrained_config.is_encoder_decoder or kit.quirks(self.pretrained_config).hides_decoder
        return transformers.AutoModelForTextEncoding if is_pair else transformers.AutoModel

    @cached_property
    def sentence(self) -> SentenceModel:
        return SentenceModel.of(self.files, getattr(self.pretrained_config.get_text_config(), "hidden_size", 0))

    @cached_property
    def max_length(self) -> int:
        return min(super().max_length, self.sentence.setting("max_seq_length") or self.tokenizer.model_max_length)

    @cached_property
    def prompts(self) -> dict[str, str]:
        """What stands before an anchor and before the other texts, by the names that sentence-transformers has."""
        own = self.sentence.setting("prompts") or {}
        usual, asked = own.get(self.sentence.setting("default_prompt_name"), ""), self.options.document_prefix
        document = next((own[name] for name in ("document", "passage", "corpus") if name in own), usual)
        prompts = {"query": self.config.data.prefix or own.get("query", usual)}
        prompts["document"] = document if asked is None else asked
        if any(prompts.values()) and self.sentence.setting("include_prompt") is False:
            raise Refusal(f"{self.files.name} leaves its prompts out of its pooling, which task embedding cannot do.")
        return prompts

    def fetch_files(self, splits: Sequence[Split]) -> None:
        super().fetch_files(splits)
        if self.restored_from is None:
            self.sentence.dense_weights()

    def cache_key(self) -> Any:
        return [super().cache_key(), self.max_length, self.prompts, self.sentence.setting("do_lower_case")]

    def model_key(self) -> str | None:
        key = super().model_key()
        return key and f"{key}-{_key_of(repr(self.sentence.files))}"

    def model(self) -> nn.Module:
        model = super().model()
        if isinstance(pooler := getattr(model, "pooler", None), nn.Module):  # which is for classifiers
            pooler.requires_grad_(False)
        is_loaded = self.restored_from is None and torch.get_default_device().type != "meta"
        model.dense_layers = self.sentence.dense_layers(with_weights=is_loaded)
        return model

    def load(self, folder: Path) -> nn.Module:
        model = super().load(folder)
        model.dense_layers = self.sentence.dense_layers(with_weights=True)
        return model

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self.sentence.save(folder, min(self.max_positions, self.tokenizer.model_max_length), self.prompts)

    def export(self, model: Any, folder: Path) -> None:
        layers = model.dense_layers
        del model.dense_layers
        super().export(model, folder)
        self.sentence.save_dense_layers(layers, folder)
        if (folder / "adapter_config.json").exists():  # beside a config, sentence-transformers looks for whole weights
            (folder / "config.json").unlink()

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        columns = self.config.data.inputs
        if len(columns) < 2 and split != "test":
            raise Refusal(
                "Task embedding needs data.input=[ANCHOR, POSITIVE], and any columns of negatives after them."
            )
        texts = [self._texts(row, split) for row in rows]
        queries = self._tokens([each[0] for of_row in texts for each in of_row], "query")
        documents = self._tokens([text for of_row in texts for each in of_row for text in each[1:]], "document")
        width = 1 if split == "test" else self._most_texts(split)
        examples = [
            [self._example(each, [queries[each[0]], *map(documents.__getitem__, each[1:])], width) for each in of_row]
            for of_row in texts
        ]
        for row, (first, *_) in zip(rows, examples, strict=True):
            first.counts.update({} if split == "test" else self._unused_labels(row))
        return examples

    def _texts(self, row: Row, split: Split) -> list[tuple[str, ...]]:
        """The anchor, one positive and all negatives, for each of the row's positives."""
        if split == "test":
            return [(row.text(self.config.data.inputs[0]),)]
        anchor, positive, *others = self.config.data.inputs
        if not (positives := _texts_in(row, positive)):
            raise BadRow(f"has nothing in column {positive!r}.")
        negatives = [text for column in others for text in _texts_in(row, column)]
        if 2 + len(negatives) > self._most_texts(split):
            raise BadRow(
                f"has {len(negatives)} negatives, more than any in the stream's sample. Put it first in its file."
            )
        return [(row.text(anchor), text, *negatives) for text in positives]

    @cached_property
    def _most_texts(self) -> Callable[[Split], int]:
        """The most texts in one example of a split. All examples of a step have to have as many outputs."""

        def count(split: Split) -> int:
            most, columns = len(data.inputs), data.inputs[2:]
            for row in itertools.islice(self.rows(split), _SAMPLE if data.stream and split == "train" else None):
                with contextlib.suppress(BadRow):  # encoding names these rows
                    most = max(most, 2 + sum(len(_texts_in(row, column)) for column in columns))
            return most

        data = self.config.data
        return cache(lambda split: self.remember(split, "most texts", lambda: count(split)) if data.inputs[2:] else 2)

    def may_divide(self, row: Row) -> bool:
        return len(_texts_in(row, self.config.data.inputs[1])) > 1

    def _unused_labels(self, row: Row) -> dict[str, int]:
        """Every pair trains as a match, which its label may deny."""
        data, counts = self.config.data, dict[str, int]()
        for column in dict.fromkeys(filter(None, [data.target, *filter(_LABELS.fullmatch, row.cells)])):
            cell = None if column in data.inputs else (row.optional if column == data.target else row.peek)(column)
            given = {labels.plain(str(each)) for each in (cell if isinstance(cell, list) else [cell])} - {"none"}
            others = given.difference(_MATCHES)
            is_graded = any(labels.read_number(label) is not None for label in others)
            if is_graded or others & labels.YES_OR_NO.keys() or (others and column == data.target):
                counts |= self.leave_out(
                    column,
                    f"is not labelled as a match in column {column!r}, but every pair trains as one. Keep only the "
                    "matches, or train a reranker with task classification.",
                )
        return counts

    def _tokens(self, texts: list[str], kind: str) -> dict[str, tuple[dict[str, Any], bool]]:
        distinct = list(dict.fromkeys(texts))
        prompted = [self.prefixed(self.prompts[kind], text) for text in distinct]
        if self.sentence.setting("do_lower_case"):
            prompted = [self.bare(text).lower() for text in prompted]
        return dict(zip(distinct, self.tokenize(self.max_length, text=prompted), strict=True))

    def _example(self, texts: Sequence[str], encodings: Sequence[tuple[dict[str, Any], bool]], width: int) -> Encoded:
        keys = [_key_of(text.strip()) for text in texts] + [_MISSING] * (width - len(texts))
        ids = [tokens["input_ids"] for tokens, _ in encodings]
        counts = self.token_counts([i for each in ids for i in each], any(cut for _, cut in encodings))
        size = Size(len(ids[0]), 1, len(ids[1:]) * max(map(len, ids[1:]), default=0))
        return Encoded({"ids": ids, "keys": keys}, size, counts)

    def shortened(self, example: Any, most: int) -> Any:
        return example | {"ids": [self.ends_of(ids, most) for ids in example["ids"]]}

    def collate(self, examples: list[Any]) -> Any:
        """Anchors are mostly shorter than the other texts, so they are padded by themselves."""
        anchors, others = [e["ids"][0] for e in examples], [ids for e in examples for ids in e["ids"][1:]]
        inputs = [kit.padded_inputs(ids, self.tokenizer.pad_token_id) for ids in (anchors, others) if ids]
        return inputs, *_keys_and_places(examples)

    def pack(self, examples: list[Any], share: float) -> Any:
        """All texts in one pass."""
        texts = [e["ids"][0] for e in examples] + [ids for e in examples for ids in e["ids"][1:]]
        return [self.packed(kit.padded_inputs(texts, self.tokenizer.pad_token_id), share)], *_keys_and_places(examples)

    def outputs(self, model: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """Rows x texts x width, and the texts' keys."""
        vectors, (keys, places) = torch.cat([self._embedded(model, inputs) for inputs in batch[0]]), batch[1:]
        return vectors[places], keys

    def _embedded(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        states = self.forward(model, inputs).last_hidden_state
        vectors: Tensor = model.dense_layers(self.sentence.pool(states, inputs["attention_mask"]))
        return vectors.float()

    def step_loss(self, model: Any, outputs: tuple[Tensor, Tensor]) -> Tensor:
        vectors, keys = F.normalize(outputs[0], dim=2), outputs[1]
        candidates, their_keys = vectors[:, 1:].transpose(0, 1).flatten(0, 1), keys[:, 1:].T.flatten()
        # No negative: the anchor's own text, and the positive of any row with the same anchor, this row included.
        first_alike, is_positive = (keys[:, :1] == keys[:, 0]).int().argmax(dim=1), (keys[:, 1:2] == their_keys).int()
        is_right = torch.zeros_like(is_positive).index_add(0, first_alike, is_positive)[first_alike] > 0
        excluded = is_right | (keys[:, :1] == their_keys) | (their_keys == _MISSING)
        scores = self.options.scale * vectors[:, 0] @ candidates.T
        scores = scores.masked_fill(excluded.fill_diagonal_(False), -torch.inf)
        return F.cross_entropy(scores, torch.arange(len(keys), device=keys.device))

    def evaluate(self, model: Any, batch: Any) -> tuple[Any, list[Any]]:
        outputs = self.outputs(model, batch)
        return outputs, list(F.normalize(outputs[0], dim=2).cpu().numpy())

    def predict(self, model: Any, batch: Any) -> Tensor:
        vectors = self.outputs(model, batch)[0][:, 0]
        return F.normalize(vectors, dim=1) if self.sentence.normalises else vectors

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        return [self.outputs(model, batch)[0].sum(dim=0)]

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        """Each anchor's positive is ranked among all distinct texts that would be its negatives in one large step."""
        vectors, keys = np.stack(predictions), np.array(dataset.column("keys"))
        distinct, first = np.unique(keys[:, 1:], return_index=True)
        candidates, ranks = vectors[:, 1:].reshape(-1, vectors.shape[2])[first], []
        for start in range(0, len(keys), _ANCHORS_AT_ONCE):
            part = slice(start, start + _ANCHORS_AT_ONCE)
            for (anchor, positive, *_), scores in zip(keys[part], vectors[part, 0] @ candidates.T, strict=True):
                rivals = ~np.isin(distinct, [_MISSING, anchor, *keys[keys[:, 0] == anchor, 1]])
                ranks.append(1 + (rivals & ~(scores < scores[distinct == positive])).sum())  # a tie is no success
        return {"recall@1": float(np.mean(np.equal(ranks, 1))), "mrr": float(np.mean(1 / np.array(ranks)))}

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        kinds = "anchor", "positive", "negative"
        return [(f"{kinds[min(at, 2)]}: {self.tokenizer.decode(ids)}", at > 0) for at, ids in enumerate(example["ids"])]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        anchor, positive = self.tokenizer.batch_decode(example["ids"][:2], skip_special_tokens=True)
        return {"anchor": anchor, "positive": positive, "cosine": round(float(prediction[0] @ prediction[1]), 4)}


def _texts_in(row: Row, column: str) -> list[str]:
    """A cell's text or its list of texts, without those that are empty."""
    if not isinstance(items := row.value(column), list):
        text = row.text(column, optional=True)
        is_tuple = re.fullmatch(r"""(?s)\(["'].*["'],( ["'].*["'])?\)""", text)  # as pandas writes one
        listed = f"[{text[1:-1]}]" if is_tuple else text
        items = labels.bracketed(listed) if re.match(r"""\[\s*["'\]]""", listed) else None
        items = [text] if items is None else items
    if not all(isinstance(item, str | None) for item in items):
        raise BadRow(f"has a list in column {column!r} whose items are not all texts.")
    return [str(item) for item in items if item and item.strip()]


def _keys_and_places(examples: list[Any]) -> tuple[Tensor, Tensor]:
    """Both are rows x texts. A text's place counts the anchors first. One that is missing stands in as its anchor."""
    keys = torch.tensor([example["keys"] for example in examples])
    places, is_there = torch.arange(len(keys))[:, None].repeat(1, keys.shape[1]), keys[:, 1:] != _MISSING
    places[:, 1:][is_there] = len(keys) + torch.arange(int(is_there.sum()))
    return keys, places


def _key_of(text: str) -> int:
    return 1 + int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
