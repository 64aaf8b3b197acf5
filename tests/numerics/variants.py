"""The ways of running a graph that must all keep the numeric contracts."""

import attrs
import numpy as np
import pytest
from ml_dtypes import finfo

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.specs import TensorSpec
from tests.tiers import tiered


@attrs.frozen
class Variant:
    target: targets.Target
    portable: bool = False

    def __str__(self):
        return self.target.name + "-portable" * self.portable

    @property
    def may_flush(self):
        """Whether subnormals may be taken for zero."""
        return self.portable or self.target.kind == "vulkan"

    @property
    def is_present(self):
        if self.target.kind == "cpu":
            return targets.runs_here(self.target)
        return self.target.kind in fm.devices()

    def compile(self, graph):
        return fm.compile(graph, targets=[self.target.name], portable=self.portable)

    def run(self, graph, inputs):
        if not self.is_present:
            pytest.skip(f"this machine cannot run {self}")
        return self.compile(graph).run(inputs)


HOST = Variant(targets.host_cpu())
CPUS = (targets.X86_64, targets.AVX2, targets.AVX512, targets.NEON)
VARIANTS = [
    *map(Variant, CPUS),
    Variant(HOST.target, portable=True),
    Variant(targets.CUDA),
    Variant(targets.VULKAN),
]

each_variant = pytest.mark.parametrize("variant", tiered([HOST], VARIANTS), ids=str)
# For a check whose code is much the same in every variant.
each_variant_exhaustively = pytest.mark.parametrize(
    "variant", tiered([HOST], exhaustive=VARIANTS), ids=str
)


class Cases:
    """Many small computations that become the outputs of one graph, to share a compile."""

    def __init__(self):
        self.inputs, self.operands, self._placeholders, self._outputs = {}, {}, {}, {}

    def add(self, label, function, *arrays):
        """Adds `function` of Values that stand for `arrays`."""
        assert label not in self._outputs
        self.operands[label] = arrays
        self._outputs[label] = function(*map(self._placeholder, arrays))

    def _placeholder(self, array):
        name = next((name for name, known in self.inputs.items() if known is array), None)
        if name is None:
            name = f"x{len(self.inputs)}"
            self.inputs[name] = array
            self._placeholders[name] = build.placeholder(TensorSpec(array.shape, array.dtype))
        return self._placeholders[name]

    @property
    def graph(self):
        return collect(self._placeholders, self._outputs)


def any_subnormal(dtype, *arrays):
    """Where one of `arrays` is, or was rounded from, a subnormal of the register for `dtype`."""
    with np.errstate(all="ignore"):
        sizes = [abs(x.astype(np.float64) if x.dtype in dtypes.HALVES else x) for x in arrays]
    tiny = finfo(dtypes.accumulator(dtype)).tiny
    return np.any([(size > 0) & (size <= tiny) for size in sizes], axis=0)
