"""Random graphs give NumPy's results fused, unfused and portable."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from fusion_mlir.errors import ShapeError
from fusion_mlir.ir.graph import collect
from tests.arrays import harness
from tests.arrays.programs import Program
from tests.tiers import thorough, tiered

MODES = {"fused": {}, "unfused": {"fuse": False}, "portable": {"portable": True}}


def programs(length, **options):
    return st.randoms(use_true_random=True).map(lambda random: Program(random, length, **options))


def examples(count):
    # Each attempt at shrinking would be a compile; the report prints the program line by line.
    return hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])


def recorded(program, sizes):
    try:
        with harness.traced(program.inputs, sizes) as (inputs, assumptions):
            outputs = {name: x._value for name, x in program.run(harness.tensors(inputs)).items()}
    except ShapeError as error:
        # A symbolic size that happens to be 1 does not broadcast; `jit` then fixes the sizes too.
        if sizes == "static" or "do not broadcast" not in str(error):
            raise
        return recorded(program, "static")
    return collect(inputs, outputs, assumed=assumptions.guards)


def compare(program, results, label):
    for name in program.exact:
        found, wanted = results[name], program.values[name]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), f"{label}: {name}"
        if wanted.dtype.kind not in "biu":  # The sign of a zero sum or extreme is left open.
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        np.testing.assert_array_equal(found, wanted, err_msg=f"{label}: {name}")
    for name in program.close:
        wanted = program.values[name]
        harness.assert_same(results[name], wanted, ulps=64, floor=1.0, label=f"{label}: {name}")


def check(program, sizes):
    hypothesis.note(repr(program))
    graph = recorded(program, sizes)
    for mode, options in MODES.items():
        compare(program, harness.compiled(graph, program.inputs, **options), mode)


@examples(40)
@hypothesis.given(programs(16), st.sampled_from(["static", "examples"]))
def test_the_recording_means_what_numpy_does(program, sizes):
    hypothesis.note(repr(program))
    compare(program, harness.interpreted(recorded(program, sizes), program.inputs), "interpreted")


@thorough
@examples(1)
@hypothesis.given(programs(8))
def test_a_graph(program):
    check(program, "static")


@pytest.mark.parametrize("sizes", tiered(thorough=["static"], exhaustive=["examples"]))
@examples(2)
@hypothesis.given(program=programs(14))
def test_more_graphs(program, sizes):
    check(program, sizes)


@pytest.mark.parametrize("sizes", tiered(thorough=["examples"], exhaustive=["static"]))
@examples(1)
@hypothesis.given(program=programs(8, large=True))
def test_a_million_elements(program, sizes):
    check(program, sizes)
