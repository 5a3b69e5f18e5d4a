"""What runs on each host. Its orders come on stdin, so no secret is on a command line, and no shell reads users' text.

It gets the job, and answers how it finds its machine. Once told its place, it starts its ranks, and reports how they
ended. Both sides send a sign of life every second. Without those, this process ends, and takes its ranks with it.
"""

import contextlib
import hashlib
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, TextIO

import psutil

import samestep
from samestep.launch import local

MARK = "samestep-node: "  # before each answer, on stderr. ssh and the shell's start-up files write there too
BEAT, SILENCE = 1, 15  # seconds between signs of life, and without one until the other side has gone


def installed() -> str:
    """What has to be the same on all hosts."""
    root, digest = Path(samestep.__file__).parent, hashlib.sha256()
    for folder, folders, files in os.walk(root, followlinks=True):
        folders.sort()
        for name in sorted(name for name in files if name.endswith(".py")):
            digest.update(Path(folder, name).read_bytes())
    return f"samestep {digest.hexdigest()[:8]} with torch {version('torch').partition('+')[0]}"


def main() -> None:
    orders, signals = queue.SimpleQueue[dict[str, Any]](), local.stop_signals()
    stream = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a script that reads its stdin must not take the orders
    heard = [time.monotonic()]
    threading.Thread(target=_listen, args=[stream, orders, signals, heard], daemon=True).start()
    threading.Thread(target=_beat, args=[heard], daemon=True).start()
    job = orders.get()
    os.environ.update(job["env"])
    with socket.create_server(("", 0)) as held:  # until torchrun takes that port
        sees = os.path.isdir(job["folder"]) and _appears(Path(job["token"]))
        _answer(ready={"installed": installed(), "sees": sees, "address": _address(), "port": held.getsockname()[1]})
        flags = orders.get()["flags"]
    os.chdir(job["folder"])
    outcome = local.run_workers(
        job["words"], job["gpus"], flags, "supervised", Path(job["run"]), job["is_script"], signals, {}
    )
    _answer(outcome=asdict(outcome))
    os._exit(0)  # a thread is still reading stdin


def _appears(file: Path) -> bool:
    """A network file system may lag. Listing the folder makes it look again."""
    for _ in range(10):
        with contextlib.suppress(OSError):
            if file.name in os.listdir(file.parent):
                return True
        time.sleep(0.3)
    return False


def _address() -> str | None:
    """The one at which ssh has reached this machine. Other hosts need not know its name or its alias."""
    address = "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3])
    if "SLURM_STEP_ID" in os.environ or not address:
        return None
    return socket.gethostname() if address.startswith("127.") or address == "::1" else address


def _listen(
    stream: TextIO, orders: "queue.SimpleQueue[dict[str, Any]]", signals: list[int], heard: list[float]
) -> None:
    for line in stream:
        heard[0] = time.monotonic()
        if (order := json.loads(line)).get("stop"):
            signals.append(signal.SIGTERM)
        elif order:
            orders.put(order)
    _end()


def _beat(heard: list[float]) -> None:
    while time.monotonic() - heard[0] < SILENCE:
        _answer()
        time.sleep(BEAT)
    _end()


def _answer(**content: Any) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(f"\n{MARK}{json.dumps(content)}\n")
        sys.stderr.flush()


def _end() -> NoReturn:
    local.kill(psutil.Process().children(recursive=True))
    os._exit(1)


if __name__ == "__main__":
    main()
