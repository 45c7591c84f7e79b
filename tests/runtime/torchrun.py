"""Starting torchrun for tests, on loopback or on two machines that are network namespaces."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.building import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ADDRESSES, WIRE = ("192.0.2.1", "192.0.2.2"), "wire"


def environment(interface):
    return os.environ | {"GLOO_SOCKET_IFNAME": interface, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def torchrun(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*TORCHRUN, *launch, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, env=environment("lo"))


def ranks_said(stderr):
    """All but the report that torchrun itself ends with when a rank has failed, which is a traceback."""
    return stderr.rpartition("Traceback (most recent call last):")[0] if "ChildFailedError" in stderr else stderr


def children(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for task in tasks for pid in task.read_text().split()]


class Machine:
    """A network namespace, which lasts as long as the process that holds it."""

    def __init__(self, stack, *unshare):
        self._stack, self._enter = stack, []
        self.holder = self.start(*unshare, "sh", "-c", "echo; exec cat", stdin=subprocess.PIPE)
        if not self.holder.stdout.readline():
            pytest.skip(f"this machine allows no network namespaces: {self.holder.stderr.read()}")
        self._enter = self.entering = ["nsenter", f"--target={self.holder.pid}", "-U", "-n", "--preserve-credentials"]

    def run(self, *command):
        subprocess.run([*self._enter, *map(str, command)], check=True)

    def start(self, *command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*self._enter, *map(str, command)], env=environment(WIRE), **pipes | options)
        self._stack.enter_context(process)
        self._stack.callback(_kill, process)
        return process

    def torchrun(self, node, *arguments):
        return self.start(*TORCHRUN, "--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}", *arguments)


@contextmanager
def two_machines():
    """Their only link is a veth pair, which is made inside them, so the real machine's network is not touched."""
    with ExitStack() as stack:
        first = Machine(stack, "unshare", "--map-root-user", "--net")
        second = Machine(stack, *first.entering, "unshare", "--net")
        first.run("ip", "link", "add", "name", WIRE, "type", "veth", "peer", "name", WIRE, "netns", second.holder.pid)
        for machine, address in zip((first, second), ADDRESSES, strict=True):
            machine.run("ip", "address", "add", f"{address}/24", "dev", WIRE)
            for interface in ("lo", WIRE):
                machine.run("ip", "link", "set", "dev", interface, "up")
        yield first, second


def _kill(process):
    if process.poll() is None:
        for pid in children(process):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.kill()
