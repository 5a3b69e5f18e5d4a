"""Excel workbooks."""

import datetime
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from samestep.configs import Refusal
from samestep.data.readers.grid import TOP, Line, find_header, named
from samestep.data.readers.row import Row, plain_name
from samestep.data.readers.table_file import TableFile


def rows(table: TableFile) -> Iterator[Row]:
    import openpyxl

    with table.binary() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions
        try:
            book = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
        except (KeyError, ValueError, SyntaxError):
            raise Refusal(f"{table.path} is not an Excel workbook. Save it again, as .xlsx or as CSV.") from None
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    headers = {name: find_header(table, list(itertools.islice(_lines(sheets[name]), TOP))) for name in sheets}
    most = max(header.known for header in headers.values())
    # Notes and charts have sheets of their own. A test sheet may lack the target.
    likely = [
        name
        for name, header in headers.items()
        if table.part or header.known == most or plain_name(name) == table.split
    ]
    header = headers[name := table.choose(likely, "sheet")]
    padding = [""] * len(header.names)
    lines = ((number, cells + padding[len(cells) :]) for number, cells in _lines(sheets[name]))
    return named(table, header, lines, "Give every column a name.")


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some programs write wrong ones
    for number, cells in enumerate(sheet.iter_rows(), 1):
        texts = [_text(cell) for cell in cells]
        while texts and not texts[-1]:
            texts.pop()
        yield number, texts


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":  # a formula's error, such as #REF!, is no text to learn from
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel shows
    return str(unescape(str(value))).replace("\r\n", "\n")
