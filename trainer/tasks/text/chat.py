"""A conversation as tokens, through the tokenizer's own template, and which of them the assistant writes.

A template is a program, and may rewrite earlier turns. So places in its output are found by rendering the conversation
again with one message changed, and comparing.
"""

import contextlib
import json
from collections.abc import Callable
from functools import cached_property
from os.path import commonprefix
from typing import Any

import jinja2
import numpy as np

from samestep.tasks import BadRow, Refusal, without_tokens
from samestep.trainer.tasks.text.conversation import (
    REASONING,
    Conversation,
    Message,
    names_a_function,
    spellings,
    text_of,
)

_EXCERPT = 8  # answers
_MARK = "Zq7Marker"
_ASKED = {"role": "user", "content": "Hello"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "find", "arguments": {"what": _MARK}}}
_ANSWER = {"role": "assistant", "content": _MARK}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_BOOKKEEPING = {"role", "content", "tool_calls", "tool_call_id", "id"}  # keys that a template need not show


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def example(self, chat: Conversation) -> tuple[str, list[int], list[bool]]:
        """The text, its tokens, and whether each is learnt, as an answer's end is. `chat` is told what is left out."""
        messages, text = self._spelt([self._bare(chat, each) for each in chat.messages], chat.arguments, ask=False)
        _note_left_out(chat, messages, text)
        turns = [turn for turn, is_learnt in enumerate(chat.learnt) if is_learnt and turn]
        if not turns:
            raise BadRow("has no assistant message to learn from.")
        spans = self._spans(messages, chat.arguments, text, turns)
        if self._openers:
            text += self._opener_after(messages[-1]) if turns[-1] == len(messages) - 1 else ""
            spans = [
                (start, self._through_opener(text, end, messages[turn]))
                for turn, (start, end) in zip(turns, spans, strict=True)
            ]
        for turn, (start, end) in zip(turns, spans, strict=True):
            names = _called(messages[turn])
            if any(text.count(name, start, end) < names.count(name) and name.isascii() for name in names):
                raise BadRow(
                    f"has a tool call (message {turn + 1}) that the chat template leaves out. "
                    "Use a model whose template has tools, or set options.chat_template."
                )
        kept = text[: spans[-1][1]]
        encoded = self._tokenizer(kept, add_special_tokens=False, return_offsets_mapping=True)
        ids = encoded["input_ids"]
        (starts, ends), (firsts, lasts) = np.array(spans).T, np.array(encoded["offset_mapping"]).T
        learn = (starts.searchsorted(lasts) > ends.searchsorted(firsts, side="right")).tolist()  # it overlaps a span
        if ids[-1] not in self._tokenizer.added_tokens_decoder:
            kept, ids, learn = kept + self._tokenizer.eos_token, [*ids, self._tokenizer.eos_token_id], [*learn, True]
        return kept, ids, learn

    def question(self, chat: Conversation) -> str:
        """The prompt for the next answer. A final answer that is already there is dropped."""
        asked = chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages
        messages, text = self._spelt([self._bare(chat, each) for each in asked], chat.arguments, ask=True)
        _note_left_out(chat, messages, text)
        return text

    def is_templated(self, text: str) -> bool:
        """Whether it opens a turn. The token that begins any text may be the one that does so too."""
        rest = self._strip(text).lstrip()
        is_opened = text.lstrip().startswith(self._turn_markers) and any(each in rest for each in self._turn_markers)
        return is_opened or rest.startswith(self._turn_markers)

    def _bare(self, chat: Conversation, message: Message) -> Message:
        """The message without the tokens that the template is going to put around its text."""
        if self.is_templated(text := text_of(message)):
            chat.unused["control_tokens"] = (
                f"has a message that starts with {text.lstrip()[:20]!r}, so it has been through a chat template "
                "already. Give the plain messages, or train it as plain text."
            )
        if isinstance(content := message["content"], str):
            return message | {"content": self._strip(content)}
        parts = [part | {"text": self._strip(part["text"])} if "text" in part else part for part in content]
        return message | {"content": parts}

    @cached_property
    def _strip(self) -> Callable[[str], str]:
        ends = self._tokenizer.convert_ids_to_tokens([] if self._openers else self.end_tokens)
        return without_tokens([self._tokenizer.bos_token, self._tokenizer.eos_token, *ends])

    @cached_property
    def _turn_markers(self) -> tuple[str, ...]:
        """The special tokens with which the template opens a conversation."""
        with contextlib.suppress(BadRow):
            opening = self._spelt([{"role": "user", "content": _MARK}], {}, ask=False)[1].partition(_MARK)[0]
            return tuple(self._tokenizer.convert_ids_to_tokens(self._markers(opening)))
        return ()

    @cached_property
    def closing(self) -> str:
        """What the template writes after a last answer."""
        with contextlib.suppress(BadRow):
            return self._after_mark([_ASKED, _ANSWER])
        return ""

    @cached_property
    def end_tokens(self) -> list[int]:
        """Those that end an answer or a tool call."""
        if self._openers:
            return list(self._tokenizer.convert_tokens_to_ids(list(self._openers.values())))
        ends = self._markers(self.closing)[:1]
        with contextlib.suppress(BadRow):
            ends += self._markers(self._after_mark([_ASKED, _CALLING]))[-1:]
        return ends

    @cached_property
    def _openers(self) -> dict[str, str]:
        """Some templates, such as GLM's, do not close an answer. Its end is the token that opens the next turn."""
        found: dict[str, str] = {}
        if not (self.closing.strip()):
            for role, answer in (("user", _ANSWER), ("tool", _CALLING)):
                with contextlib.suppress(BadRow):
                    turns = [_ASKED, answer, {"role": role, "content": "Next", "tool_call_id": _CALL["id"]}]
                    alone, whole = self._after_mark(turns[:2]), self._after_mark(turns)
                    following = whole.removeprefix(alone.rstrip()).lstrip()
                    for token in self._tokenizer.convert_ids_to_tokens(self._markers(following)[:1]):
                        found |= {role: token} if following.startswith(token) else {}
        return found

    def _after_mark(self, messages: list[Message]) -> str:
        return self._spelt(messages, {}, ask=False)[1].partition(_MARK)[2]

    def _opener_after(self, answer: Message) -> str:
        return self._openers.get("tool" if "tool_calls" in answer else "user", "")

    def _through_opener(self, text: str, end: int, answer: Message) -> int:
        opener = self._opener_after(answer)
        return text.index(opener, end) + len(opener) if text[end : end + 100].lstrip().startswith(opener) else end

    def _markers(self, text: str) -> list[int]:
        """Its special tokens or, if it has none, the last of its added tokens."""
        added = self._tokenizer.added_tokens_decoder
        found = [token for token in self._tokenizer(text, add_special_tokens=False)["input_ids"] if token in added]
        return [token for token in found if added[token].special] or found[-1:]

    def _spelt(self, given: list[Message], arguments: dict[str, Any], *, ask: bool) -> tuple[list[Message], str]:
        """The messages in the first form that the template understands, and their text."""
        faults, fallbacks = [], []
        for messages in spellings(given):
            try:
                text = self._render(messages, arguments, ask=ask)
            except BadRow as fault:
                faults.append(fault)
                continue
            is_garbled = any(not isinstance(m["content"], str) and str(m["content"]) in text for m in messages)
            words = (word for m in messages for word in ([text_of(m)] if m["role"] == "user" else _called(m)))
            if not is_garbled and all(_shows(text, word) for word in words):
                return messages, text
            fallbacks += [] if is_garbled else [(messages, text)]
        if not fallbacks:
            raise faults[0] if faults else BadRow("has messages whose form the chat template does not take.")
        return fallbacks[0]

    def _spans(
        self, messages: list[Message], arguments: dict[str, Any], text: str, turns: list[int]
    ) -> list[tuple[int, int]]:
        """Where the answers lie in `text`. Each takes a few renderings, so a long conversation goes in excerpts."""
        spans: list[tuple[int, int]] = []
        for at in range(0, len(turns), _EXCERPT):
            found = None
            if len(turns) > _EXCERPT:
                with contextlib.suppress(BadRow):  # the whole conversation says which message is at fault
                    found = self._spans_by_excerpt(messages, arguments, text, turns, at, spans[-1][1] if at else 0)
            spans += found or [self._span(messages, arguments, text, turn) for turn in turns[at : at + _EXCERPT]]
        return spans

    def _spans_by_excerpt(
        self, messages: list[Message], arguments: dict[str, Any], text: str, turns: list[int], at: int, known: int
    ) -> list[tuple[int, int]] | None:
        """The spans of the answers from `turns[at]` on. The one before them ends at `known`.

        The excerpt has the conversation's opening, an answer on either side, and the last question, since templates
        look at all of those. None if it does not give the same text, as when a template numbers the turns.
        """
        own = turns[max(at - 1, 0) : at + _EXCERPT]
        end = turns[at + _EXCERPT] + 1 if at + _EXCERPT < len(turns) else len(messages)
        questions = [message for message in messages[end:] if message["role"] == "user"]
        excerpt = [*messages[: turns[0]], *messages[own[0] : end], *questions[-1:]]
        local = self._render(excerpt, arguments)
        spans = [self._span(excerpt, arguments, local, turn - own[0] + turns[0]) for turn in own]
        origin = spans.pop(0)[1] if at else 0
        if not text.startswith(local[origin : spans[-1][1]], known):
            return None
        return [(start - origin + known, end - origin + known) for start, end in spans]

    def _span(self, messages: list[Message], arguments: dict[str, Any], text: str, turn: int) -> tuple[int, int]:
        """Where an answer lies in `text`: from the end of the prompt for it to the end of its closing token."""

        def render(some: list[Message], ask: bool = False) -> str:
            return self._render(some, arguments, ask=ask)

        start, through = len(before := render(messages[:turn], ask=True)), render(messages[: turn + 1]).rstrip()
        if not text.startswith(before):
            marked = _marked(messages, turn - 1)
            whole, asked = render(marked), render(marked[:turn], ask=True)
            if _MARK in whole and _MARK in asked:
                after = whole.rpartition(_MARK)[2]
                start = len(text) - len(after) + len(commonprefix([after, asked.rpartition(_MARK)[2]]))
            else:
                start = len(commonprefix([text, before]))
        end = len(through)
        if not text.startswith(through):
            following = len(commonprefix([text, render(_marked(messages, turn + 1))]))
            closings = [*self._tokenizer.convert_ids_to_tokens(self._markers(through[-100:])[-1:]), self._mid_closing]
            end = max((at + len(c) for c in closings if c and (at := text.rfind(c, start, following)) >= 0), default=0)
        if not _shows(text[start:end], text_of(messages[turn]).rpartition("</think>")[2]) or end <= start:
            raise BadRow(
                f"has an answer (message {turn + 1}) that the chat template leaves out, or moves out of its turn. "
                "Give it a message of its own, or set options.chat_template."
            )
        return start, end

    @cached_property
    def _mid_closing(self) -> str:
        """What ends an answer that is not the last."""
        with contextlib.suppress(BadRow):
            turns = [_ASKED, _ANSWER, {"role": "user", "content": _MARK}]
            between = "".join(self._spelt(turns, {}, ask=False)[1].split(_MARK)[1:2])
            return str(self._tokenizer.decode(self._markers(between)[:1]) or commonprefix([between, self.closing]))
        return ""

    def _render(self, messages: list[Message], arguments: dict[str, Any], *, ask: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise Refusal(
                f"The rows are conversations, but the tokenizer of {self._tokenizer.name_or_path} has no chat "
                "template. Use a chat model, or give a template as options.chat_template."
            )
        settings = arguments | {"tokenize": False, "add_generation_prompt": ask}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **settings))
        except jinja2.TemplateSyntaxError as error:
            raise Refusal(f"The chat template cannot be read, in its line {error.lineno}: {error.message}") from None
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            raise BadRow(f"is rejected by the chat template: {error}") from None


