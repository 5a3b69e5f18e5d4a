import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep.configs.errors import Refusal
from samestep.configs.schema import Batch
from samestep.data.geometry import check_geometry


def refusal(*arguments, **options):
    with pytest.raises(Refusal) as caught:
        check_geometry(*arguments, **options)
    return str(caught.value)


@given(
    st.integers(1, 1024),
    st.integers(1, 8),
    st.integers(1, 5000),
    st.integers(1, 9000),
    st.booleans(),
    st.booleans(),
)
def test_a_geometry_is_accepted_exactly_when_the_rules_hold(ranks, group, size, rows, uneven, rounded):
    if rounded:
        size, rows = (size // (ranks * group) + 1) * ranks * group, rows * group
    batch = Batch(size=size, group=group, uneven=uneven)
    if size % (group if uneven else group * ranks) or rows % group:
        assert "Nearest" in refusal(batch, ranks, {"train": rows})
        return
    check_geometry(batch, ranks, {"train": rows})


def test_every_broken_rule_is_reported_with_its_arithmetic():
    message = refusal(Batch(size=22, eval_size=5, micro=7), 4, {"train": 103, "eval": 5, "test": 5}, task_group=5)
    assert "4 ranks (from --gpus)" in message
    assert "batch.size is 22 (train)" in message
    assert "20 or 40" in message
    assert "batch.eval_size is 5 (eval and test)" in message
    assert "5 rows would be cut 2+1+1+1" in message
    assert "batch.micro is 7" in message
    assert "103 = 20 x 5 + 3" in message


def test_uneven_waives_the_ranks_but_not_the_group():
    check_geometry(Batch(size=5, group=5, uneven=True), 4, {"train": 10})
    assert "8 or 16" in refusal(Batch(size=8, eval_size=12, group=8, uneven=True), 2, {"train": 8, "eval": 40})


def test_a_configured_group_must_hold_whole_groups_of_the_task():
    assert "the task folds 5 rows" in refusal(Batch(size=8, group=4), 1, {"train": 8}, task_group=5)
