"""Writing and submitting an sbatch script."""

import dataclasses
import hashlib
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from samestep.configs import Config, Refusal
from samestep.configs.load import dump
from samestep.configs.typed import parse_bytes
from samestep.data import hub
from samestep.launch.script import Script

_OURS = {"nodes", "ntasks", "ntasks-per-node", "signal", "requeue", "no-requeue", "open-mode", "wrap", "array"}
_MOST_REQUEUES = 100
_MEMORY_MARGIN = 1.2

_BODY = """
# A warning or a TERM becomes a file. The ranks see it, save at the same step, and exit.
cd {logs} || exit 1
export SAMESTEP_STOP_FILE="$PWD/.stop-$SLURM_JOB_ID-${{SLURM_RESTART_COUNT:-0}}"
export SAMESTEP_CODE_COPY="$PWD/.code-$SLURM_JOB_ID.json"  # a requeued job runs the code that it began with
warned=
trap 'warned=yes; touch "$SAMESTEP_STOP_FILE"' USR1
trap 'touch "$SAMESTEP_STOP_FILE"' TERM

cd {here} || exit 1
{setup}
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \\
    {command} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a trap ends a wait early
wait "$step"
status=$?

# Go on after the time limit's warning or a preemption. A cancelled job is no longer RUNNING.
job=$(scontrol show job "$SLURM_JOB_ID")
if ((status != 0 && ${{SLURM_RESTART_COUNT:-0}} < {most})) &&
    [[ $job == *JobState=RUNNING* && (-n $warned || $job == *PreemptTime=[0-9]*) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
elif [[ $job == *JobState=RUNNING* ]]; then
    rm -f "$SAMESTEP_CODE_COPY"
fi
exit "$status"
"""


def for_cluster(config: Config) -> Config:
    """A login node has no GPU, but the job will ask for some, and must not do without."""
    return dataclasses.replace(config, device="cuda") if config.device == "auto" else config


def stated_memory(config: Config) -> int | None:
    """The bytes per node that `slurm.memory` asks for. For SLURM a bare number is megabytes, and 0 is all there is."""
    text = (config.slurm.memory or "0").strip()
    return parse_bytes(f"{text}M" if text.isdigit() else re.sub(r"(?i)i?B$", "", text)) or None


def with_memory(config: Config, needed: float) -> Config:
    """Many clusters give a job that asks for no memory only a gigabyte or two for each CPU."""
    if config.slurm.memory or any(str(name).lstrip("-").startswith("mem") for name in config.slurm.options):
        return config
    memory = f"{math.ceil(_MEMORY_MARGIN * needed / 2**30)}G"
    return dataclasses.replace(config, slurm=dataclasses.replace(config.slurm, memory=memory))


def write_job(config: Config, nodes: int, gpus: int, script: Script | None = None) -> Path:
    """Write the sbatch script, and a frozen copy of the config, into the run's folder. Returns the former's path."""
    folder, frozen = config.run.folder.absolute(), dump(config)
    pins = [f"export {hub.PINS_VARIABLE}={shlex.quote(json.dumps(hub.pins))}"] if hub.pins else []
    stem = hashlib.sha256(f"{frozen}{pins}{nodes}x{gpus}{Path.cwd()}{script}".encode()).hexdigest()[:8]
    config_path, path = folder / "slurm" / f"{stem}.yaml", folder / "slurm" / f"{stem}.sbatch"
    words = [str(config_path), "--gpus", str(gpus)]
    if script:
        words = script.words(f"device={config.device}", "--gpus", str(gpus))
    command = [sys.executable, "-P", "-m", "samestep", "train", *words]
    header = [_directive(name, value) for name, value in _options(config, folder, nodes, gpus).items()]
    body = _BODY.format(
        logs=shlex.quote(str(folder / "logs")),
        here=shlex.quote(str(Path.cwd())),
        setup="".join(f"{line}\n" for line in [*pins, *config.slurm.setup]),
        command=shlex.join(command),
        most=_MOST_REQUEUES,
    )
    try:
        for needed in (path.parent, folder / "logs"):
            needed.mkdir(parents=True, exist_ok=True)
        if not script:
            config_path.write_text(frozen, encoding="utf-8")
        path.write_text("\n".join(["#!/bin/bash", *filter(None, header), body]), encoding="utf-8")
    except OSError as error:
        raise Refusal(f"run.dir is {folder}, which cannot be written: {error}. Set another run.dir.") from None
    return path


def submit(script: Path) -> str:
    """sbatch's answer."""
    if not shutil.which("sbatch"):
        raise Refusal(f"There is no sbatch here. On a login node, run: sbatch {shlex.quote(str(script))}")
    result = subprocess.run(["sbatch", str(script)], capture_output=True, text=True)
    if result.returncode:
        raise Refusal(f"sbatch rejected {script}. Check the config's slurm section.\n{result.stderr.strip()}")
    return result.stdout.strip()


def _options(config: Config, folder: Path, nodes: int, gpus: int) -> dict[str, Any]:
    slurm, on_gpus = config.slurm, config.device != "cpu"
    extra = {str(name).lstrip("-").replace("_", "-"): value for name, value in slurm.options.items()}
    for name in sorted(extra.keys() & _OURS):
        raise Refusal(f"slurm.options.{name} would clash with how the script starts and requeues the job. Remove it.")
    asks_itself = extra.keys() & {"gres", "gpus"}
    return {
        "job-name": folder.name,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "nodes": nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": ":".join(filter(None, [slurm.gpu_type, str(gpus)])) if on_gpus and not asks_itself else None,
        "cpus-per-task": slurm.cpus or gpus * (4 if on_gpus else 1),
        "mem": slurm.memory and re.sub(r"(?i) *([KMGT])i?B$", r"\1", slurm.memory),
        "output": str(folder / "logs").replace("%", "%%") + "/slurm-%j.log",
        "open-mode": "append",
        "requeue": True,
        "signal": f"B:USR1@{slurm.warn_seconds}",
    } | extra


def _directive(name: str, value: Any) -> str | None:
    """True stands for a flag without a value, and false or null for none at all."""
    text = str(value)
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or not text.isprintable():
        raise Refusal(f"The sbatch option {name!r} with the value {text!r} is not a name and one line of text.")
    if value is None or isinstance(value, bool):
        return f"#SBATCH --{name}" if value else None
    if not re.fullmatch(r"[\w@%+=:,./-]+", text):
        text = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"#SBATCH --{name}={text}"
