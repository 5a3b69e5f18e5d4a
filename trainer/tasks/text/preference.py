"""Direct preference optimisation (Rafailov et al., 2023): one answer to a prompt is to gain on another."""

import itertools
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, Row, Size, Split, option
from samestep.trainer.tasks.text import conversation
from samestep.trainer.tasks.text.causal_lm import CausalLM, ChatOptions

_SIDES = ("chosen", "rejected")


class Preference(CausalLM):
    self_contained = True
    metric_names = ("reward_accuracy", "reward_margin")
    evaluate = CausalLM.evaluate  # which calls this class's `loss`

    @dataclass(frozen=True)
    class Options(ChatOptions):
        chosen: str = option("chosen", "The column of the better answer.")
        rejected: str = option("rejected", "The column of the worse answer.")
        beta: float = option(0.1, "How closely the model is held to the one that it starts as.", low=1e-9)

    def model(self) -> nn.Module:
        """The model with no dropout but `model.lora.dropout`, since the reference has none either."""
        model = super().model()
        for name, module in model.named_modules():
            if isinstance(module, nn.Dropout) and ".lora_dropout." not in name:
                module.p = 0.0
            rates = [key for key, value in vars(module).items() if "drop" in key and isinstance(value, float)]
            vars(module).update(dict.fromkeys(rates, 0.0))
        return model

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        examples = [self._question(row) if split == "test" else self._pair(*self._answers(row, split)) for row in rows]
        for row, example in zip(rows, examples, strict=True):
            example.counts.update(self.unused_columns(row))
        return [[example] for example in examples]

    def _question(self, row: Row) -> Encoded:
        if (history := self.history(row)) is None and not self.chats_only:
            return self.test_example(self.prompt_tokens([row], is_answered=True)[0])
        return self.chat_example(conversation.read(row, history or self.asked(row), None), "test")

    def _answers(self, row: Row, split: Split) -> list[Encoded]:
        columns = self.options.chosen, self.options.rejected
        given = [conversation.messages_in(row, column) for column in columns]
        history: list[Any] | None
        counts: dict[str, int] = {}
        if all(given) and (shared := _shared_turns(*given)):  # each is a whole conversation, with its prompt
            given = [messages[len(shared) :] for messages in given]  # type: ignore[index]
            history, counts = self._with_prompt(row, shared)
        elif (history := self.history(row)) is None and not any(given) and not self.chats_only:
            texts = [row.text(column) for column in columns]
            return self.answered(row, self.prompt_tokens([row], is_answered=True)[0], self.tokens(texts), split)
        answers = [
            [{"role": "assistant", "content": row.text(column)}] if messages is None else messages
            for column, messages in zip(columns, given, strict=True)
        ]
        if not all(conversation.ends_with_answer(answer[:1]) for answer in answers):
            raise BadRow(f"must have the assistant's answers to one prompt in {' and '.join(map(repr, columns))}.")
        examples = [self.chat_example(conversation.read(row, history or self.asked(row), a), split) for a in answers]
        examples[0].counts.update(counts)
        return examples

    def _with_prompt(self, row: Row, shared: list[Any]) -> tuple[list[Any], dict[str, int]]:
        """The messages before the answers, where a column has a prompt too, and counts for the data report."""
        column = self.text_columns[0]
        if not (cell := row.peek(column)):
            return shared, {}
        said = [conversation.gist(message) for message in shared]
        if isinstance(cell, list):
            asked = [conversation.gist(message) for message in cell]
            if asked in (said[: len(asked)], said[-len(asked) :]):
                return shared, {}
            if asked[-len(said) :] == said and not self.config.data.ignores(column):  # it has a system message, say
                return list(row.value(column, parse_json=True)), {}
        elif any(" ".join(str(cell).split()) in " ".join(text.split()) for _, text in said):
            return shared, {}
        return shared, self.leave_out(column, f"has a prompt in column {column!r} that its two conversations lack.")

    def _pair(self, chosen: Encoded, rejected: Encoded) -> Encoded:
        sides = zip(_SIDES, (chosen, rejected), strict=True)
        fields = {f"{side}_{name}": example.fields[name] for side, example in sides for name in ("ids", "labels")}
        counts, warnings = Counter(chosen.counts) | Counter(rejected.counts), [*chosen.warnings, *rejected.warnings]
        if all(np.array_equal(value, rejected.fields[name]) for name, value in chosen.fields.items()):
            if kit.TokenCounts.among(counts).truncated:
                fault = f"has two answers that are the same within {self.max_length} tokens (data.max_length)."
                counts.update(self.leave_out("same_answers", fault))
            warnings.append("both answers are the same within data.max_length, so nothing is learnt.")
        size = Size(chosen.size.length, 1, rejected.size.length)
        opening = os.path.commonprefix([chosen.opening, rejected.opening]) or b""
        return Encoded(fields, size, dict(counts), chosen.answer, warnings, opening=opening)

    def shortened(self, example: Any, most: int) -> Any:
        if "ids" in example:
            return super().shortened(example, most)
        if max(len(example[f"{side}_ids"]) for side in _SIDES) <= most:
            return example
        sides = {side: CausalLM.shortened(self, _side(example, side), most) for side in _SIDES}
        return {f"{side}_{name}": value for side, fields in sides.items() for name, value in fields.items()}

    def collate(self, examples: list[Any]) -> Any:
        if "ids" in examples[0]:  # prompts to answer
            return super().collate(examples)
        sides = [CausalLM.collate(self, [_side(example, side) for example in examples]) for side in _SIDES]
        return sides, _reference(examples)

    def pack(self, examples: list[Any], share: float) -> Any:
        """Both sides in one pass, so that they can share their prompt."""
        both = [_side(example, side) for side in _SIDES for example in examples]
        return [super().pack(both, share)], _reference(examples)

    def precompute(self, model: Any, batch: Any) -> Tensor:
        """Rows x 2: the log-probabilities of the chosen and the rejected answer."""
        return torch.cat([self._log_probs(model, *side) for side in batch[0]]).view(2, -1).T

    def _log_probs(self, model: Any, inputs: dict[str, Tensor], wanted: dict[str, Tensor]) -> Tensor:
        if self.plain_path:
            return -self.plain_loss(model, inputs, wanted).double()[None]
        rows, width = inputs["input_ids"].shape
        each = kit.token_log_probs(model, inputs, wanted).double()  # the loss is of small differences of long sums
        return each.new_zeros(rows).index_add(0, wanted["at"] // width, each)

    def loss(self, model: Any, batch: Any) -> Any:
        chosen, rejected = (self.options.beta * (self.precompute(model, batch) - batch[1])).unbind(dim=1)
        margins = chosen - rejected
        rewards = {"reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
        return {"loss": -F.logsigmoid(margins).sum()} | rewards

    def check_model(self, model: Any, batch: Any) -> None:
        super().check_model(model, batch[0][0] if isinstance(batch, tuple) else batch)

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        is_pair = isinstance(batch, tuple)
        return [self.precompute(model, batch).sum(dim=0)] if is_pair else super().raw_outputs(model, batch)

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        chosen, rejected = (CausalLM.show_example(self, _side(example, side)) for side in _SIDES)
        return [*chosen, ("[and the same with the rejected answer]", False), *rejected[1:]]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        sample = super().preview_sample(model, _side(example, "chosen"), prediction)
        rejected = example["rejected_labels"]
        worse = self.tokenizer.decode(rejected[rejected >= 0], skip_special_tokens=True)
        better = sample.pop("target")
        return sample | {"chosen": better, "rejected": worse}


def _side(example: dict[str, Any], side: str) -> dict[str, Any]:
    return {name: example[f"{side}_{name}"] for name in ("ids", "labels")}


def _reference(examples: list[Any]) -> Tensor:
    return torch.tensor([example.get("precomputed", [0.0, 0.0]) for example in examples], dtype=torch.float64)


def _shared_turns(chosen: Any, rejected: Any) -> list[Any]:
    """The messages that both start with, if they start with a prompt."""
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False))
    return [] if conversation.ends_with_answer(chosen[:1]) else [message for message, _ in pairs]
