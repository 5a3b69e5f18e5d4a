"""The promise: under every cut, the update and the scores are those of plain PyTorch."""

import pytest

from support.cases import CASES, assert_is_reference
from support.ranks import lines, train

EVERY_TASK = [(name, ranks, micro) for name in CASES for ranks, micro in [(1, "auto"), (2, 1), (3, "auto")]]
MORE_CUTS = [
    (name, ranks, micro)
    for name in ("classification", "answers")
    for ranks, micro in [(1, 1), (1, 5), (2, "auto"), (3, 3), (4, 2), (4, "auto")]
]
#: `make test` takes each task under one cut, and CI under all.
CUTS = [
    pytest.param(*cut, marks=[] if at % 3 == at // 3 % 3 else [pytest.mark.long])
    for at, cut in enumerate(EVERY_TASK + MORE_CUTS)
]


@pytest.mark.parametrize(("name", "ranks", "micro"), CUTS)
def test_update_and_eval_loss_are_the_reference(cases, name, ranks, micro):
    case = cases[name]
    rows = micro if micro == "auto" else micro * case.group
    assert_is_reference(case, train(case.config(f"batch.micro={rows}"), ranks))


def test_uneven_shares_take_the_same_step(cases):
    case = cases["answers"]
    assert_is_reference(case, train(case.config("batch.uneven=true", "batch.eval_size=3"), ranks=5))


def test_the_comparison_notices_a_small_error(cases):
    case = cases["classification"]
    train(case.config("optim.lr=0.2002"))
    assert case.error() > 1e-4


def test_the_logged_loss_weighs_steps_by_their_tokens(cases):
    case = cases["answers"]
    reports = train(case.config("log.every=2"), ranks=2)
    counts = [sum(len(case.train[row]["label"]) + 1 for row in report.rows) for report in reports]
    expected = sum(report.loss * count for report, count in zip(reports, counts, strict=True)) / sum(counts)
    assert lines("run/metrics.jsonl")[0]["train/loss"] == pytest.approx(expected)
