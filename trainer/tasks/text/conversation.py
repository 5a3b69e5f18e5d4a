"""A row's conversation, from the forms in which people keep them: OpenAI's messages, and ShareGPT."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from samestep.tasks import BadRow, Row

Message = dict[str, Any]

IMAGE_COLUMNS = ("images", "image")
REASONING = ("reasoning_content", "reasoning", "thinking")  # keys of a message

_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant")
_KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_ABOUT_THE_LOSS = re.compile("loss|mask|learn|label|train|weight|skip|ignore", re.IGNORECASE)
_EXAMPLE = '{"role": "user", "content": "..."} or {"from": "human", "value": "..."}'


@dataclass
class Conversation:
    messages: list[Message]
    learnt: list[bool]  # for each message
    arguments: dict[str, Any] = field(default_factory=dict)  # for the template, such as the tools
    warnings: list[str] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)  # what the model does not get, by its name in `data.ignore`


def messages_in(row: Row, column: str) -> list[Any] | None:
    """The messages in a cell, or None if it is plain text, which may well be JSON of another kind."""
    value, cell = row.value(column, parse_json=True), row.value(column)
    is_list = isinstance(cell, list) or (column in _COLUMNS and isinstance(value, list))
    if is_list or (value and isinstance(value, list) and all(map(_is_message, value))):
        return list(value)
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", value):
        raise BadRow(f"has messages in column {column!r} that are not valid JSON. Is the cell cut short?")
    return [value] if isinstance(cell, dict) and _is_message(value) else None


def _is_message(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls", "function_call"})


def ends_with_answer(messages: list[Any]) -> bool:
    return any(_is_message(last) and _message(last)["role"] == "assistant" for last in messages[-1:])


def gist(message: Any) -> tuple[str, str]:
    """Its role and its text, in whichever form it is written."""
    if not _is_message(message):
        raise BadRow(f"must hold messages such as {_EXAMPLE}.")
    return (usual := _message(message))["role"], text_of(usual).strip()


def read(row: Row, history: list[Any], answer: list[Any] | None) -> Conversation:
    """The row's conversation. With an `answer`, only that is learnt. Otherwise all that the assistant writes is."""
    given = [*history, *(answer or [])]
    if not given or not all(map(_is_message, given)):
        raise BadRow(f"must hold messages such as {_EXAMPLE}.")
    messages = list(map(_message, given))
    learnt = [_weight(message) and message["role"] == "assistant" for message in messages]
    if answer is not None:
        learnt[: len(history)] = [False] * len(history)
    unused = dict(_unused(messages, learnt))
    passed_on = (key[:40] for message in messages for key in _flags(message) if key[:40] not in unused)
    warnings = [
        f"a message has the key {key!r}, which samestep only passes on to the chat template." for key in passed_on
    ]
    if (system := row.optional("system")) is not None and messages[0]["role"] in ("system", "developer"):
        if system != text_of(messages[0]):
            unused["system"] = "has a system message, so its column 'system' is not used."
    elif system is not None:
        messages, learnt = [{"role": "system", "content": _as_text(system)}, *messages], [False, *learnt]
    arguments, tools = row.optional("chat_template_kwargs") or {}, row.optional("tools")
    if tools is None and isinstance(functions := row.optional("functions"), list):  # OpenAI's older form
        tools = [{"type": "function", "function": function} for function in functions]
    if not isinstance(arguments, dict) or not isinstance(tools, list | None):
        raise BadRow("must have a list in the column 'tools', and an object in 'chat_template_kwargs'.")
    arguments = {name: value for name, value in arguments.items() if value is not None}
    arguments |= {"tools": list(map(_parsed, tools))} if tools else {}
    return Conversation(messages, learnt, arguments, warnings, unused)


