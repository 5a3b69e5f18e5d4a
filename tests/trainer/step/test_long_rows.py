"""Tiles, long sliding windows and passes that are split over ranks, against plain PyTorch."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from samestep.compat.attributes import replaced
from samestep.compat.of_torch import TorchDispatchMode, is_fake, tree_leaves
from samestep.configs import Refusal
from samestep.data.cut import Limits, with_split
from samestep.data.sources.examples import Examples
from samestep.launch.check import check
from samestep.trainer.models import layout, windows
from samestep.trainer.run import commands
from samestep.trainer.step.coupled import Coupling
from samestep.trainer.tasks.text.causal_lm import CausalLM
from support.cases import assert_is_reference, vector
from support.long_rows import too_small, train_noting_splits, with_a_long_row
from support.ranks import evaluate, first_then_long, lines, on_ranks, stop_at, train


@pytest.mark.parametrize(
    ("ranks", "shard"), first_then_long([(2, "none"), (3, "full"), (4, "none"), (4, "optimizer"), (1, "none")])
)
def test_only_the_row_that_no_rank_can_hold_is_split_and_the_step_is_the_same(ranks, shard):
    case, setting = with_a_long_row(1501), f"memory.shard={shard}"
    limit = too_small(case.config(setting), ranks) if ranks > 1 else "memory.tiles=true"
    results = on_ranks(ranks, partial(train_noting_splits, case.config(setting, limit)))
    assert set().union(*(split for _, split in results)) == ({3} if ranks > 1 else set())
    assert_is_reference(case, results[0][0])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "ranks", "memory"),
    first_then_long(
        [
            ("preference", 3, "context_parallel: 3, shard: full, recompute: true, tiles: true"),
            ("answers", 4, "context_parallel: 2"),
            ("chat", 4, "context_parallel: 2, shard: optimizer"),
            ("image_lm", 2, "context_parallel: 2, tiles: true"),
            ("plain_text", 1, "tiles: true"),
        ]
    ),
)
def test_every_pass_split_or_in_tiles_takes_the_reference_step(cases, name, ranks, memory, capfd):
    case = cases[name]
    config = case.config(f"memory={{{memory}}}")
    assert_is_reference(case, train(config, ranks))
    assert "Rows are packed" in capfd.readouterr().out
    assert evaluate(config, ranks)["loss"] == pytest.approx(case.reference[2], rel=1e-5)


@pytest.fixture
def _short_is_long(monkeypatch):
    monkeypatch.setattr(layout, "LONG", 40)
    monkeypatch.setattr(windows, "_LEAST_QUERIES", 8)


@pytest.mark.usefixtures("_short_is_long")
def test_a_long_row_under_a_window_has_no_mask_of_its_length(monkeypatch):
    case, lengths, mask = with_a_long_row(301, "mistral", sliding_window=12), [], layout.Pattern.mask
    monkeypatch.setattr(layout.Pattern, "mask", lambda self, length: lengths.append(length) or mask(self, length))
    assert_is_reference(case, train(case.config()))
    assert 0 < max(lengths) <= 40


@pytest.mark.long
def test_dropout_is_the_same_split_in_tiles_and_in_blocks_and_a_resume_may_change_the_split(request):
    case = with_a_long_row(101, "mistral", sliding_window=12, attention_dropout=0.2, num_attention_heads=6, head_dim=8)
    settings = "model.lora={rank: 2, dropout: 0.3}", "run.steps=3", "batch.size=12", "data.eval=null"
    train(case.config(*settings, "run.dir=straight"))
    request.getfixturevalue("_short_is_long")
    stop_at(2, case.config(*settings, "memory={context_parallel: 4, tiles: true, recompute: true}"), 4, None)
    train(case.config(*settings, "memory={context_parallel: 2, shard: full}"), 2)
    assert case.error(expected=case.load("straight/model")) < 1e-5
    assert (vector(case.load("straight/model")) != vector(case.initial())).any()


class Regularised(CausalLM):
    def loss(self, model, batch):
        return super().loss(model, batch) + len(batch[0]["input_ids"]) * model.lm_head.weight.square().sum()


@pytest.mark.long
def test_a_model_that_cannot_be_split_is_refused_only_if_a_row_needs_it():
    case = with_a_long_row(1100)
    assert len(train(case.config("run.dir=roomy"), 2, Regularised)) == 2
    with pytest.raises(Refusal, match="fit on no single rank.*a split changes its result.*data.max_length="):
        train(case.config(too_small(case.config(), 2, short=2)), 2, Regularised)


@pytest.mark.parametrize(("name", "said"), [("classification", "is for causal_lm"), ("answers", "does not divide")])
def test_a_split_that_cannot_be_is_refused(cases, name, said):
    with pytest.raises(Refusal, match=said):
        train(cases[name].config("memory.context_parallel=2"))


@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=30),
    st.sampled_from([(2, 2), (4, 2), (6, 3)]),
    st.booleans(),
    st.sampled_from([0, 100]),
)
def test_each_row_is_in_one_pass_and_a_group_agrees_on_those_that_it_shares(lengths, sizes, lockstep, longest):
    (ranks, width), examples = sizes, Examples(np.arange(len(lengths)), np.array([[it, 1, 0] for it in lengths]))
    limits = Limits(100, 99, 8, lockstep, packs=True, context_parallel=width, longest_whole=longest)
    own, shared = (
        [[piece.tolist() for piece in each] for each in kind]
        for kind in zip(*with_split(examples, ranks, limits), strict=True)
    )
    assert shared == [each for each in shared[::width] for _ in range(width)]
    for passes, is_long in (own, False), (shared[::width], True):
        rows = sorted(row for each in passes for piece in each for row in piece)
        assert rows == [row for row, length in enumerate(lengths) if (length > longest) == is_long]
        assert not lockstep or len(set(map(len, passes))) == 1


def test_a_mixture_of_experts_takes_padded_rows_in_tiles(monkeypatch, capfd):
    monkeypatch.setattr(CausalLM, "pack", None)
    case = with_a_long_row(50, "mixtral", num_local_experts=4)
    assert_is_reference(case, train(case.config("memory.tiles=true")))
    assert "goes alone" not in capfd.readouterr().out


class Widest(TorchDispatchMode):
    """Notes the largest square that any tensor's last two dimensions hold."""

    side = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        shapes = [
            it.shape[-2:] for it in tree_leaves(result) if torch.is_tensor(it) and it.ndim > 1 and not is_fake(it)
        ]
        self.side = max([self.side, *map(min, shapes)])
        return result


