"""The metrics that `eval.metrics` names: plain functions of the predictions and of the rows that they are for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from samestep.configs import Config, Refusal
from samestep.data import readers
from samestep.data.readers.row import Row
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.encoded import Encoded, encoded_or_bad
from samestep.data.sources.examples import Examples, Size
from samestep.data.sources.prepared import TableSource
from samestep.data.sources.source import Source
from samestep.trainer.tasks.user_code import find_code


@dataclass(frozen=True)
class _Measured(DatasetSource):
    """Examples whose sizes are given."""

    sizes: Sequence[Size] = ()

    @cached_property
    def known(self) -> Examples:
        return Examples(np.arange(len(self)), np.array(self.sizes, dtype=np.int64))


def functions_of(config: Config) -> dict[str, Callable[..., Any]]:
    found = {name: find_code(name, "eval.metrics") for name in config.eval.metrics}
    for name in (name for name, function in found.items() if not callable(function)):
        raise Refusal(f"eval.metrics has {name!r}, but takes functions, as in mine.py:exact_match.")
    return found


@dataclass
class OwnMetrics:
    """Those of one eval set. Its file is read and encoded only once."""

    task: Any
    source: Source
    use_as_test: dict[str, Any]  # the fields of a source of test rows

    def computed(self, predictions: list[Any], taken: Mapping[str, float]) -> dict[str, float]:
        """`taken` are the metrics that the task gives itself."""
        found: dict[str, float] = {}
        for name, function in functions_of(self.task.config).items():
            if isinstance(self.source, TableSource):
                given = function(predictions, [row.as_mapping() for row in self._file_rows])
            else:
                given = function(predictions, [self.source.dataset[at] for at in range(len(predictions))])
            try:
                values = {str(key): float(value) for key, value in given.items()}
            except (AttributeError, TypeError, ValueError, RuntimeError):
                raise Refusal(f"{name} returned {str(given)[:80]}, but has to return numbers by name.") from None
            for key in (key for key in values if key in taken or key in found or "/" in key):
                raise Refusal(f"{name} returned a metric {key!r}. Give it a name of its own, with no slash.")
            found |= values
        return found

    @cached_property
    def _file_rows(self) -> list[Row]:
        """The row of its file that each eval example was made of."""
        assert isinstance(self.source, TableSource)
        data, numbers = self.task.config.data.eval_sets()[self.source.set_name], self.source.row_numbers
        wanted, rows = set(numbers), readers.rows(data, "train" if data.holdout else "eval")
        found = {number: row for number, row in enumerate(rows) if number in wanted}
        return [found[number] for number in numbers]

    @cached_property
    def as_test_rows(self) -> Source:
        """The eval rows without their answers, for a task whose `evaluate` gives no predictions."""
        task, source, encoded = self.task, self.source, list[Encoded]()
        if not isinstance(source, TableSource):
            raise Refusal(f"{type(task).__name__}.evaluate gives no predictions, which the metrics need.")
        for start in range(0, len(self._file_rows), task.rows_at_once):
            some = self._file_rows[start : start + task.rows_at_once]
            for row, outcome in zip(some, encoded_or_bad(some, lambda rows: task.encode(rows, "test")), strict=True):
                if not isinstance(outcome, list):
                    raise Refusal(f"The metrics need a prediction for each eval row, but {row.place} {outcome}")
                encoded.append(outcome[0])
        examples = [task.load_example(lambda at: encoded[at].fields, at, "test") for at in range(len(encoded))]
        sizes = [each.size for each in encoded]
        return _Measured(examples, seed=source.seed, sizes=sizes, **self.use_as_test)
