"""Groups a module's CPU kernels into a few executables, which LLVM compiles at the same time.

IREE would link them all into one, and compile that on one core. Left apart, each would have the
fixed cost of its own run of LLVM and the linker.
"""

from __future__ import annotations

from iree.compiler import ir

# The count does not depend on the cores at hand, so that the code is the same wherever it is built.
_MAX_LIBRARIES = 8
# So many operations take several times that fixed cost.
_MIN_OPERATIONS = 2000


def grouped(module: ir.Operation) -> ir.Operation | None:
    """A copy of the module with its kernels in several executables, if it has enough of them."""
    weights = [_operation_count(each) for each in _executables(module)]
    count = min(sum(weights) // _MIN_OPERATIONS, len(weights), _MAX_LIBRARIES)
    if count < 2:
        return None
    module = module.clone(ip=False).operation
    heaviest_first = sorted(zip(weights, _executables(module), strict=True), key=lambda x: -x[0])
    loads = {library: weight for weight, library in heaviest_first[:count]}
    homes = {}
    for weight, executable in heaviest_first[count:]:
        library = min(loads, key=loads.__getitem__)
        loads[library] += weight
        homes[_name(executable)] = _name(library)
        _move(executable, library)

    def redirect(op: ir.Operation) -> ir.WalkResult:
        if op.name == "stream.cmd.dispatch":
            [[holder, entry]] = (ir.SymbolRefAttr(x).value for x in op.attributes["entry_points"])
            reference = ir.SymbolRefAttr.get([homes.get(holder, holder), entry])
            op.attributes["entry_points"] = ir.ArrayAttr.get([reference])
        return ir.WalkResult.ADVANCE

    with module.context:
        for function in _children(module, "util.func"):
            function.walk(redirect)
    return module


def _children(parent: ir.Operation, *names: str) -> list[ir.Operation]:
    found = (each.operation for each in parent.regions[0].blocks[0].operations)
    return [each for each in found if each.name in names]


def _executables(module: ir.Operation) -> list[ir.Operation]:
    return _children(module, "stream.executable")


def _name(op: ir.Operation) -> str:
    return str(ir.StringAttr(op.attributes["sym_name"]).value)


def _operation_count(executable: ir.Operation) -> int:
    count = 0

    def visit(_: ir.Operation) -> ir.WalkResult:
        nonlocal count
        count += 1
        return ir.WalkResult.ADVANCE

    executable.walk(visit)
    return count


def _move(executable: ir.Operation, library: ir.Operation) -> None:
    [source], [target] = (_children(each, "builtin.module") for each in (executable, library))
    for export in _children(executable, "stream.executable.export"):
        export.move_before(target)
    present = _children(target, "memref.global", "func.func")
    for op in _children(source, "memref.global", "func.func"):
        if _name(op) not in map(_name, present):  # Tables of one name are equal.
            op.move_before(present[0])
    executable.erase()
