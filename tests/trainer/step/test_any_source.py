"""The step needs no config, no task and no dataset: only a source's `next` and `load_all`."""

import numpy as np
import torch
from torch import nn

from samestep.data.loader import Loader
from samestep.data.sources.examples import Examples
from samestep.data.sources.source import Source
from samestep.trainer.step.parallel.replicated import Replicated
from samestep.trainer.step.passes import Collator
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.rendezvous import join
from samestep.trainer.step.stepper import Stepper
from support.ranks import on_ranks


class Endless(Source):
    """Each step has one row more than the last."""

    known = read = epochs_at = None

    def next(self, cursor):
        start, count = cursor.get("from", 0), cursor.get("count", 3)
        examples = Examples(np.arange(start, start + count), np.tile([1, 1, 0], (count, 1)))
        return examples, {"from": start + count, "count": count + 1}

    def load_all(self, examples):
        return [torch.tensor([row, 1.0]) for row in examples.rows.tolist()]


def test_a_source_with_no_length_and_a_cursor_of_its_own_gives_the_plain_gradient():
    model = nn.Linear(2, 1, bias=False)

    def gradients(place):
        mesh = join(place, "cpu")
        (loader := Loader(Endless(None, "train", 8), Collator(torch.stack), mesh.rank, mesh.ranks)).start()
        stepper, found = Stepper(Replicated(model, mesh, Plan()), mesh, Plan(budget=2)), []
        for share in stepper.shares(loader, {}, range(3)):
            stepper.backward(loader, share, lambda model, batch: model(batch).square().sum(), dict)
            found.append(model.weight.grad.tolist())
        return found

    found = on_ranks(2, gradients)[0]
    for gradient, rows in zip(found, [range(3), range(3, 7), range(7, 12)], strict=True):
        loss = model(torch.tensor([[row, 1.0] for row in rows])).square().mean()
        torch.testing.assert_close(torch.tensor(gradient), torch.autograd.grad(loss, model.weight)[0])
