"""What the rows are like, as it is shown before a device is taken."""

import logging
from typing import Any

import numpy as np

from samestep.configs.schema import Split
from samestep.data.prepared import Prepared
from samestep.data.sizes import Examples, Ints
from samestep.trainer.job import Job
from samestep.trainer.logs.terminal import table

log = logging.getLogger(__name__)

_BARS = " .:-=+*#"
_BINS, _SHOWN = 12, 6


def data_facts(job: Job) -> dict[Split, dict[str, Any]]:
    return {split: _facts(job, split, examples) for split, examples in job.examples.items()}


def show_data(job: Job) -> None:
    facts = data_facts(job)
    if any(found["length"]["max"] > 1 for found in facts.values()):
        rows = [["Data", "rows", f"{job.task._unit}: min", "median", "max", "from 0 to max", "truncated"]]
        for split, found in facts.items():
            *lengths, histogram = found["length"].values()
            cut = f"{found['truncated']:,} ({found['truncated'] / found['rows']:.0%})"
            rows.append([split, *(f"{n:,}" for n in (found["rows"], *lengths)), _sketch(histogram), cut])
        log.info(table(rows))
    for split, found in facts.items():
        if labels := found["labels"]:
            shares = [f"{name[:30]} {count:,} ({count / found['rows']:.0%})" for name, count in labels.items()]
            shown = shares if len(shares) <= 2 * _SHOWN else [*shares[:_SHOWN], f"({len(shares)} in all)", shares[-1]]
            log.info("  %s labels: %s", split, ", ".join(shown))
    for split, examples in job.examples.items():
        if isinstance(examples.dataset, Prepared):
            _warn(job, split, examples)


def _facts(job: Job, split: Split, examples: Examples) -> dict[str, Any]:
    lengths, dataset = examples.lengths[:, 0], examples.dataset
    prepared = dataset if isinstance(dataset, Prepared) else None
    histogram = np.histogram(lengths, _BINS, (0, lengths.max()))[0].tolist()
    ends = {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}
    return {
        "rows": len(examples),
        "length": ends | {"histogram": histogram},
        "truncated": prepared.truncated if prepared else 0,
        "skipped": len(prepared.gaps) if prepared and job.config.data.sources(split) else 0,
        "encodings": prepared.encodings if prepared else {},
        "also_in_train": len(_also_in_train(job, split)),
        "labels": job.task._labels(dataset) if split != "test" else {},
    }


def _also_in_train(job: Job, split: Split) -> Ints:
    """The rows whose input is that of a training row."""
    own, train = job.examples[split].dataset, job.examples.get("train", job.examples[split]).dataset
    if own is train or not isinstance(own, Prepared) or not isinstance(train, Prepared):
        return np.array([], dtype=np.int64)
    return np.flatnonzero(np.isin(own.input_hashes, train.input_hashes))


def _sketch(counts: list[int]) -> str:
    return "|" + "".join(_BARS[-(-count * (len(_BARS) - 1) // max(counts))] for count in counts) + "|"


def _warn(job: Job, split: Split, examples: Examples) -> None:
    dataset: Any = examples.dataset
    if len(shared := _also_in_train(job, split)):
        log.warning("%d rows of data.%s are in data.train too: %s", len(shared), split, examples.name(shared, 3))
    if not job.config.data.sources(split):  # held out, so the rest was said of data.train
        return
    for file, encoding in dataset.encodings.items():
        if job.config.data.encoding or encoding.startswith("utf"):
            log.info("  %s is read as %s.", file, encoding)
        else:
            log.warning("%s is not UTF-8, and is read as %s. If that is wrong, set data.encoding.", file, encoding)
    if dataset.gaps:
        log.warning("\n  ".join([f"Skipping {len(dataset.gaps):,} bad rows of data.{split}:", *dataset.faults]))
    tally = dataset.tally.copy()
    unknown, tokens = tally.pop("unknown", 0), tally.pop("tokens", 0)
    if unknown > tokens / 100:
        share = f"{unknown / tokens:.0%} of data.{split}"
        log.warning("%s becomes the unknown token. Does the model know this language?", share)
    notes = (+tally).most_common()
    for what, count in notes[:_SHOWN]:
        log.info("  %s: %d %s", split, count, what)
    if notes[_SHOWN:]:
        log.info("  %s: and %d more of that kind", split, len(notes) - _SHOWN)
