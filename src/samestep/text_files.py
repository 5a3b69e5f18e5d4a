"""Reading a user's text file, and writing a file that other processes read meanwhile."""

import math
import os
from pathlib import Path

from charset_normalizer import from_bytes

from samestep.configs.errors import Refusal

UTF_8 = "utf_8_sig"  # with or without a byte-order mark
_DETECTED = ["utf_8", "utf_16", "utf_32", "cp932", "cp949"]


def encoding_of(content: bytes) -> str:
    """Valid UTF-8 is UTF-8, however it scores. So is content that nothing fits, which then fails to decode."""
    fitting = [match.encoding for match in from_bytes(content, cp_isolation=_DETECTED, threshold=math.inf)]
    return fitting[0] if fitting and "utf_8" not in fitting else UTF_8


def read_text(path: Path) -> str:
    """A config or a script."""
    try:
        return path.read_text(encoding_of(path.read_bytes()))
    except (OSError, UnicodeError) as error:
        raise Refusal(f"{path} cannot be read: {error}. It has to be a text file, such as one in UTF-8.") from None


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Others see the file whole or not at all, and several processes may write it at once."""
    (draft := path.with_name(f".{os.urandom(6).hex()}.partial")).touch(mode)
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
