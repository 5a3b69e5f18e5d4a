"""What a run notes at each of its starts: its config, its hardware and its plan."""

import hashlib
import logging
import os
import time
from typing import Any

from samestep.configs import Config
from samestep.configs.load import dump
from samestep.configs.script import settings_of
from samestep.data.cache import sha256_of
from samestep.data.privacy import origins_of
from samestep.trainer.checkpoint import migration
from samestep.trainer.checkpoint.disk import replace_text, writing
from samestep.trainer.logs.data_report import as_text
from samestep.trainer.logs.records import as_lines, read_records
from samestep.trainer.logs.terminal import harmless

log = logging.getLogger(__name__)


def record_start(config: Config, step: int, facts: dict[str, Any]) -> None:
    run, text = config.run.folder, dump(config, settings_of(config))
    starts, saved = read_records(run / "starts.jsonl"), run / "config.yaml"
    origins = origins_of(config)
    checksum = hashlib.sha256(text.replace("\n", os.linesep).encode()).hexdigest()
    start = {"step": step, "time": time.strftime("%Y-%m-%d %H:%M:%S %Z"), **facts}
    start |= {"folder": os.getcwd(), "config_sha256": checksum}
    with writing(run):
        if not saved.exists() or [sha256_of(saved)] == migration.config_checksums(saved, starts)[-1:]:
            replace_text(saved, text)
        else:
            log.info("%s was written by hand, and stays. Each checkpoint's manifest has the resolved config.", saved)
        replace_text(run / "starts.jsonl", as_lines([*starts, start]), origins)
        if facts["preview"]:
            replace_text(run / "logs" / "preview.txt", f"{harmless(as_text(facts['preview']))}\n", origins)
