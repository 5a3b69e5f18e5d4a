"""Next-token prediction on plain text, on prompts with answers, or on conversations."""

import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, GenerativeTask, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.text import conversation
from samestep.trainer.tasks.text.causality import check_causal
from samestep.trainer.tasks.text.chat import Chat

IGNORE = -100
_UNSET_TARGET = "label"  # the default of data.target
_PAST_THE_TEMPLATE = (
    "the prompt and the answer are plain text, although the model has a chat template. "
    "To train them as a conversation, set options.chat=true."
)
_NO_END_TOKEN = (
    "the chat template ends an answer with no special token. The end token is added after the last "
    "answer, and the others end with the template's own text."
)
_CONTEXT_COLUMNS = {"history", "system", "system_prompt", "system_message"}
_CONTEXT = 8  # tokens that are decoded before a piece of the preview, which alone may lose its first space
_SAMPLE_TOKENS = 32  # of an answer that is only generated to be looked at
_SAMPLE_PROMPT = 1024  # tokens. Generation is never split over ranks, and a longer one may not fit


@dataclass(frozen=True)
class ChatOptions:
    chat: bool = option(False, "Put prompts and answers that are plain text through the chat template too.")
    chat_template: str | None = option(None, "A Jinja template, or its file, in place of the tokenizer's.")


