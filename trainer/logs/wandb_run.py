"""wandb, on a thread of its own, so that neither its start nor its failure holds up training."""

import contextlib
import dataclasses
import itertools
import logging
import netrc
import os
import queue
import threading
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from PIL import Image

from samestep.configs.schema import Config

log = logging.getLogger(__name__)

_SAMPLES = "eval/samples"


def choose_mode(asked: str) -> str:
    """Never online without a key, because wandb would prompt for one."""
    if asked == "auto":
        asked = {"dryrun": "offline"}.get(mode := os.environ.get("WANDB_MODE", "auto"), mode)
    if asked in ("offline", "disabled"):
        return asked
    if _logged_in():
        return "online"
    log.info("wandb: not logged in, so the run is kept offline. `wandb sync` uploads it later.")
    return "offline"


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    for file in filter(None, [os.environ.get("NETRC"), Path.home() / ".netrc", Path.home() / "_netrc"]):
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            return host in netrc.netrc(file).hosts
    return False


class WandbRun(contextlib.AbstractContextManager["WandbRun"]):
    def __init__(self, config: Config, mode: str, folder: Path, run_id: str) -> None:
        self._records: queue.SimpleQueue[dict[str, Any] | int] = queue.SimpleQueue()
        arguments = {
            "project": config.wandb.project,
            "name": folder.name,
            "id": run_id,
            "mode": mode,
            "resume": "allow" if mode == "online" else None,
            "dir": str(folder),
            "config": dataclasses.asdict(config),
        }
        self._thread = threading.Thread(target=self._serve, args=[arguments], daemon=True)

    def write(self, record: dict[str, Any]) -> None:
        if self._thread.ident is None:  # not sooner, so that importing wandb never delays the first step
            self._thread.start()
        if self._thread.is_alive():
            self._records.put(record)

    def show(self, step: int, samples: list[dict[str, Any]]) -> None:
        self.write({"step": step, _SAMPLES: samples})

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._thread.is_alive():
            self._records.put(int(error is not None))
            self._thread.join(timeout=1 if error is KeyboardInterrupt else 120 if error is None else 15)

    def _serve(self, arguments: dict[str, Any]) -> None:
        try:
            import wandb

            settings = wandb.Settings(silent=True, console="off", disable_git=True, reinit="create_new")
            run = wandb.init(**arguments, settings=settings)
            # Our step is a field. wandb's own counter cannot go back, as a resume may.
            run.define_metric("*", step_metric="step")
            if arguments["mode"] == "online":
                log.info("wandb: %s", run.url)
            while isinstance(record := self._records.get(), dict):
                run.log(record | _media(wandb, record[_SAMPLES]) if _SAMPLES in record else record)
            run.finish(exit_code=record)
        except Exception as error:
            log.warning("wandb failed, and the run goes on without it: %s", error)


def _media(wandb: Any, samples: list[dict[str, Any]]) -> dict[str, Any]:
    """The samples' texts as a table, and their images as a grid with a line for each sample."""
    names = list(samples[0])
    texts = [["(image)" if isinstance(sample[n], Image.Image) else sample[n] for n in names] for sample in samples]
    media = {_SAMPLES: wandb.Table(columns=names, data=texts)}
    columns = [name for name in names if any(isinstance(sample[name], Image.Image) for sample in samples)]
    if columns:
        side = 128
        grid = Image.new("RGB", (side * len(columns), side * len(samples)), "white")
        for (y, sample), (x, name) in itertools.product(enumerate(samples), enumerate(columns)):
            if isinstance(sample[name], Image.Image):
                grid.paste(sample[name].resize((side - 4, side - 4), Image.Resampling.NEAREST), (x * side, y * side))
        media["eval/grid"] = wandb.Image(grid, caption=" | ".join(columns))
    return media
