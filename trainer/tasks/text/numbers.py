"""Numbers in cells, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Collection

_FORMS = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    for mark, thousands in (".,", ",.")
}


def read_number(cell: str, mark: str = ".") -> float | None:
    """`mark` is the decimal mark. The other one may part the thousands."""
    text = " ".join(cell.replace("\u2212", "-").split())
    if not _FORMS[mark].fullmatch(text):
        return None
    try:
        number = float(re.sub(f"[^-+eE\\d{mark}]", "", text).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def decimal_mark(cells: Collection[str]) -> str | None:
    """The mark that a column uses, or None if it only has cells like 1,234, which could be either."""
    commas = [cell for cell in cells if "," in cell and read_number(cell, ",") is not None]
    if not commas or any(read_number(cell, ",") is None and read_number(cell) is not None for cell in cells):
        return "."
    return "," if any(read_number(cell) is None for cell in commas) else None
