import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from samestep.data.cut import Limits, cut
from samestep.data.loader import Loader
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.examples import Examples, Size
from samestep.trainer.checkpoint.migration import of_cursor
from samestep.trainer.step.passes import Collator

RANKS = st.one_of(st.integers(1, 8), st.integers(1, 1024))


def padded(shapes):
    return len(shapes) * shapes.max(axis=0, initial=0).sum()


def sized(shapes):
    return Examples(np.arange(len(shapes)), np.insert(shapes, 1, 1, axis=1))


def lengths(count, seed=0, targets=False):
    rng = np.random.default_rng(seed)
    first = np.clip(rng.lognormal(4.8, 0.8, count), 1, 512).astype(np.int64)
    return np.stack([first, rng.integers(1, 128, count) * targets], axis=1)


@given(st.integers(1, 3000), RANKS, st.integers(1, 6000), st.integers(1, 64), st.booleans(), st.booleans())
def test_every_group_is_in_one_micro_batch_within_the_limits(count, ranks, budget, most, lockstep, targets):
    shapes = lengths(count, count, targets)
    shares = cut(sized(shapes), ranks, Limits(budget, most, 64, lockstep))
    micros = [micro for share in shares for micro in share]
    assert sorted(np.concatenate(micros)) == list(range(count))
    assert all(len(micro) <= most and (len(micro) <= 1 or padded(shapes[micro]) <= budget) for micro in micros)
    assert len(shares) == ranks
    assert min(map(len, shares)) >= 1
    assert not lockstep or len(set(map(len, shares))) == 1


def test_the_cut_wastes_little_padding_and_balances_the_ranks():
    shapes = lengths(256)
    costs = [sum(padded(shapes[micro]) for micro in share) for share in cut(sized(shapes), 4, Limits(4096, 256, 64))]
    assert sum(costs) < 1.1 * shapes.sum()
    assert max(costs) < 1.05 * np.mean(costs)


def test_equal_lengths_are_shared_equally_in_the_fewest_passes():
    for ranks, passes in (1, 4), (2, 2), (4, 1):
        shares = cut(sized(np.tile([10, 0], (8, 1))), ranks, Limits(4096, 2, 64))
        assert [[len(micro) for micro in share] for share in shares] == [[2] * passes] * ranks


@given(st.integers(1, 500), st.integers(1, 64), st.integers(0, 9), st.integers(0, 3))
def test_an_epoch_is_the_order_of_distributed_sampler_without_repeats(groups, per_step, seed, epoch):
    source, taken = DatasetSource(range(groups), "train", per_step, seed=seed), []
    cursor = {"epoch": epoch}
    for step in range(source.steps_per_epoch):
        of_release_0_1, _ = source.next(of_cursor({}, epoch * source.steps_per_epoch + step, source))
        examples, cursor = source.next(json.loads(json.dumps(cursor)))
        assert of_release_0_1.rows.tolist() == examples.rows.tolist()
        taken += examples.rows.tolist()
    plain = DistributedSampler(range(groups), num_replicas=1, rank=0, seed=seed)
    plain.set_epoch(epoch)
    assert taken == list(plain)


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 12), RANKS)
def test_no_cut_splits_a_group_or_changes_the_step(groups, group, per_step, ranks):
    rows = groups * group
    length = lengths(rows)[:, 0]
    source = DatasetSource(range(rows), "train", per_step * group, group, size=lambda row: Size(length[row]))
    batches = []
    for rank in range(min(ranks, 14)):
        (loader := Loader(source, Collator(list), rank, ranks)).start()
        (share,) = loader.shares({}, range(1), lambda: Limits(600, 3, 64))
        batches += [micro.batch for micro in share.passes if not micro.filler]
    first = list(DistributedSampler(range(groups), num_replicas=1, rank=0))[:per_step]
    assert sorted(row for batch in batches for row in batch) == sorted(
        g * group + r for g in first for r in range(group)
    )
    for batch in batches:
        folded = np.reshape(batch, (-1, group))
        assert (folded == folded[:, :1] // group * group + np.arange(group)).all()
