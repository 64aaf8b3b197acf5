"""A `flow.dispatch.region`, and the `linalg.generic` ops in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.elementwise import Arithmetic
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu.strict_math import make_strict
from fusion_mlir.codegen.host.builders import create, opaque
from fusion_mlir.codegen.host.frames import Frame
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.memory import Memory
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Call, Expr, Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.terms import Load, MemRef
from fusion_mlir.targets import Target


def is_static(variables: Sequence[Symbol]) -> bool:
    return all(isinstance(extent(variable), int) for variable in variables)


def dense_axes(load: Load, nest: Sequence[Symbol]) -> tuple[Symbol, ...] | None:
    """The axes of `nest` that index the load's whole buffer in row-major order, if any do."""
    if load.buffer.space == "scalar" or not load.variables <= set(nest) or load.lookups:
        return None
    axes = indices.layout(load.indices, (load.buffer.size,))
    return axes if axes and (is_static(nest) or axes == tuple(nest)) else None


@attrs.frozen
class GenericOperand:
    """An operand of a `linalg.generic`, and the loop that indexes each of its dimensions."""

    value: ir.Value
    dtype: DType
    axes: Sequence[Symbol]


def _shaped_type(dtype: DType, axes: Sequence[Symbol]) -> ir.Type:
    unknown = ir.ShapedType.get_dynamic_size()
    shape = [size if isinstance(size, int) else unknown for size in map(extent, axes)]
    return ir.RankedTensorType.get(shape, lanes.storage_type(dtype))


class _TensorMemory(Memory):
    """Loads single elements of flat tensors with `tensor.extract`."""

    def __init__(
        self, emitter: KernelEmitter, tensors: Mapping[MemRef, ir.Value], *, static: bool
    ) -> None:
        super().__init__(emitter.loops, emitter.indices, emitter.arithmetic)
        self._tensors, self._static = tensors, static

    def load(
        self,
        buffer: MemRef,
        address: Size,
        width: int = 1,
        count: Size | None = None,
        *,
        maybe_out_of_bounds: bool = False,
    ) -> VectorValue:
        index, last = map(self._loops.index, (address, sizes.maximum(buffer.size, 1) - 1))
        # A symbolic nest runs one point even when it is empty. And MLIR's vectoriser takes any sum
        # with a loop index in it, such as `i + f(i)`, for a contiguous address.
        clamped = maybe_out_of_bounds or not self._static or not _is_affine(address)

        def emit() -> VectorValue:
            at = arith.minui(index, last) if clamped else index
            element = tensor.extract(self._tensors[buffer], [at])
            return self._arithmetic.from_storage(element, buffer.dtype, 1)

        return self._loops.hoisted([index, last], emit, (buffer, index, clamped))


def _is_affine(address: Size) -> bool:
    if not isinstance(address, Expr):
        return True
    plain = all(not isinstance(a, Call) and a.name.startswith("#") for a in address.atoms)
    return plain and all(len(monomial) <= 1 for monomial, _ in address.terms)


