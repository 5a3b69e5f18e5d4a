"""Rows are no more readable in a run or the cache than in the files that they came from."""

import os
import stat
from pathlib import Path

import pytest

from support import tiny
from support.ranks import predict, run_main, train

pytestmark = pytest.mark.usefixtures("untraced")


@pytest.fixture(autouse=True)
def _usual_umask(monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes_of_files_with(*words):
    files = (path for folder in ("run", "cache") for path in Path(folder).rglob("*") if path.is_file())
    found = (path for path in files if any(word.encode() in path.read_bytes() for word in words))
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in found}


@pytest.mark.parametrize(
    ("file", "folder", "expected"),
    [(0o600, 0o755, 0o600), (0o640, 0o755, 0o640), (0o644, 0o700, 0o600), (0o644, 0o755, 0o644)],
)
def test_copies_of_rows_have_the_permissions_of_the_data(cases, file, folder, expected):
    Path("data").mkdir()
    path = tiny.write_table("data/rows.jsonl", [{"translation": {"en": "Ann is ill", "ro": "Ann is ill"}}] * 2)
    os.chmod(path, file), os.chmod("data", folder)
    train(config := cases["t5"].config(f"data={{train: {path}, eval: {path}, test: {path}}}"))
    predict(config)
    assert run_main("report", "run") == 0
    found = modes_of_files_with("Ann is ill", '{"prediction"')
    names = {"examples.arrow", "starts.jsonl", "preview.txt", "samples.json", "predictions.jsonl", "report.html"}
    assert found == dict.fromkeys(names, expected)


def test_the_cache_follows_media_that_are_closed_and_files_that_are_closed_later(cases):
    rows = [{"image": tiny.write_image(f"{at}.png", at), "label": "ab"[at]} for at in range(2)]
    config = cases["image_classification"].config(
        f"data={{train: {tiny.write_table('rows.csv', rows)}, eval: rows.csv, test: null, input: image}}"
    )
    os.chmod("1.png", 0o640)
    train(config)
    assert modes_of_files_with("IHDR") == dict.fromkeys(["examples.arrow", "0-input.png", "1-input.png"], 0o640)
    os.chmod("rows.csv", 0o600)
    train(config)
    assert modes_of_files_with("IHDR")["examples.arrow"] == 0o600
