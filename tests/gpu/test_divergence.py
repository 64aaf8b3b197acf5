"""All threads of a group reach each exchange together. A driver may hide that they do not."""

import pytest
from iree.compiler import ir

from fusion_mlir import targets
from fusion_mlir.codegen.gpu.batching import Batcher
from fusion_mlir.compiler.driver import lowered
from fusion_mlir.targets import Options
from tests.codegen.test_portable import FAMILIES, family_graph

INTRINSICS = ("intrin", "asm_string")


def is_exchange(op):
    text = op.name + "".join(str(op.attributes[n]) for n in INTRINSICS if n in op.attributes)
    return any(word in text for word in ("barrier", "shfl", "mma."))


def varies_by_thread(value, seen):
    if value in seen or not isinstance(op := value.owner, ir.Operation | ir.OpView):
        return False
    seen.add(value)
    op = op.operation
    return op.name == "gpu.thread_id" or any(varies_by_thread(x, seen) for x in op.operands)


def controls(op):
    while (op := op.parent) is not None:
        yield from list(op.operands)[: {"scf.for": 3, "scf.if": 1}.get(op.name, 0)]


@pytest.mark.parametrize("target", [targets.VULKAN, targets.HOPPER], ids=lambda t: t.name)
@pytest.mark.parametrize("shape", [("rows", "columns"), (3, 20011), (20011, 3)], ids=str)
@pytest.mark.thorough
def test_no_exchange_depends_on_the_thread(shape, target, monkeypatch):
    # In a joint launch, whole warps that a part does not need exit. PTX's barriers allow for that.
    monkeypatch.setattr(Batcher, "batched", lambda _, calls: calls)
    module = lowered(family_graph(FAMILIES, shape, "float32"), Options(target)).module
    found = []

    def visit(op):
        if is_exchange(op):
            found.append(any(varies_by_thread(value, set()) for value in controls(op)))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    assert found and not any(found)
