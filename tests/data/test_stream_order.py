"""The order, the shares and the cursor of streams and mixtures, with no model and with simulated ranks."""

import functools
import gzip
import itertools
import json
import pickle
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from samestep import Refusal
from samestep.configs.load import load
from samestep.data import readers
from samestep.data.cut import Limits, cut
from samestep.data.readers import pieces
from samestep.data.sources import windows
from samestep.data.sources.chunked import Peers
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.encoded import Encoded
from samestep.data.sources.examples import Size
from samestep.data.sources.mixture import Mixture, interleave
from samestep.data.sources.source import Halt
from samestep.data.sources.stream import FileStream, StreamedTable
from samestep.data.sources.survey import survey
from support import tiny

pytestmark = pytest.mark.usefixtures("small_pieces")
with_files = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a few thousand rows make many pieces, rounds and windows."""
    monkeypatch.setattr(pieces, "BLOCK", 200)
    monkeypatch.setattr(pieces, "_RANGE", 200)
    monkeypatch.setattr(pieces, "_PAGE", 8)
    monkeypatch.setattr(pieces, "_IMAGES", 4)
    monkeypatch.setattr(windows, "WINDOW", 50_000)


def texts(count, name="row"):
    rng = random.Random(count)
    return [f"{name}{at}" + " é" * rng.choice([0, 1, 5, 30]) for at in range(count)]


def encode(rows):
    return [[Encoded({"text": row.text("text")}, Size(len(row.text("text"))))] for row in rows]


def stream(train, encode=encode, data=None, **more):
    data = load({"data": {"train": train, "target": None} | (data or {})}).data
    dataset = StreamedTable(data, encode, lambda stored, row: stored(row)["text"], 64)
    return FileStream(dataset, "train", **{"batch_size": 50} | more)


def steps(source, cursor=None):
    """Each step's texts, and its cursor as a checkpoint gives it back."""
    cursor = cursor or {}
    while True:
        examples, cursor = source.next(cursor)
        yield source.load_all(examples), (cursor := json.loads(json.dumps(cursor)))


def epoch(source, number=0):
    found = []
    for step, cursor in steps(source, {"epoch": number}):
        found += step
        if cursor["epoch"] > number:
            return found


def write(name, values):
    path, rows = Path(name.removesuffix(".gz")), [{"text": text} for text in values]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=333)
    elif path.suffix in (".txt", ".json"):
        path.write_text("\n".join(values) if path.suffix == ".txt" else json.dumps(rows, indent=1), encoding="utf-8")
    elif path.suffix == ".saved":
        pytest.importorskip("datasets").Dataset.from_list(rows).save_to_disk(path)
    else:
        tiny.write_table(path, rows)
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(path.read_bytes()))
    return name


FORMATS = ["jsonl", "csv", "txt", "parquet", "jsonl.gz", "csv.gz", "json", "saved"]


@pytest.mark.parametrize("group", [pytest.param(1, marks=pytest.mark.long), 2])
@pytest.mark.parametrize("ending", FORMATS)
def test_each_row_comes_once_an_epoch_and_a_new_source_goes_on_from_any_cursor(ending, group):
    values = texts(1500)
    files = [
        write(f"{at}.{ending}", values[start:end]) for at, (start, end) in enumerate([(0, 2), (2, 1100), (1100, None)])
    ]
    assert epoch(stream(files, shuffle=False, group=group)) == values
    source = stream(files, group=group, is_counted=True)
    first, second = epoch(source), epoch(source, 1)
    assert sorted(first) == sorted(second) == sorted(values)
    assert second != first != epoch(stream(files, group=group, seed=1))
    assert set(zip(first[::group], first[group - 1 :: group], strict=True)) == set(
        zip(values[::group], values[group - 1 :: group], strict=True)
    )
    assert source.steps_per_epoch == 30
    taken = list(itertools.islice(steps(source), 34))
    for at in (0, 11, 28, 29, 31):
        assert next(steps(stream(files, group=group), taken[at][1]))[0] == taken[at + 1][0]
    done = [source.epochs_at(cursor) for _, cursor in taken]
    assert done == sorted(done)
    assert [at for at, epochs in enumerate(done) if epochs.is_integer()] == [29]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_a_file_that_is_sorted_by_class_gives_mixed_steps(ending):
    values = texts(4000, "a") + texts(4000, "b")
    order = epoch(stream(write(f"a.{ending}", values), batch_size=400))
    shares = np.reshape([text[0] == "a" for text in order], (-1, 400)).mean(axis=1)
    assert np.abs(shares - 0.5).mean() < 0.15
    position = {text: at for at, text in enumerate(values)}
    assert np.mean(np.abs(np.diff([position[text] for text in order])) == 1) < 0.02


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode() + b"\n \n",
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("ending", ["jsonl", "csv", "txt"])
def test_a_file_as_people_save_it_gives_the_same_rows(ending, saved):
    values = [f"Le café numéro {at} est très bon" + " déjà" * (at % 90) for at in range(200)]
    lines = {"jsonl": [json.dumps({"text": v}, ensure_ascii=False) for v in values], "csv": ["text", *values]}
    Path(f"a.{ending}").write_bytes(SAVED[saved]("\n".join(lines.get(ending, values)) + "\n"))
    encoding = saved if saved == "cp1252" else None
    assert sorted(epoch(stream(f"a.{ending}", data={"encoding": encoding}))) == sorted(values)


