"""What the built-in tasks share: rows from the user's files, encoded once."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from samestep.configs.errors import Refusal
from samestep.configs.schema import Split
from samestep.data import cache, sources
from samestep.data.prepared import Encoded, Prepared, prepare
from samestep.data.row import BadRow, Row
from samestep.trainer.task import Task


class TableTask(Task):
    chunk = 512  # rows to encode at once

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        """Each row's examples. May raise BadRow. Test rows have no target."""
        raise NotImplementedError

    def encoding(self) -> Any:
        """All that `encode` depends on besides the config, as a JSON value."""
        return None

    def dataset(self, split: Split) -> Prepared | None:
        source = getattr(self.config.data, split)
        if source is None:
            return None
        key, rows = [self._key(split), self.encoding()], partial(self.rows, split)
        return prepare(key, f"data.{split} ({source})", rows, partial(self.encode, split=split), self.chunk)

    def rows(self, split: Split) -> Iterator[Row]:
        return itertools.islice(sources.rows(self._source(split)), getattr(self.config.data.max_rows, split))

    @property
    def target(self) -> str:
        if self.config.data.target is None:
            raise Refusal(f"Task {self.config.task} needs data.target, the name of the target column.")
        return self.config.data.target

    def distinct(self, split: Split, read: Callable[[Row], Any], key: Any = None) -> list[str]:
        """Every string that `read` yields for a split's rows, sorted. `key` is whatever else `read` depends on."""

        def tolerant(row: Row) -> Any:
            try:
                return read(row)
            except BadRow:  # encoding names these rows later
                return ()

        def scan() -> list[str]:
            return sorted(set(itertools.chain.from_iterable(map(tolerant, self.rows(split)))))

        found: list[str] = cache.remember([self._key(split), "distinct", key], scan)
        return found

    def _source(self, split: Split) -> str:
        source: str | None = getattr(self.config.data, split)
        if source is None:
            raise Refusal(f"data.{split} is not set. Give it a file, such as data.{split}={split}.csv.")
        return source

    def _key(self, split: Split) -> Any:
        config, source = self.config, self._source(split)
        reading = dataclasses.asdict(config.data) | {"max_rows": getattr(config.data.max_rows, split)}
        for unrelated in ("train", "eval", "test", "shuffle", "workers"):
            del reading[unrelated]
        return [
            type(self).__qualname__,
            split,
            source,
            os.path.abspath(source),
            sources.digest(source),
            reading,
            config.options,
        ]
