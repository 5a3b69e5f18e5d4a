import pytest
import torch

from samestep.trainer.step.cpu_dropout import QuickDropout


def test_dropout_keeps_its_rate_and_follows_torchs_seed():
    def masks(seed):
        torch.manual_seed(seed)
        return [QuickDropout(0.1)(torch.ones(999, 1001).T) for _ in range(2)]

    (first, second), (again, _), (other, _) = masks(0), masks(0), masks(1)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.0015)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.0005)


def test_dropout_keeps_all_or_nothing_where_torchs_does():
    ones = torch.ones(99)
    assert QuickDropout(0.0)(ones).equal(ones)
    assert QuickDropout(0.5).eval()(ones).equal(ones)
    assert not QuickDropout(1.0)(ones).any()
