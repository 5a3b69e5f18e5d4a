"""What the built-in tasks share: rows from the user's files, encoded once."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from samestep.configs.errors import Refusal
from samestep.configs.schema import Split
from samestep.data import cache, readers
from samestep.data.prepare import Encoded, Recipe, prepare
from samestep.data.prepared import Prepared
from samestep.data.row import BadRow, Row
from samestep.trainer.task import Task


class TableTask(Task):
    _built_in = True
    chunk = 512  # rows to encode at once

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        """Each row's examples. May raise BadRow. Test rows have no target."""
        raise NotImplementedError

    def encoding(self) -> Any:
        """All that `encode` depends on besides the config, as a JSON value."""
        return None

    def dataset(self, split: Split) -> Prepared | None:
        data = self.config.data
        if not data.sources(split):
            return None
        name = f"data.{split} ({', '.join(data.sources(split))})"
        group = self.config.batch.group if data.skip_bad and self.group == 1 else 1  # a video is whole groups
        work = partial(self.rows, split), partial(self.encode, split=split)
        recipe = Recipe(
            name, *work, data.inputs, self.chunk, group, data.skip_bad, partial(readers.encodings, data, split)
        )
        return prepare([self._key(split), self.encoding(), group], recipe)

    def _download(self, splits: Sequence[Split]) -> None:
        for split in splits:
            readers.download(self.config.data, split)

    def rows(self, split: Split) -> Iterator[Row]:
        return itertools.islice(readers.rows(self.config.data, split), getattr(self.config.data.max_rows, split))

    @property
    def target(self) -> str:
        if self.config.data.target is None:
            raise Refusal(f"Task {self.config.task} needs data.target, the name of the target column.")
        return self.config.data.target

    def count(self, split: Split, read: Callable[[Row], Iterable[str]], key: Any = None) -> dict[str, int]:
        """How often `read` yields each string for a split's rows. `key` is whatever else `read` depends on."""

        def scan() -> dict[str, int]:
            counts = Counter[str]()
            for row in self.rows(split):
                with contextlib.suppress(BadRow):  # encoding names these rows later
                    counts.update(read(row))
            return dict(sorted(counts.items()))

        found: dict[str, int] = cache.remember([self._key(split), "count", key], scan)
        return found

    @cached_property
    def _digests(self) -> dict[Split, list[str]]:
        return {}

    def _key(self, split: Split) -> Any:
        data = self.config.data
        reading = dataclasses.asdict(data) | {"max_rows": getattr(data.max_rows, split)}
        for unrelated in ("train", "eval", "test", "holdout", "shuffle", "workers"):
            del reading[unrelated]
        if split not in self._digests:
            self._digests[split] = readers.digest(data, split)
        return [type(self).__qualname__, split, self._digests[split], reading, self.config.options]
