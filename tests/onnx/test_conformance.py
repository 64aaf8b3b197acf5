"""The node tests of the `onnx` package. Each passes, or the docs give the reason."""

import collections
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import fusion_mlir as fm
from fusion_mlir.frontends.onnx import known, table
from fusion_mlir.ir import build
from fusion_mlir.ir.editing import replay
from tests import reference
from tests.onnx.models import load, run_together
from tests.tiers import tiered

DOCS = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
CASES_PER_COMPILE = 60

WITH_CONSTANTS = "Pass, with an input given as a constant"
# Each row of the table in the docs, and the messages that belong to it.
REFUSALS = {
    "Refused: an unsupported operator": r"unsupported operators",
    "Refused: an unsupported element type": r"the element type \w+ is not supported",
    "Refused: a sequence or optional as input or output": r"put '.* is not a tensor",
    "Refused: a `seed`": r"the attribute seed=",
}
# Each row for results that differ, the cases that it may hold, and how far off they may be.
DIFFERENCES = {
    "Differ: random numbers from another generator": (r"bernoulli|training_dropout(?!_zero)", None),
    "Differ: the last bit of a float16, as we sum in float32": (r"attention_.*fp16", 2.0**-11),
    "Differ: an expanded `LogSoftmax` rounds results near 0 to 0": (
        r"logsoftmax_small.*expanded",
        1e-4,
    ),
    "Differ: an inverse `DFT` gives an exact 0 where the case holds a rounding error": (
        r"dft_inverse",
        2e-7,
    ),
    "Differ: `AveragePool` leaves out what overhangs the padding, as ONNX Runtime does": (
        r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        None,
    ),
}


def array_of(data):
    is_proto = isinstance(data, onnx.TensorProto)
    return onnx.numpy_helper.to_array(data) if is_proto else data


def loaded(case, feeds):
    """The graph, with constants for just those inputs that the messages ask for."""
    constants = {}
    while True:
        try:
            return load(case.model, constants=constants)
        except fm.FormatError as error:
            if not (asked := re.search(r"depends on ('.*'); give", str(error))):
                raise
            constants |= {name: feeds[name] for name in re.findall(r"'(.*?)'", asked[1])}


def agree(case, results, expected, atol=0):
    """By the package's own rule, except that integers must be equal."""
    try:
        Runner.assert_similar_outputs(expected, results, case.rtol, max(case.atol, atol))
    except AssertionError:
        return False
    pairs = zip(results, expected, strict=True)
    return all(np.array_equal(got, wanted) for got, wanted in pairs if got.dtype.kind in "iub")


def outcome(case, results, expected):
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in expected]:
        return f"{case.name} has a wrong shape or dtype"
    for row, (names, error) in DIFFERENCES.items():
        if re.match(f"test_({names})", case.name) and (
            error is None
            or (not agree(case, results, expected) and agree(case, results, expected, error))
        ):
            return row
    return "Pass" if agree(case, results, expected) else f"{case.name} is wrong"


def with_results(runnable, stride):
    """Compiles one case in `stride` and interprets the others.

    An expanded case only repeats operators that others compile, so it is always interpreted.
    """
    compiled = [entry for entry in runnable if "_expanded" not in entry[0].name][::stride]
    for start in range(0, len(compiled), CASES_PER_COMPILE):
        batch = compiled[start : start + CASES_PER_COMPILE]
        yield from zip(batch, run_together([entry[1:3] for entry in batch]), strict=True)
    done = {entry[0].name for entry in compiled}
    for entry in runnable:
        case, graph, feeds, _ = entry
        if case.name not in done:
            results = reference.evaluate(graph, feeds)
            yield entry, [np.asarray(results[name]) for name in graph.outputs]


def folded_results(graph, feeds):
    """What the front end itself works out when every input is known; None where it cannot."""
    values = replay(graph, [build.weight(np.asarray(feeds[name])) for name in graph.inputs])
    return [known.constant_value(values[tensor]) for _, tensor in graph.results]


@pytest.mark.parametrize("stride", tiered(thorough=[5], exhaustive=[1]))
def test_node_cases(stride):
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    counts, runnable = collections.Counter(), []
    for case in cases:
        if case.model is None:
            pytest.skip("this version of onnx keeps its cases in files")
        [(inputs, outputs)] = case.data_sets
        feeds = {x.name: array_of(y) for x, y in zip(case.model.graph.input, inputs, strict=True)}
        try:
            graph = loaded(case, feeds)
        except fm.FormatError as error:
            rows = (row for row, message in REFUSALS.items() if re.search(message, str(error)))
            counts[next(rows, f"{case.name}: {error}")] += 1
        else:
            runnable.append((case, graph, feeds, [np.asarray(array_of(y)) for y in outputs]))
    for (case, graph, feeds, expected), got in with_results(runnable, stride):
        row = outcome(case, got, expected)
        counts[WITH_CONSTANTS if row == "Pass" and len(graph.inputs) < len(feeds) else row] += 1
        folded = folded_results(graph, feeds)
        if all(x is not None for x in folded) and not agree(case, folded, got):
            counts[f"{case.name} is folded wrongly"] += 1
    stated = {row: int(n) for row, n in re.findall(r"^\| (.*) \| (\d+) \|$", DOCS, re.MULTILINE)}
    assert counts.keys() <= stated.keys(), counts
    if f"onnx {onnx.__version__}" in DOCS:
        assert counts == stated
        assert f"{len(cases)} node tests" in DOCS


def test_the_docs_list_the_unsupported_operators():
    listed = set(re.findall(r"\w+", DOCS.partition("Not supported:")[2].partition("\n\n")[0]))
    schemas = [each for each in onnx.defs.get_all_schemas() if not each.domain]
    missing = {
        schema.name
        for schema in schemas
        if schema.name not in table.OPERATORS
        and not (schema.has_function or schema.has_context_dependent_function)
        and schema.since_version <= table.LAST_OPSET
    }
    assert missing == listed & {schema.name for schema in schemas}
