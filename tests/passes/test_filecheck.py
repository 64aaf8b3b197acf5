"""Runs the RUN lines of each file in passes/, with `fusion-mlir` called in this process."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fusion_mlir.cli.main import main
from fusion_mlir.passes.pipeline import PASSES

FOLDER = Path(__file__).parents[2] / "passes"
RUNS = [
    pytest.param(path, line, id=path.stem)
    for path in sorted(FOLDER.glob("*.mlir"))
    for line in re.findall(r"^// RUN: (.*)", path.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize(("path", "line"), RUNS)
def test_run_line(path, line, capsys):
    (tool, *flags), (checker, *checks) = (
        [word.replace("%s", str(path)) for word in shlex.split(part)] for part in line.split("|")
    )
    assert (tool, checker) == ("fusion-mlir", "filecheck")
    status = main(flags)
    printed = capsys.readouterr()
    assert status == 0, printed.err
    command = [sys.executable, "-m", "filecheck", *checks]
    done = subprocess.run(command, input=printed.out, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_pass_has_cases():
    tested = {name for run in RUNS for name in re.findall(r"--pass[ =](\S+)", run.values[1])}
    assert tested == set(PASSES)
