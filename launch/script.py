"""A user's script in place of a config. It runs as `python SCRIPT` would, with or without a Loop in it."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from samestep import own_code
from samestep.configs import Config, Refusal
from samestep.configs.script import load_script
from samestep.configs.secrets import refuse_secrets
from samestep.trainer.logs.terminal import say

#: How the command line's key=value words reach a Loop, as a JSON list.
OVERRIDES = "SAMESTEP_OVERRIDES"

_FOR_ANY_SCRIPT = ("device=", "run.dir=", "run.restarts=", "slurm")


@dataclass(frozen=True)
class Script:
    path: Path
    overrides: list[str]
    arguments: list[str]

    def config(self) -> Config:
        """The script's config, as far as a launcher can know it."""
        if not self.path.is_file():
            raise Refusal(f"There is no script {self.path}. Paths are relative to {Path.cwd()}.")
        return load_script(self.path, {}, self.overrides)

    def words(self, *flags: str) -> list[str]:
        """The arguments of `samestep train` that start it, for a file that is kept or for other machines."""
        refuse_secrets({"An argument of the script": self.arguments})
        return [str(self.path), *self.overrides, *flags, "--", *self.arguments]

    def run(self) -> None:
        os.environ[OVERRIDES] = json.dumps(self.overrides)
        if self.config().device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        sys.argv = [str(self.path), *self.arguments]
        sys.path.insert(0, str(self.path.resolve().parent))
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = str(self.path.absolute())
        exec(compile(own_code.content_of(self.path), main.__file__, "exec", dont_inherit=True), vars(main))

    def warn_of_unused_overrides(self) -> None:
        unused = [override for override in self.overrides if not override.startswith(_FOR_ANY_SCRIPT)]
        if unused and "samestep.launch.own_loop" not in sys.modules:
            say(f"Warning: {self.path} made no Loop, so {' '.join(unused)} had no effect.", sys.stderr)


def pass_on_stop(requested: Callable[[], bool], end: Callable[[], None]) -> None:
    """Once a stop is `requested`, a Loop or a script that handles TERM gets that signal. Otherwise, call `end`."""

    def watch() -> None:
        while not requested():
            time.sleep(0.1)
        if callable(signal.getsignal(signal.SIGTERM)):
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            end()

    threading.Thread(target=watch, daemon=True).start()
