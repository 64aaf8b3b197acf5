"""Test vectors from Burn's backend tests, where a copy lies beside the checkout."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import fusion_mlir as fm
from tests.ops.running import MODES, run_together
from tests.reference import evaluate

FILES = sorted((Path(__file__).parents[3] / "shared" / "burn").glob("cases*.json"))
PARTS = 8  # The vectors are compiled in this many interleaved parts.

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not FILES, reason="Burn's test vectors are not beside the checkout"),
]


def arrays(tensors):
    def array(data, dtype, shape):
        return np.array([float(x) if isinstance(x, str) else x for x in data], dtype).reshape(shape)

    return {f"t{number}": array(**tensor) for number, tensor in tensors.items()}


@functools.cache
def vectors():
    """The cases of each job. Versions whose recordings load as equal graphs share one."""
    jobs = {}
    for path in FILES:
        for case in json.loads(path.read_text()):
            key = fm.load_graph(case["graph"]), json.dumps(case["inputs"], sort_keys=True)
            jobs.setdefault(key, []).append({**case, "name": f"{path.name}: {case['name']}"})
    return [((graph, arrays(cases[0]["inputs"])), cases) for (graph, _), cases in jobs.items()]


def check(cases, outputs):
    for case in cases:
        for name, want in arrays(case["expected"]).items():
            np.testing.assert_allclose(
                outputs[name], want, case["rtol"], case["atol"], err_msg=case["name"], strict=True
            )


def test_interpreted():
    for job, cases in vectors():
        check(cases, evaluate(*job))


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("mode", MODES)
def test_compiled(mode, part):
    jobs, groups = zip(*vectors()[part::PARTS], strict=True)
    for cases, outputs in zip(groups, run_together(jobs, mode), strict=True):
        check(cases, outputs)
