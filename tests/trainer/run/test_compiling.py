"""`run.compile: auto`, with a backend that runs each graph as it is."""

from pathlib import Path

import pytest
import torch

import samestep
from samestep.trainer.checks import compiling
from samestep.trainer.step import devices
from support.cases import assert_is_reference
from support.ranks import train

pytestmark = pytest.mark.usefixtures("untraced")


@pytest.fixture
def long_run(monkeypatch):
    monkeypatch.setitem(compiling._LONG_ENOUGH, "cpu", 1)
    monkeypatch.setattr(devices, "compiles", lambda _: True)
    torch.compiler.reset()


def calls_of_graphs(case, *overrides, factor=1):
    """In the steps after the first, of a run that takes the reference's update."""
    calls, counts = [], []

    def backend(graph, _):
        def run(*inputs):
            calls.append(graph)
            return [each * factor if torch.is_tensor(each) and each.requires_grad else each for each in graph(*inputs)]

        return run

    with torch.compiler.set_stance(force_backend=backend):
        reports = [counts.append(len(calls)) or report for report in samestep.steps(case.file(*overrides))]
    assert_is_reference(case, reports)
    return counts[-1] - counts[0]


def test_a_short_run_is_not_compiled(cases):
    assert not calls_of_graphs(cases["answers"])


def test_a_long_run_goes_without_where_there_is_no_compiler(cases, long_run, monkeypatch):
    monkeypatch.setattr(devices, "compiles", lambda _: False)
    assert not calls_of_graphs(cases["answers"])


@pytest.mark.long
@pytest.mark.parametrize(("name", "setting"), [("plain_text", "memory.recompute=true"), ("classification", "seed=0")])
def test_a_long_run_is_compiled(cases, long_run, name, setting):
    assert calls_of_graphs(cases[name], setting)


@pytest.mark.long
def test_graphs_that_change_the_gradient_are_not_used(cases, long_run):
    assert not calls_of_graphs(cases["answers"], factor=1.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["plain_text", "t5", "preference"])
@pytest.mark.parametrize("shard", ["none", "full"])
def test_two_ranks_take_the_references_update_through_the_real_compiler(cases, long_run, name, shard):
    reports = train(cases[name].config(f"memory.shard={shard}", "memory.recompute=true"), 2, seconds=230)
    assert_is_reference(cases[name], reports)
    log = Path("run/logs/rank-0.log").read_text()
    assert "Compiling" in log and "goes without" not in log