def _marked(messages: list[Message], turn: int) -> list[Message]:
    content = [{"type": "text", "text": _MARK}] if isinstance(messages[turn]["content"], list) else _MARK
    return [*messages[:turn], messages[turn] | {"content": content}, *messages[turn + 1 :]]


def _called(message: Message) -> list[str]:
    return [str(call.get("function", call)["name"]) for call in message.get("tool_calls", ())]


def _shows(text: str, value: str) -> bool:
    """Templates trim values, and write some as JSON, so this looks only for the end of one."""
    last = "".join(value.split()[-1:])[-20:]
    return any(form in text for form in (last, json.dumps(last)[1:-1], json.dumps(last, ensure_ascii=False)[1:-1]))


def _note_left_out(chat: Conversation, messages: list[Message], text: str) -> None:
    def note(part: str, what: str) -> None:
        way = "Give one that does not as options.chat_template."
        chat.unused[part] = f"has {what}, which the chat template leaves out. {way}"

    tools = _called({"tool_calls": filter(names_a_function, chat.arguments.get("tools", ()))})
    if not all(_shows(text, name) for name in tools):
        note("tools", "tools")
    speakers = {(m["role"], str(m.get("name", ""))) for m in messages if m["role"] in ("system", "user", "assistant")}
    if len(speakers) > len(dict(speakers)) and not all(_shows(text, name) for _, name in speakers):
        note("name", "names that tell its speakers apart")
    for turn, message in enumerate(messages):
        role, is_last = message["role"][:20], turn == len(messages) - 1
        if role != "assistant" and not _shows(text, text_of(message)):
            note(role, f"a {role} message")
        if not all(_shows(text, name) for name in _called(message)):
            note("tool_calls", "a tool call")
        inline = text_of(message).rpartition("</think>")[0].removeprefix("<think>") if role == "assistant" else ""
        if not all(_shows(text, str(thought)) for thought in [inline, *(message.get(key, "") for key in REASONING)]):
            if is_last:
                note("reasoning", "reasoning in its last answer")
            elif chat.learnt[turn]:  # as the model will see such a turn when it is served
                chat.warnings.append("the chat template leaves out the reasoning of earlier answers.")
        if role == "tool" or not (is_last or role in ("user", "system")):
            continue
        for key in message.keys() - {*_BOOKKEEPING, *REASONING, *chat.unused}:  # such as a time or a language
            if isinstance(message[key], str) and not _shows(text, message[key]):
                chat.warnings.append(f"the chat template leaves out a message's {key[:40]!r}.")
