"""The script of action.yml, run as a GitHub runner runs it."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.building import ROOT, tiny

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def run_action(folder, program, **given):
    """The exit status, the log and the job's summary. `program` is the Python that stands for the installed archc."""
    (installed := folder / "archc-venv/bin/archc").parent.mkdir(parents=True, exist_ok=True)
    installed.write_text(f"#!{sys.executable}\n{program}\n")
    installed.chmod(0o755)
    inputs = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()} | given
    step, summary = ACTION["runs"]["steps"][-1], folder / "summary.md"
    summary.write_text("")
    env = {name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1]] for name, value in step["env"].items()}
    env |= {"RUNNER_TEMP": str(folder), "GITHUB_STEP_SUMMARY": str(summary), "TMPDIR": str(folder)}
    shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    done = subprocess.run(shell, env=os.environ | env, cwd=folder, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr, summary.read_text()


@pytest.mark.sweep
def test_a_failure_fails_the_step_and_is_on_the_jobs_page(tmp_path):
    before, after = tiny(tmp_path, "before"), tiny(tmp_path, "after", set=["local.window=9"])
    archc = "from archc.cli import main; main()"
    status, log, summary = run_action(tmp_path, archc, path=str(after), against=str(before), quick="true")
    assert status == 1, log
    assert summary.startswith("### archc: FAILED\n\n    FAILED: ") and "first: layer 0, position 8" in summary
    assert "<failure" in (tmp_path / "archc-reports/verify.xml").read_text()


def test_inputs_and_output_stay_text(tmp_path):
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])
    odd = '--a b"; touch made $(touch made) *\n::error::x\r# heading'
    status, log, summary = run_action(tmp_path, "import sys; print(*sys.argv[1:], sep='|')", path=odd, source=odd)
    assert status == 0 and not (tmp_path / "made").exists()
    assert f"|--source={odd}|--|{odd}".replace("\r", "\n") in log
    assert log.startswith("::stop-commands::") and log.split()[-1] == f"::{log.split()[0].split('::')[-1]}::"
    assert all(line.startswith("    ") for line in summary.splitlines()[1:] if line)


@pytest.mark.parametrize(
    ("status", "verdict", "shown"),
    [(1, "FAILED", "summary"), (2, "not verified", "error"), (3, "not verified", "error")],
)
def test_the_step_fails_with_archcs_status_and_says_why(status, verdict, shown, tmp_path):
    program = f"import sys; print('summary'); print('error', file=sys.stderr); sys.exit({status})"
    found = run_action(tmp_path, program, path="model.plan")
    assert (found[0], found[2]) == (status, f"### archc: {verdict}\n\n    {shown}\n\n")
    assert run_action(tmp_path, "", path="model.onnx", quick="yes")[0] == 2
