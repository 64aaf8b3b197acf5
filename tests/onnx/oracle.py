"""One node as a model, and its comparison with ONNX Runtime on the interpreter of graphs."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.onnx.models import load
from tests.reference import evaluate

onnxruntime = pytest.importorskip("onnxruntime")
_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape, np.float32)


class Free:
    """An input whose leading sizes are symbolic. None leaves one fixed."""

    def __init__(self, array, *names):
        self.array = np.asarray(array)
        named = [name or size for name, size in zip(names, self.array.shape, strict=False)]
        self.shape = [*named, *self.array.shape[len(names) :]]


def node_model(operator, *inputs, outputs=1, opset=21, **attributes):
    """The model and its feeds. An array is a weight, and None is an input that is left out."""
    domain, _, name = operator.rpartition(".")
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    free = {name: x for name, x in given.items() if isinstance(x, Free)}
    results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(
                n, helper.np_dtype_to_tensor_dtype(x.array.dtype), x.shape
            )
            for n, x in free.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in given.items() if n not in free],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return model, {name: x.array for name, x in free.items()}


def expected(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees(model, feeds, tolerance=2e-5):
    found = evaluate(load(model), feeds).values()
    for got, want in zip(found, expected(model, feeds), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


def assert_node_agrees(operator, *inputs, **options):
    assert_agrees(*node_model(operator, *inputs, **options))
