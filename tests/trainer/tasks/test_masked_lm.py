"""Which tokens are masked, and what is predicted for a mask."""

import numpy as np
import pytest
import torch
import transformers

from samestep import Refusal
from samestep.launch.check import check
from samestep.trainer.run.sources import source_of
from samestep.trainer.tasks import create_task
from support import tiny
from support.ranks import predict

TEXT = " ".join(tiny.sentences(400, 3))


def config_of(case, texts, *overrides, split="train"):
    return case.config(f"data.{split}={tiny.write_table('rows.csv', [{'text': text} for text in texts])}", *overrides)


def test_a_long_text_is_masked_whole_in_berts_proportions_and_anew_in_each_epoch(cases):
    task = create_task(config_of(cases["masked_lm"], [TEXT], "data.max_length=102"))
    source, words = source_of(task, "train"), task.tokenizer
    epochs = [[source.load(row, epoch) for row in range(len(source))] for epoch in range(2)]
    ids, labels = (np.concatenate([piece[name][1:-1] for piece in epochs[0]]) for name in ("ids", "labels"))
    chosen = labels != -100
    assert np.where(chosen, labels, ids).tolist() == words(TEXT, add_special_tokens=False).input_ids
    assert {(piece["ids"][0], piece["ids"][-1]) for piece in epochs[0]} == {(3, 1)}
    assert chosen.sum() == source.known.terms.sum() == pytest.approx(0.15 * len(ids), rel=0.01)
    shares = (ids[chosen] == words.mask_token_id).mean(), (ids[chosen] == labels[chosen]).mean()
    assert shares == pytest.approx((0.8, 0.1), abs=0.04)
    assert epochs[0][0]["labels"].tolist() != epochs[1][0]["labels"].tolist()


def test_predictions_are_those_of_the_fill_mask_pipeline(cases):
    case, texts = cases["masked_lm"], ["a r~d cat", "no mask", "~ dog and a ~"]
    fill = transformers.pipeline("fill-mask", case.settings["model"]["name"], top_k=1, dtype=torch.float32)
    expected = [[fill(texts[0])[0]], [], [best for (best,) in fill(texts[2])]]
    assert predict(config_of(case, texts, split="test")) == [[b["token_str"].strip() for b in row] for row in expected]


def test_a_tokenizer_without_a_mask_token_is_refused(cases):
    with pytest.raises(Refusal, match="has no mask token"):
        check(cases["masked_lm"].config(f"model.name={tiny.bert('plain')}"), 1, 1)
