"""Tables as people save them give the rows of the clean one, or a message that says where and why not."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import datasets
import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep.configs.errors import Refusal
from samestep.configs.load import load
from samestep.data import readers
from samestep.data.readers.row import BadRow

ROWS = [("good, really", "pos"), ("NA", "neg"), ("007", "1.10")]
CLEAN = 'text,label\n"good, really",pos\nNA,neg\n007,1.10\n'
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
JAPANESE = [("これは本当にすばらしい映画でした。", "良い"), ("とてもつまらなくて、途中で寝てしまいました①", "悪い")]
KOREAN = [("정말 재미있고 감동적인 영화였습니다", "좋음"), ("너무 지루해서 중간에 잠들었어요", "나쁨")]


def read(source, *overrides, split="train"):
    data = load({"data": {split: source}}, overrides).data
    columns = [*data.inputs, *filter(None, [data.target])]
    return [tuple(map(row.text, columns)) for row in readers.rows(data, split)]


def saved(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([("text", "label"), *rows])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r").rstrip()),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", "\ufeff".encode("utf-16-be") + CLEAN.encode("utf-16-be")),
        ("a.csv", "sep=;\ntext;label\ngood, really;pos\nNA;neg\n007;1.10\n"),
        ("a.csv", "text\tlabel\ngood, really\tpos\nNA\tneg\n007\t1.10\n"),
        ("a.txt", 'text\tlabel\r\n"good, really"\tpos\r\nNA\tneg\r\n007\t1.10\r\n'.encode("utf-16")),
        ("a.csv", '"Film reviews, 2024" (draft),\n,\nText\n\n' + CLEAN),
        ("a.csv", "\n" + CLEAN.replace("\n", "\n\n,\n")),
        ("a.csv", CLEAN.replace("text,label", " Text ,LABEL ")),
        ("a.csv", CLEAN.replace("\n", ",,\n")),
        ("a.csv", 'label, text\npos, "good, really"\nneg, NA\n1.10, 007\n'),
        ("a.csv", ',text,label\n0,"good, really",pos\n1,NA,neg\n2,007,1.10\n'),
        ("a.csv", CLEAN.replace("NA,", "\ufefftext,label\nNA,")),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("a.json", json.dumps(OBJECTS)),
        ("a.json", json.dumps(OBJECTS, indent=1).encode("utf-16")),
        ("a.json", json.dumps({"version": "1", "data": OBJECTS}, indent=1)),
        ("a.json", "\n".join(map(json.dumps, OBJECTS))),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS)).replace('"1.10"', "1.10")),
        ("a.jsonl", "".join(json.dumps(row, indent=1) for row in OBJECTS)),
        ("a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, OBJECTS)).replace("text", "Text").encode())),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_an_ordinary_file_gives_the_clean_rows(name, content):
    assert read(saved(name, content)) == ROWS


@pytest.mark.parametrize(
    "texts",
    [['"Great" film', "fine"], ['"It opens', "plain", 'and closes"'], ['"Just quoted"', "a"], ['a 5" disk', '""']],
)
def test_bare_quotes_in_a_tsv_are_text(texts):
    rows = [(text, "x") for text in texts]
    assert read(saved("a.tsv", "".join(f"{a}\t{b}\n" for a, b in [("text", "label"), *rows]))) == rows


def test_a_line_break_in_a_cell_is_the_same_from_windows():
    assert read(saved("a.csv", 'text,label\r\n"one\r\ntwo",x\r\n')) == [("one\ntwo", "x")]


def test_a_file_without_a_header_is_refused_until_its_columns_are_named():
    file = saved("a.csv", CLEAN.partition("\n")[2])
    with pytest.raises(BadRow, match="if the file has no header, data.columns"):
        read(file)
    assert read(file, "data.columns=[text,label]") == read(saved("b.csv", CLEAN), "data.columns=[text,label]") == ROWS
    data = load({"data": {"test": saved("t.csv", "one\ntwo\n"), "columns": ["label", "text"]}}).data
    assert [row.text("text") for row in readers.rows(data, "test")] == ["one", "two"]


@pytest.mark.parametrize(
    "lines",
    [
        ['Well, "yes"', "no"],
        ["One", "Text", "Two"],
        ["First", "Images, text, and sound", "Last"],
        ["Images, text, and sound", "Last"],
        ["a\tb", "text\tc"],
    ],
)
def test_a_text_file_has_an_example_on_each_line(lines):
    assert read(saved("a.txt", "\n\n".join(lines)), "data.target=null") == [(line,) for line in lines]


@pytest.mark.parametrize("content", ["text\na, b\nc\n", "id\ttext\n1\ta, b\n2\tc\n"])
def test_a_text_file_may_start_with_a_header(content):
    assert read(saved("a.txt", content), "data.target=null") == [("a, b",), ("c",)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.csv", "text\none\n\nthree\n\n", ["one", None, "three"]),
        ("t.csv", 'text\n""\ntwo\n \nfour\n', [None, "two", None, "four"]),
        ("t.csv", "text,label\none,a\n,\n\nthree,b\n,\n", ["one", None, "three"]),
        ("t.csv", 'text\r\r\none\r\r\n""\r\r\nthree\r\r\n', ["one", None, "three"]),
        ("t.txt", "one\n\nthree\n", ["one", None, "three"]),
    ],
)
def test_an_empty_row_of_a_test_file_keeps_its_place(name, content, expected):
    data = load({"data": {"test": saved(name, content)}}).data
    assert [None if row.fault else row.text("text") for row in readers.rows(data, "test")] == expected


@pytest.mark.parametrize(("rows", "encoding"), [(JAPANESE, "cp932"), (KOREAN, "cp949")])
def test_japanese_and_korean_are_detected(rows, encoding):
    file = saved("a.csv", as_csv(rows).encode(encoding))
    assert read(file) == rows
    assert readers.encodings(load({"data": {"train": file}}).data, "train") == {"a.csv": encoding}


@pytest.mark.parametrize("text", ["é", "Où ça? ñ", "m² × 3°"])
def test_utf_8_is_never_taken_for_a_code_page_that_also_decodes_it(text):
    assert read(saved("a.csv", as_csv([(text, "x")]))) == [(text, "x")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("这部电影真的非常好看，演员的表演也很出色，我强烈推荐大家去电影院观看", "gbk"),
        ("Très été déjà vécu près de chez nous", "cp1252"),
        ("Ã©", "cp1252"),  # these bytes are valid UTF-8 too
        (JAPANESE[0][0], "euc_jp"),
        ("plain", "utf-16-le"),
    ],
)
def test_the_setting_wins_over_detection(text, encoding):
    assert read(saved("a.csv", as_csv([(text, "x")]).encode(encoding)), f"data.encoding={encoding}") == [(text, "x")]


def test_a_file_in_another_encoding_is_refused_with_the_setting():
    with pytest.raises(Refusal, match="a.csv is not text in the encoding.*data.encoding"):
        read(saved("a.csv", as_csv([("Très été, déjà vécu", "x")]).encode("cp1252")))


def test_the_locale_does_not_matter():
    saved("a.csv", as_csv([(*KOREAN[0],)]))
    script = """
