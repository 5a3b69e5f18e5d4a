import pytest
import torch
import torch.nn.functional as F

from samestep.trainer.step import cpu_kernels


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [0, 3, 301])
def test_products_and_their_gradients_are_pytorchs(monkeypatch, rows):
    monkeypatch.setattr(cpu_kernels, "_blas_is_held_back", lambda: True)
    x, w, b = (torch.randn(*shape, requires_grad=True) for shape in [(rows, 130), (170, 130), (170,)])

    def results():
        outputs = [
            F.linear(x, w, b),
            F.linear(x, w),
            x[:, ::2] @ w.T[::2],
            torch.addmm(b, x, w.T, beta=2, alpha=3),
        ]
        return [*outputs, *torch.autograd.grad(sum(y.sin().sum() + y.sum() for y in outputs), [x, w, b])]

    expected = results()
    with cpu_kernels.fast_cpu_kernels():
        for got, want in zip(results(), expected, strict=True):
            assert (got - want).norm() <= 1e-5 * want.norm()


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