def test_cells_of_several_lines_stay_whole():
    values = [f'{at}\ntext\n"x",\n\n' * (at % 40 + 1) + "end" for at in range(300)]
    assert sorted(epoch(stream(write("a.csv", values)))) == sorted(values)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("bad", [b"{oops", b'{"text": ""}', b'{"text": "\xff\xfe\x81"}'])
def test_a_bad_row_is_named_by_its_line_and_skipped_or_halts(bad, newline, monkeypatch):
    monkeypatch.setattr(pieces, "_SEGMENT", 101)
    values = texts(900)
    lines = [json.dumps({"text": text}).encode() for text in values]
    Path("a.jsonl").write_bytes(newline.encode().join([*lines[:700], b"", bad, *lines[700:]]))
    with pytest.raises(Halt, match=r"a\.jsonl:702 "):
        epoch(stream("a.jsonl", data={"encoding": "utf-8"}))
    skipping = stream("a.jsonl", data={"encoding": "utf-8"}, skip_bad=True, shuffle=False)
    taken = list(itertools.islice(steps(skipping), 18))
    assert [step for step, _ in taken] == [values[at : at + 50] for at in range(0, 900, 50)]
    assert skipping.figures(taken[-1][1]) == {"bad_rows": 1}


def test_a_group_goes_with_its_bad_row_and_none_spans_two_files():
    values = texts(9)
    source = stream(write("a.jsonl", [*values[:3], "", *values[4:]]), group=2, skip_bad=True, shuffle=False)
    assert epoch(source) == values[:2] + values[4:8]
    with pytest.raises(Refusal, match=r"a\.jsonl:4 has nothing.*\n.*a\.jsonl:9 starts a group of 2"):
        _ = stream("a.jsonl", group=2, shuffle=False).known


def test_a_file_that_changes_or_is_cut_short_halts():
    source = steps(stream(write("a.jsonl", texts(3000))))
    next(source)
    write("a.jsonl", texts(2999))
    with pytest.raises(Halt, match=r"a\.jsonl has changed during the run"):
        list(itertools.islice(source, 60))
    Path("b.jsonl.gz").write_bytes(Path(write("b.jsonl.gz", texts(3000))).read_bytes()[:-500])
    with pytest.raises(Refusal, match=r"b\.jsonl\.gz cannot be read"):
        epoch(stream("b.jsonl.gz"))


def test_a_resume_reads_only_the_pieces_at_its_cursor(monkeypatch):
    file = write("a.jsonl", texts(20_000))
    cursor = list(itertools.islice(steps(stream(file, batch_size=500)), 38))[-1][1]
    read, block = [], pieces.Lines._block
    monkeypatch.setattr(pieces.Lines, "_block", lambda self, piece: read.append(piece) or block(self, piece))
    stream(file, batch_size=500).next(cursor)
    assert len(read) <= 4 * 128 < Path(file).stat().st_size / 200 / 10


def together(ranks, make, cursor, count):
    """The steps of the first and the last rank, and how many rows each rank has encoded to measure them."""
    encoded, first = Counter(), make()

    def as_rank(rank, gather=None):
        def counting(rows):
            encoded[rank] += len(rows)
            return encode(rows)

        source = replace(first, dataset=replace(first.dataset, encode=counting), peers=Peers(rank, ranks, gather))
        vars(source).update(_windows=first._windows, known=first.known)  # the same on every rank, and slow 1,024 times
        return source

    @functools.cache
    def parts(*place):
        return [as_rank(rank)._read_own(*place) for rank in range(ranks)]

    def steps_of(rank):
        asked, at = [], cursor
        source = as_rank(rank, lambda _: [part.own for part in parts(*asked[-1])])
        vars(source)["_reading"] = lambda *place: asked.append(place) or parts(*place)[rank]
        for _ in range(count):
            examples, at = source.next(at)
            yield examples, json.loads(json.dumps(at))

    return list(steps_of(0)), list(steps_of(ranks - 1)), encoded


