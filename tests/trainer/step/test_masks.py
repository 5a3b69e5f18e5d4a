"""Keyed draws are random numbers like torch's, and the kernels compute what plain PyTorch does with the same masks."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep
from samestep.data.passes import Pass, Traits
from samestep.trainer.memory.trace import Tracker
from samestep.trainer.step.passes import under_way
from samestep.trainer.step.randomness import attention, keys
from samestep.trainer.step.randomness.draws import Drawers, Draws
from support.cases import vector
from support.jobs import JOBS
from support.masks import recorded, replayed
from support.ranks import first_then_long

SITES = nn.ModuleDict({"a": nn.Dropout(0.1), "b": nn.Dropout(0.1)})


def in_a_pass(place=0, step=1, seed=0):
    """Of one example."""
    micro = Pass(np.array([0]), np.array([place]), seed, step, traits=Traits(together=1), watched=True)
    return under_way(Draws(micro, Drawers({module: name for name, module in SITES.items()}), torch.device("cpu")))


def mask(site="a", visit=0, **identity):
    with in_a_pass(**identity):
        return [SITES[site](torch.ones(1, 700, 600)) for _ in range(visit + 1)][-1][0]


def sigmas(first, second):
    """Their correlation, in standard deviations of that of independent masks."""
    return abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) * first.numel() ** 0.5


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_dropout_has_its_rate_and_its_scale(rate):
    with in_a_pass():
        dropped = F.dropout(torch.ones(1, 1000, 1000), rate)
    assert abs((dropped == 0).double().mean() - rate) < 4 * (rate * (1 - rate) / 1e6) ** 0.5
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])


def test_masks_are_independent_between_examples_sites_visits_steps_and_seeds():
    others = [{"place": 1}, {"place": 2}, {"site": "b"}, {"visit": 1}, {"step": 2}, {"seed": 1}, {"step": 2, "seed": 1}]
    masks = [mask(**each) for each in ({}, *others)]
    assert max(itertools.starmap(sigmas, itertools.combinations(masks, 2))) < 4
    assert mask().equal(masks[0])


def test_a_mask_has_no_more_structure_than_torchs():
    torch.manual_seed(0)
    ours, torchs = ((each - 1) * 3 for each in (mask(), F.dropout(torch.ones(700, 600), 0.1)))
    assert max(sigmas(ours, ours.roll(shift, dim)) for shift in (1, 2, 64) for dim in (0, 1)) < 4
    assert torch.linalg.matrix_norm(ours, 2).item() == pytest.approx(
        torch.linalg.matrix_norm(torchs, 2).item(), rel=0.03
    )
    for dim in 0, 1:
        assert ours.mean(dim).std().item() == pytest.approx(torchs.mean(dim).std().item(), rel=0.15)


SHAPE = 1, 400, 250
DRAWS = {
    "rand": lambda: torch.rand(*SHAPE),
    "rand in bf16": lambda: torch.rand(size=SHAPE, dtype=torch.bfloat16),
    "rand_like": lambda: torch.rand_like(torch.ones(SHAPE, dtype=torch.float64)),
    "uniform_": lambda: torch.empty(SHAPE).uniform_(-2, to=3),
    "randn": lambda: torch.randn(SHAPE, requires_grad=True),
    "randn_like": lambda: torch.randn_like(torch.ones(SHAPE)),
    "normal": lambda: torch.normal(torch.ones(SHAPE), 3.0),
    "normal of a size": lambda: torch.normal(2.0, 0.5, size=SHAPE),
    "normal_": lambda: torch.empty(SHAPE).normal_(std=2),
    "randint": lambda: torch.randint(7, SHAPE),
    "randint from": lambda: torch.randint(-3, 1000, size=SHAPE, dtype=torch.int32),
    "randint by name": lambda: torch.randint(low=2, high=5, size=SHAPE),
    "randint_like": lambda: torch.randint_like(torch.ones(SHAPE), 2, 9),
    "random_": lambda: torch.empty(SHAPE).random_(5),
    "random_ of truths": lambda: torch.empty(SHAPE, dtype=torch.bool).random_(),
    "bernoulli": lambda: torch.bernoulli(torch.full(SHAPE, 0.15)),
    "bernoulli_": lambda: torch.empty(SHAPE).bernoulli_(0.8),
    "exponential_": lambda: torch.empty(SHAPE).exponential_(2),
    "Normal": lambda: torch.distributions.Normal(torch.zeros(SHAPE), 2).rsample(),
    "Beta": lambda: torch.distributions.Beta(0.4, 2.0).sample(SHAPE),
    "gumbel_softmax": lambda: F.gumbel_softmax(torch.zeros(*SHAPE, 3))[..., 0],
    "dropout1d": lambda: F.dropout1d(torch.ones(1, 100_000, 2), 0.3),
    "dropout in place": lambda: [states := torch.ones(SHAPE), F.dropout(states, 0.3, inplace=True)][0],
    "alpha_dropout": lambda: F.alpha_dropout(torch.ones(SHAPE), 0.2, training=True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_function_has_torchs_distribution(name):
    torch.manual_seed(0)
    want = DRAWS[name]()
    with in_a_pass() as draws:
        got = DRAWS[name]()
    assert (got.shape, got.dtype, got.requires_grad) == (want.shape, want.dtype, want.requires_grad)
    assert (len(draws.calls), draws.torch_left) == (1, 0)
    got, want = (each.detach().double().flatten().sort().values for each in (got, want))
    at = torch.cat([got, want]) + 1e-5
    distance = (torch.searchsorted(got, at) - torch.searchsorted(want, at)).abs().max() / len(got)
    assert distance < 0.012  # Kolmogorov and Smirnov's


@pytest.mark.parametrize(("tile", "kept"), [(2**17, 2**18), (20, 2**18), (20, 0)])
@pytest.mark.parametrize("kind", ["none", "causal", "padding", "blind", "learnt", "grouped", "no heads"])
def test_attention_and_its_gradients(monkeypatch, kind, tile, kept):
    for name, value in {"_CPU_TILE": tile, "_MOST_KEPT": kept, "_LEAST_QUERIES": 2}.items():
        monkeypatch.setattr(attention, name, value)
    torch.manual_seed(0)
    heads = [[]] * 3 if kind == "no heads" else [[4], [2], [2]] if kind == "grouped" else [[4]] * 3
    query, key, value = (torch.randn(3, *each, 7, 7, requires_grad=True) for each in heads)
    learnt = torch.randn(1, 4, 7, 7, requires_grad=True)
    options = {
        "causal": {"is_causal": True},
        "padding": {"attn_mask": torch.arange(7) < torch.tensor([7, 2, 5]).view(3, 1, 1, 1)},
        "blind": {"attn_mask": torch.ones(7, 7, dtype=torch.bool).tril(-1)},
        "learnt": {"attn_mask": learnt, "scale": 1.0},
        "grouped": {"enable_gqa": True},
    }.get(kind, {})
    weights = F.scaled_dot_product_attention(query, key, torch.eye(7).expand_as(value), **options)
    with in_a_pass():
        want = F.dropout(weights, 0.3) @ (value.repeat_interleave(2, dim=1) if kind == "grouped" else value)
    with in_a_pass():
        got = F.scaled_dot_product_attention(query, key, value, dropout_p=0.3, **options)
    inputs = [query, key, value, *[learnt] * (kind == "learnt")]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in (got, want)))


def test_attention_keeps_no_matrix_of_length_x_length_for_a_long_row():
    states = torch.randn(1, 2, 2048, 8, requires_grad=True)
    with in_a_pass(), Tracker() as tracker:
        F.scaled_dot_product_attention(states, states, states, dropout_p=0.1, is_causal=True).sum().backward()
    assert tracker.peak < 2048**2 * 4  # that of one head


@pytest.mark.long
def test_the_kernels_that_a_gpu_compiles_give_the_same_results_compiled_and_serve_other_lengths(monkeypatch):
    def results(length):
        states = torch.linspace(-2, 2, 2 * 3 * length * 8).view(2, 3, length, 8).sin().requires_grad_()
        with in_a_pass():
            attended = F.scaled_dot_product_attention(states, states, states, states[..., :1].mT > -0.9, 0.2)
            output = F.dropout(attended, 0.3) + torch.randn_like(states)
            return output, torch.autograd.grad(output.square().sum(), states)

    eager = {length: results(length) for length in (8, 9)}  # the first equals a head's width by chance
    monkeypatch.setattr(keys.devices, "_fuses", lambda _: True)
    counts = torch._dynamo.utils.counters["stats"]
    graphs = [counts["unique_graphs"]]
    for length, expected in eager.items():
        torch.testing.assert_close(results(length), expected)
        graphs.append(counts["unique_graphs"])
    assert graphs[0] < graphs[1] == graphs[2]


@pytest.mark.parametrize(
    ("task", "family"), first_then_long([("classification", "bert"), ("seq2seq", "t5"), ("causal_lm", "gpt2")])
)
def test_replayed_in_plain_transformers_the_masks_give_samesteps_update(task, family, untraced):
    job = JOBS[task](family, dropout=True)
    job.lr = 0.1
    with recorded() as masks:
        samestep.train(job.settings(), "data.eval=null", "run.dir=recorded", "batch.micro=1", "data.shuffle=false")
    samestep.train(job.settings(), "data.eval=null", "data.shuffle=false")

    model, sums = job.auto.from_pretrained("given", attn_implementation="eager").train(), []
    start = vector(model)
    for at, row in enumerate(job.rows):
        with replayed(masks[1][at][1]):
            sums.append(job.row_loss(model, **row))
    (sum(loss for loss, _ in sums) / sum(terms for _, terms in sums)).backward()
    torch.optim.SGD(model.parameters(), job.lr).step()
    assert torch.dist(vector(job.load("run/model")), vector(model)) < 1e-5 * torch.dist(vector(model), start)
