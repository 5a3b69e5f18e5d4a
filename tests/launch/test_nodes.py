"""Two nodes in network namespaces of their own, whose names resolve to loopback, as on Debian. Needs root."""

import os
import subprocess
from pathlib import Path

import pytest

from support.ranks import SAMESTEP, train
from support.toy import Toy, distance, toy, toy_file

pytestmark = pytest.mark.slurm

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for examples, and routed only between the two namespaces


@pytest.fixture
def nodes():
    names = [f"samestep-{os.getpid()}-{at}" for at in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [f"-n {name} address add {address}/24 dev wire"]
        commands += [f"-n {name} link set {link} up" for link in ("wire", "lo")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_gloo_finds_the_interface_that_the_other_node_can_reach(nodes):
    file, processes = toy_file(), []
    for rank, namespace in enumerate(nodes):
        own, other = f"127.0.1.1 node{rank}", f"{ADDRESSES[1 - rank]} node{1 - rank}"
        Path(f"hosts{rank}").write_text(f"127.0.0.1 localhost\n{own}\n{other}\n")
        become = f'mount --bind hosts{rank} /etc/hosts; hostname node{rank}; exec "$@"'
        node = ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount", "sh", "-ec", become, "node"]
        env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        env |= {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        env |= {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
        processes.append(subprocess.Popen([*node, *SAMESTEP, "train", file], env=env))
    try:
        assert [process.wait(timeout=90) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    train(toy("run.dir=straight"), 1, Toy)
    assert distance("run", "straight") < 1e-5