@pytest.mark.parametrize(
    ("family", "shape"),
    first_then_long(
        [
            ("gemma2", {"sliding_window": 12, "head_dim": 8}),
            ("mistral", {"sliding_window": 12}),
            ("gpt_oss", {"sliding_window": 12, "head_dim": 8, "num_local_experts": 4}),
        ]
    ),
)
def test_in_tiles_rows_that_are_not_packed_get_no_mask_or_scores_of_their_length(monkeypatch, capfd, family, shape):
    monkeypatch.setattr(CausalLM, "pack", None)
    case = with_a_long_row(601, family, **shape)
    with Widest() as widest:
        reports = train(case.config("memory={tiles: true, recompute: true}"))
    assert_is_reference(case, reports)
    assert 256 <= widest.side < 300 and "goes alone" not in capfd.readouterr().out


def test_dropout_is_the_same_in_tiles_of_queries(capfd):
    case = with_a_long_row(41, "gemma2", sliding_window=12, head_dim=8, attention_dropout=0.2)
    train(case.config("run.dir=straight", "data.eval=null"))
    train(case.config("memory={tiles: true, recompute: true}", "data.eval=null"))
    assert case.error(expected=case.load("straight/model")) < 1e-5
    assert "to itself" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("ranks", "memory", "family"),
    first_then_long(
        [
            (3, "shard: full, tiles: true", "mixtral"),
            (2, "shard: none, tiles: true", "jetmoe"),
            (4, "shard: none, context_parallel: 2", "mixtral"),
        ]
    ),
)
def test_a_balancing_loss_is_the_same_split_and_in_tiles(ranks, memory, family):
    case = with_a_long_row(
        1501, family, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=2.0, kv_channels=8
    )
    Path("few.jsonl").write_text("".join(Path("train.jsonl").read_text().splitlines(keepends=True)[2:6]))
    settings = "data={train: few.jsonl, eval: null, shuffle: false}", "batch={size: 2, uneven: true}", "log.every=1"
    config = case.config(*settings, f"memory={{{memory}}}")
    limit = too_small(config, ranks) if "context" not in memory else "memory.limit=auto"
    results = on_ranks(ranks, partial(train_noting_splits, case.config(*settings, f"memory={{{memory}}}", limit)))
    assert 1 in set().union(*(split for _, split in results))
    model, words = case.initial(), transformers.AutoTokenizer.from_pretrained("model")
    optimizer, texts = torch.optim.SGD(model.parameters(), config.optim.lr), [row["text"] for row in lines("few.jsonl")]
    for pair, record in zip((texts[:2], texts[2:]), lines("run/metrics.jsonl"), strict=True):
        inputs = words.pad({"input_ids": [[*ids, 1] for ids in words(pair).input_ids]}, return_tensors="pt")
        output = model(**inputs, labels=inputs.input_ids.where(inputs.attention_mask == 1, -100))
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert record["train/balancing_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert case.error(expected=model) < 1e-5


def failing_once_in_a_first_pass(config, place):
    first, failed = Coupling._first, []

    def failing(self, micro, *arguments):
        if place.leads and len(micro.rows) > 1 and not failed:
            failed.append(micro)
            raise torch.OutOfMemoryError("injected")
        return first(self, micro, *arguments)

    with replaced(Coupling, "_first", failing):
        list(commands.train(config, place))
    return len(failed)


@pytest.mark.long
def test_a_rank_that_runs_out_under_a_balancing_loss_does_not_repeat_a_split_pass_alone():
    case = with_a_long_row(1501, "mixtral", num_local_experts=4, output_router_logits=True)
    settings = "data.eval=null", "memory.shard=none"
    train(case.config(*settings, "run.dir=straight"))
    config = case.config(*settings, too_small(case.config(*settings), 2))
    assert on_ranks(2, partial(failing_once_in_a_first_pass, config)) == [1, 0]
    assert case.error(expected=case.load("straight/model")) < 1e-5


@pytest.mark.long
def test_the_advice_knows_which_models_can_be_split():
    case = with_a_long_row(1501)
    assert (
        "2 GPUs, over which" in check(case.config(too_small(case.config(), 1, short=8)), 1, 1, shown=False)["problem"]
    )
    case = with_a_long_row(1501, "gemma2", head_dim=8)
    facts = check(case.config(too_small(case.config(), 2)), 2, 1, shown=False)
    assert facts["setting"]["context_parallel"] == 1 and "split" not in facts["problem"].replace("split_long", "")
