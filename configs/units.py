"""Amounts as people read and write them."""

import re


def parse_bytes(text: str) -> int | None:
    """None if `text` is no amount. GB is 10^9 bytes; GiB and a bare G are 2^30."""
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?b|i)?|b?)", text.strip().lower())
    if not found:
        return None
    number, prefix, ending = found.groups()
    return int(float(number) * (1000 if ending == "b" else 1024) ** " kmgt".index(prefix or " "))


def show_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def show_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
