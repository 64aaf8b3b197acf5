"""Makes each library ready to run a workload, as a call without arguments.

We go from ndarrays to ndarrays. The peers keep their own array types, so they convert nothing.
"""

import functools

from benchmarks import libraries

OURS, PORTABLE = "fusion-mlir", "portable"


def ours(workload, arrays, **options):
    import fusion_mlir as fm

    function = fm.jit(functools.partial(workload.formula, libraries.for_ours()), **options)
    return lambda: function(*arrays)


def numpy_eager(workload, arrays):
    return functools.partial(workload.formula, libraries.for_numpy(), *arrays)


def jax_jit(workload, arrays):
    return jax_call(functools.partial(workload.formula, libraries.for_jax()), arrays)


def jax_call(function, arguments):
    import jax

    jax.config.update("jax_enable_x64", True)
    compiled, placed = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*placed))


def torch_call(workload, arrays, *, compiled):
    import torch

    def function(*tensors):
        return workload.torch(torch, *tensors)

    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return functools.partial(function, *(torch.from_numpy(array).clone() for array in arrays))


CONTESTANTS = {
    OURS: ours,
    PORTABLE: functools.partial(ours, portable=True),
    "NumPy": numpy_eager,
    "PyTorch": functools.partial(torch_call, compiled=False),
    "torch.compile": functools.partial(torch_call, compiled=True),
    "jax.jit": jax_jit,
}