class CausalLM(GenerativeTask):
    self_contained = True
    auto_class = transformers.AutoModelForCausalLM
    peft_task: str | None = "CAUSAL_LM"
    has_plain_path = splits_rows = refills_slots = True
    generated_rows = 512
    metric_names: tuple[str, ...] = ("perplexity",)

    @dataclass(frozen=True)
    class Options(ChatOptions):
        split_long: bool | Literal["auto"] = option(
            "auto", "Train a long plain text in pieces that each count as a row. `auto`: if `data.max_length` is."
        )

    def load_tokenizer(self) -> Any:
        tokenizer, given = super().load_tokenizer(), getattr(self.options, "chat_template", None)
        if given and not self.restored_from:  # a run's own tokenizer has it
            tokenizer.chat_template = template_of(given)
        return tokenizer

    @property
    def splits_long(self) -> bool:
        asked, data = getattr(self.options, "split_long", False), self.config.data
        return data.max_length == "auto" and data.target is None if asked == "auto" else bool(asked)

    @property
    def may_divide(self) -> Callable[[Row], bool] | None:  # type: ignore[override]
        """A token has at least a byte."""
        if not self.splits_long:
            return None
        return lambda row: len(self.prompt(row).encode()) + len(self.start) + 2 > self.max_length

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def configure_generation(self, settings: Any) -> None:
        if self.tokenizer.chat_template:  # a base model's own end token need not be the one that ends a turn
            settings.eos_token_id = list(dict.fromkeys([*settings.eos_token_id, *self.chat.end_tokens]))

    @property
    def start(self) -> list[int]:
        return self.around[0]

    @cached_property
    def end(self) -> list[int]:
        if self.tokenizer.eos_token_id is None:
            raise Refusal(f"The tokenizer of {self.files.name} has no end token. Is it a causal language model?")
        return [self.tokenizer.eos_token_id]

    @property
    def new_tokens(self) -> int:
        return min(super().new_tokens, self.max_positions // 2)

    @property
    def takes_last_token(self) -> bool:
        """It predicts nothing, but it is one of the tokens over which experts are balanced."""
        return self.balances_experts

    @property
    def chats_only(self) -> bool:
        return bool(self.options.chat)

    def cache_key(self) -> Any:
        return [super().cache_key(), self.takes_last_token]

    def tokens(self, texts: list[str]) -> list[list[int]]:
        """Only `split_long` has a use for the middle of a long text."""
        if not self.splits_long:
            texts = [self.without_middle(text, self.max_length) for text in texts]
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"]  # type: ignore[no-any-return]

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        chats = [self.conversation_of(row, split) for row in rows]
        if self.options.split_long is True and (self.config.data.target or any(chats)):
            raise Refusal("options.split_long is for plain text, with data.target=null. A prompt cannot be split.")
        counts = [{} if chat else self._check_plain(row, split) for row, chat in zip(rows, chats, strict=True)]
        plain = iter(self._plain([row for row, chat in zip(rows, chats, strict=True) if not chat], split))
        encoded = [[self.chat_example(chat, split)] if chat else next(plain) for chat in chats]
        for row, chat, examples, ignored in zip(rows, chats, encoded, counts, strict=True):
            examples[0].counts.update(ignored | (self.unused_columns(row) if chat or self.config.data.target else {}))
        return encoded

    def _plain(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        if not rows:
            return []
        data = self.config.data
        prompts = self.prompt_tokens(rows, is_answered=bool(data.target))
        if split == "test":
            return [[self.test_example(ids)] for ids in prompts]
        if data.target is None:
            return [self._document(self.ended(ids)) for ids in prompts]
        answers = self.tokens([row.text(data.target) for row in rows])
        triples = zip(rows, prompts, answers, strict=True)
        return [self.answered(row, prompt, [answer], split) for row, prompt, answer in triples]

    def prompt_tokens(self, rows: list[Row], is_answered: bool) -> list[list[int]]:
        prompts = [self.prompt(row) + "\n" * (is_answered and not self.is_templated(row)) for row in rows]
        return [self.start + self._unstarted(ids) for ids in self.tokens(prompts)]

    def is_templated(self, row: Row) -> bool:
        """Whether its prompt leads into the answer by itself."""
        has_turns = self.tokenizer.chat_template and self.chat.is_templated(self.prompt(row))
        return bool(self.config.data.template or has_turns)

    def _unstarted(self, ids: list[int]) -> list[int]:
        return ids[len(self.start) :] if ids[: len(self.start)] == self.start else ids

    def ended(self, ids: list[int]) -> list[int]:
        """The tokens with the end token, unless the text has one of its own. A line end after that is dropped."""
        for end in range(len(ids), max(len(ids) - 3, 0), -1):
            if ids[end - 1] in self._ends and not self.tokenizer.decode(ids[end:]).strip():
                return ids[:end]
        return ids + self.end

    @cached_property
    def _ends(self) -> set[int]:
        return {*self.end, *self.stop_tokens}

    def _document(self, ids: list[int]) -> list[Encoded]:
        """A later piece begins as a text does, and with the token that the piece before it has predicted last."""
        first, given = ids[: self.max_length] if self.splits_long else ids, len(self.start) + 1
        pieces = [self.training_example(first, [True] * len(first))]
        for at in range(len(first), len(ids), self.max_length - given):
            piece = [*self.start, *ids[at - 1 : at + self.max_length - given]]
            pieces.append(self.training_example(piece, [False] * given + [True] * (len(piece) - given)))
        return [replace(piece, answer=0) for piece in pieces]

    def training_example(self, ids: list[int], learn: list[bool], *, truncated: bool = False) -> Encoded:
        """A training example. Position i predicts token i + 1, so the last token need not be an input."""
        truncated = truncated or len(ids) > self.max_length
        tokens = np.array(ids[: self.max_length], dtype=np.int32)
        labels = np.where(learn[1 : len(tokens)], tokens[1:], IGNORE).astype(np.int32)
        terms = int((labels != IGNORE).sum())
        if not terms:
            raise BadRow(f"has nothing to learn from in its first {self.max_length} tokens (data.max_length).")
        labels = np.pad(labels, (0, int(self.takes_last_token)), constant_values=IGNORE)
        fields = {"ids": tokens[: len(labels)], "labels": labels}
        edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
        answer = int(np.diff(edges)[::2].max())
        size, opening = Size(len(labels), terms), kit.opening_of(fields["ids"])
        return Encoded(fields, size, self.token_counts(ids, truncated), answer, opening=opening)

    def answered(self, row: Row, prompt: list[int], answers: list[list[int]], split: Split) -> list[Encoded]:
        """An example for each answer. A long prompt gives way until the longest has half of the room."""
        answers = [self.ended(self._unstarted(answer)) for answer in answers]
        kept = _shorten(prompt, max(self.max_length - max(map(len, answers)), self.max_length // 2))
        examples = [
            self.training_example(kept + answer, [False] * len(kept) + [True] * len(answer), truncated=kept != prompt)
            for answer in answers
        ]
        if self.tokenizer.chat_template and not self.is_templated(row) and split == "train":
            examples[0] = replace(examples[0], warnings=[_PAST_THE_TEMPLATE])
        return examples

    def test_example(self, ids: list[int]) -> Encoded:
        kept = _shorten(ids, min(self.max_length, self.max_positions - self.new_tokens))
        size = Size(len(kept), 0, self.new_tokens)
        return Encoded({"ids": np.array(kept, dtype=np.int32)}, size, self.token_counts(ids, kept != ids))

    def history(self, row: Row) -> list[Any] | None:
        """The messages in the first input. None if it is plain text."""
        is_cell = self.text_columns and not self.config.data.template
        return conversation.messages_in(row, self.text_columns[0]) if is_cell else None

    def _check_plain(self, row: Row, split: Split) -> dict[str, int]:
        """Plain text amid conversations is a placeholder, such as N/A."""
        if row.file not in self._holds_conversations:
            kinds = []
            for first in self.first_rows_of(row.file, split):
                with contextlib.suppress(BadRow):
                    kinds.append(self.history(first) is not None)
            self._holds_conversations[row.file] = 2 * sum(kinds) >= len(kinds) > 0
        if not self._holds_conversations[row.file]:
            return {}
        fault = f"has no messages in column {self.text_columns[0]!r}, although other rows of its file have."
        return self.leave_out("plain_text", fault)

    @cached_property
    def _holds_conversations(self) -> dict[str, bool]:
        return {}

    def asked(self, row: Row) -> list[Any]:
        return [{"role": "user", "content": self.prompt(row)}]

    def conversation_of(self, row: Row, split: Split) -> conversation.Conversation | None:
        """The row's conversation, or None if it is plain text."""
        data, history, unused = self.config.data, self.history(row), {}
        target = None if split == "test" else data.target
        is_whole = conversation.ends_with_answer(history or [])
        if target and history is not None and (is_whole or target == _UNSET_TARGET) and row.optional(target) is None:
            target = None
        if is_whole and target == _UNSET_TARGET:
            unused[target] = f"ends with its answer, which is learnt whatever the column {target!r} says."
            target = None
        answer = conversation.messages_in(row, target) if target else None
        if history is None and answer is None and not self.chats_only:
            return None
        if history is None and split != "test" and target is None:
            raise Refusal("A conversation needs an answer for each prompt. Set data.target to its column.")
        if history is not None:
            for name in [*self.text_columns[1:], *["prefix"] * bool(data.prefix)]:
                unused[name] = "has a conversation as its first input, so data.prefix and further inputs are not used."
        history = self.asked(row) if history is None else history
        if target and answer is None:
            answer = [{"role": "assistant", "content": row.text(target)}]
        chat = conversation.read(row, history, answer)
        chat.unused |= unused
        return chat

    def unused_columns(self, row: Row) -> dict[str, int]:
        """Refuse or count the columns that a row which has been read leaves unused."""
        counts: dict[str, int] = {}
        for column in (column for column in conversation.IMAGE_COLUMNS if column in row.cells and row.peek(column)):
            counts |= self.leave_out(column, f"has an image in column {column!r}, which only task vision_lm takes.")
        used = {name.lower() for name in (*row.read, *row.read_if_there)}
        for column in (name for name in row.cells if name.lower() in _CONTEXT_COLUMNS - used and row.peek(name)):
            fault = f"has a column {column!r}, which is no part of its prompt. Add it to data.input or the messages."
            counts |= self.leave_out(column, fault)
        if _UNSET_TARGET not in used and str(row.peek(_UNSET_TARGET)).lower() == "false":
            counts |= self.leave_out(_UNSET_TARGET, "has the label false, but its answer would be learnt.")
        return counts

    def chat_example(self, chat: conversation.Conversation, split: Split) -> Encoded:
        if kinds := [part["type"] for message in chat.messages for part in conversation.images_of(message)]:
            raise BadRow(f"has a message with a part of type {kinds[0]!r}, but only task vision_lm takes images.")
        if split == "test":
            example = self.test_example(self.tokens([self.chat.question(chat)])[0])
        else:
            example = self.training_example(*self.chat.example(chat)[1:])
        return self.with_notes(example, chat, split)

    def with_notes(self, example: Encoded, chat: conversation.Conversation, split: Split) -> Encoded:
        """The example with what the data report says of its conversation, once that has been through the template."""
        for part, fault in chat.unused.items():
            example.counts.update(self.leave_out(part, fault))
        is_unended = not self.chat.end_tokens and split == "train"
        return replace(example, warnings=[*chat.warnings, *[_NO_END_TOKEN] * is_unended])

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        labels = example["labels"].tolist()
        ids = [*example["ids"].tolist(), *(labels[-1:] if labels[-1] != IGNORE else [])]
        pieces, start = [], 0
        for is_learnt, run in itertools.groupby([False, *map(IGNORE.__ne__, labels)][: len(ids)]):
            lead, end = ids[max(start - _CONTEXT, 0) : start], start + len(list(run))
            before, text = self.decode_all(lead), self.decode_all(lead + ids[start:end])
            pieces.append((text[len(os.path.commonprefix([before, text])) :], is_learnt))
            start = end
        return pieces

    def decode_all(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def shortened(self, example: Any, most: int) -> Any:
        """Its first token, and those up to the last that is learnt."""
        if len(ids := example["ids"]) <= most:
            return example
        end = len(ids)
        if "labels" in example:
            end = max(np.flatnonzero(example["labels"] != IGNORE)[-1] + 1 + self.takes_last_token, most)
        kept = np.r_[0, end - most + 1 : end]
        return example | {name: example[name][kept] for name in ("ids", "labels") if name in example}

    def collate(self, examples: list[Any]) -> Any:
        ids, pad_id = [example["ids"] for example in examples], self.tokenizer.pad_token_id
        if "labels" not in examples[0]:
            return kit.padded_inputs(ids, pad_id, left=True)
        labels = kit.pad([example["labels"] for example in examples], IGNORE)
        return kit.padded_inputs(ids, pad_id), kit.token_targets(labels)

    def pack(self, examples: list[Any], share: float) -> Any:
        inputs, targets = CausalLM.collate(self, examples)
        return self.packed(inputs, share), targets

    def loss(self, model: Any, batch: Any) -> Tensor:
        return self.plain_loss(model, *batch) if self.plain_path else kit.token_loss(model, *batch)

    def plain_loss(self, model: Any, inputs: dict[str, Tensor], wanted: dict[str, Tensor]) -> Tensor:
        logits = model(**self._whole_row(inputs, wanted)).logits
        return F.cross_entropy(logits[0, wanted["at"]].float(), wanted["ids"], reduction="sum")

    def _whole_row(self, inputs: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
        """The row with its last token, as the model would get it from its own tokenizer."""
        if self.takes_last_token:
            return inputs
        ids = torch.cat([inputs["input_ids"], wanted["ids"][None, -1:]], dim=1)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def check_model(self, model: Any, batch: Any) -> None:
        """Only the answers are changed, since a model may well read its prompt or an image in both directions."""
        if not isinstance(batch, tuple):
            return
        inputs = self._whole_row(*batch)

        def logits_of(ids: Tensor) -> Any:
            return model(**inputs | {"input_ids": ids}).logits

        check_causal(logits_of, inputs["input_ids"], batch[1]["at"] + 1, self.tokenizer, model.config)

    def evaluate(self, model: Any, batch: Any) -> tuple[Any, None]:
        """These rows hold their answers. Where a metric needs predictions, they are encoded again as test rows."""
        return self.loss(model, batch), None

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        return [self.loss(model, batch)] if isinstance(batch, tuple) else super().raw_outputs(model, batch)

    def predict(self, model: Any, batch: Any) -> list[Any]:
        rows = self.generate(model, batch, self.new_tokens)
        texts = [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]
        closing = self.chat.closing.strip() if self.tokenizer.chat_template and not self.chat.end_tokens else ""
        return [text.partition(closing)[0] for text in texts] if closing else texts

    def question(self, example: Any) -> list[int]:
        """An eval example up to its first answer or, of plain text, its first half."""
        ids, first = example["ids"].tolist(), int((example["labels"] != IGNORE).argmax())
        return list(ids[: first + 1 if first else (len(ids) + 1) // 2])

    def prompt_batch(self, model: Any, example: Any) -> dict[str, Tensor]:
        """An eval example's `question`, for the model to answer."""
        device = model.get_input_embeddings().weight.device
        return {name: tensor.to(device) for name, tensor in self.question_inputs(example).items()}

    def question_inputs(self, example: Any) -> dict[str, Tensor]:
        return kit.padded_inputs([_shorten(self.question(example), _SAMPLE_PROMPT)], self.tokenizer.pad_token_id)

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        prompt = self.question(example)
        most = max(min(self.new_tokens, _SAMPLE_TOKENS, self.max_positions - len(prompt)), 1)
        (answer,) = self.generate(model, self.prompt_batch(model, example), most)
        rest = itertools.takewhile(IGNORE.__ne__, example["labels"][len(prompt) - 1 :].tolist())
        texts = self.tokenizer.batch_decode([prompt, answer, list(rest)], skip_special_tokens=True)
        return dict(zip(["input", "prediction", "target"], texts, strict=True))


def template_of(given: str) -> str:
    """The template itself, or the content of its file."""
    try:
        return given if "{" in given else Path(os.path.expanduser(given)).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refusal(
            f"options.chat_template is no template, and no file in UTF-8 that can be read: {error}."
        ) from None


def _shorten(prompt: list[int], room: int) -> list[int]:
    """Drop the middle: a prompt's start says what to do, and its end leads into the answer."""
    if len(prompt) <= room:
        return prompt
    tail = max(room // 4, 1)
    return prompt[: room - tail] + prompt[-tail:]
