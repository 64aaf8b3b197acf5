"""The manual's code runs, and its links lead somewhere.

A page's `python` blocks run as one program, and its `sh` blocks after that, in a folder that has
the examples. A block that starts with a comment naming a file is saved as that file, and one that
follows `<!-- not run: REASON -->` is left out.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiers import thorough

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?^```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
# A page that clears the disk cache or counts compiles gets its own. The others share the run's.
USES_THE_CACHE = re.compile(r"fusion-mlir cache|stats\(")


def blocks(page, language):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for left_out, kind, code in found if kind == language and not left_out]


WITH_CODE = [page for page in PAGES if blocks(page, "python") or blocks(page, "sh")]


def run(command, folder):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@thorough
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    if USES_THE_CACHE.search("".join(blocks(page, "python") + blocks(page, "sh"))):
        monkeypatch.setenv("FUSION_MLIR_CACHE_DIR", str(tmp_path / "cache"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    program = []
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code, encoding="utf-8")
        else:
            program.append(code)
    (tmp_path / "page.py").write_text("\n".join(program), encoding="utf-8")
    run([sys.executable, "page.py"], tmp_path)
    run(["sh", "-ec", "".join(blocks(page, "sh"))], tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
