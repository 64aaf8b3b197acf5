"""Each library made ready for a case: its compiled function, and its own kind of array."""

import dataclasses
import functools
import io
import warnings
from collections.abc import Callable

import numpy as np
import torch

import fusion_mlir as fm
from benchmarks import libraries
from benchmarks.onnx_runtime import session_of
from benchmarks.sweep import layers
from benchmarks.timing import parts

_TARGETS = {"cpu": "cpu-host", "cuda": "cuda"}


def _unchanged(x):
    return x


@dataclasses.dataclass(frozen=True)
class Entrant:
    function: Callable
    from_torch: Callable = _unchanged
    to_torch: Callable = torch.as_tensor
    wait: Callable = _unchanged  # For the result of the last call.


def random_tensor(array, generator):
    options = {"generator": generator, "device": generator.device}
    if array.high is None:
        found = torch.randn(array.shape, **options) * array.scale
    else:
        found = torch.randint(array.high, array.shape, **options)
    return found.to(getattr(torch, array.dtype))


def _network(case, device, library, convert):
    """Every library gets the same weights, since it asks for them in the same order."""
    generator = torch.Generator(device).manual_seed(1)

    def weight(shape, scale):
        array = dataclasses.replace(case.arrays[0], shape=shape, scale=scale)
        return convert(random_tensor(array, generator))

    return case.network(library(weight))


def torch_function(case, device, convert=_unchanged):
    if case.network:
        return _network(case, device, layers.for_torch, convert)
    return functools.partial(case.torch or case.formula, torch)


def ours(case, device, tensors):
    """On the CPU we go from ndarrays to ndarrays. Models are compiled ahead, like their peers."""
    convert = torch.Tensor.numpy if device == "cpu" else fm.from_dlpack
    if case.network:
        network = _network(case, device, layers.for_ours, fm.from_dlpack)
        graph = fm.record(network, *(fm.TensorSpec(x.shape, x.dtype) for x in case.arrays))
        on_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
        function = fm.compile(graph, "cuda-sm_90" if on_hopper else _TARGETS[device])
    else:
        function = fm.jit(functools.partial(case.formula, libraries.for_ours()))
    if case.is_symbolic:  # An axis is symbolic once it has varied.
        function(*map(convert, [torch.cat([tensors[0], tensors[0][:1]]), *tensors[1:]]))
    if device == "cpu":
        return Entrant(function, convert)
    return Entrant(function, convert, torch.from_dlpack, lambda result: fm.sync(*parts(result)))


def _torch_entrant(function, device, from_torch=_unchanged):
    wait = _unchanged if device == "cpu" else lambda _: torch.cuda.synchronize()
    return Entrant(function, from_torch, wait=wait)


def _channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def torch_eager(case, device, _):
    return _torch_entrant(torch_function(case, device), device)


def torch_compiled(case, device, _):
    return _torch_entrant(torch.compile(torch_function(case, device), dynamic=False), device)


def cuda_graph(case, device, tensors):
    """Replayed on the tensors that it captured, so that it copies no input."""
    layout = _channels_last if tensors[0].ndim == 4 else _unchanged
    function, captured = torch_function(case, device, layout), [*map(layout, tensors)]
    graph = torch.cuda.CUDAGraph()
    function(*captured)  # Lets cuDNN choose its kernels.
    with torch.cuda.graph(graph):
        result = function(*captured)

    def replay(*_, kept=(function, captured)):
        graph.replay()
        return result

    return _torch_entrant(replay, device)


def jax_jit(case, _, tensors):
    import jax

    # JAX would multiply float32 as TF32.
    precision = "highest" if tensors[0].dtype == torch.float32 else None
    convert = jax.numpy.from_dlpack
    with jax.default_matmul_precision(precision):
        function = jax.jit(functools.partial(case.formula, libraries.for_jax()))
        compiled = function.lower(*map(convert, tensors)).compile()
    return Entrant(compiled, convert, torch.from_dlpack, jax.block_until_ready)


def numpy_eager(case, *_):
    return Entrant(functools.partial(case.formula, libraries.for_numpy()), torch.Tensor.numpy)


def numba_loops(case, *_):
    import numba

    # Some loops cannot run in parallel.
    warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
    compiled = numba.njit(case.numba, parallel=True, fastmath=True)
    # PyTorch would make a float32 of a Python float.
    return Entrant(compiled, torch.Tensor.numpy, lambda x: torch.as_tensor(np.asarray(x)))


def onnx_runtime(case, device, tensors):
    class Model(torch.nn.Module):
        forward = staticmethod(torch_function(case, device))

    exported = io.BytesIO()
    torch.onnx.export(Model(), tuple(tensors), exported, input_names=["x"], dynamo=False)
    session = session_of(exported.getvalue())
    return Entrant(lambda x: session.run(None, {"x": x}), np.asarray)


PEERS = {
    "NumPy": numpy_eager,
    "Numba": numba_loops,
    "PyTorch": torch_eager,
    "torch.compile": torch_compiled,
    "jax.jit": jax_jit,
    "CUDA graph": cuda_graph,
    "ONNX Runtime": onnx_runtime,
}


def peers_for(case, device):
    if case.network:
        return ["PyTorch", "ONNX Runtime" if device == "cpu" else "CUDA graph"]
    on_cpu = ["NumPy", *["Numba"] * bool(case.numba)] if device == "cpu" else []
    return [*on_cpu, "PyTorch", "torch.compile", "jax.jit"]
