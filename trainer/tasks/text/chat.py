"""A conversation as tokens, through the tokenizer's own template."""

from typing import Any

import jinja2

from samestep.tasks import BadRow, Refusal

Messages = list[dict[str, Any]]


def conversation(tokenizer: Any, messages: Messages) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether the assistant wrote it. An answer includes its end token."""
    text = _render(tokenizer, messages)
    spans = []
    for turn, message in enumerate(messages):
        if message["role"] != "assistant" or turn == 0:
            continue
        before = _render(tokenizer, messages[:turn], ask=True)
        through = _render(tokenizer, messages[: turn + 1])
        start = len(before) if text.startswith(before) else len(_render(tokenizer, messages[:turn]))
        if text.startswith(through):
            spans.append((start, len(through.rstrip())))
        elif (found := text.find(content := message["content"].strip(), start)) >= 0:
            # The template rewrites earlier turns. One more character reaches into the end token.
            spans.append((found, found + len(content) + 1))
        else:
            raise BadRow(f"has an answer (message {turn + 1}) that the chat template leaves out.")
    if not spans:
        raise BadRow("has no assistant message to learn from.")
    encoded = tokenizer(text[: spans[-1][1]], add_special_tokens=False, return_offsets_mapping=True)
    ids = encoded["input_ids"]
    learn = [any(a < end and start < b for start, end in spans) for a, b in encoded["offset_mapping"]]
    if ids[-1] not in tokenizer.added_tokens_decoder:
        return [*ids, tokenizer.eos_token_id], [*learn, True]
    return ids, learn


def question(tokenizer: Any, messages: Messages) -> list[int]:
    """The prompt for the next answer. A final answer that is already there is left out."""
    asked = messages[:-1] if messages and messages[-1].get("role") == "assistant" else messages
    ids: list[int] = tokenizer(_render(tokenizer, asked, ask=True), add_special_tokens=False)["input_ids"]
    return ids


def check(messages: Any) -> Messages:
    if not messages or not all(
        isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str) for m in messages
    ):
        raise BadRow('must hold messages such as {"role": "user", "content": "..."}.')
    return list(messages)


def _render(tokenizer: Any, messages: Messages, *, ask: bool = False) -> str:
    if not tokenizer.chat_template:
        raise Refusal(
            f"The data holds chat messages, but the tokenizer of {tokenizer.name_or_path} has no chat "
            "template. Use a chat model, or a prompt column (data.input) and an answer column (data.target)."
        )
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask))
    except (jinja2.TemplateError, IndexError, ValueError) as error:
        raise BadRow(f"is rejected by the chat template: {error}") from None
