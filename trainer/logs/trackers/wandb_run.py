"""Weights & Biases."""

import contextlib
import functools
import itertools
import logging
import netrc
import os
import secrets
import sys
from pathlib import Path
from ssl import SSLError
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlparse
from urllib.request import urlopen

from PIL import Image

from samestep.configs.schema import Config, Wandb
from samestep.configs.script import settings_of
from samestep.data.privacy import restrict
from samestep.exiting import close_first_at_exit
from samestep.trainer.logs.trackers.tracker import Tracker

log = logging.getLogger(__name__)

_SAMPLES = "eval/samples"
# The terminal shows rows, and a command line or a script may hold a token. wandb's metadata has the command line.
_PRIVATE = {"console": "off", "disable_git": True, "save_code": False, "x_disable_meta": True}
_SERVER = "https://api.wandb.ai"
_TIMEOUT = 5  # seconds for the server to answer. wandb itself would try for 90, and then record nothing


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
    host = urlparse(os.environ.get("WANDB_BASE_URL", _SERVER)).netloc
    for file in filter(None, [os.environ.get("NETRC"), Path.home() / ".netrc", Path.home() / "_netrc"]):
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            return host in netrc.netrc(file).hosts
    return False


def _reachable(server: str) -> bool:
    try:
        urlopen(server, timeout=_TIMEOUT).close()
    except OSError as error:
        return isinstance(error, HTTPError) or isinstance(getattr(error, "reason", None), SSLError)
    return True


class WandbTracker(Tracker):
    name = "wandb"
    catches_up = False  # it takes repeated steps, and a part that is kept offline is a run of its own

    def __init__(self, config: Config, run_id: str, mode: str) -> None:
        super().__init__(config, run_id)
        self._mode = mode

    def start(self) -> None:
        import wandb

        hook = sys.excepthook
        self._wandb, self._run = wandb, self._start(wandb)
        sys.excepthook = hook  # wandb's prints a traceback of its own, even for a refusal
        close_first_at_exit()  # while wandb's service still runs
        # Our step is a field. wandb's own counter cannot go back, as a resume may.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, when: float, metrics: dict[str, float]) -> None:
        self._run.log({"step": step} | metrics)

    def show(self, step: int, samples: list[dict[str, Any]], origins: list[Path]) -> None:
        restrict(self.folder / "wandb", origins)
        self._run.log({"step": step} | _media(self._wandb, samples))

    def finish(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))

    def _start(self, wandb: Any) -> Any:
        asked, env = self.config.wandb, os.environ
        name = asked.name or env.get("WANDB_NAME") or self.folder.name
        init = functools.partial(
            wandb.init,
            project=asked.project if asked.project != Wandb().project else env.get("WANDB_PROJECT") or asked.project,
            name=name,
            entity=asked.entity,
            tags=asked.tags or None,
            group=env.get("WANDB_RUN_GROUP") or f"{name}-{self.run_id}",
            dir=str(self.folder),
            config=settings_of(self.config),
            settings=wandb.Settings(silent=True, reinit="create_new", **_PRIVATE),
        )
        if self._mode == "online":
            try:
                if not _reachable(wandb.setup().settings.base_url):
                    raise ConnectionError("its server cannot be reached")
                run = init(mode="online", id=self.run_id, resume="allow")
                log.info("wandb: %s", run.url)
                return run
            except (ConnectionError, wandb.Error) as error:
                log.info("wandb: the run is kept offline (%s). `wandb sync` uploads it later.", error)
        # An offline run cannot be resumed, and parts with one id would replace each other when they are uploaded.
        return init(mode="offline", id=f"{self.run_id}-{secrets.token_hex(3)}")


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
