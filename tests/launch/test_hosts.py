"""Several machines over a real ssh, and under a user's own elastic torchrun. Needs root."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from network import NET, Network

from support.ranks import SAMESTEP, lines, train, wait_for
from support.toy import Toy, distance, toy, toy_file

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(400)]

#: With dropout, and a batch that neither two nor three ranks divide.
ELASTIC = "options.dropout=0.2", "batch.size=11", "run.steps=150", "checkpoint.every=5", "optim={name: sgd, lr: 0.1}"
SLOWLY = "options.paused_by=hold"


@pytest.fixture
def network(request):
    with Network(getattr(request, "param", 3)) as network:
        yield network


def start(network, *words, on=None, log="output", **options):
    with open(log, "a") as file:
        return network.start(words, on, stdout=file, stderr=subprocess.STDOUT, **options)


def output():
    return Path("output").read_text()


def step():
    return max((record["step"] for record in lines("run/metrics.jsonl")), default=0)


def wait_for_ranks(count, starts):
    """Until the run's start of this number has taken a few steps, and then check its ranks."""
    wait_for(lambda: Path("run/starts.jsonl").exists() and len(lines("run/starts.jsonl")) >= starts, 150, 0.2)
    begun = lines("run/starts.jsonl")[starts - 1]
    assert begun["hardware"].startswith(f"{count} cpu rank"), output()
    wait_for(lambda: Path("run/metrics.jsonl").exists() and step() > begun["step"] + 6, 60, 0.2)
    return begun["step"]


def assert_as_undisturbed():
    train(toy(*ELASTIC, "run.dir=straight"), 1, Toy)
    found, wanted = (
        [r["train/loss"] for r in lines(f"{run}/metrics.jsonl") if "train/loss" in r] for run in ("run", "straight")
    )
    assert found == pytest.approx(wanted, rel=1e-5)
    assert distance("run", "straight") < 1e-5


def assert_nothing_is_left(network, names):
    wait_for(lambda: not [line for name in names for line in network.processes(name) if "python" in line], 30, 0.2)


def test_it_loses_its_first_host_and_gains_it_again(network):
    Path("hold").touch()
    run = start(
        network, *SAMESTEP, "train", toy_file(*ELASTIC, SLOWLY), "--hosts", "node1,node2,node3", "--nodes", "2:3"
    )
    wait_for_ranks(3, starts=1)
    network.power_off("node1")
    wait_for_ranks(2, starts=2)
    network.boot("node1")
    joined_at = wait_for_ranks(3, starts=3)
    Path("hold").unlink()
    assert run.wait(120) == 0, output()
    assert output().count(f"step {joined_at}/150") == 1  # no step was taken again
    assert_as_undisturbed()
    assert_nothing_is_left(network, network.names)


@pytest.mark.parametrize("network", [4], indirect=True)
def test_a_users_own_torchrun_loses_a_node_and_gains_one(network):
    Path("hold").touch()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3", "--rdzv-id=7"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={NET}.2:29400"]
    quick, command = (
        "--rdzv-conf=last_call_timeout=8,is_host={}",
        ["-m", "samestep", "train", toy_file(*ELASTIC, SLOWLY)],
    )

    def agent(name):
        return start(network, *torchrun, quick.format(int(name == "node2")), *command, on=name)

    agents = {name: agent(name) for name in network.names[:3]}
    wait_for_ranks(3, starts=1)
    network.power_off("node1")  # which has rank 0
    wait_for_ranks(2, starts=2)
    agents["node1"] = agent("node4")
    joined_at = wait_for_ranks(3, starts=3)
    Path("hold").unlink()
    assert [each.wait(120) for each in agents.values()] == [0, 0, 0], output()
    assert output().count(f"step {joined_at}/150") == 1
    assert_as_undisturbed()


def test_a_host_whose_card_keeps_failing_is_left_out(network):
    file = toy_file("options={fault: die, call: 6, always: true, rank: 2}", "checkpoint.every=2")
    run = start(network, *SAMESTEP, "train", file, "--hosts", "node1,node2,node3", "--nodes", "1:3")
    assert run.wait(150) == 0, output()
    assert output().count("Rank 2 died") == output().count("node3 has failed twice") == 1
    assert lines("run/starts.jsonl")[-1]["hardware"].startswith("2 cpu ranks")


def test_a_signal_saves_and_a_dropped_connection_leaves_nothing(network):
    Path("hold").touch()
    command = [*SAMESTEP, "train", toy_file(*ELASTIC, SLOWLY, "batch.uneven=true"), "--hosts", "node1,node2"]
    run = start(network, *command)
    wait_for_ranks(2, starts=1)
    status = network.start([*SAMESTEP, "status", "run", "--json"], "node3", stdout=subprocess.PIPE).communicate()[0]
    assert [(each["state"], each["hosts"]) for each in json.loads(status)] == [("running", ["node1", "node2"])]
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 75
    assert output().count(f"Stopped and saved at step {step()}") == 1

    run = start(network, *command)
    wait_for_ranks(2, starts=2)
    assert network.start([*SAMESTEP, "stop", "run"], "node3").wait(60) == 0
    assert run.wait(30) == 75

    run = start(network, *command)
    wait_for_ranks(2, starts=3)
    network.plug("node2", False)  # so no packet tells it of the end
    run.kill()
    assert_nothing_is_left(network, ["node1", "node2"])


def test_arguments_stay_text_and_a_token_is_on_no_command_line(network):
    words, token = ["$(touch hit)", "a b", "'; touch hit; '", "`touch hit`", "é\n"], "hf_" + "a1" * 17
    Path("my script.py").write_text(
        "import json, os, sys, time\n"
        "json.dump([sys.argv[1:], os.environ['HF_TOKEN']], open(f'seen-{os.environ[\"RANK\"]}', 'w'))\n"
        "while not os.path.exists('go'): time.sleep(0.1)\n"
        "sys.exit(7 * int(os.environ['RANK']))\n"
    )
    run = start(
        network, *SAMESTEP, "train", "my script.py", "--hosts", "node1,node2", "--", *words, env={"HF_TOKEN": token}
    )
    wait_for(lambda: len(list(Path().glob("seen-*"))) == 2, 100)
    everything = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True).stdout
    Path("go").touch()
    assert "samestep.launch.hosts.node" in everything
    assert token not in everything
    assert run.wait(60) == 7
    assert [json.loads(file.read_text()) for file in Path().glob("seen-*")] == [[words, token]] * 2
    assert not [*Path().glob("hit"), *Path.home().glob("hit")]


def test_hosts_that_cannot_work_are_named_before_anything_starts(network):
    def refusal(*hosts):
        Path("output").write_text("")
        assert start(network, *SAMESTEP, "train", toy_file(), "--hosts", ",".join(hosts)).wait(60) == 2
        assert not Path("run/logs/rank-0.log").exists()
        return output()

    network.power_off("node3")
    assert "node3: ssh: connect to host" in refusal("node1", "node3")
    network.boot("node3", then=f"mount -t tmpfs none {Path('run').absolute()}")
    assert "node3: It does not see" in refusal("node1", "node3")

    network.power_off("node3")
    changed = Path(__file__).parents[2] / "launch/init.py"
    Path("init.py").write_text(changed.read_text() + "# another version\n")
    network.boot("node3", then=f"mount --bind {Path('init.py').absolute()} {changed}")
    assert "node3: It has samestep" in refusal("node1", "node3")

    (network.folder / "known").write_text("")
    assert "Host key verification failed" in refusal("node1", "node2")
