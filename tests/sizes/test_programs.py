"""Sizes that depend on the data, compiled, against NumPy."""

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.ir import pytree
from tests.jit.helpers import Both, compiling_at_most
from tests.sizes import programs
from tests.sizes.programs import PROGRAMS, recorded, samples
from tests.tiers import exhaustive, thorough, tiered


def check(model, program, lengths=(9, 70)):
    for arguments in (each for length in lengths for each in samples(length)):
        copies = [x.copy() for x in arguments]
        found, wanted = (model(*arguments), arguments), (program(*copies), copies)
        for ours, theirs in zip(pytree.leaves(found), pytree.leaves(wanted), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=np.ndim(theirs) > 0)


@pytest.mark.parametrize("program", tiered([programs.masks, programs.writes], PROGRAMS))
def test_one_trace_serves_any_data(program):
    both = Both(program)
    with compiling_at_most(1):
        for arguments in samples():
            both(*arguments)


@exhaustive
@pytest.mark.parametrize("program", PROGRAMS)
def test_lengths_that_vary_under_jit(program):
    check(fm.jit(program), program, (9, 12, 300))


@pytest.mark.parametrize("program", tiered([programs.writes_before_growing], PROGRAMS))
def test_one_artifact_serves_any_length(program, tmp_path):
    fm.compile(recorded(program), "cpu-host").save(tmp_path / "model.fusion")
    check(fm.load(tmp_path / "model.fusion"), program)


@pytest.mark.skipif("vulkan" not in "".join(fm.devices()), reason="needs Vulkan")
@pytest.mark.parametrize(
    "program", tiered([], [programs.masks, programs.writes_before_growing], PROGRAMS)
)
def test_vulkan(program):
    check(fm.compile(recorded(program), "vulkan"), program)


@thorough
@pytest.mark.parametrize("option", [{"portable": True}, {"fuse": False}], ids=str)
@pytest.mark.parametrize("program", tiered([], [programs.lengths, programs.shapes], PROGRAMS))
def test_other_lowerings(program, option):
    check(fm.compile(recorded(program), "cpu-host", **option), program)


@thorough
def test_a_portable_loop_keeps_two_arrays_of_one_allocation_apart():
    def program(x, m, k, a):
        return np.maximum.accumulate((x + 1j * k)[m])

    check(fm.compile(recorded(program), "cpu-host", portable=True), program)