class DispatchRegion:
    """Builds one dispatch. `launch_constants` are symbols whose values IREE must not fold."""

    def __init__(
        self, frame: Frame, target: Target, launch_constants: Mapping[Symbol, int]
    ) -> None:
        self._frame, self._target = frame, target
        word = ir.IntegerType.get_signless(32)
        size = word if target.kind == "vulkan" else ir.IntegerType.get_signless(64)
        self._zero = opaque(word, 0)
        # If IREE could see the sizes, each value that the entry point also derives from them would
        # be passed in as one more launch constant.
        self._symbols = {
            frame.indices.get(name) or Symbol(name): opaque(size, n)
            for name, n in frame.symbols.items()
        }
        self._symbols |= {symbol: opaque(word, n) for symbol, n in launch_constants.items()}

    def operands(
        self, loads: Sequence[Load], nest: Sequence[Symbol], bindings: Mapping[Symbol, Size]
    ) -> dict[Load, GenericOperand]:
        """The loads that indexing maps can express, each with its tensor in the shape it needs."""
        found = {}
        for load in loads:
            moved = terms.load(load.buffer, sizes.substitute(load.address, bindings))
            if (axes := dense_axes(moved, nest)) is not None:
                value = self._frame.values[load.buffer]
                if len(axes) > 1:
                    shape, groups = list(map(extent, axes)), [list(range(len(axes)))]
                    type_ = _shaped_type(load.dtype, axes)
                    value = tensor.expand_shape(type_, value, groups, [], shape)
                found[load] = GenericOperand(value, load.dtype, axes)
        return found

    def empty(
        self, dtype: DType, axes: Sequence[Symbol], dims: Sequence[ir.Value] = ()
    ) -> GenericOperand:
        [value] = create("tensor.empty", [_shaped_type(dtype, axes)], dims)
        return GenericOperand(value, dtype, axes)

    @contextlib.contextmanager
    def writing(
        self, buffers: Sequence[MemRef], nest: Sequence[Symbol]
    ) -> Iterator[list[GenericOperand]]:
        """Opens the region. Yields its results as empty tensors, which the caller replaces."""
        dims = self._frame.dynamic_dims(buffers[0])
        op = ir.Operation.create(
            "flow.dispatch.region",
            [_shaped_type(buffer.dtype, nest) for buffer in buffers],
            dims * len(buffers),
            {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(dims) * len(buffers), 0])},
            regions=2,
        )
        with ir.InsertionPoint(op.regions[0].blocks.append()):
            results = [self.empty(buffer.dtype, nest, dims) for buffer in buffers]
            yield results
            create("flow.return", [], [result.value for result in results])
        for buffer, value in zip(buffers, op.results, strict=True):
            if len(nest) > 1:
                flat = self._frame.tensor_type(buffer)
                value = tensor.collapse_shape(flat, value, [list(range(len(nest)))])
            self._frame.values[buffer] = value
        for value in (self._zero, *self._symbols.values()):
            _erase_if_unused(value.owner)

    def generic(
        self,
        parallel: Sequence[Symbol],
        reduction_axes: Sequence[Symbol],
        inputs: Sequence[GenericOperand],
        outputs: Sequence[GenericOperand],
        compute: Callable[[KernelEmitter, list[VectorValue]], Sequence[VectorValue]],
    ) -> list[GenericOperand]:
        """Emits a `linalg.generic`. `compute` gets the inputs, and in a reduction the outputs."""
        nest, operands = [*parallel, *reduction_axes], [*inputs, *outputs]
        maps = [
            ir.AffineMap.get(len(nest), 0, [ir.AffineDimExpr.get(nest.index(v)) for v in x.axes])
            for x in operands
        ]
        kinds = ["parallel"] * len(parallel) + ["reduction"] * len(reduction_axes)
        op = linalg.GenericOp(
            [x.value.type for x in outputs],
            [x.value for x in inputs],
            [x.value for x in outputs],
            ir.ArrayAttr.get([ir.AffineMapAttr.get(map_) for map_ in maps]),
            ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{k}>") for k in kinds]),
        )
        block = op.regions[0].blocks.append(*(lanes.storage_type(x.dtype) for x in operands))
        with ir.InsertionPoint(block):
            emitter = self._emitter(nest)
            given = zip(block.arguments, operands if reduction_axes else inputs, strict=False)
            elements = [emitter.arithmetic.from_storage(value, x.dtype, 1) for value, x in given]
            stored = [emitter.arithmetic.to_storage(x) for x in compute(emitter, elements)]
            linalg.yield_(stored if reduction_axes else self._opaque_results(stored))
            make_strict(block, emitter.arithmetic.machine)
        for inner in reversed(list(block.operations)[:-1]):
            _erase_if_unused(inner)
        return [attrs.evolve(x, value=value) for x, value in zip(outputs, op.results, strict=True)]

    def _opaque_results(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """Wraps each result in a select whose condition is never true.

        IREE mixes up two results that it finds equal, and drops a map that it finds to be a copy.
        """
        zero, results = VectorValue(self._zero, dtypes.INT32, 1), []
        for number, value in enumerate(values, 1):
            # The fillers differ, since a select between equal constants would fold.
            filler = float(number) if isinstance(value.type, ir.FloatType) else number
            never = zero.equals(number).value
            results.append(arith.select(never, arith.constant(value.type, filler), value))
        return results

    def _emitter(self, nest: Sequence[Symbol]) -> KernelEmitter:
        emitter = KernelEmitter(Arithmetic(self._target, portable=True, zero=self._zero))
        emitter.memory = _TensorMemory(emitter, self._frame.values, static=is_static(nest))
        for symbol, value in self._symbols.items():
            emitter.loops.bind(symbol, arith.index_cast(ir.IndexType.get(), value))
        for axis, variable in enumerate(nest):
            emitter.loops.bind(variable, linalg.IndexOp(axis).result)
        for buffer, bits in self._frame.values.items():
            if buffer.space == "scalar":
                emitter.bind_scalar(buffer, bits)
        return emitter


def point_with(known: Mapping[Load, GenericOperand], elements: Sequence[VectorValue]) -> Point:
    """A point at which each load that became an operand evaluates to its block argument."""
    return Point(known=dict(zip(known, elements, strict=False)))


def _erase_if_unused(op: ir.Operation) -> None:
    if not any(any(True for _ in result.uses) for result in op.results):
        op.erase()
