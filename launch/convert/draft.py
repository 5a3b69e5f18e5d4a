"""A conversion under way. A flag that is used is taken out, so whatever is left at the end can be listed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samestep.configs import Refusal


def switch(value: Any) -> bool:
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    if str(value).lower() not in words:
        raise ValueError
    return words[str(value).lower()]


def whole(value: Any) -> int:
    return int(float(value))


@dataclass
class Draft:
    flags: dict[str, Any]
    kind: str = ""  # of script
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    notes: list[str] = field(default_factory=list)
    no_equal: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)

    def peek(self, flag: str, kind: Callable[[Any], Any]) -> Any:
        try:
            if self.flags[flag] is True and kind in (float, whole):
                raise ValueError
            return kind(self.flags[flag])
        except (ValueError, TypeError, OverflowError):
            wanted = "true or false" if kind is switch else "a number"
            raise Refusal(f"--{flag} is {self.flags[flag]!r}, but takes {wanted}. Write the value out.") from None

    def take(self, spellings: str, default: Any = None, kind: Callable[[Any], Any] = lambda value: value) -> Any:
        """The value of a flag under any of its `spellings`, which spaces part. The last that is given wins."""
        for flag in spellings.split():
            if flag in self.flags:
                default = self.peek(flag, kind)
                del self.flags[flag]
        return default
