"""Speech manifests: segments of recordings, and clips in a folder of their own."""

from pathlib import Path

import numpy as np
import pytest

from samestep.configs.errors import Refusal
from samestep.trainer.tasks import create_task
from support import tiny

TIME = np.arange(6 * 16000) / 16000
CHIRP = (0.5 * np.sin(2 * np.pi * (100 * TIME + 30 * TIME**2))).astype("float32")


def config(cases, rows, *overrides):
    file = tiny.write_table("manifest.jsonl", [{"text": "A"} | row for row in rows])
    return cases["ctc_group_norm"].config(f"data={{train: {file}, eval: null, test: null}}", *overrides)


def clips(*arguments):
    dataset = create_task(config(*arguments)).dataset("train")
    return [dataset[row]["audio"] for row in range(len(dataset))]


@pytest.mark.parametrize(
    ("name", "codec", "within"),
    [("a.wav", "pcm_f32le", 0), ("a.flac", "flac", 1e-4), ("a.mp3", "libmp3lame", 0.08), ("a.m4a", "aac", 0.15)],
)
def test_a_row_gets_its_segment(cases, name, codec, within):
    tiny.write_audio(name, CHIRP[None], codec=codec)
    rows = [{"offset": 0.25, "duration": 1}, {"offset": 3.5, "duration": 0.75}, {"offset": 5}, {"duration": 2}]
    found = clips(cases, [{"audio": name} | row for row in rows])
    for clip, (start, end) in zip(found, [(4000, 20000), (56000, 68000), (80000, 96000), (0, 32000)], strict=True):
        assert len(clip) == pytest.approx(end - start, abs=1024 if end == 96000 else 0)
        np.testing.assert_allclose(clip[2000:11000], CHIRP[start:end][2000:11000], atol=within)


def test_a_segment_is_resampled_and_a_rounded_length_cuts_nothing(cases):
    tiny.write_audio("a.wav", np.stack([CHIRP[::2]] * 2), rate=8000)
    segment, whole = clips(cases, [{"audio": "a.wav", "offset": 2, "duration": 1}, {"audio": "a.wav", "duration": 5.7}])
    np.testing.assert_allclose(segment[100:-100], CHIRP[32100:47900], atol=1e-3)
    assert len(whole) == len(CHIRP)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"offset": 2500, "duration": 1000}, "ends before the offset of 2500 s"),
        ({"offset": 4, "duration": 3}, "ends at 7 s, but .*a.wav ends at 6.0 s"),
        ({"offset": -1}, "'-1' in column 'offset', which takes seconds"),
    ],
)
def test_a_segment_outside_its_recording_is_a_bad_row(cases, row, said):
    with pytest.raises(Refusal, match=said):
        clips(cases, [{"audio": tiny.write_audio("a.wav", CHIRP[None])} | row])


def test_clips_may_lie_in_a_folder(cases):
    Path("clips").mkdir()
    rows = [{"audio": Path(tiny.write_audio("clips/a.wav", CHIRP[None, :3000])).name}]
    with pytest.raises(Refusal, match="data.media_folder"):
        clips(cases, rows)
    assert len(clips(cases, rows, "data.media_folder=clips")[0]) == 3000


def test_other_times_are_refused_unless_the_file_was_cut_to_them(cases):
    name = tiny.write_audio("a.wav", CHIRP[None])
    cut = [{"start": 12, "end": 18}, {"start_time": 500, "end_time": 6500}, {"start": "01:00", "end": "01:06.2"}]
    assert list(map(len, clips(cases, [{"audio": name} | row for row in cut]))) == [len(CHIRP)] * 3
    rows = [{"audio": name, "start": 1, "end": 2}]
    with pytest.raises(Refusal, match=r"all 6.0 s of its file would be used.*data.ignore=\[times\]"):
        clips(cases, rows)
    assert len(clips(cases, rows, "data.ignore=[times]")[0]) == len(CHIRP)
