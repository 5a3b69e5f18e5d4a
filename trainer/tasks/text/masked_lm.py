"""Filling in masked tokens, as BERT was pretrained. A long text is trained in pieces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, HuggingFaceTask, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.text.causal_lm import IGNORE

_MASKED, _RANDOM = 0.8, 0.1  # of the chosen tokens. The rest stay as they are


class MaskedLM(HuggingFaceTask):
    auto_class = transformers.AutoModelForMaskedLM
    self_contained = has_plain_path = True
    takes_template = False
    metric_names = ("perplexity",)

    @dataclass(frozen=True)
    class Options:
        mask_rate: float = option(0.15, "The share of each row's tokens that is predicted.", low=1e-9, high=1)

    def text(self, row: Row) -> str:
        return self.bare(self.prefixed(self.config.data.prefix, row.joined(self.config.data.inputs)))

    def may_divide(self, row: Row) -> bool:
        return len(self.text(row).encode()) + 8 > self.max_length  # a token has at least a byte

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        if self.tokenizer.mask_token_id is None:
            raise Refusal(f"The tokenizer of {self.files.name} has no mask token. Is it a masked language model?")
        texts = self.tokenizer(list(map(self.text, rows)), add_special_tokens=False)["input_ids"]
        return [self._pieces(ids, split) for ids in texts]

    def _pieces(self, ids: list[int], split: Split) -> list[Encoded]:
        (start, end), special, mask = self.around, self.tokenizer.all_special_ids, self.tokenizer.mask_token_id
        room, pieces = self.max_length - len(start) - len(end), []
        if split == "test" and len(ids) > room:
            raise BadRow(f"has {len(ids)} tokens, but the model takes {room}. Split it.")
        for at in range(0, len(ids), room):
            piece = np.array([*start, *ids[at : at + room], *end], np.int32)
            places = np.flatnonzero(piece == mask if split == "test" else ~np.isin(piece, special))
            terms = max(round(self.options.mask_rate * len(places)), 1)
            if len(places) or split == "test":
                fields = {"ids": piece, "places": places, "terms": terms}
                pieces.append(Encoded(fields, Size(len(piece), terms), self.token_counts(piece.tolist(), False)))
        if not pieces:
            raise BadRow("has no token that the model knows.")
        return pieces

    def load_example(self, stored: Callable[[int], dict[str, Any]], index: int, split: Split) -> dict[str, Any]:
        """The example with its masks. numpy is seeded by row and epoch, so those of eval rows never change."""
        example = stored(index)
        ids, labels, places = example["ids"].copy(), np.full(len(example["ids"]), IGNORE), example["places"]
        chosen = places if split == "test" else np.random.choice(places, example["terms"], replace=False)
        labels[chosen] = ids[chosen]
        if split != "test":
            words = min(self.tokenizer.vocab_size, self.known_tokens)
            luck, others = np.random.random(len(chosen)), np.random.randint(words, size=len(chosen))
            ids[chosen] = np.where(luck < _MASKED + _RANDOM, others, ids[chosen])
            ids[chosen[luck < _MASKED]] = self.tokenizer.mask_token_id
        return {"ids": ids, "labels": labels}

    def shortened(self, example: Any, most: int) -> Any:
        kept = self.kept_of(example["ids"], most)
        kept[np.argmax(example["labels"] != IGNORE)] = True
        return {name: values[kept] for name, values in example.items()}

    def collate(self, examples: list[Any]) -> Any:
        inputs = kit.padded_inputs([example["ids"] for example in examples], self.tokenizer.pad_token_id)
        return inputs, kit.token_targets(kit.pad([example["labels"] for example in examples], IGNORE))

    def pack(self, examples: list[Any], share: float) -> Any:
        inputs, targets = self.collate(examples)
        return self.packed(inputs, share), targets

    def _logits(self, model: Any, batch: Any) -> Tensor:
        """Targets x vocabulary."""
        return self.forward(model, batch[0]).logits.flatten(0, 1)[batch[1]["at"]].float()  # type: ignore[no-any-return]

    def loss(self, model: Any, batch: Any) -> Tensor:
        if self.plain_path:
            return F.cross_entropy(self._logits(model, batch), batch[1]["ids"], reduction="sum")
        return kit.token_loss(model, *batch)

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, list[Any] | None]:
        """An eval row's masks are random, so each guess comes with the token that was masked."""
        if not self.capabilities.predicts_in_eval:
            return self.loss(model, batch), None
        rows = zip(self.predict(model, batch), self._by_row(batch, batch[1]["ids"]), strict=True)
        return self.loss(model, batch), [list(zip(*row, strict=True)) for row in rows]

    def predict(self, model: Any, batch: Any) -> list[Any]:
        """The likeliest token for each of a row's masks."""
        return self._by_row(batch, self._logits(model, batch).argmax(dim=1))

    def _by_row(self, batch: Any, ids: Tensor) -> list[list[str]]:
        rows, width = batch[0]["input_ids"].shape
        owners, ids = (batch[1]["at"] // width).cpu(), ids.cpu()
        return [[self.tokenizer.decode(token).strip() for token in ids[owners == row]] for row in range(rows)]

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        return [self.loss(model, batch)]

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        learnt = example["labels"][example["labels"] != IGNORE]
        return [(self.tokenizer.decode(example["ids"]), False), (" ".join(map(self.tokenizer.decode, learnt)), True)]
