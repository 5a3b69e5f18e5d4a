"""Recording the dropout masks of a run, and replaying them in plain PyTorch."""

import contextlib
import os
from collections import defaultdict
from unittest import mock

import torch
import torch.nn.functional as F

from samestep.trainer.checks.memory_trial import try_worst
from samestep.trainer.step.passes import running
from samestep.trainer.step.randomness import functions
from support.toy import is_planned


@contextlib.contextmanager
def recorded():
    """By step and place, each pass's batch and its masks in the order of their calls. The run must not recompute."""
    masks, dropout, attention = defaultdict(dict), functions.dropout, functions.attention

    def note(micro, kept):
        if torch.is_grad_enabled():  # a loss over the whole step takes most passes twice
            masks[micro.step].setdefault(int(micro.places[0]), (micro.batch, []))[1].append(kept)

    def noted_dropout(states, factors, rate):
        if is_planned():
            note(running().micro, dropout(torch.ones_like(states), factors, rate) != 0)
        return dropout(states, factors, rate)

    def noted_attention(dropping, query, key, value, *others):
        if is_planned():  # with equal scores, and the identity as values, the output is the mask
            identity = torch.eye(key.shape[-2]).expand(*key.shape[:-1], -1)
            note(running().micro, attention(dropping, 0 * query.detach(), key.detach(), identity) != 0)
        return attention(dropping, query, key, value, *others)

    def forget_trial(*arguments):
        try_worst(*arguments)
        masks.clear()

    with (
        mock.patch.multiple(functions, dropout=noted_dropout, attention=noted_attention),
        mock.patch("samestep.trainer.run.trainer.try_worst", forget_trial),
        mock.patch("samestep.trainer.checks.examination._of_packing", return_value=None),
        mock.patch.dict(os.environ, SAMESTEP_CACHE="cache-without-packing"),
    ):
        yield masks


@contextlib.contextmanager
def replayed(masks):
    """For one row in a model whose attention is `eager`, so that all its dropout goes through `F.dropout`."""
    left = list(masks)

    def dropout(states, p=0.5, training=True, inplace=False):
        if not (training and p):
            return states
        # samestep leaves out positions that the loss does not depend on, such as a text's last.
        mask, recorded = torch.ones_like(states), left.pop(0)
        mask[tuple(map(slice, recorded.shape))] = recorded
        return states * mask / (1 - p)

    with mock.patch.object(F, "dropout", dropout):
        yield
    assert not left