RANKS = st.sampled_from([2, 3, 7, 64, 1024])


@pytest.mark.long
@with_files
@given(before=RANKS, after=RANKS, seed=st.integers(0, 99), tokens=st.integers(500, 4000), pause=st.integers(1, 5))
def test_any_number_of_ranks_divides_the_encoding_and_takes_the_steps_of_one(before, after, seed, tokens, pause):
    file, cursor = write("a.jsonl", texts(400)), {}
    make = functools.partial(stream, file, seed=seed, tokens=tokens)
    alone = steps(make())
    for ranks, count in (before, pause), (after, 6 - pause):
        first, last, encoded = together(ranks, make, cursor, count)
        assert max(encoded.values()) <= encoded.total() / ranks + 4
        for (step, cursor), (of_last, cursor_of_last) in zip(first, last, strict=True):
            assert (make().load_all(step), cursor) == next(alone)
            assert (of_last.rows.tolist(), cursor_of_last) == (step.rows.tolist(), cursor)
            assert (of_last.sizes == step.sizes).all()
        dealt = [piece for share in cut(step, ranks, Limits(300, 8, 10)) for piece in share]
        assert sorted(np.concatenate(dealt)) == list(range(len(step.rows)))


def test_only_the_bad_rows_that_are_shown_have_their_lines_counted(monkeypatch):
    source = stream(write("a.jsonl", [text if at % 5 else "" for at, text in enumerate(texts(900))]), skip_bad=True)
    placed, place = [], pieces.Lines.place
    monkeypatch.setattr(pieces.Lines, "place", lambda *arguments: placed.append(1) or place(*arguments))
    assert (len(epoch(source)), len(placed)) == (720, 10)


def test_counted_rows_halt_at_one_that_makes_several_examples():
    def splitting(rows):
        return [
            each * (2 if row.text("text").startswith("row700") else 1)
            for row, each in zip(rows, encode(rows), strict=True)
        ]

    with pytest.raises(Halt, match=r"a\.jsonl:701 makes several examples.*Set run\.steps"):
        epoch(stream(write("a.jsonl", texts(900)), splitting, shuffle=False, is_counted=True))


@pytest.mark.parametrize("ending", ["parquet", "jsonl.gz", "csv"])
def test_the_survey_sees_each_file_and_all_of_a_small_one(ending):
    values = [f"{file}-{row}" for file in range(200) for row in range(3)]
    files = [write(f"{file}.{ending}", values[3 * file : 3 * file + 3]) for file in range(200)]
    assert sorted(row.text("text") for row in survey(stream(files).dataset.data)) == sorted(values)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz", "utf-16.jsonl"])
def test_the_survey_reads_to_the_end_what_cannot_seek(name, monkeypatch, small_pieces):
    monkeypatch.setattr("samestep.data.sources.survey._ROWS", 20)
    file = write(name, values := texts(300))
    if name.startswith("utf-16"):
        Path(file).write_text(Path(file).read_text("utf-8"), "utf-16")
    assert [row.text("text") for row in survey(stream(file).dataset.data)] == values


def test_large_rows_of_parquet_are_unpacked_once(monkeypatch):
    monkeypatch.setattr(pieces, "_PAGE", 1024)
    rng, values = random.Random(0), texts(300)
    table = pa.table({"text": values, "blob": [rng.randbytes(2**15) for _ in values]})
    pyarrow.parquet.write_table(table, "a.parquet")
    before, source = pa.total_allocated_bytes(), stream("a.parquet")
    source.next({})
    assert pa.total_allocated_bytes() - before < 4 * table.nbytes


def test_a_date_that_python_lacks_does_not_keep_a_row_from_another_process():
    table = pa.table({"text": ["a"], "until": pa.array([2**62], pa.timestamp("us"))})
    pyarrow.parquet.write_table(table, "a.parquet")
    (row,) = readers.rows(stream("a.parquet").dataset.data, "train")
    assert pickle.loads(pickle.dumps(row)).text("text") == "a"


