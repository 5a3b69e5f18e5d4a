"""Text embeddings, by a contrastive loss whose negatives are all the other texts of the global batch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, HuggingFaceTask, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.text import label_lists
from samestep.trainer.tasks.text.sentence_model import SentenceModel

_MISSING = 0  # the key of an empty cell
_ANCHORS_AT_ONCE = 256  # that are ranked


class Embedding(HuggingFaceTask):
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
        is_pair = self.pretrained_config.is_encoder_decoder or "t5" in self.pretrained_config.model_type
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
        used = columns[:1] if split == "test" else columns
        cells = [[_text(row, column, optional=at > 1) for row in rows] for at, column in enumerate(used)]
        tokens = [self._tokens(texts, "document" if at else "query") for at, texts in enumerate(cells)]
        by_row = zip(zip(*cells, strict=True), zip(*tokens, strict=True), strict=True)
        examples, target = [self._example(texts, encodings) for texts, encodings in by_row], self.config.data.target
        for row, example in zip(rows, examples, strict=True):
            if split != "test" and target and target not in columns and row.optional(target) is not None:
                example.counts[f"warning: the column {target!r} is not used, and the pair counts as a match."] = 1
        return [[example] for example in examples]

    def _tokens(self, texts: list[str], kind: str) -> list[tuple[dict[str, Any], bool]]:
        texts = [self.prompts[kind] + text for text in texts]
        lower = self.sentence.setting("do_lower_case")
        return self.tokenize(self.max_length, text=[text.lower() for text in texts] if lower else texts)

    def _example(self, texts: Sequence[str], encodings: Sequence[tuple[dict[str, Any], bool]]) -> Encoded:
        keys = [_key_of(text.strip()) if text.strip() else _MISSING for text in texts]
        # An empty negative takes no part in the loss. Its place is kept with the positive's tokens.
        ids = [encodings[at if key else 1][0]["input_ids"] for at, key in enumerate(keys)]
        counts = self.token_counts([i for each in ids for i in each], any(cut for _, cut in encodings))
        size = Size(len(ids[0]), 1, len(ids[1:]) * max(map(len, ids[1:]), default=0))
        return Encoded({"ids": ids, "keys": keys}, size, counts)

    def collate(self, examples: list[Any]) -> Any:
        columns = zip(*(example["ids"] for example in examples), strict=True)
        inputs = [kit.padded_inputs(ids, self.tokenizer.pad_token_id) for ids in columns]
        return inputs, torch.tensor([example["keys"] for example in examples])

    def pack(self, examples: list[Any], share: float) -> Any:
        """All columns in one pass."""
        texts = [ids for column in zip(*(example["ids"] for example in examples), strict=True) for ids in column]
        inputs = self.packed(kit.padded_inputs(texts, self.tokenizer.pad_token_id), share)
        return [inputs], torch.tensor([example["keys"] for example in examples])

    def outputs(self, model: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """Rows x columns x width, and the texts' keys."""
        vectors, keys = torch.cat([self._embedded(model, inputs) for inputs in batch[0]]), batch[1]
        return vectors.unflatten(0, (-1, len(keys))).transpose(0, 1), keys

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
        texts = enumerate(zip(example["ids"], example["keys"], strict=True))
        kinds = "anchor", "positive", "negative"
        return [(f"{kinds[min(at, 2)]}: {self.tokenizer.decode(ids)}", at > 0) for at, (ids, key) in texts if key]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        anchor, positive = self.tokenizer.batch_decode(example["ids"][:2], skip_special_tokens=True)
        return {"anchor": anchor, "positive": positive, "cosine": round(float(prediction[0] @ prediction[1]), 4)}


def _text(row: Row, column: str, optional: bool) -> str:
    if isinstance(cell := row.value(column), list) or (str(cell)[:2] in ("['", '["') and label_lists.bracketed(cell)):
        raise BadRow(f"has a list in column {column!r}. Give each positive a row, and each negative a column.")
    return row.text(column, optional=optional)


def _key_of(text: str) -> int:
    return 1 + int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
