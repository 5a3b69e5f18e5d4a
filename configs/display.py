"""Users' text on its way to a terminal or a log."""

import contextlib
import re
from collections.abc import Sequence
from typing import TextIO

from samestep.configs.secrets import masked

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Without secrets, and with escapes in place of the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), masked(text))


def say(text: str, stream: TextIO) -> None:
    """Print in any locale. A closed pipe must not end a run."""
    encoding = stream.encoding or "utf-8"
    with contextlib.suppress(OSError):
        print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
