from pathlib import Path

import numpy as np
import pytest

from samestep.configs.errors import Refusal
from samestep.configs.load import load
from samestep.data.generators import Purpose, reseed
from samestep.launch.check import check
from samestep.launch.cli import main
from samestep.trainer.tasks import create_task
from support.ranks import predict, train

FOUR_CLIPS_AND_ONE = "batch.size=20", "batch.eval_size=5"


def test_an_eval_batch_of_one_clip_on_four_ranks_is_refused_before_launch(cases, capsys, monkeypatch):
    monkeypatch.setattr("samestep.launch.local.launch", None)
    with pytest.raises(SystemExit, match="2"):
        main(["train", cases["audio_visual"].file(*FOUR_CLIPS_AND_ONE), "--gpus", "4"])
    message = capsys.readouterr().err
    assert all(part in message for part in ("eval and test", "cut 2+1+1+1", "works: 20", "batch.uneven=true"))


def test_with_uneven_it_scores_and_predicts_as_on_one_rank(cases):
    def run(ranks):
        config = cases["audio_visual"].config(*FOUR_CLIPS_AND_ONE, "batch.uneven=true", f"run.dir=run{ranks}")
        return train(config, ranks)[-1].scores, predict(config, ranks)

    (scores, predictions), (scores_alone, predictions_alone) = run(4), run(1)
    assert scores == pytest.approx(scores_alone, rel=1e-5)
    assert predictions == pytest.approx(predictions_alone, rel=1e-5)
    assert len(predictions) == 55


def test_leftover_frames_are_counted(cases, capsys):
    check(cases["audio_visual"].config(), 1, 1)
    assert "5 frames left over" in capsys.readouterr().out


def test_a_negative_is_five_consecutive_frames_of_the_same_video(cases):
    dataset = create_task(cases["audio_visual"].config()).dataset("train")
    sounds, starts = np.stack([dataset[row]["audio"] for row in range(70)]), set()
    for epoch in range(12):
        shifted = [(reseed(0, Purpose.EXAMPLE, epoch, 7), dataset[row]["shifted"])[1] for row in range(35, 40)]
        (start,) = [at for at in range(66) if np.array_equal(sounds[at : at + 5], shifted)]
        starts.add(start)
    assert len(starts) > 2
    assert starts <= {30, *range(40, 46)}  # the second video has rows 30 to 49


@pytest.mark.long
def test_the_shipped_model_learns_on_generated_video():
    reports = train(load("audio_visual", ["device=cpu", "wandb.mode=disabled"]))
    assert reports[-1].scores["accuracy"] > 0.85


def test_the_user_may_swap_the_model(cases):
    Path("mine.py").write_text(
        "import torch\n"
        "class Loudness(torch.nn.Linear):\n"
        "    def forward(self, frames, audio):\n"
        "        return super().forward(audio.view(-1, 640))\n"
    )
    train(cases["audio_visual"].config("model={name: mine.py:Loudness, config: {in_features: 640, out_features: 1}}"))
    assert b'"shape":[1,640]' in Path("run/model/model.safetensors").read_bytes()
    with pytest.raises(Refusal, match="does not fit Loudness"):
        train(cases["audio_visual"].config("model.name=mine.py:Loudness", "run.dir=other"))
