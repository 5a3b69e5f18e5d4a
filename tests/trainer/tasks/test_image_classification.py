import shutil
from pathlib import Path

import pytest
import torch
import transformers

from samestep import Refusal
from samestep.configs.load import load
from samestep.trainer.tasks import create_task
from support import tiny
from support.cases import assert_is_reference
from support.jobs import JOBS
from support.ranks import lines, predict, train


def in_folders(rows, name):
    for at, row in enumerate(rows):
        Path(name, row["label"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(row["text"], Path(name, row["label"], f"{at}.PNG"))
    return name


def test_a_folder_for_each_class_is_a_table_and_the_export_is_a_pipeline(cases):
    case = cases["image_classification"]
    in_folders(case.train, "train")
    for junk in "train/.DS_Store", "train/a/Thumbs.db", "train/LICENSE.txt", "train/b/._1.PNG":
        Path(junk).write_text("junk")
    photos = [tiny.write_image(f"unlabelled/{at}.jpg", at) for at in (2, 10, 11)]
    train(config := case.config("data={train: train, test: unlabelled}", "batch.size=14"))
    expected = case.initial()
    case.mean_loss(expected, case.train).backward()
    torch.optim.SGD(expected.parameters(), case.lr).step()
    assert case.error(expected=expected) < 1e-5
    pipeline = transformers.pipeline("image-classification", "run/model", device="cpu")
    assert predict(config) == [found[0]["label"] for found in pipeline(photos)]
    assert [record["file"] for record in lines("run/predictions.jsonl")] == photos


def test_a_model_that_stores_its_count_of_classes_gets_a_head_for_the_datas():
    job = JOBS["image_classification"]("pvt")
    job.lr = 0.1
    config = transformers.AutoConfig.from_pretrained("given", id2label={at: f"class {at}" for at in range(1000)})
    config.save_pretrained("given")
    train(load(job.settings(), ["data.eval=null"]))
    exported = job.load("run/model")
    assert exported.classifier.out_features == len(exported.config.id2label) == 3


def test_stray_and_broken_images_are_named_and_a_new_image_is_seen(cases):
    case = cases["image_classification"]
    config = case.config(f"data.train={in_folders(case.train, 'train')}")
    assert len(create_task(config).dataset("train")) == 14
    Path("train/c/phone.heic").write_text("no image")
    tiny.write_image("train/stray.png", 0)
    with pytest.raises(Refusal, match="(?s)phone.heic, which cannot be decoded.*stray.png lies in no subfolder"):
        train(config)


def test_augmentation_is_the_same_on_any_ranks_and_spares_the_eval_rows(cases):
    case, augment = cases["image_classification"], "options.augment=[crop, flip]"
    train(case.config(augment, "run.dir=one"))
    scores = train(case.config(augment, "batch.micro=1", "data.workers=1"), 3)[-1].scores
    assert case.error(expected=case.load("one/model")) < 1e-5
    assert case.error() > 0.01
    assert scores["loss"] == pytest.approx(case.mean_loss(case.load("run/model"), case.eval).item(), rel=1e-5)


def test_batch_norm_keeps_its_statistics_unless_told_otherwise(cases, capsys):
    case = cases["image_classification"]
    assert_is_reference(case, train(case.config()))
    assert "batch norm" not in capsys.readouterr().out.lower()
    train(case.config("model.batch_norm=micro_batch", "run.dir=own"))
    name = next(name for name in case.initial().state_dict() if name.endswith("running_mean"))
    given, kept, own = (
        case.load(f).state_dict()[name] for f in (case.settings["model"]["name"], "run/model", "own/model")
    )
    assert (given.equal(kept), given.equal(own)) == (True, False)


def test_a_folder_of_splits_is_not_taken_for_one_of_classes(cases):
    case = cases["image_classification"]
    in_folders(case.train, "all/train"), in_folders(case.eval, "all/val")
    with pytest.raises(Refusal, match="all holds the splits train, val. Name one, as all/train"):
        train(case.config("data.train=all"))
