"""The parts of a live run on one rank."""

from dataclasses import dataclass

from samestep.data.loader import Loader
from samestep.trainer.checkpoint.store import Store
from samestep.trainer.engine import Engine
from samestep.trainer.job import Job
from samestep.trainer.logs.journal import Journal
from samestep.trainer.memory.leaks import LeakWatch
from samestep.trainer.optim import Optimizer
from samestep.trainer.progress import Progress


@dataclass(frozen=True)
class Run:
    job: Job
    engine: Engine
    optimizer: Optimizer
    loader: Loader
    progress: Progress
    journal: Journal
    checkpoints: Store
    leaks: LeakWatch
