"""Applies a function of single matrices to stacks of them, as one loop with a name.

The name gives the loop the derivative of its function, and lets the compiler run its steps across
vector lanes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from fusion_mlir.autodiff.composites import LOOP_RULES
from fusion_mlir.ir import build, control, dtypes, sizes
from fusion_mlir.ir.values import Value, broadcast_shapes
from fusion_mlir.ops.linalg.matrix import Matrix, flattened, regrouped

Algorithm: TypeAlias = Callable[..., Sequence[Matrix]]
# Takes the operands, the results and their cotangents, and gives the cotangents of the operands.
Derivative: TypeAlias = Callable[..., Sequence["Matrix | None"]]


def for_each(algorithm: Algorithm, stacks: Sequence[Matrix], name: str = "") -> list[Matrix]:
    """Its results for each entry of the first axis. It may read nothing but its arguments."""
    found: list[Matrix] = []

    def on_parts(*parts: Value) -> list[Value]:
        found.extend(algorithm(*regrouped(parts, stacks)))
        return flattened(found)

    return regrouped(
        control.map_stack(name or algorithm.__name__, on_parts, flattened(stacks)), found
    )


@attrs.frozen
class StackFunction:
    """Broadcasts stacks of matrices of one dtype, and computes in float64, as NumPy does.

    The signature has a letter for each operand and result: `m` if it is complex whenever an
    operand is, and `r` if it is never complex.
    """

    algorithm: Algorithm
    operands: str
    results: str

    def __call__(self, *operands: Matrix, **options: Any) -> Sequence[Matrix]:
        dtype, stack = operands[0].re.dtype, broadcast_shapes(*(x.shape[:-2] for x in operands))
        widest = max(operands, key=lambda x: len(x.parts))

        def flat(x: Value) -> Value:
            shape = x.shape[-2:]
            return x.broadcast_to((*stack, *shape)).reshape((sizes.product(stack), *shape))

        def widened(*matrices: Matrix) -> Sequence[Matrix]:
            results = self.algorithm(*(x.astype(dtypes.FLOAT64) for x in matrices), **options)
            results = _promoted(results, self.results, widest)
            return [x.astype(dtype) if x.re.dtype in dtypes.FLOATS else x for x in results]

        stacks = [x.map(flat) for x in _promoted(operands, self.operands, widest)]
        results = for_each(widened, stacks, self._name(widest.im is not None))
        return [x.map(lambda part: part.reshape((*stack, *part.shape[1:]))) for x in results]

    def _name(self, is_complex: bool) -> str:
        return "complex_" * is_complex + self.algorithm.__name__

    def derivative(self, rule: Derivative) -> Derivative:
        """Registers the derivative. A cotangent of a complex `z` is `d/d(z.re) + i d/d(z.im)`."""
        for is_complex in (False, True):
            LOOP_RULES[self._name(is_complex)] = functools.partial(self._pull, rule, is_complex)
        return rule

    def _pull(
        self,
        rule: Derivative,
        is_complex: bool,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Value | None],
    ) -> list[Value | None]:
        def grouped(parts: Sequence[Any], kinds: str) -> list[list[Any]]:
            rest = iter(parts)
            return [[next(rest) for _ in range(1 + (is_complex and x == "m"))] for x in kinds]

        operands = [Matrix(*parts) for parts in grouped(inputs, self.operands)]
        results = [Matrix(*parts) for parts in grouped(outputs, self.results)]
        given = [
            Matrix(*(build.full(x.shape, 0, x.re.dtype) if g is None else g for g in parts))
            if any(g is not None for g in parts)
            else None
            for x, parts in zip(results, grouped(cotangents, self.results), strict=True)
        ]
        pulled = zip(operands, rule(*operands, *results, *given), strict=True)
        return [
            part
            for x, g in pulled
            for part in ([None] * len(x.parts) if g is None else g.like(x).parts)
        ]


def _promoted(matrices: Sequence[Matrix], kinds: str, widest: Matrix) -> list[Matrix]:
    return [x.like(widest) if kind == "m" else x for x, kind in zip(matrices, kinds, strict=True)]


def on_stacks(signature: str) -> Callable[[Algorithm], StackFunction]:
    return lambda algorithm: StackFunction(algorithm, *signature.split(" -> "))
