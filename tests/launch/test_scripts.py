"""Users' scripts under the real launcher."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.ranks import SAMESTEP, cli, run_main, torchrun, wait_for
from support.scripts import assert_exported, before_and_after, run_script

BEFORE, AFTER = before_and_after("own-loop.md")
QUIET = "wandb.mode=disabled", "--cpu"


def script(text, name="train.py"):
    Path(name).write_text(text)
    return name


@pytest.mark.long
def test_a_loop_whose_rank_is_killed_is_restarted_and_ends_as_the_original():
    dying = """
    print("rank", loop.rank, "step", step.number, sys.argv[1:])
    if step.number == 14 and loop.rank and not os.path.exists("struck"):
        open("struck", "w").close()
        os.kill(os.getpid(), 9)
"""
    file = script(f"import os, sys\n{AFTER}{dying}")
    result = cli("train", file, "checkpoint.every=4", *QUIET, "--gpus", 2, "--", "--gpus", "a=b")
    assert (result.returncode, result.stderr.count("Rank 1 died")) == (0, 1), result.stderr
    assert "rank 0 step 27 ['--gpus', 'a=b']" in result.stdout
    assert ("Resuming from" in result.stdout, "rank 1 step" in result.stdout) == (True, False)
    assert "rank 1 step 27" in Path("runs/train/logs/script-rank-1.log").read_text()
    assert_exported("runs/mine", run_script(BEFORE)["model"])


@pytest.mark.long
def test_a_plain_torchrun_script_runs_with_its_neighbours_and_its_files_are_closed():
    Path("code").mkdir()
    script("VALUE = 3", "code/data.py")
    text = """
import os, torch, torch.distributed as dist
from data import VALUE
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(VALUE))
left_open = open(f"sum{os.environ['LOCAL_RANK']}", "w")
left_open.write(str(total.item()))
dist.destroy_process_group()
"""
    result = cli("train", script(text, "code/plain.py"), "batch.size=4", "--cpu", "--gpus", 2)
    assert (result.returncode, Path("sum0").read_text(), Path("sum1").read_text()) == (0, "6", "6"), result.stderr
    assert "batch.size=4 had no effect" in result.stdout


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("raise ValueError('a bug')", 1, 'train.py", line 4'),
        pytest.param("print('usage'); sys.exit(3)", 3, "usage", marks=pytest.mark.long),
    ],
)
def test_a_failure_of_one_rank_is_the_commands_and_is_not_retried(ending, status, said):
    text = f"""import os, sys, time
if os.environ["RANK"] == "1":
    time.sleep(1); open("tries", "a").write(".")
    {ending}
"""
    result = cli("train", script(text), "--cpu", "--gpus", 2)
    assert (result.returncode, Path("tries").read_text()) == (status, ".")
    assert said in result.stderr
    assert "runpy" not in result.stderr


HANDLING = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (print("saved by hand"), sys.exit()))
print("at work"); time.sleep(200)
"""


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HANDLING, "saved by hand"),
        pytest.param("import time\nprint('at work'); time.sleep(200)", "stopped by a signal", marks=pytest.mark.long),
        pytest.param(
            AFTER + "    print('at work'); __import__('time').sleep(0.5)", "Stopped and saved", marks=pytest.mark.long
        ),
    ],
    ids=["handling", "not handling", "loop"],
)
def test_a_signal_to_the_launcher_reaches_the_script(text, said):
    with Path("output").open("w") as file:
        process = subprocess.Popen([*SAMESTEP, "train", script(text), *QUIET, "--gpus", "2"], stdout=file, stderr=file)
    try:
        wait_for(lambda: "at work" in Path("output").read_text())
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 75
    finally:
        process.kill()
    assert said in Path("output").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("if loop.rank and step.number == 2: break", 2, "rank 1 has left the loop"),
        ("assert not loop.rank or step.number < 2, 'a bug'", 1, "AssertionError: a bug"),
        ("__import__('time').sleep(200 * loop.rank)", 1, "Rank 1 is stuck in the loop's body"),
        ("pass\nif not loop.rank: torch.distributed.barrier()", 1, "Another rank had ended already"),
    ],
)
def test_ranks_that_part_end_the_command_with_the_cause(body, status, said):
    result = cli("train", script(f"{AFTER}    {body}\n"), "run.hang_timeout=8", "run.restarts=0", *QUIET, "--gpus", 2)
    assert result.returncode == status
    assert said in result.stderr


@pytest.mark.long
def test_debug_and_anyones_torchrun_and_plain_python():
    result = cli("train", script(AFTER + "    breakpoint()\n"), "--debug", input="p step.number * 111\nc\nc\nc\n")
    assert (result.returncode, "111" in result.stdout, "Done at step 3" in result.stdout) == (0, True, True)
    assert not Path("runs").exists()
    loud = {name: value for name, value in os.environ.items() if name != "TORCH_CPP_LOG_LEVEL"}
    result = subprocess.run([*torchrun(2), script(AFTER)], env=loud, check=True, capture_output=True, timeout=200)
    assert b"find_unused_parameters" not in result.stdout + result.stderr
    assert_exported("runs/mine", run_script(BEFORE)["model"])
    other = script(AFTER.replace("batch_size=24", "batch_size=12"))
    result = subprocess.run([sys.executable, other], capture_output=True, text=True, timeout=200)
    assert (result.returncode, "Traceback" in result.stderr, "batch.size: 24 then" in result.stderr) == (2, False, True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["train", "missing.py"], "There is no script"),
        (["train", "train.py", "optim.lr=1"], "optim.lr has no effect on a script"),
        (["train", "train.py", "--epochs", "3"], "own arguments go after --"),
        (["check", "train.py"], "needs a config"),
        (["slurm", "train.py", "--", "--token", "hf_" + "a" * 34], "holds a token"),
    ],
)
def test_mistakes_are_named_before_anything_starts(words, said, capsys):
    script("raise SystemExit(9)")
    assert run_main(*words) == 2
    assert said in capsys.readouterr().err
