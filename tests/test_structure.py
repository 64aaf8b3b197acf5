"""The package's shape: no import circles, and one meaning for each class name."""

import ast
import collections
import graphlib
from pathlib import Path

import grimp
import pytest

import fusion_mlir


def test_no_modules_import_each_other():
    """Imports inside functions count; those for type checking alone do not."""
    graph = grimp.build_graph("fusion_mlir", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_class_name_is_defined_twice():
    root = Path(fusion_mlir.__file__).parent
    files = collections.defaultdict(list)
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path.relative_to(root)))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
