"""wandb, on a thread of its own, so that neither its start nor its failure holds up training."""

import contextlib
import functools
import itertools
import logging
import netrc
import os
import queue
import secrets
import sys
import threading
from pathlib import Path
from ssl import SSLError
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlparse
from urllib.request import urlopen

from PIL import Image

from samestep.configs import Restart, Stopped
from samestep.configs.schema import Config, Wandb
from samestep.configs.script import settings_of
from samestep.data.privacy import restrict
from samestep.exiting import close_first_at_exit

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


class WandbRun(contextlib.AbstractContextManager["WandbRun"]):
    def __init__(self, config: Config, mode: str, folder: Path, run_id: str) -> None:
        self._config, self._mode, self._folder, self._id = config, mode, folder, run_id
        self._records: queue.SimpleQueue[dict[str, Any] | int] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def write(self, record: dict[str, Any]) -> None:
        if self._thread.ident is None:  # not sooner, so that importing wandb never delays the first step
            self._thread.start()
        if self._thread.is_alive():
            self._records.put(record)

    def show(self, step: int, samples: list[dict[str, Any]], origins: list[Path]) -> None:
        if self._config.log.samples:
            (self._folder / "wandb").mkdir(exist_ok=True)
            restrict(self._folder / "wandb", origins)
            self.write({"step": step, _SAMPLES: samples})

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._thread.is_alive():
            clean = error is None or issubclass(error, Stopped | Restart | GeneratorExit)
            self._records.put(0 if clean else 1)
            self._thread.join(timeout=1 if error is KeyboardInterrupt else 120 if error is None else 15)

    def _serve(self) -> None:
        try:
            import wandb

            hook = sys.excepthook
            run = self._start(wandb)
            sys.excepthook = hook  # wandb's prints a traceback of its own, even for a refusal
            close_first_at_exit()  # while wandb's service still runs
            # Our step is a field. wandb's own counter cannot go back, as a resume may.
            run.define_metric("*", step_metric="step")
            while isinstance(record := self._records.get(), dict):
                run.log(record | _media(wandb, record[_SAMPLES]) if _SAMPLES in record else record)
            run.finish(exit_code=record)
        except Exception as error:
            log.warning("wandb failed, and the run goes on without it: %s", error)

    def _start(self, wandb: Any) -> Any:
        asked, env = self._config.wandb, os.environ
        name = asked.name or env.get("WANDB_NAME") or self._folder.name
        init = functools.partial(
            wandb.init,
            project=asked.project if asked.project != Wandb().project else env.get("WANDB_PROJECT") or asked.project,
            name=name,
            entity=asked.entity,
            tags=asked.tags or None,
            group=env.get("WANDB_RUN_GROUP") or f"{name}-{self._id}",
            dir=str(self._folder),
            config=settings_of(self._config),
            settings=wandb.Settings(silent=True, reinit="create_new", **_PRIVATE),
        )
        if self._mode == "online":
            try:
                if not _reachable(wandb.setup().settings.base_url):
                    raise ConnectionError("its server cannot be reached")
                run = init(mode="online", id=self._id, resume="allow")
                log.info("wandb: %s", run.url)
                return run
            except (ConnectionError, wandb.Error) as error:
                log.info("wandb: the run is kept offline (%s). `wandb sync` uploads it later.", error)
        # An offline run cannot be resumed, and parts with one id would replace each other when they are uploaded.
        return init(mode="offline", id=f"{self._id}-{secrets.token_hex(3)}")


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
