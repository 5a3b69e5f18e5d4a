"""YAML as people type it.

A plain value stays text unless it is clearly null, true, false or a decimal number, and the schema
then decides what it means. YAML's own rules would make 43200 of 12:00:00, false of `no`, and text of 1e-4.
"""

import re
from typing import Any

import yaml

from samestep.configs.errors import Refusal


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"{key.value} is already set on line {lines[key.value]}. Keep one of them"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]{0,30}(?:_[0-9]{3})*)",
    "float": r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


class _Dumper(yaml.SafeDumper):
    """Quotes text that either our rules or YAML's would read as something else."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        usual = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return _Loader("").resolve(kind, value, implicit) if usual.endswith(":str") else usual  # type: ignore[no-untyped-call]


def parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(_with_spaces(text), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        hint = ""
        if "escape" in str(error):
            hint = " In double quotes a backslash is special: use single quotes."
        elif "'\\t'" in str(error.problem):
            hint = " Indent with spaces, not tabs."
        raise Refusal(f"{origin}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"{origin} is not YAML: {str(error).splitlines()[0]}.") from None


def write(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def lines_of(text: str) -> dict[str, int]:
    """The line of each dotted key."""
    found: dict[str, int] = {}

    def visit(node: Any, prefix: str) -> None:
        if isinstance(node, yaml.MappingNode) and prefix.count(".") < 4:
            for key, value in node.value:
                found[f"{prefix}{key.value}"] = key.start_mark.line + 1
                visit(value, f"{prefix}{key.value}.")

    visit(yaml.compose(_with_spaces(text), _Loader), "")
    return found


def _with_spaces(text: str) -> str:
    """Tabs that indent, follow a key or end a line. A file that mixes them with spaces keeps its error."""
    if not re.search(r"^ +\S", text, re.M):
        text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.M)
    return re.sub(r"^([ \w.-]+:)[ \t]+|\t+(?=#|\r?$)", lambda found: f"{found[1] or ''} ", text, flags=re.M)
