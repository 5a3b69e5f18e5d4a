"""Chat templates of each common shape. Their `generation` tags say what the assistant writes, for transformers."""

import re

MARKS = ["<|start|>", "<|end|>", "<|header|>", "<|call|>", "[INST]", "[/INST]"]

_TOOLS = "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_ANSWER = "{{ m.content.split('</think>')[-1] }}"


def _turns(answer, other="<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"):
    body = "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}"
    return "{% for m in messages %}" + body + "{% endfor %}"


def _learnt(text):
    return f"{{% generation %}}{text}{{% endgeneration %}}"


_NEWLINE = "{{ '\\n' }}"  # Jinja drops a line end that follows a tag
_CHATML = "<|start|>assistant\n" + _learnt("{{ m.content }}" + _CALLS + "<|end|>") + _NEWLINE

SHAPES = {
    "chatml": _TOOLS + _turns(_CHATML) + _ASK,
    "trims, and ends a call with a token of its own": "{{ bos_token }}"
    + _TOOLS
    + _turns(
        "<|start|>assistant<|header|>"
        + _learnt("{{ m.content | trim }}" + _CALLS + "{{ '<|call|>' if m.tool_calls else '<|end|>' }}"),
        "<|start|>{{ m.role }}<|header|>{{ m.content | trim }}<|end|>",
    )
    + "{% if add_generation_prompt %}<|start|>assistant<|header|>{% endif %}",
    "no prompt for the answer, and tools before the last question": (
        "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}"
        + _turns(
            _learnt(" {{ m.content }}" + _CALLS + "{{ eos_token }}"),
            "{% if tools and m is sameas last %}{{ tools | tojson }}{% endif %}[INST] {{ m.content }}[/INST]",
        )
    ),
    "keeps only the last reasoning": _TOOLS
    + _turns(
        "<|start|>assistant\n"
        + _learnt("{% if loop.last %}{{ m.content }}{% else %}" + _ANSWER + "{% endif %}" + _CALLS + "<|end|>")
        + _NEWLINE
    )
    + _ASK,
    "prompts for reasoning, and drops all of it": _TOOLS
    + _turns("<|start|>assistant\n" + _learnt(_ANSWER + _CALLS + "<|end|>") + _NEWLINE)
    + "{% if add_generation_prompt %}<|start|>assistant\n[think]\n{% endif %}",
    "ends the last turn with another token": _TOOLS
    + _turns(
        "<|start|>assistant\n"
        + _learnt(
            "{{ m.content }}" + _CALLS + "{{ eos_token if loop.last and not add_generation_prompt else '<|end|>' }}"
        )
    )
    + _ASK,
    "takes only lists of parts": _TOOLS
    + _turns(_CHATML).replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    + _ASK,
}


def untagged(template):
    """As most are published."""
    return re.sub(r"\{% (end)?generation %\}", "{##}", template)
