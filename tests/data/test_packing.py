import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from samestep.data.cut import Limits, cut
from samestep.data.packing import opening_of, packing_of
from samestep.data.sources.examples import Examples, objects


def rows_behind(prefixes, count, seed, longest=200):
    rng = np.random.default_rng(seed)
    starts = [rng.integers(256, size=length) for length in prefixes]
    return [np.r_[starts[at % len(starts)], rng.integers(256, size=rng.integers(1, longest))] for at in range(count)]


def examples_of(rows):
    sizes = np.array([(len(row), 1, 0) for row in rows])
    return Examples(np.arange(len(rows)), sizes, openings=objects([opening_of(row) for row in rows]))


def packed(rows, share=1.0):
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True)
    positions = np.tile(np.arange(padded.shape[1]), (len(rows), 1))
    return padded, packing_of(padded.numpy()[..., None], np.array(list(map(len, rows))), positions, share)


PREFIXES = st.lists(st.integers(0, 300), min_size=1, max_size=4)


@given(PREFIXES, st.integers(1, 20), st.integers(2, 40), st.sampled_from([0.0, 0.5, 1.0]))
def test_each_row_can_be_read_from_the_packed_tokens_and_only_equal_beginnings_meet(prefixes, count, longest, share):
    rows = rows_behind(prefixes, count, count, longest)
    padded, packing = packed(rows + rows[:1], share)
    tokens, beginnings = packing.pack(padded)[0], {}
    for row, places in zip(rows + rows[:1], packing.places, strict=True):
        assert tokens[places[: len(row)]].tolist() == row.tolist()
        assert packing.positions[places[: len(row)]].tolist() == list(range(len(row)))
        for at, place in enumerate(places[: len(row)].tolist()):
            assert beginnings.setdefault(place, row[: at + 1].tobytes()) == row[: at + 1].tobytes()
    assert len(tokens) + packing.saved == sum(map(len, rows + rows[:1]))
    assert share or not packing.saved


@given(PREFIXES, st.integers(1, 300), st.integers(1, 40), st.integers(1, 3000), st.integers(1, 64), st.booleans())
def test_every_row_is_in_one_micro_batch_within_the_limits(prefixes, count, ranks, budget, most, shares):
    rows = rows_behind(prefixes, count, count)
    by_rank = cut(examples_of(rows), ranks, Limits(budget, most, 64, lockstep=True, packs=True, reuses_prefixes=shares))
    micros = [micro for own in by_rank for micro in own]
    assert sorted(np.concatenate(micros)) == list(range(count))
    assert (len(by_rank), len(set(map(len, by_rank)))) == (ranks, 1)
    for micro in (micro for micro in micros if len(micro) > 1):
        assert len(micro) <= most
        assert len(packed([rows[at] for at in micro], float(shares))[1].origins) <= budget


def test_rows_that_fit_take_one_pass_on_each_rank_and_the_ranks_are_even():
    rows = rows_behind([0], 32, seed=0)
    by_rank = cut(examples_of(rows), 2, Limits(65_536, 32, 1024, packs=True))
    first, second = (sum(len(rows[at]) for at in micro) for (micro,) in by_rank)
    assert abs(first - second) < 0.02 * first


def test_rows_that_begin_alike_go_to_the_same_rank():
    rows = rows_behind([300, 300], 16, seed=0, longest=40)
    by_rank = cut(examples_of(rows), 2, Limits(65_536, 16, 32, packs=True, reuses_prefixes=True))
    assert sorted(sorted(micro.tolist()) for (micro,) in by_rank) == [list(range(0, 16, 2)), list(range(1, 16, 2))]


def test_short_rows_are_not_padded_for_pooling_far_beyond_the_budget():
    rows = [np.full(length, at) for at, length in enumerate([4000] + [2] * 63)]
    (micros,) = cut(examples_of(rows), 1, Limits(4200, 64, 64, packs=True))
    assert max(len(micro) * max(len(rows[at]) for at in micro) for micro in micros) <= 8 * 4200
