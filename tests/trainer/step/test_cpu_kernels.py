import pytest
import torch
import torch.nn.functional as F

from samestep.trainer.step import cpu_kernels


def test_dropout_keeps_its_rate_and_follows_torchs_seed():
    def masks():
        torch.manual_seed(0)
        return [F.dropout(torch.ones(999, 1001).T, 0.1) for _ in range(2)]

    usual = masks()[0]
    with cpu_kernels.fast_cpu_kernels():
        (first, second), (again, _) = masks(), masks()
        assert torch.ones(9).bernoulli_(0.0).sum() == 0
        assert torch.zeros(9).bernoulli_(1.0).sum() == 9
    assert torch.equal(first, again)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.0015)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.0005)
    assert torch.equal(masks()[0], usual)
    assert not torch.equal(first, usual)
