"""`samestep.Loop`: it finds its place among the ranks, and the overrides that its launcher was given."""

import contextlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, TextIO

from torch import nn

from samestep.configs import Ending
from samestep.configs.script import load_script
from samestep.configs.typed import dotted
from samestep.data.sources.examples import Size
from samestep.launch import srun
from samestep.launch.script import OVERRIDES
from samestep.launch.worker import leave, outcome_of, stop_request
from samestep.trainer.logs.terminal import say
from samestep.trainer.run import failures
from samestep.trainer.run.own_loop import variables
from samestep.trainer.run.own_loop.loop import OwnLoop
from samestep.trainer.step.mesh import Mesh, srun_mesh, torchrun_mesh


class Loop(OwnLoop):
    """The steps of a run on `dataset`, each of `batch_size` rows over all ranks. The same script again resumes it.

    Create the optimizer afterwards, since the Loop may shard the model. `size` gives an example's length and its
    number of loss terms, `group` is how many consecutive rows belong together, and `settings` has other config keys.
    A `sampler` gives each epoch's rows, as it would to a DataLoader.
    """

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        batch_size: int | None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        dir: str | os.PathLike[str] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        size: Callable[[Any], Size] | None = None,
        group: int = 1,
        settings: Mapping[str, Any] | None = None,
        sampler: Iterable[int] | None = None,
    ) -> None:
        script = getattr(sys.modules["__main__"], "__file__", None)
        place = torchrun_mesh() or srun_mesh() or Mesh()
        if script and sys.excepthook is sys.__excepthook__:
            sys.excepthook = partial(_explain, place, sys.stderr)
        arguments = {"batch.size": batch_size, "batch.group": group, "data.shuffle": shuffle, "seed": seed}
        optional = {"run.epochs": epochs, "run.steps": steps, "run.dir": dir and os.fspath(dir)}
        given = arguments | {key: value for key, value in optional.items() if value is not None}
        overrides = json.loads(os.environ.get(OVERRIDES, "[]"))
        config = load_script(Path(script or "loop"), given | dict(dotted(settings or {})), overrides)
        if place.ranks > 1 and not torchrun_mesh():
            srun.become_rank(place, config)
        values = variables.checksums_of(inspect.stack(0)[1].frame, settings)
        super().__init__(model, dataset, config, place, stop_request(place), values, collate, size, sampler)


def _explain(
    place: Mesh, stderr: TextIO, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """A script that was started by hand ends as a command does: with the message alone, and its exit status."""
    failures.note(error, place)
    if not isinstance(error, Ending):
        sys.__excepthook__(kind, error, traceback)
        return
    # torch.distributed buffers stderr until this hook returns, which it never does.
    with contextlib.redirect_stderr(stderr):
        if place.ranks > 1 or place.is_elastic:
            leave(outcome_of(error, place), place)
        say(str(error), sys.stderr)
        sys.exit(error.status)
