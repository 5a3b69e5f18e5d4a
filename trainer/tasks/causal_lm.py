"""Next-token prediction on plain text, on prompts with answers, or on conversations."""

import contextlib
import itertools
import json
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep.configs.errors import Refusal
from samestep.configs.schema import Split
from samestep.data.batches import pad, padded_inputs
from samestep.data.prepare import Encoded
from samestep.data.row import BadRow, Row
from samestep.data.sizes import Size
from samestep.trainer.tasks import chat
from samestep.trainer.tasks.generative import GenerativeTask
from samestep.trainer.tasks.token_loss import IGNORE, targets, token_loss

_SAMPLE_TOKENS = 32  # of an answer that is only generated to be looked at


class CausalLM(GenerativeTask):
    auto = transformers.AutoModelForCausalLM
    peft_task = "CAUSAL_LM"
    _scores: tuple[str, ...] = ("perplexity",)

    @cached_property
    def start(self) -> list[int]:
        """The begin token, if the tokenizer adds one."""
        first: list[int] = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    @cached_property
    def end(self) -> list[int]:
        if self.tokenizer.eos_token_id is None:
            raise Refusal(f"The tokenizer of {self.source.name} has no end token. Is it a causal language model?")
        return [self.tokenizer.eos_token_id]

    @cached_property
    def new_tokens(self) -> int:
        return min(self.config.data.max_target_length, self.positions // 2)

    def tokens(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"]  # type: ignore[no-any-return]

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        if any(self._messages(row) is not None for row in rows):
            return [[self._chat(row, split)] for row in rows]
        data = self.config.data
        texts = [data.prefix + row.joined(data.inputs) + ("\n" if data.target else "") for row in rows]
        prompts = [self.start + ids for ids in self.tokens(texts)]
        if split == "test":
            return [[self.prompt(ids)] for ids in prompts]
        if data.target is None:
            return [[self.lesson(ids + self.end, [True] * (len(ids) + 1))] for ids in prompts]
        answers = self.tokens([row.text(data.target) for row in rows])
        return [[self._answered(prompt, answer + self.end)] for prompt, answer in zip(prompts, answers, strict=True)]

    def lesson(self, ids: list[int], learn: list[bool], *, cut: bool = False) -> Encoded:
        """A training example. Position i predicts token i + 1, so the last token is never an input."""
        cut = cut or len(ids) > self.max_length
        tokens = np.array(ids[: self.max_length], dtype=np.int32)
        labels = np.where(learn[1 : len(tokens)], tokens[1:], IGNORE).astype(np.int32)
        terms = int((labels != IGNORE).sum())
        if not terms:
            raise BadRow(f"has nothing to learn from in its first {self.max_length} tokens (data.max_length).")
        return Encoded({"ids": tokens[:-1], "labels": labels}, Size(len(labels), terms), self.tally(ids, cut))

    def _answered(self, prompt: list[int], answer: list[int]) -> Encoded:
        # A long prompt gives way until the answer has half of the room.
        kept = _shorten(prompt, max(self.max_length - len(answer), self.max_length // 2))
        return self.lesson(kept + answer, [False] * len(kept) + [True] * len(answer), cut=kept != prompt)

    def prompt(self, ids: list[int]) -> Encoded:
        kept = _shorten(ids, min(self.max_length, self.positions - self.new_tokens))
        size = Size(len(kept), 0, self.new_tokens)
        return Encoded({"ids": np.array(kept, dtype=np.int32)}, size, self.tally(ids, kept != ids))

    def _messages(self, row: Row) -> Any:
        column = self.config.data.inputs[0]
        value = row.value(column)
        if isinstance(value, str) and column == "messages":  # a CSV file holds them as JSON
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        return value if isinstance(value, list) else None

    def _chat(self, row: Row, split: Split) -> Encoded:
        messages = chat.check(self._messages(row))
        if split == "test":
            return self.prompt(chat.question(self.tokenizer, messages))
        return self.lesson(*chat.conversation(self.tokenizer, messages))

    def collate(self, examples: list[Any]) -> Any:
        ids, pad_id = [example["ids"] for example in examples], self.tokenizer.pad_token_id
        if "labels" not in examples[0]:
            return padded_inputs(ids, pad_id, left=True)
        labels = pad([example["labels"] for example in examples], IGNORE)
        return padded_inputs(ids, pad_id), targets(labels)

    def loss(self, model: Any, batch: Any) -> Tensor:
        inputs, wanted = batch
        if not self._plain:
            return token_loss(model, inputs, wanted)
        ids = torch.cat([inputs["input_ids"], wanted["ids"][None, -1:]], dim=1)  # the whole row, with its last token
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        return F.cross_entropy(logits[0, wanted["at"]].float(), wanted["ids"], reduction="sum")

    def _outputs(self, model: Any, batch: Any) -> list[Tensor]:
        return [self.loss(model, batch)] if isinstance(batch, tuple) else super()._outputs(model, batch)

    def _cautions(self, precision: str) -> list[str]:
        config, found = self.model_config, super()._cautions(precision)
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
        if is_encoder and getattr(config, "is_decoder", None) is False:
            found.append("This model sees the very tokens that it is to predict. Set model.config.is_decoder=true.")
        return found

    def predict(self, model: Any, batch: Any) -> list[Any]:
        rows = self.generate(model, batch, self.new_tokens)
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]

    def _question(self, example: Any) -> Any:
        """Up to the first answer or, of plain text, the first half."""
        ids, first = example["ids"], int((example["labels"] != IGNORE).argmax())
        return {"ids": ids[: first + 1 if first else (len(ids) + 1) // 2]}

    def _sample(self, example: Any, prediction: Any) -> dict[str, Any]:
        prompt = self._question(example)["ids"]
        rest = itertools.takewhile(IGNORE.__ne__, example["labels"][len(prompt) - 1 :].tolist())
        texts = self.tokenizer.batch_decode([prompt.tolist(), list(rest)], skip_special_tokens=True)
        return {"input": texts[0], "prediction": prediction, "target": texts[1]}

    def _try(self, model: Any, batch: Any) -> list[Any]:
        most = max(min(self.new_tokens, _SAMPLE_TOKENS, self.positions - batch["input_ids"].shape[1]), 1)
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in self.generate(model, batch, most)]


def _shorten(prompt: list[int], room: int) -> list[int]:
    """Drop the middle: a prompt's start says what to do, and its end leads into the answer."""
    if len(prompt) <= room:
        return prompt
    tail = max(room // 4, 1)
    return prompt[: room - tail] + prompt[-tail:]