def _unused(messages: list[Message], learnt: list[bool]) -> Iterator[tuple[str, str]]:
    for message, is_learnt in zip(messages, learnt, strict=True):
        if (role := message["role"][:20]) not in _KNOWN_ROLES:
            yield role, f"has a message with the role {role!r}, which is not learnt. An answer's role is 'assistant'."
        has_more = images_of(message) or any(message.get(key) for key in ("tool_calls", *REASONING))
        if (is_learnt or role == "user") and not has_more and not text_of(message).strip():
            yield "empty_messages", f"has a message of the {role} whose content is empty or null."
        for key in filter(_ABOUT_THE_LOSS.search, _flags(message)):
            yield key[:40], f'has a message with the key {key[:40]!r}. Only "weight": 0 keeps one out of the loss.'


def _flags(message: Message) -> list[str]:
    keys = (key for key, value in message.items() if isinstance(value, int | float | list) and value != [])
    return [key for key in keys if key not in ("content", "tool_calls", "id")]


def _message(given: Message) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("role", None) or message.pop("from", None)).lower()
    content = message.pop("content", message.pop("value", ""))
    if "function_call" in message:  # OpenAI's older form
        message["tool_calls"] = [{"type": "function", "function": _parsed(message.pop("function_call"))}]
    if role == "function_call":  # ShareGPT's, as JSON in the text
        calls = calls if isinstance(calls := _parsed(content), list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        role, content = "assistant", ""
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    elif not isinstance(calls := _parsed(message["tool_calls"]), list) or not all(map(names_a_function, calls)):
        raise BadRow('has tool calls that are not a list of {"function": {"name": ..., "arguments": ...}}.')
    else:
        message["tool_calls"] = calls
    return {"role": _ROLES.get(role, role), "content": _content(content), **message}


def names_a_function(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(function := call.get("function", call), dict) and "name" in function


def _content(content: Any) -> Any:
    if not isinstance(content, list) or not all(isinstance(part, dict) and "type" in part for part in content):
        return _as_text(content)
    if kinds := [part["type"] for part in content if not (is_image(part) or isinstance(part.get("text"), str))]:
        raise BadRow(f"has a message with a part of type {str(kinds[0])[:40]!r}, which is neither text nor an image.")
    return [part | {"text": ""} if is_image(part) else {"type": "text", "text": part["text"]} for part in content]


def is_image(part: dict[str, Any]) -> bool:
    return part["type"] in ("image", "image_url", "input_image")


def images_of(message: Message) -> list[dict[str, Any]]:
    return list(filter(is_image, message["content"])) if isinstance(message["content"], list) else []


def _weight(message: Message) -> bool:
    weight = _parsed(message.pop("weight", message.pop("train", message.pop("training", 1))))
    if weight not in (0, 1):
        raise BadRow(f"has a message with the weight {str(weight)[:20]}, which takes 0 or 1.")
    return bool(weight)


def text_of(message: Message) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def spellings(messages: list[Message]) -> list[list[Message]]:
    """The same messages in the ways that templates want them, from the likeliest."""
    # OpenAI writes a call's arguments as JSON text. Templates take an object, and so do the servers that use them.
    usual = [message | _with_arguments(message, _parsed) for message in messages]
    as_text = [message | {"content": text_of(message)} for message in usual]
    as_parts = [message | {"content": [{"type": "text", "text": text_of(message)}]} for message in usual]
    with_text_calls = [message | _with_arguments(message, _as_text) for message in as_text]
    as_openai = [message | {"content": text_of(message) or None} for message in with_text_calls]
    forms = [usual, as_text, as_parts, as_openai, with_text_calls]
    return [[old if images_of(old) else new for old, new in zip(usual, form, strict=True)] for form in forms]


def _with_arguments(message: Message, change: Any) -> Message:
    def changed(call: Message) -> Message:
        if "function" in call:
            return call | {"function": changed(call["function"])}
        return call | {"arguments": change(call["arguments"])} if "arguments" in call else call

    return {"tool_calls": list(map(changed, message["tool_calls"]))} if "tool_calls" in message else {}


def _parsed(value: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