from samestep.trainer.logs.terminal import say
from samestep.configs.schema import Data
from samestep.data.readers import rows
import sys
say(next(rows(Data("a.csv"), "train")).text("label"), sys.stdout)"""
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == rb"\uc88b\uc74c" + b"\n"


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns():
    book = openpyxl.Workbook()
    book.active.append(["Notes on this export"])
    for row in [["Reviews"], [], ["Text", "Label", "Remark"], ["one\ntwo", 1.0], [], [7, True], ["#REF!", 0.1 + 0.2]]:
        (book["Data"] if "Data" in book else book.create_sheet("Data")).append(row)
    book.save("a.xlsx")
    rows = readers.rows(load({"data": {"train": "a.xlsx"}}).data, "train")
    found = [(row.line, row.text("text", optional=True), row.text("label")) for row in rows]
    assert found == [(4, "one\ntwo", "1"), (6, "7", "true"), (7, "", "0.3")]
    for row in ("text", "label"), *ROWS:
        (book["Validation"] if "Validation" in book else book.create_sheet("Validation")).append(row)
    book.save("a.xlsx")
    with pytest.raises(Refusal, match="the sheets Data, Validation.*data.train=a.xlsx#Data"):
        read("a.xlsx")
    assert read("a.xlsx#validation") == read("a.xlsx", split="eval") == ROWS


def test_nested_keys_several_files_and_globs(monkeypatch):
    for number, (text, label) in zip([1, 2, 10], ROWS, strict=True):
        saved(f"part-{number}.jsonl", json.dumps({"pair": {"En": text}, "a.b": label}))
    columns = "data.input=pair.en", "data.target=a.b"
    monkeypatch.setenv("HOME", os.getcwd())
    assert read("~/part-*.jsonl", *columns) == read(["part-?.jsonl", "part-10.jsonl"], *columns) == ROWS
    assert read(saved("[final] #2.csv", CLEAN)) == ROWS


def test_data_sets_in_a_folder_or_by_name_give_label_names_and_media_files(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "1.10", "pos"]))
    table = datasets.Dataset.from_list(OBJECTS, features=features)
    datasets.DatasetDict(train=table, validation=table.select([2])).save_to_disk("saved")
    assert (read("saved"), read("saved", split="eval"), read("saved#validation")) == (ROWS, ROWS[2:], ROWS[2:])
    with pytest.raises(Refusal, match="has the splits train, validation"):
        read("saved", split="test")
    Path("repo").mkdir()
    table.to_parquet("repo/train.parquet")
    assert read("repo/train.parquet") == read(f"hf:{os.getcwd()}/repo") == ROWS
    with pytest.raises(Refusal, match="hf:nobody/nothing, which cannot be loaded"):
        read("hf:nobody/nothing")

    media = pyarrow.Table.from_pylist([{"text": {"bytes": b"sound", "path": "a.flac"}, "label": "x"}])
    pyarrow.parquet.write_table(media, "media.parquet")
    assert Path(read("media.parquet")[0][0]).read_bytes() == b"sound"


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", 'text,label\nok,x\n"never closed,x\nok,x\n', "a.csv:3 has a quoted cell.*data.quotes=false"),
        ("a.csv", "text,label\nyes, and no,x\n", "has 3 cells, but there are 2 columns"),
        ("a.csv", "text,label,text\na,b,c\n", "a.csv:1 has 2 columns called 'text'"),
        ("a.csv", "text,label\n ,x\n", "nothing in column 'text'"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "cannot be read"),
        ("a.xlsx", CLEAN, "a.xlsx cannot be read"),
        ("a.xls", CLEAN, "unknown format. Save it as.*xlsx"),
        ("a.parquet", CLEAN, "not a whole Parquet file"),
        ("a.json", '[\n{"text": "a", "label": "b"},\n{"text": oops}\n]', "a.json:3 is not JSON"),
        ("a.json", json.dumps(OBJECTS)[:-9], "ends before its array does"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": "cut', "is not JSON: Unterminated"),
        ("a.jsonl", '{"text": NaN, "label": "b"}', "nothing in column 'text'"),
        ("a.jsonl", '{"text": "\\ud83d", "label": "b"}', "half of a character"),
        ("a.jsonl", '{"text": ' + "[" * 100 + "]" * 100 + "}", "more than 100 levels"),
        ("a.json", "[" * 10**6 + "]" * 10**6, "more than 100 levels"),
        ("a.csv", "text,label\n" + "x" * 10_000_001 + ",x", "The limit is 10,000,000"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_says_why(name, content, said):
    with pytest.raises((Refusal, BadRow), match=said):
        read(saved(name, content))


_PIECES = ['"', ",", ";", "\t", "\n", " ", "|", "\\", "'", "#", "a", "NA", "1.0", "é", "語", "한", "🙂", "\u2028"]
_CELLS = st.lists(st.sampled_from(_PIECES), min_size=1, max_size=6).map("".join).filter(str.strip)


@given(
    rows=st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    title=st.sampled_from(["", "\n", "Export of 2024-01-02\n\n", 'A "title", with; marks\n']),
    name=st.sampled_from(["a.csv", "a.tsv", "a.txt", "a.csv.gz"]),
)
def test_a_table_in_any_dialect_reads_back_equal(rows, separator, quoting, ending, encoding, title, name):
    content = (title + as_csv(rows, delimiter=separator, quoting=quoting, lineterminator="\n")).replace("\n", ending)
    packed = gzip.compress(content.encode(encoding)) if name.endswith(".gz") else content.encode(encoding)
    assert read(saved(name, packed)) == rows


@given(rows=st.lists(st.tuples(_CELLS, _CELLS), min_size=1), indent=st.sampled_from([None, 2]), array=st.booleans())
def test_json_in_any_layout_reads_back_equal(rows, indent, array):
    objects = [{"text": text, "label": label} for text, label in rows]
    parts = [json.dumps(part, indent=indent, ensure_ascii=False) for part in ([objects] if array else objects)]
    assert read(saved("a.json", "\n".join(parts))) == rows


def test_a_task_may_read_any_column_of_a_parquet_file():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "label": ["x"], "Weight": [0.5]}), "a.parquet")
    (row,) = readers.rows(load({"data": {"train": "a.parquet"}}).data, "train")
    assert (row.value("weight"), row.text("text")) == (0.5, "a")


@pytest.mark.parametrize("size", [1, 7, 64])
def test_a_json_array_gives_the_same_rows_wherever_its_blocks_end(monkeypatch, size):
    monkeypatch.setattr("samestep.data.readers.json_rows._BLOCK", size)
    rows = [
        {"text": f'\U0001f600 "{at}"\\', "label": "x", "more": [True, None, -1.5e10, float("-inf")]} for at in range(30)
    ]
    data = load({"data": {"train": saved("a.json", json.dumps(rows, indent=1))}}).data
    assert [(row.line, row.text("text")) for row in readers.rows(data, "train")] == [
        (2 + 10 * at, row["text"]) for at, row in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("name", "opening", "repeated"),
    [
        ("a.jsonl.gz", b'{"text": "', b"a"),
        ("a.json.gz", b'[{"text": "', b"a"),
        ("a.json.gz", b'[{"text": [', b'"%s",' % (b"a" * 997)),
        ("a.csv.gz", b"text,label\n", b"a"),
    ],
    ids=["a line", "a text", "a list", "a cell"],
)
def test_a_value_without_an_end_is_refused_before_it_is_read_whole(name, opening, repeated):
    saved(name, gzip.compress(opening) + gzip.compress(repeated * (10**7 // len(repeated))) * 100)
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match="over 40,000,000 characters"):
            read(name)
        assert tracemalloc.get_traced_memory()[1] < 3 * 10**8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("lines", ["Bob\tB-PER\t_\nran\tO\tSpaceAfter=No\n", "Bob\tB-PER\tNNP\nran\tO\tVBD\n"])
def test_a_conll_file_whose_last_field_is_not_the_tag_has_to_name_its_fields(lines):
    with pytest.raises(Refusal, match=r"data.columns=\[tokens, tags, field3\]"):
        read(saved("a.conll", lines))
    data = load({"data": {"train": "a.conll", "input": "tokens", "columns": ["tokens", "tags", "field3"]}}).data
    assert [row.value("tags") for row in readers.rows(data, "train")] == [["B-PER", "O"]]
