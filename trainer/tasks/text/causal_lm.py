"""Next-token prediction on plain text, on prompts with answers, or on conversations."""

import itertools
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, GenerativeTask, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.text import conversation
from samestep.trainer.tasks.text.chat import Chat
from samestep.trainer.tasks.text.openings import opening_of

IGNORE = -100
_UNSET_TARGET = "label"  # the default of data.target
_PAST_THE_TEMPLATE = (
    "warning: the prompt and the answer are plain text, although the model has a chat template. "
    "To train them as a conversation, set options.chat=true."
)
_SAMPLE_TOKENS = 32  # of an answer that is only generated to be looked at


@dataclass(frozen=True)
class ChatOptions:
    chat: bool = option(False, "Put prompts and answers that are plain text through the chat template too.")
    chat_template: str | None = option(None, "A Jinja template, or its file, in place of the tokenizer's.")


class CausalLM(GenerativeTask):
    auto_class = transformers.AutoModelForCausalLM
    peft_task: str | None = "CAUSAL_LM"
    has_plain_path = True
    metric_names: tuple[str, ...] = ("perplexity",)

    @dataclass(frozen=True)
    class Options(ChatOptions):
        split_long: bool = option(False, "Train on all of a long plain text, in pieces that each count as a row.")

    def load_tokenizer(self) -> Any:
        tokenizer, given = super().load_tokenizer(), getattr(self.options, "chat_template", None)
        if given and not self.restored_from:  # a run's own tokenizer has it
            tokenizer.chat_template = template_of(given)
        return tokenizer

    def dataset(self, split: Split) -> Any:
        is_split = getattr(self.options, "split_long", False)
        if is_split and split == "train" and self.config.data.stream and not self.config.run.steps:
            raise Refusal("The steps in an epoch of a stream cannot be counted with options.split_long. Set run.steps.")
        return super().dataset(split)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def configure_generation(self, settings: Any) -> None:
        if self.tokenizer.chat_template:  # a base model's own end token need not be the one that ends a turn
            settings.eos_token_id = list(dict.fromkeys([*settings.eos_token_id, *self.chat.end_tokens]))

    @cached_property
    def start(self) -> list[int]:
        """The tokens that the tokenizer puts before a text."""
        ids, first = self.tokenizer("a")["input_ids"], self.tokens(["a"])[0][:1]
        return list(ids[: ids.index(*first)]) if first and first[0] in ids else []

    @cached_property
    def end(self) -> list[int]:
        if self.tokenizer.eos_token_id is None:
            raise Refusal(f"The tokenizer of {self.files.name} has no end token. Is it a causal language model?")
        return [self.tokenizer.eos_token_id]

    @cached_property
    def new_tokens(self) -> int:
        return min(self.config.data.max_target_length, self.max_positions // 2)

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
        if not getattr(self.options, "split_long", False):
            texts = [self.without_middle(text, self.config.data.max_length) for text in texts]
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"]  # type: ignore[no-any-return]

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        chats = [self.conversation_of(row, split) for row in rows]
        if self.options.split_long and (self.config.data.target or any(chats)):
            raise Refusal("options.split_long is for plain text, with data.target=null. A prompt cannot be split.")
        plain = iter(self._plain([row for row, chat in zip(rows, chats, strict=True) if not chat], split))
        return [[self.chat_example(chat, split)] if chat else next(plain) for chat in chats]

    def _plain(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        if not rows:
            return []
        data = self.config.data
        prompts = self.prompt_tokens(rows, is_answered=bool(data.target))
        if split == "test":
            return [[self.test_example(ids)] for ids in prompts]
        if data.target is None:
            return [self._document(ids + self.end) for ids in prompts]
        answers = self.tokens([row.text(data.target) for row in rows])
        return [self.answered(prompt, [answer], split) for prompt, answer in zip(prompts, answers, strict=True)]

    def prompt_tokens(self, rows: list[Row], is_answered: bool) -> list[list[int]]:
        ending = "\n" if is_answered and not self.config.data.template else ""
        return [self.start + ids for ids in self.tokens([self.prompt(row) + ending for row in rows])]

    def _document(self, ids: list[int]) -> list[Encoded]:
        """A later piece begins as a text does, and with the token that the piece before it has predicted last."""
        first, given = ids[: self.max_length] if self.options.split_long else ids, len(self.start) + 1
        pieces = [self.training_example(first, [True] * len(first))]
        for at in range(len(first), len(ids), self.max_length - given):
            piece = [*self.start, *ids[at - 1 : at + self.max_length - given]]
            pieces.append(self.training_example(piece, [False] * given + [True] * (len(piece) - given)))
        return pieces

    def training_example(self, ids: list[int], learn: list[bool], *, truncated: bool = False) -> Encoded:
        """A training example. Position i predicts token i + 1, so the last token need not be an input."""
        truncated = truncated or len(ids) > self.max_length
        tokens = np.array(ids[: self.max_length], dtype=np.int32)
        labels = np.where(learn[1 : len(tokens)], tokens[1:], IGNORE).astype(np.int32)
        terms = int((labels != IGNORE).sum())
        if not terms:
            raise BadRow(f"has nothing to learn from in its first {self.max_length} tokens (data.max_length).")
        labels = np.pad(labels, (0, int(self.takes_last_token)), constant_values=IGNORE)
        fields = {"ids": tokens[: len(labels)], "labels": labels, "opening": opening_of(tokens[: len(labels)])}
        return Encoded(fields, Size(len(labels), terms), self.token_counts(ids, truncated))

    def answered(self, prompt: list[int], answers: list[list[int]], split: Split) -> list[Encoded]:
        """An example for each answer. A long prompt gives way until the longest has half of the room."""
        answers = [answer + self.end for answer in answers]
        kept = _shorten(prompt, max(self.max_length - max(map(len, answers)), self.max_length // 2))
        examples = [
            self.training_example(kept + answer, [False] * len(kept) + [True] * len(answer), truncated=kept != prompt)
            for answer in answers
        ]
        if self.tokenizer.chat_template and not self.config.data.template and split == "train":
            examples[0].counts[_PAST_THE_TEMPLATE] = 1
        return examples

    def test_example(self, ids: list[int]) -> Encoded:
        kept = _shorten(ids, min(self.max_length, self.max_positions - self.new_tokens))
        size = Size(len(kept), 0, self.new_tokens)
        return Encoded({"ids": np.array(kept, dtype=np.int32)}, size, self.token_counts(ids, kept != ids))

    def history(self, row: Row) -> list[Any] | None:
        """The messages in the first input. None if it is plain text."""
        is_cell = self.text_columns and not self.config.data.template
        return conversation.messages_in(row, self.text_columns[0]) if is_cell else None

    def asked(self, row: Row) -> list[Any]:
        return [{"role": "user", "content": self.prompt(row)}]

    def conversation_of(self, row: Row, split: Split) -> conversation.Conversation | None:
        """None if the row is plain text."""
        data, history, warnings = self.config.data, self.history(row), []
        target = None if split == "test" else data.target
        is_whole = conversation.ends_with_answer(history or [])
        if history is not None and target == _UNSET_TARGET and row.optional(target) is None:
            target = None
        if is_whole and target and (target == _UNSET_TARGET or row.optional(target) is None):
            warnings.append(f"the conversation ends with its answer, and data.target ({target}) is not used.")
            target = None
        answer = conversation.messages_in(row, target) if target else None
        if history is None and answer is None and not self.chats_only:
            return None
        if history is None and split != "test" and target is None:
            raise Refusal("A conversation needs an answer for each prompt. Set data.target to its column.")
        if history is not None and (data.prefix or self.text_columns[1:]):
            warnings.append("the first input is a conversation, so data.prefix and further inputs are not used.")
        history = self.asked(row) if history is None else history
        if target and answer is None:
            answer = [{"role": "assistant", "content": row.text(target)}]
        chat = conversation.read(row, history, answer)
        chat.warnings += warnings
        return chat

    def chat_example(self, chat: conversation.Conversation, split: Split) -> Encoded:
        if kinds := [part["type"] for message in chat.messages for part in conversation.images_of(message)]:
            raise BadRow(f"has a message with a part of type {kinds[0]!r}, but only task vision_lm takes images.")
        if split == "test":
            text, left_out = self.chat.question(chat)
            example = self.test_example(self.tokens([text])[0])
        else:
            _, ids, learn, left_out = self.chat.example(chat)
            example = self.training_example(ids, learn)
        example.counts.update(self.chat_warnings(chat, left_out, split))
        return example

    def chat_warnings(self, chat: conversation.Conversation, left_out: list[str], split: Split) -> dict[str, int]:
        warnings = [*chat.warnings, *(f"the chat template leaves out {what}." for what in left_out)]
        if not self.chat.end_tokens and split == "train":
            warnings.append(
                "the chat template ends an answer with no special token. The end token is added after the last "
                "answer, but the model will not learn to stop after the others."
            )
        return {f"warning: {warning}": 1 for warning in warnings}

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        labels = example["labels"].tolist()
        ids = [*example["ids"].tolist(), *(labels[-1:] if labels[-1] != IGNORE else [])]
        pieces, end, shown = [], 0, ""
        for is_learnt, run in itertools.groupby([False, *map(IGNORE.__ne__, labels)][: len(ids)]):
            text = self.decode_all(ids[: (end := end + len(list(run)))])  # a piece alone may lose its first space
            pieces.append((text[len(os.path.commonprefix([shown, text])) :], is_learnt))
            shown = text
        return pieces

    def decode_all(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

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
        if not self.takes_last_token:  # the model gets the whole row, as it would from its own tokenizer
            ids = torch.cat([inputs["input_ids"], wanted["ids"][None, -1:]], dim=1)
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        logits = model(**inputs).logits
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
        return kit.padded_inputs([self.question(example)], self.tokenizer.pad_token_id)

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
