"""Runs the graphs of `fm.jit` on the NumPy interpreter, where the tracer is what is tested."""

import contextlib
from unittest import mock

from tests.reference import evaluate


class InterpretedPlan:
    def __init__(self, graph, *_, **__):
        self.graph = graph

    def bind(self, constants):
        return self

    def arrays(self, inputs, scalars):
        named = dict(zip(self.graph.inputs, inputs, strict=True))
        found = evaluate(self.graph, named, scalars)
        for name, _ in self.graph.writes:
            named[name][...] = found.pop(name)
        return list(found.values())


@contextlib.contextmanager
def interpreting():
    with mock.patch("fusion_mlir.api.jit.plan_for", InterpretedPlan):
        yield
