"""Plain values into typed dataclasses, with every fault named by its full key."""

import dataclasses
import math
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from samestep.configs import familiar
from samestep.configs.errors import Refusal, did_you_mean

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("none", "no", "off", "false")
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def build(schema: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """An instance of the dataclass `schema`, or a Refusal that lists all that is wrong in `values`."""
    faults: list[str] = []
    known = [key for key, _, _ in leaves(schema, prefix)]
    built: T = _section(schema, values, prefix, known, faults)
    if faults:
        raise Refusal("\n".join(faults))
    return built


def leaves(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """The dotted key, the type and the field of every setting."""
    hints = get_type_hints(schema)
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from leaves(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name], field


def dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted key and the value of every leaf of nested mappings."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `dotted`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def parse_bytes(text: str) -> int | None:
    """The bytes of an amount such as 11GiB, or None if `text` is none. GB is 10^9 bytes; GiB and a bare G are 2^30."""
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?b|i)?|b?)", text.strip().lower())
    if not found:
        return None
    number, prefix, ending = found.groups()
    return int(float(number) * (1000 if ending == "b" else 1024) ** " kmgt".index(prefix or " "))


def describe(kind: Any) -> str:
    """A type in a user's words."""
    origin, args = get_origin(kind) or kind, get_args(kind)
    if origin is Literal:
        return ", ".join(map(str, args))
    if origin in (Union, types.UnionType):
        return " or ".join(map(describe, args))
    if origin is list and args and get_origin(args[0]) is Literal:
        return f"a list of {describe(args[0])}"
    if origin is list and args == (float,):
        return "a list of numbers"
    return _NAMES.get(origin) or {list: "a list", tuple: "a list", dict: "a mapping"}.get(origin, str(kind))


def _section(schema: Any, values: Mapping[str, Any], prefix: str, known: list[str], faults: list[str]) -> Any:
    hints, fields = get_type_hints(schema), {field.name: field for field in dataclasses.fields(schema)}
    accepted = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in fields:
            faults.extend(_unknown(key, value, known))
        elif not dataclasses.is_dataclass(hints[name]):
            try:
                accepted[name] = _in_range(_convert(value, hints[name]), fields[name].metadata)
            except TypeError:
                faults.append(f"{key} is {value!r}, but takes {describe(hints[name])}.")
            except ValueError as error:
                faults.append(f"{key} is {value!r}, but {error}.")
        elif value is None or isinstance(value, Mapping):
            accepted[name] = _section(hints[name], value or {}, f"{key}.", known, faults)
        else:
            example = next(leaf for leaf in known if leaf.startswith(f"{key}."))
            faults.append(f"{key} is a section and cannot be {value!r}. Set one of its keys, such as {example}.")
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            faults.append(f"{prefix}{name} has no default. Set it to {describe(hints[name])}.")
    return None if faults else schema(**accepted)


def _unknown(key: str, value: Any, known: list[str]) -> Iterator[str]:
    last = key.rpartition(".")[2]
    if any(f"{key}.".startswith(f"{leaf}.") or leaf.startswith(f"{key}.") for leaf in known):
        *sections, name = key.split(".")
        written = "".join(f"{section}: {{" for section in sections) + f"{name}: ..." + "}" * len(sections)
        yield f"{key} has dots in its name, which only an override may have. Nest it: {written}"
    elif (advice := familiar.advice(last)) and not any(leaf.rpartition(".")[2] == last for leaf in known):
        yield f"{key} is not a setting. {advice}"
    elif isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _unknown(f"{key}.{name}", inner, known)
    elif not known:
        yield f"{key} is not a setting: this task has no options."
    else:
        misplaced = [leaf for leaf in known if leaf.rpartition(".")[2] == last]
        section = key.removesuffix(last)
        beside = [leaf.removeprefix(section) for leaf in known if leaf.startswith(section)]
        hint = did_you_mean(last, beside, section) if beside else did_you_mean(key, known)
        if misplaced:
            hint = f" Did you mean {' or '.join(misplaced)}?"
        yield f"{key} is not a setting.{hint}"


def _convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or a TypeError."""
    origin, args = get_origin(kind) or kind, get_args(kind)
    word = str(value).lower()
    if origin is Any or (origin is Literal and value in args):
        return value
    if origin is type(None) and word in _NOTHING:
        return None
    if origin is Literal:
        for choice in args:
            if word == str(choice).lower() or (choice in ("none", "disabled") and word in _NOTHING):
                return choice
    elif origin in (Union, types.UnionType):
        for option in args:
            try:
                return _convert(value, option)
            except TypeError:
                continue
    elif origin in (list, tuple) and value is not None and value is not False:
        items = value if isinstance(value, list | tuple) else [value]
        return origin(_convert(item, args[0] if args else Any) for item in items)
    elif origin is dict and isinstance(value, Mapping):
        return {name: _convert(item, args[1] if args else Any) for name, item in value.items()}
    elif origin is bool and word in _TRUTH:
        return _TRUTH[word]
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        if origin is str:
            return str(value)
        if origin in (int, float):
            return _number(value, origin)
    raise TypeError


def _number(value: str | float, kind: type[float]) -> float:
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise TypeError from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise TypeError
    return kind(value if isinstance(value, int) else number)


def _in_range(value: Any, bounds: Mapping[str, Any]) -> Any:
    if isinstance(value, int | float):
        if bounds.get("low") is not None and value < bounds["low"]:
            raise ValueError(f"must be at least {bounds['low']}")
        if bounds.get("high") is not None and value > bounds["high"]:
            raise ValueError(f"must be at most {bounds['high']}")
    return value
