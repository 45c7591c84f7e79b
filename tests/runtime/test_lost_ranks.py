"""Ranks that die, stop, lose their link, or are merely slow."""

import json
import os
import shutil
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from threading import Timer

import pytest
import torch.distributed as dist

from archc.errors import ArchcError, UnavailableError
from archc.runtime.distributed import groups
from tests.building import tiny
from tests.runtime.torchrun import children, ranks_said, torchrun, two_machines

# Rank 1 does something in place of its third step. The pulse is quickened, so that 20 missed ones take 4 seconds.
TROUBLED = """
import ctypes, os, signal, sys, threading, archc.cli
from archc.runtime.distributed import watch
from archc.runtime.runners.onnxruntime import OrtRunner
watch.INTERVAL, usual, steps = 0.2, OrtRunner.step, []
def step(*call):
    steps.append(call)
    if os.environ["RANK"] == "1" and len(steps) == 3:
        exec(sys.argv[2])
    return usual(*call)
OrtRunner.step = step
archc.cli.main(["run", sys.argv[1], "--ids", "1,2", "--max-tokens", "6", "--no-speculation", "--threads", "1"])
"""
# As on GPUs, a rank that has found its files waits for the others before it returns from opening them.
CONNECTING = """
import sys, threading, archc
from archc.runtime import loading
loading._open_graph = lambda *_, **__: threading.Event().wait()
try:
    archc.load(sys.argv[1])
except archc.ArchcError:
    threading.Event().wait()
"""
# Prints a line once the streams have begun, and then how each request ended.
CLIENTS = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
def send(stream):
    body = {"prompt": [5, 6, 7], "max_tokens": int(sys.argv[1]), "stream": stream, "ignore_eos": True, "temperature": 0}
    (connection := HTTPConnection("127.0.0.1", 8000, timeout=90)).request("POST", "/v1/completions", json.dumps(body))
    return connection
def outcome(response):
    events = [line.removeprefix(b"data: ") for line in response.read().splitlines() if line and b"[DONE]" not in line]
    return json.loads(events[-1])
streams = [send(True).getresponse() for _ in range(2)]
others = [send(False) for _ in range(4)]
print(flush=True)
with ThreadPoolExecutor(6) as pool:
    ends = [pool.submit(outcome, stream) for stream in streams]
    ends += [pool.submit(lambda other: outcome(other.getresponse()), other) for other in others]
