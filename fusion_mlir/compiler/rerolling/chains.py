"""Runs the pieces of a long graph one after another, as if they were one executable."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusion_mlir.compiler.rerolling.pieces import Patch, Piece
from fusion_mlir.ir import sizes
from fusion_mlir.ir.build import RANDOM_KEY
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime import arguments, random
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.calls import Bound
from fusion_mlir.runtime.device import Array, Device
from fusion_mlir.runtime.executables import Executable
from fusion_mlir.runtime.in_place import bind
from fusion_mlir.runtime.staging import changed_elements

# An executable remembers only so many sets of sizes, and each piece may bring its own.
_PIECES_PER_EXECUTABLE = 1000


class Chain:
    """The pieces of `graph`, each with its executable. It holds no weights."""

    def __init__(
        self,
        graph: Graph,
        pieces: Sequence[Piece],
        results: Sequence[Value],
        device: Device,
        executable_for: Callable[[Graph], Executable],
        written: tuple[int, ...],
    ) -> None:
        """The last results of `graph` are the new contents of the inputs at `written`."""
        self.written = written
        self.pieces, self.results, self.device = pieces, results, device
        graphs = {id(piece.graph): piece.graph for piece in pieces}
        executables = {key: executable_for(each) for key, each in graphs.items()}
        self._executables = []
        uses = collections.Counter[int]()
        for key in (id(piece.graph) for piece in pieces):
            uses[key] += 1
            if uses[key] % _PIECES_PER_EXECUTABLE == 0:
                executables[key] = copy.copy(executables[key])
                executables[key].layouts = {}
            self._executables.append(executables[key])
        self.parameters = tuple(graph.inputs.items())
        self.inputs = [tensor for _, tensor in graph.parameters]
        self.guards = graph.guards
        settled = arguments.settled_symbols(self.parameters)
        self.free_symbols = {symbol.name for symbol in graph.symbols} - settled
        self.random_keys = [name for name in graph.scalars if name.startswith(RANDOM_KEY)]
        last_readers = {value: n for n, piece in enumerate(pieces) for value in piece.reads}
        self.last_uses: list[list[Value]] = [[] for _ in pieces]
        for value in last_readers.keys() - set(results):
            self.last_uses[last_readers[value]].append(value)
        self.in_place: set[Value] = set()  # The results of patches that take over their base.
        for piece, dying in zip(pieces, self.last_uses, strict=True):
            last_patches = {patch.base: patch.result for patch in piece.patches}
            spent = last_patches.keys() & set(dying) - set(self.inputs)
            self.in_place.update(last_patches[base] for base in spent)

    def bind(self, weights: Mapping[str, Any], error_messages: Sequence[str]) -> BoundChain:
        known: dict[Any, Bound] = {}
        links = []
        for piece, executable in zip(self.pieces, self._executables, strict=True):
            if (key := (executable, *piece.weights.values())) not in known:
                known[key] = bind(executable, {own: weights[n] for own, n in piece.weights.items()})
            links.append(known[key])
        return BoundChain(self, links).blaming(error_messages)


class BoundChain:
    """What `Bound` is to an executable."""

    def __init__(self, chain: Chain, links: Sequence[Bound]) -> None:
        self._chain, self._links, self.written = chain, links, chain.written

    def blaming(self, error_messages: Sequence[str]) -> BoundChain:
        left = iter(error_messages)
        links = [
            link.blaming(list(itertools.islice(left, piece.checks))) if piece.checks else link
            for piece, link in zip(self._chain.pieces, self._links, strict=True)
        ]
        return BoundChain(self._chain, links)

    def __call__(
        self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]
    ) -> list[Buffer]:
        if not self.written:
            return self._run(inputs, scalars)
        # The pieces work on snapshots, and what has changed by the end is copied back.
        given = list(inputs)
        for position in self.written:
            if not isinstance(x := inputs[position], Buffer):
                given[position] = np.array(x, x.dtype.newbyteorder("="), order="C")
        results = self._run(given, scalars)
        for result in results:
            result.check()
        for position, final in zip(self.written, results[-len(self.written) :], strict=True):
            target, before = inputs[position], given[position]
            if isinstance(target, Buffer):
                target.assign(final)
            else:
                assert not isinstance(before, Buffer)
                after = final.contents()
                np.copyto(target, after, where=changed_elements(before, after))
        return results[: -len(self.written)]

    def _run(self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]) -> list[Buffer]:
        chain = self._chain
        shapes = [x.shape for x in inputs]
        given = {name: scalars[name] for name in chain.free_symbols if name in scalars}
        symbols = arguments.solve_symbols(chain.parameters, chain.guards, shapes, given)
        scalars = {**scalars, **{name: random.next_key() for name in chain.random_keys}}
        live = {
            value: x if isinstance(x, Buffer) else Buffer.sharing(x, chain.device)
            for value, x in zip(chain.inputs, inputs, strict=True)
        }
        for piece, link, dying in zip(chain.pieces, self._links, chain.last_uses, strict=True):
            own = {name: scalars[outer] for name, outer in piece.scalars.items()}
            numbers = {**symbols, **piece.lifted, **own}
            for name, size in piece.lifted.items() if symbols else ():
                numbers[name] = size if isinstance(size, int) else sizes.evaluate(size, symbols)
            made = link([live[n] for n in piece.inputs], numbers)
            live.update(zip(piece.outputs, made, strict=True))
            for patch in piece.patches:
                reuse = patch.result in chain.in_place
                live[patch.result] = _patched(
                    live[patch.base], live[patch.part], patch, symbols, reuse=reuse
                )
            for value in dying:
                del live[value]
        return [live[value] for value in chain.results]

    def arrays(self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]) -> list[Array]:
        results = self(inputs, scalars)
        for result in results:
            result.check()
        return [result.contents() for result in results]


def _patched(
    base: Buffer, part: Buffer, patch: Patch, symbols: Mapping[str, int], *, reuse: bool
) -> Buffer:
    """`base` with `part` copied into it, on the host. A kernel would copy all of `base` too."""
    result = base if reuse else Buffer.copy_of(base.contents(), base.device)
    result.pending = base.pending or part.pending
    key = []
    for start, step, count in zip(patch.starts, patch.steps, part.shape, strict=True):
        first = sizes.evaluate(start, symbols)
        stop = first + step * count
        key.append(slice(first, None if stop < 0 else stop, step))
    if 0 not in part.shape:
        result.contents()[tuple(key)] = part.contents()
    return result
