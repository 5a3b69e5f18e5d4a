"""Writing and submitting an sbatch script."""

import contextlib
import dataclasses
import hashlib
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from samestep.configs import Config, Refusal
from samestep.configs.load import dump
from samestep.configs.typed import parse_bytes
from samestep.data import hub
from samestep.launch.process import import_quickly, libraries_of
from samestep.launch.script import Script

_OURS = {"nodes", "ntasks", "ntasks-per-node", "signal", "requeue", "no-requeue", "open-mode", "wrap", "array"}
TOO_FEW_NODES = 69  # an exit status, on which the job is requeued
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
{command} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a trap ends a wait early
wait "$step"
status=$?

# Go on after the time limit's warning, a preemption or a lack of nodes. A cancelled job is no longer RUNNING.
id=${{SLURM_ARRAY_JOB_ID:+${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID}}
id=${{id:-$SLURM_JOB_ID}}
job=$(scontrol show job "$id")
if ((status != 0 && ${{SLURM_RESTART_COUNT:-0}} < {most})) &&
    [[ $job == *JobState=RUNNING* && (-n $warned || $status == {too_few} || $job == *PreemptTime=[0-9]*) ]]; then
    scontrol requeue "$id"
elif [[ $job == *JobState=RUNNING* ]]; then
    rm -f "$SAMESTEP_CODE_COPY"
fi
exit "$status"
"""
_SRUN = 'srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \\\n    '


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


def write_job(config: Config, nodes: range, gpus: int, script: Script | None = None) -> Path:
    """Write the sbatch script, and a frozen copy of the config, into the run's folder. Returns the former's path."""
    folder, frozen = config.run.folder.absolute(), dump(config)
    pins = [f"export {hub.PINS_VARIABLE}={shlex.quote(json.dumps(hub.pins))}"] if hub.pins else []
    stem = hashlib.sha256(f"{frozen}{pins}{nodes}x{gpus}{Path.cwd()}{script}".encode()).hexdigest()[:8]
    config_path, path = folder / "slurm" / f"{stem}.yaml", folder / "slurm" / f"{stem}.sbatch"
    # In a range of nodes, samestep starts a step on each, and goes on with those that are left.
    flags = ["--gpus", str(gpus), *(["--nodes", f"{nodes[0]}:{nodes[-1]}"] if nodes[1:] else [])]
    words = script.words(f"device={config.device}", *flags) if script else [str(config_path), *flags]
    command = [sys.executable, "-P", "-m", "samestep", "train", *words]
    header = [_directive(name, value) for name, value in _options(config, folder, nodes, gpus).items()]
    body = _BODY.format(
        logs=shlex.quote(str(folder / "logs")),
        here=shlex.quote(str(Path.cwd())),
        setup="".join(f"{line}\n" for line in [*pins, *config.slurm.setup]),
        command=("" if nodes[1:] else _SRUN) + shlex.join(command),
        most=_MOST_REQUEUES,
        too_few=TOO_FEW_NODES,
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


def write_array(config: Config, folder: Path, nodes: range, gpus: int, jobs: list[Path], at_once: int | None) -> Path:
    """An array whose tasks each become one of the `jobs` that `write_job` has written, with that job's own log."""
    options = _options(config, folder, nodes, gpus) | {"array": f"0-{len(jobs) - 1}" + f"%{at_once}" * bool(at_once)}
    header = filter(None, (_directive(name, value) for name, value in options.items()))
    paths = ((shlex.quote(str(job)), shlex.quote(str(job.parents[1] / "logs"))) for job in jobs)
    cases = [f'    {at}) exec bash {job} >>{logs}/"slurm-$id.log" 2>&1 ;;' for at, (job, logs) in enumerate(paths)]
    lines = ["#!/bin/bash", *header, "id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID", 'case "$SLURM_ARRAY_TASK_ID" in']
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    (path := folder / "logs" / "sweep.sbatch").write_text("\n".join([*lines, *cases, "esac", ""]), encoding="utf-8")
    return path


def submit(script: Path) -> str:
    """The job's id."""
    if not shutil.which("sbatch"):
        raise Refusal(f"There is no sbatch here. On a login node, run: sbatch {shlex.quote(str(script))}")
    result = subprocess.run(["sbatch", "--parsable", str(script)], capture_output=True, text=True)
    if result.returncode:
        raise Refusal(f"sbatch rejected {script}. Check the config's slurm section.\n{result.stderr.strip()}")
    return result.stdout.split()[-1].partition(";")[0]


def checked(config: Config, nodes: range, gpus: int) -> Config:
    """The config with the memory that it needs, once it is checked for the fewest nodes and has its files."""
    import_quickly("samestep.launch.check", *libraries_of(config))
    from samestep.launch.check import check, download

    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the sbatch script
        facts = check(config, gpus, nodes[0], elsewhere=True, elastic=len(nodes) > 1)
        if not facts["fits"] and not facts["close_call"]:
            raise Refusal(facts["problem"])
        download(config)
    return with_memory(config, facts["host_bytes"])


def job_states(jobs: Collection[str]) -> dict[str, str] | None:
    """The state, such as PENDING, of those that are still in the queue. None if SLURM cannot be asked."""
    if not jobs or not shutil.which("squeue"):
        return None
    command = ["squeue", "--noheader", "--array", "--format=%i %T", f"--jobs={','.join(sorted(jobs))}"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=5)
    except subprocess.TimeoutExpired:
        return None
    if result.returncode and "Invalid job id" not in result.stderr:
        return None
    return {line.split()[0]: line.split()[-1] for line in result.stdout.splitlines() if line.strip()}


def _options(config: Config, folder: Path, nodes: range, gpus: int) -> dict[str, Any]:
    slurm, on_gpus = config.slurm, config.device != "cpu"
    extra = {str(name).lstrip("-").replace("_", "-"): value for name, value in slurm.options.items()}
    for name in sorted(extra.keys() & _OURS):
        raise Refusal(f"slurm.options.{name} would clash with how the script starts and requeues the job. Remove it.")
    asks_itself = extra.keys() & {"gres", "gpus"}
    return (
        {
            "job-name": folder.name,
            "partition": slurm.partition,
            "account": slurm.account,
            "time": slurm.time,
            "nodes": f"{nodes[0]}-{nodes[-1]}" if nodes[1:] else nodes[0],
            "no-kill": bool(nodes[1:]),  # or the job would end with the first node that fails
            "ntasks-per-node": None if nodes[1:] else 1,  # with it, SLURM gives only the fewest nodes of a range
            "gpus-per-node": ":".join(filter(None, [slurm.gpu_type, str(gpus)]))
            if on_gpus and not asks_itself
            else None,
            "cpus-per-task": slurm.cpus or gpus * (4 if on_gpus else 1),
            "mem": slurm.memory and re.sub(r"(?i) *([KMGT])i?B$", r"\1", slurm.memory),
            "output": str(folder / "logs").replace("%", "%%") + "/slurm-%j.log",
            "open-mode": "append",
            "requeue": True,
            "signal": f"B:USR1@{slurm.warn_seconds}",
        }
        | extra
    )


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