def test_a_folder_of_images_is_mixed_and_keeps_its_order_when_it_moves():
    for at in range(2000):
        (path := Path("a", "xy"[at // 1000], f"{at}.png")).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    before = [Path(text).parts[-2:] for text in epoch(stream("a"))]
    Path("a").rename(moved := "a much longer name than before")
    assert [Path(text).parts[-2:] for text in epoch(stream(moved))] == before
    assert len(set(before)) == 2000
    assert 60 < [label for label, _ in before[:200]].count("x") < 140


@pytest.mark.parametrize("setting", [{"quotes": False}, {"columns": ["text"]}])
def test_a_setting_that_changes_the_rows_changes_the_fingerprint(setting):
    file = write("a.csv", texts(20))
    assert (
        stream(file).notes.fingerprint == stream(file).notes.fingerprint != stream(file, data=setting).notes.fingerprint
    )


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=12), st.integers(0, 400), st.integers(1, 400))
def test_each_source_always_has_its_share_rounded_up_or_down(weights, pause, more):
    turns = interleave(weights, [0] * len(weights), pause + more)
    counts = np.cumsum(np.eye(len(weights), dtype=int)[turns], axis=0)
    assert (np.abs(counts * sum(weights) - np.outer(np.arange(1, len(turns) + 1), weights)) < sum(weights)).all()
    assert interleave(weights, [turns[:pause].count(at) for at in range(len(weights))], more) == turns[pause:]


def listed(values, **more):
    return DatasetSource(values, "train", **{"batch_size": 50, "size": lambda text: Size(len(text))} | more)


@with_files
@given(st.booleans(), st.sampled_from([1, 2]), st.integers(1, 3000), st.integers(0, 20))
def test_a_mixture_in_tokens_keeps_its_shares_its_groups_and_its_budget(streamed, group, tokens, pause):
    large, small = texts(600, "a"), texts(8, "b")

    def mixture(**more):
        parts = [
            stream(write(f"{v[0]}.jsonl", v), group=group) if streamed else listed(v, group=group)
            for v in (large, small)
        ]
        return Mixture(
            None, "train", 50, group, parts=dict(zip("ab", parts, strict=True)), weights=[0.75, 0.25], **more
        )

    taken = list(itertools.islice(steps(mixture(tokens=tokens)), 22))
    order = [text for step, _ in itertools.islice(steps(mixture()), 16) for text in step]
    flat = [text for step, _ in taken for text in step]
    assert flat[: len(order)] == order[: len(flat)]
    for (step, _), (following, _) in itertools.pairwise(taken):
        assert len(step) == group or len("".join(step)) <= tokens
        assert len(step) % group == 0
        assert len("".join(step + following[:group])) > tokens
    assert next(steps(mixture(tokens=tokens), taken[pause][1]))[0] == taken[pause + 1][0]

    assert sorted(text for text in order if text[0] == "a") == sorted(large)
    repeats = np.reshape([text for text in order if text[0] == "b"], (-1, 8)).tolist()
    assert all(sorted(repeat) == sorted(small) for repeat in repeats)
    assert len(set(map(tuple, repeats))) > 8
    assert np.abs(np.cumsum([text[0] == "b" for text in order]) - np.arange(1, 801) / 4).max() <= group


@given(st.integers(1, 60), st.integers(1, 400), st.sampled_from([1, 3]), st.integers(0, 5))
def test_steps_in_tokens_follow_the_order_of_torch_and_are_counted_in_advance(groups, tokens, group, seed):
    values, expected = texts(groups * group), []
    sampler = DistributedSampler(range(groups), num_replicas=1, rank=0, seed=seed)
    for number in range(3):
        sampler.set_epoch(number)
        expected.append([])
        for rows in (values[at * group : (at + 1) * group] for at in sampler):
            if expected[-1] and len("".join(expected[-1] + rows)) > tokens:
                expected.append([])
            expected[-1] += rows
    source = listed(values, tokens=tokens, group=group, seed=seed)
    assert source.steps_in(3) == len(expected)
    assert [step for step, _ in itertools.islice(steps(source), len(expected))] == expected


def test_a_huge_dataset_is_measured_a_step_at_a_time_in_the_order_of_torch():
    class Huge:
        loads = 0

        def __len__(self):
            return 1_200_000

        def __getitem__(self, row):
            self.loads += 1
            return "x" * (row % 7 + 1)

    source = listed(dataset := Huge(), seed=3)
    examples, _ = source.next({})
    rows = list(itertools.islice(DistributedSampler(dataset, num_replicas=1, rank=0, seed=3), 50))
    assert (examples.rows.tolist(), examples.sizes[:, 0].tolist()) == (rows, [row % 7 + 1 for row in rows])
    assert dataset.loads < 11_000
