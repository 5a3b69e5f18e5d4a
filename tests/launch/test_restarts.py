"""What the supervisor of several hosts makes of each way in which an attempt can end."""

import pytest

from samestep.launch.hosts.restarts import Attempt, Restarts
from samestep.launch.mailbox import Outcome

DONE, STOPPED, ECHO = Outcome(0), Outcome(75, "Stopped."), Outcome(1, "Connection reset", "echo")
TIE = Outcome(1, "The ranks disagree: rank 0 on a and rank 2 on b have other values", "retry")
BUG, REPLAN = Outcome(1, "Rank 2 of 4 failed:"), Outcome(1, "Rank 2 ran out of memory.", "replan")


def died(rank):
    return Outcome(1, f"Rank {rank} died in native code.", "retry")


def attempt(has_asked=False, **outcomes):
    lost = dict.fromkeys({"a", "b"} - outcomes.keys(), "It does not answer.")
    return Attempt(["a", "b"], outcomes, lost, has_asked)


@pytest.mark.parametrize(
    ("history", "status", "left_out"),
    [
        ([attempt(a=DONE, b=DONE)], 0, set()),
        ([attempt(a=STOPPED, b=STOPPED)], 75, set()),
        ([attempt(True, a=STOPPED, b=STOPPED)], None, set()),
        ([attempt(a=ECHO, b=BUG)], 1, set()),
        ([attempt(a=DONE, b=ECHO)], 1, set()),
        ([attempt(a=ECHO, b=REPLAN)] * 5, None, set()),
        ([attempt(a=ECHO)] * 5, None, set()),
        ([attempt(a=died(0))] * 5, None, set()),
        ([attempt(b=died(3), a=died(0))] * 2, None, {"b"}),
        ([attempt(b=died(3), a=ECHO), attempt(a=ECHO, b=BUG)], None, {"b"}),
        ([attempt(b=died(3), a=ECHO), attempt(a=BUG, b=BUG)], 1, set()),
        ([attempt(a=TIE, b=TIE)] * 3, 1, set()),
    ],
)
def test_a_history_ends_the_run_or_leaves_out_the_host_that_is_to_blame(history, status, left_out):
    restarts = Restarts(most=2, gpus=2, spare=1, is_elastic=True)
    *earlier, last = (restarts.ending(each, is_stopping=False) for each in history)
    assert (any(earlier), last and last.status, restarts.left_out) == (False, status, left_out)


def test_without_a_range_a_lost_host_takes_a_restart():
    restarts = Restarts(most=1, gpus=2, spare=0, is_elastic=False)
    assert [bool(restarts.ending(attempt(a=ECHO), is_stopping=False)) for _ in range(2)] == [False, True]
