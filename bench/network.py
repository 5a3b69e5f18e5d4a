"""Machines in network namespaces of their own, each with a real sshd. Needs root."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

NET = "192.0.2"  # reserved for examples, and routed only among these namespaces


def wait_for(condition: Callable[[], Any], seconds: float, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)


def ip(*commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


class Network(contextlib.ExitStack):
    """Nodes called node1, node2 and so on, and a `front` from which a user's ssh reaches them."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.names, self._machines = [f"node{at}" for at in range(1, count + 1)], dict[str, Any]()

    def __enter__(self) -> Self:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="samestep-network-")))
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._wire()
            self._configure()
            for name in self.names:
                self.boot(name)
            undo.pop_all()
        return self

    def _space(self, name: str) -> str:
        return f"samestep-{os.getpid()}-{name}"

    def _wire(self) -> None:
        front = self._space("front")
        for name in "front", *self.names:
            ip(f"netns add {self._space(name)}", f"-n {self._space(name)} link set lo up")
            self.callback(ip, f"netns delete {self._space(name)}")
        ip(f"-n {front} link add hub type bridge", f"-n {front} address add {NET}.100/24 dev hub")
        ip(f"-n {front} link set hub up")
        for at, name in enumerate(self.names, 1):
            own = self._space(name)
            ip(f"link add wire netns {own} type veth peer name {name} netns {front}")
            ip(f"-n {own} address add {NET}.{at}/24 dev wire", f"-n {own} link set wire up")
            ip(f"-n {front} link set {name} master hub up")
            self.callback(self.power_off, name)

    def _configure(self) -> None:
        folder = self.folder
        for key in "host", "user":
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        Path("/run/sshd").mkdir(exist_ok=True)
        (folder / "sshd").write_text(
            f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPidFile none\nUseDNS no\n"
        )
        (folder / "known").write_text(f"{NET}.* {(folder / 'host.pub').read_text()}")
        aliases = "".join(f"Host {name}\nHostName {NET}.{at}\n" for at, name in enumerate(self.names, 1))
        (folder / "config").write_text(f"IdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n{aliases}")
        (folder / "bin").mkdir()
        (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
        (folder / "bin/ssh").chmod(0o755)
        for name in self.names:  # a node's own name resolves to loopback, as on Debian
            lines = [f"{'127.0.1.1' if it == name else f'{NET}.{at}'} {it}" for at, it in enumerate(self.names, 1)]
            mapped = [f"::ffff:{NET}.{at} mapped{at}" for at in range(1, len(self.names) + 1)]  # for reverse look-ups
            (folder / f"{name}.hosts").write_text("\n".join(["127.0.0.1 localhost", *lines, *mapped, ""]))

    def boot(self, name: str, then: str = "true") -> None:
        """`then` is a shell command that sets the machine apart."""
        script = f"mount --bind {self.folder}/{name}.hosts /etc/hosts; hostname {name}; {then}; "
        script += f"/usr/sbin/sshd -D -f {self.folder}/sshd & wait"  # the shell is its init
        own = ["unshare", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._machines[name] = subprocess.Popen(["ip", "netns", "exec", self._space(name), *own, "sh", "-c", script])
        listening = ["ip", "netns", "exec", self._space(name), "ss", "-Hltn", "sport = 22"]
        wait_for(lambda: subprocess.run(listening, capture_output=True).stdout, 20)

    def power_off(self, name: str) -> None:
        if machine := self._machines.pop(name, None):
            processes = psutil.Process(machine.pid).children(recursive=True)
            machine.kill()
            machine.wait()
            psutil.wait_procs(processes, timeout=3)

    def plug(self, name: str, is_plugged: bool) -> None:
        ip(f"-n {self._space('front')} link set {name} {'up' if is_plugged else 'down'}")

    def processes(self, name: str) -> list[str]:
        """The command lines of all that run on a node."""
        found = []
        for process in psutil.Process(self._machines[name].pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found.append(shlex.join(process.cmdline()))
        return [line for line in found if line]

    def start(self, command: Sequence[Any], on: str | None = None, **options: Any) -> "subprocess.Popen[Any]":
        """Start a command on the front, or `on` a node."""
        env = os.environ | {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"} | options.pop("env", {})
        env.pop("GLOO_SOCKET_IFNAME", None)
        there = ["ip", "netns", "exec", self._space("front")]
        if on:
            init = psutil.Process(self._machines[on].pid).children()[0].pid
            there = ["nsenter", f"--target={init}", "--net", "--uts", "--pid", "--mount", f"--wdns={os.getcwd()}"]
        process = subprocess.Popen([*there, *map(str, command)], env=env, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process