print(json.dumps([end.result() for end in ends]))
"""
SPLITS = {"stage 1 (rank 1)": {"stages": 2}, "rank 1": {"tensor_parallel": 2}}


def troubled(folder, name, trouble):
    (folder / "troubled.py").write_text(TROUBLED)
    return torchrun(2, folder / "troubled.py", tiny(folder, **SPLITS[name]), trouble)


@pytest.mark.parametrize(
    ("name", "trouble", "message"),
    [
        # With the status 0, torchrun does not end the other rank for us.
        ("stage 1 (rank 1)", "os._exit(0)", "lost {}: its process has ended"),
        pytest.param("rank 1", "os.kill(os.getpid(), 9)", "lost {}: its process has ended", marks=pytest.mark.sweep),
        pytest.param(
            "rank 1", "os.kill(os.getpid(), signal.SIGSTOP)", "lost {}: it has been silent", marks=pytest.mark.sweep
        ),
        pytest.param("rank 1", "1 / 0", "{} failed: ZeroDivisionError", marks=pytest.mark.sweep),
    ],
)
def test_a_rank_that_is_lost_ends_the_job(tmp_path, name, trouble, message):
    job = troubled(tmp_path, name, trouble)
    assert job.returncode != 0 and f"error: {message.format(name)}" in job.stderr
    assert "Traceback" not in ranks_said(job.stderr)


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPLITS)
def test_a_rank_that_is_slow_and_holds_the_interpreter_is_waited_for(tmp_path, name):
    job = troubled(tmp_path, name, "ctypes.PyDLL(None).sleep(35)")  # also longer than any timeout of a connection
    assert job.returncode == 0, job.stderr
    assert len(job.stdout.split()) == 6


@pytest.mark.sweep
def test_an_error_in_a_later_stage_is_raised_on_the_first_rank(tmp_path):
    job = troubled(tmp_path, "stage 1 (rank 1)", "raise archc.UnavailableError('no room')")
    assert ranks_said(job.stderr).count("error: ") == 1 and "error: on stage 1 (rank 1), no room" in job.stderr


@pytest.mark.sweep
def test_a_server_that_is_told_to_stop_finishes_its_answers(tmp_path):
    serve = "-m", "archc", "serve", tiny(tmp_path, stages=2), "--no-speculation"
    with two_machines() as (first, second):
        jobs = [first.torchrun(0, *serve), second.torchrun(1, *serve)]
        assert any(line.startswith("serving") for line in jobs[0].stderr)
        clients = first.start(sys.executable, "-c", CLIENTS, 200)
        clients.stdout.readline()
        jobs[1].terminate()
        assert all(answer["choices"] for answer in json.loads(clients.stdout.readline()))
        jobs[0].terminate()
        assert not any("error: " in job.communicate(timeout=20)[1] for job in jobs)


@pytest.mark.sweep
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_cannot_open_its_part_ends_the_job_while_the_others_wait_for_it(tmp_path, rank):
    shutil.rmtree((bundle := tiny(tmp_path, tensor_parallel=2)) / f"rank-{rank}")
    (tmp_path / "connecting.py").write_text(CONNECTING)
    job = torchrun(2, tmp_path / "connecting.py", bundle)
    assert job.returncode != 0 and f"error: rank {rank} failed: the bundle {bundle} is damaged" in job.stderr


@pytest.fixture
def gather(monkeypatch):
    """Rank 0 of two waits for rank 1, which sets these keys after so many seconds."""

    def gather(machines, **keys):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(2 // machines))
        monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 0, 2)]))
        own = groups.Groups()
        for key, seconds in keys.items():
            Timer(seconds, own._store.set, (f"{key}/1", "")).start()
        own.gather(groups.Grid(stages=1, lanes=2))

    monkeypatch.setattr(groups, "REMOTE_ARRIVAL", 1)
    return gather


def test_a_rank_on_another_machine_that_never_starts_is_named(gather, monkeypatch):
    with pytest.raises(UnavailableError, match=r"gave up on rank 1 after 1 seconds.* set ARCHC_ARRIVAL_SECONDS"):
        gather(machines=2)
    monkeypatch.setenv("ARCHC_ARRIVAL_SECONDS", "soon")
    with pytest.raises(ArchcError, match="ARCHC_ARRIVAL_SECONDS must be a whole number"):
        gather(machines=2)


def test_a_slow_rank_is_waited_for_on_the_first_machine_or_on_request(gather, monkeypatch):
    gather(machines=1, arrived=1.2, stayed=1.2)
    monkeypatch.setenv("ARCHC_ARRIVAL_SECONDS", "600")
    gather(machines=2, arrived=1.2, stayed=1.2)


def test_a_rank_that_dies_while_it_waits_for_the_others_is_named(gather, monkeypatch):
    monkeypatch.setattr(groups, "CONNECTING", timedelta(seconds=0.1))
    with pytest.raises(UnavailableError, match=r"gave up on rank 1 .* it has ended or been cut off"):
        gather(machines=1, arrived=0)


@pytest.mark.sweep
def test_a_rank_on_another_machine_that_dies_before_it_loads_ends_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("ARCHC_ARRIVAL_SECONDS", "2")
    with two_machines() as (first, second):
        job = first.torchrun(0, "-m", "archc", "run", tiny(tmp_path, stages=2), "--ids=1")
        second.torchrun(1, "--no-python", "false")
        assert "error: gave up on stage 1 (rank 1) after 2 seconds" in job.communicate(timeout=200)[1]


@pytest.mark.sweep
def test_a_rank_that_cannot_open_the_bundle_is_not_waited_for(tmp_path):
    with two_machines() as machines:
        paths = tiny(tmp_path, stages=2), tmp_path / "absent"
        jobs = [machines[node].torchrun(node, "-m", "archc", "run", paths[node], "--ids=1") for node in (0, 1)]
        assert f"error: rank 1 failed: {paths[1]} is not a bundle" in jobs[0].communicate(timeout=200)[1]


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("fault", ["killed", "cut"])
def test_every_client_of_a_server_on_two_machines_gets_an_answer_or_an_error(tmp_path, name, fault):
    bundle = tiny(tmp_path, max_context=2**16, **SPLITS[name])
    serve = "-m", "archc", "serve", bundle, "--parallel=4", "--threads=1", "--no-speculation"
    with two_machines() as (first, second):
        jobs = [first.torchrun(0, *serve), second.torchrun(1, *serve)]
        assert any(line.startswith("serving") for line in jobs[0].stderr)
        ranks = [pid for job in jobs for pid in children(job)]
        answers = json.loads(first.start(sys.executable, "-c", CLIENTS, 8).communicate(timeout=120)[0])
        assert [answer["choices"][0]["finish_reason"] for answer in answers] == ["length"] * 6

        before = sum(map(cpu_seconds, ranks))
        time.sleep(5)
        assert sum(map(cpu_seconds, ranks)) - before < 0.5, "an idle server should sleep"

        clients = first.start(sys.executable, "-c", CLIENTS, 60000)
        clients.stdout.readline()
        time.sleep(1)  # for the server to read the last requests
        start = time.monotonic()
        os.kill(ranks[1], signal.SIGKILL) if fault == "killed" else second.run("ip", "link", "set", "wire", "down")
        errors = json.loads(clients.stdout.readline())
        assert [f"lost {name}:" in error["error"]["message"] for error in errors] == [True] * 6
        while any(Path(f"/proc/{pid}").exists() for pid in ranks):
            assert time.monotonic() < start + 60
            time.sleep(0.2)
        said = [ranks_said(job.communicate(timeout=start + 60 - time.monotonic())[1]) for job in jobs]
        assert all(job.returncode for job in jobs)
        assert said[0].count(f"error: lost {name}:") == 1 and "Traceback" not in "".join(said)
        assert fault == "killed" or "rank 0" in said[1]


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
