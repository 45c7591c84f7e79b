import re
import runpy
import sys

from tests.building import EXAMPLES


def test_the_training_example_learns_builds_and_samples(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", "--steps", "25", "--output", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "training/train.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.findall(r"held out (\S+)", printed)[-1]) < 2.9  # letter frequencies alone give 3.1
    assert len(printed.partition("Alice was")[2].split()) > 20
