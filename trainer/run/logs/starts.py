"""starts.jsonl and config.yaml: how each start of a run was set up."""

import contextlib
import hashlib
import logging
import os
import time
from pathlib import Path
from typing import Any

from samestep.configs import Config, Refusal, yaml_text
from samestep.configs.load import dump
from samestep.configs.script import settings_of
from samestep.data.cache import sha256_of
from samestep.data.privacy import origins_of
from samestep.trainer.checkpoint.disk import replace_text, writing
from samestep.trainer.run.logs.preview import as_text
from samestep.trainer.run.logs.records import as_lines, read_records
from samestep.trainer.run.logs.terminal import harmless

log = logging.getLogger(__name__)


def record_start(config: Config, step: int, facts: dict[str, Any]) -> None:
    run, text = config.run.folder, dump(config, settings_of(config))
    starts, saved = read_records(run / "starts.jsonl"), run / "config.yaml"
    origins = origins_of(config)
    checksum = hashlib.sha256(text.replace("\n", os.linesep).encode()).hexdigest()
    start = {"step": step, "time": time.strftime("%Y-%m-%d %H:%M:%S %Z"), **facts, "config_sha256": checksum}
    with writing(run):
        if not saved.exists() or _is_unedited(saved, starts):
            replace_text(saved, text)
        else:
            log.info("%s was written by hand, and stays. Each checkpoint's manifest has the resolved config.", saved)
        replace_text(run / "starts.jsonl", as_lines([*starts, start]), origins)
        if facts["preview"]:
            replace_text(run / "logs" / "preview.txt", f"{harmless(as_text(facts['preview']))}\n", origins)


def _is_unedited(path: Path, starts: list[dict[str, Any]]) -> bool:
    if known := [start["config_sha256"] for start in starts if "config_sha256" in start]:
        return bool(sha256_of(path) == known[-1])
    with contextlib.suppress(OSError, ValueError, Refusal):  # release 0.1 kept no checksum, and wrote no comments
        text = path.read_text("utf-8")
        return bool(starts) and yaml_text.write(yaml_text.parse(text, str(path))) == text
    return False
