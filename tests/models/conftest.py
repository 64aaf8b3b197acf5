"""Makes the examples importable, as they are when one of them is run."""

from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    folder = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(folder)
    return folder
