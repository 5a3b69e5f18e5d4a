"""Next-token prediction on plain text, on prompts with answers, or on conversations."""

import itertools
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, GenerativeTask, Refusal, Row, Size, Split
from samestep.trainer.tasks.text import chat

IGNORE = -100
_SAMPLE_TOKENS = 32  # of an answer that is only generated to be looked at


class CausalLM(GenerativeTask):
    auto_class = transformers.AutoModelForCausalLM
    peft_task = "CAUSAL_LM"
    has_plain_path = True
    metric_names: tuple[str, ...] = ("perplexity",)

    @cached_property
    def start(self) -> list[int]:
        """The begin token, if the tokenizer adds one."""
        first: list[int] = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    @cached_property
    def end(self) -> list[int]:
        if self.tokenizer.eos_token_id is None:
            raise Refusal(f"The tokenizer of {self.files.name} has no end token. Is it a causal language model?")
        return [self.tokenizer.eos_token_id]

    @cached_property
    def new_tokens(self) -> int:
        return min(self.config.data.max_target_length, self.max_positions // 2)

    def tokens(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"]  # type: ignore[no-any-return]

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        if any(self._messages(row) is not None for row in rows):
            return [[self._chat(row, split)] for row in rows]
        data = self.config.data
        texts = [data.prefix + row.joined(data.inputs) + ("\n" if data.target else "") for row in rows]
        prompts = [self.start + ids for ids in self.tokens(texts)]
        if split == "test":
            return [[self.test_example(ids)] for ids in prompts]
        if data.target is None:
            return [[self.training_example(ids + self.end, [True] * (len(ids) + 1))] for ids in prompts]
        answers = self.tokens([row.text(data.target) for row in rows])
        return [[self._answered(prompt, answer + self.end)] for prompt, answer in zip(prompts, answers, strict=True)]

    def training_example(self, ids: list[int], learn: list[bool], *, truncated: bool = False) -> Encoded:
        """A training example. Position i predicts token i + 1, so the last token is never an input."""
        truncated = truncated or len(ids) > self.max_length
        tokens = np.array(ids[: self.max_length], dtype=np.int32)
        labels = np.where(learn[1 : len(tokens)], tokens[1:], IGNORE).astype(np.int32)
        terms = int((labels != IGNORE).sum())
        if not terms:
            raise BadRow(f"has nothing to learn from in its first {self.max_length} tokens (data.max_length).")
        return Encoded(
            {"ids": tokens[:-1], "labels": labels}, Size(len(labels), terms), self.token_counts(ids, truncated)
        )

    def _answered(self, prompt: list[int], answer: list[int]) -> Encoded:
        # A long prompt gives way until the answer has half of the room.
        kept = _shorten(prompt, max(self.max_length - len(answer), self.max_length // 2))
        return self.training_example(
            kept + answer, [False] * len(kept) + [True] * len(answer), truncated=kept != prompt
        )

    def test_example(self, ids: list[int]) -> Encoded:
        kept = _shorten(ids, min(self.max_length, self.max_positions - self.new_tokens))
        size = Size(len(kept), 0, self.new_tokens)
        return Encoded({"ids": np.array(kept, dtype=np.int32)}, size, self.token_counts(ids, kept != ids))

    def _messages(self, row: Row) -> Any:
        column = self.config.data.inputs[0]
        value = row.value(column, parse_json=column == "messages")
        return value if isinstance(value, list) else None

    def _chat(self, row: Row, split: Split) -> Encoded:
        messages = chat.check(self._messages(row))
        if split == "test":
            return self.test_example(chat.question(self.tokenizer, messages))
        return self.training_example(*chat.conversation(self.tokenizer, messages))

    def collate(self, examples: list[Any]) -> Any:
        ids, pad_id = [example["ids"] for example in examples], self.tokenizer.pad_token_id
        if "labels" not in examples[0]:
            return kit.padded_inputs(ids, pad_id, left=True)
        labels = kit.pad([example["labels"] for example in examples], IGNORE)
        return kit.padded_inputs(ids, pad_id), kit.token_targets(labels)

    def loss(self, model: Any, batch: Any) -> Tensor:
        inputs, wanted = batch
        if not self.plain_path:
            return kit.token_loss(model, inputs, wanted)
        ids = torch.cat([inputs["input_ids"], wanted["ids"][None, -1:]], dim=1)  # the whole row, with its last token
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        return F.cross_entropy(logits[0, wanted["at"]].float(), wanted["ids"], reduction="sum")

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        return [self.loss(model, batch)] if isinstance(batch, tuple) else super().raw_outputs(model, batch)

    def startup_warnings(self, precision: str) -> list[str]:
        config, found = self.model_config, super().startup_warnings(precision)
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
        if is_encoder and getattr(config, "is_decoder", None) is False:
            found.append("This model sees the very tokens that it is to predict. Set model.config.is_decoder=true.")
        return found

    def predict(self, model: Any, batch: Any) -> list[Any]:
        rows = self.generate(model, batch, self.new_tokens)
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]

    def question(self, example: Any) -> list[int]:
        """An eval example up to its first answer or, of plain text, its first half."""
        ids, first = example["ids"].tolist(), int((example["labels"] != IGNORE).argmax())
        return list(ids[: first + 1 if first else (len(ids) + 1) // 2])

    def prompt_batch(self, model: Any, prompt: list[int]) -> dict[str, Tensor]:
        device = model.get_input_embeddings().weight.device
        return {name: tensor.to(device) for name, tensor in self.collate([{"ids": prompt}]).items()}

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        prompt = self.question(example)
        most = max(min(self.new_tokens, _SAMPLE_TOKENS, self.max_positions - len(prompt)), 1)
        (answer,) = self.generate(model, self.prompt_batch(model, prompt), most)
        rest = itertools.takewhile(IGNORE.__ne__, example["labels"][len(prompt) - 1 :].tolist())
        texts = self.tokenizer.batch_decode([prompt, answer, list(rest)], skip_special_tokens=True)
        return dict(zip(["input", "prediction", "target"], texts, strict=True))


def _shorten(prompt: list[int], room: int) -> list[int]:
    """Drop the middle: a prompt's start says what to do, and its end leads into the answer."""
    if len(prompt) <= room:
        return prompt
    tail = max(room // 4, 1)
    return prompt[: room - tail] + prompt[-tail:]
