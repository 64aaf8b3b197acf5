"""Our schedules compile for CUDA without a GPU, and NVIDIA's assembler accepts the result."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.codegen.iree import compile_module
from fusion_mlir.compiler.driver import lowered
from fusion_mlir.ir import build, dtypes
from fusion_mlir.targets import Options
from tests.burn.test_vectors import FILES, vectors
from tests.codegen.graphs import graph_of
from tests.codegen.test_portable import FAMILIES, family_graph
from tests.ops.running import joined
from tests.ops.test_operations import SAMPLES, job, sample
from tests.tiers import exhaustive, thorough, tiered


def ptx_of(graph, target, folder):
    text = compile_module(lowered(graph, Options(target)).module, target, "asm").decode()
    for parameters in re.findall(r"\.entry \w+\(([^)]*)\)", text):
        assert parameters.count(".ptr") <= 16, "IREE's CUDA driver would refuse to load it"
    if shutil.which("ptxas"):
        for number, part in enumerate(re.split(r"(?m)^(?=\.version )", text)[1:]):
            (path := folder / f"{number}.ptx").write_text(part)
            architecture = re.search(r"\.target (\w+)", part)[1]
            command = ["ptxas", "-arch", architecture, path, "-o", path.with_suffix(".cubin")]
            subprocess.run(command, check=True)
    return text


def test_an_aligned_map_moves_16_bytes_at_a_time(tmp_path):
    specs = ((512, 1024), "float16"), ((1024,), "float16")
    text = ptx_of(graph_of(lambda x, row: [x + row], *specs), targets.CUDA, tmp_path)
    accesses = re.findall(r"\b(?:ld|st)\.global\S+", text)
    assert accesses
    assert all(access.endswith((".v4.b32", ".v2.b64")) for access in accesses)


@thorough
def test_an_aligned_transpose_moves_16_bytes_at_a_time(tmp_path):
    graph = graph_of(lambda x: [x.permute([1, 0])], ((520, 1000), "float16"))
    accesses = re.findall(r"\b(?:ld|st)\.global\S+", ptx_of(graph, targets.CUDA, tmp_path))
    assert len(accesses) == 2
    assert all(access.endswith((".v4.b32", ".v2.b64")) for access in accesses)


@thorough
def test_products_that_share_a_bfloat16_operand_use_tensor_cores(tmp_path):
    graph = fm.record(lambda x, y: (x @ y, x @ y.T), *[fm.TensorSpec((256, 256), "bfloat16")] * 2)
    text = ptx_of(graph, targets.CUDA, tmp_path)
    assert "mma.sync" in text
    assert "fma.rn.f32" not in text


@thorough
def test_two_groups_of_a_matmul_fit_a_multiprocessor(tmp_path):
    specs = ((30_000, 128), "float16"), ((128, 128), "float16")
    graph = graph_of(lambda x, y: [build.matmul(x, y)], *specs)
    assert ".minnctapersm 2" in ptx_of(graph, targets.HOPPER, tmp_path)


@thorough
def test_many_inputs_are_spread_over_kernels(tmp_path):
    graph = graph_of(lambda *inputs: [sum(inputs[1:], inputs[0])], *[((9,), "float32")] * 20)
    text = ptx_of(graph, targets.CUDA, tmp_path)
    assert text.count(".ptr") == 20 + 3


@thorough
@pytest.mark.parametrize(
    ("target", "instruction"), [(targets.CUDA, "mma.sync"), (targets.HOPPER, "wgmma.mma_async")]
)
def test_16_bit_products_use_the_tensor_cores(target, instruction, tmp_path):
    def products(x, y):
        return build.matmul(x, x) + 1, build.matmul(y, y.permute([1, 0]))

    graph = graph_of(products, ((4096, 4096), "float16"), (("rows", 35), "bfloat16"))
    used = set(re.findall(rf"{instruction}\S+\.f32\.(b?f16)", ptx_of(graph, target, tmp_path)))
    assert used == {"f16", "bf16"}


@thorough
def test_sums_pass_a_barrier_on_their_way_through_shared_memory(tmp_path):
    graph = graph_of(lambda x: [build.matmul(x, x)], ((256, 256), "float16"))
    text = ptx_of(graph, targets.CUDA, tmp_path)
    assert "bar.sync" in text[text.rindex("st.shared") : text.index("ld.shared")]


@thorough
@pytest.mark.parametrize("shape", [(264, 256), ("rows", "columns")], ids=str)
def test_every_schedule_compiles(shape, tmp_path):
    assert ".entry" in ptx_of(family_graph(FAMILIES, shape, "float32"), targets.CUDA, tmp_path)


@pytest.mark.parametrize("start", tiered(thorough=[0], exhaustive=range(SAMPLES)))
def test_the_operations_compile(start, tmp_path):
    graph, _ = joined([job(case) for case in sample(dtypes.FLOAT32, start, SAMPLES)])
    assert ".entry" in ptx_of(graph, targets.CUDA, tmp_path)


@exhaustive
@pytest.mark.skipif(not FILES, reason="Burn's test vectors are not beside the checkout")
@pytest.mark.parametrize("part", range(2))
def test_burns_vectors_compile(part, tmp_path):
    graph, _ = joined([each for each, _ in vectors()[part::2]])
    assert ".entry" in ptx_of(graph, targets.CUDA, tmp_path)


@thorough
def test_products_that_shrink_in_a_loop(tmp_path):
    graph = fm.record(np.linalg.cholesky, fm.TensorSpec((70, 70), "float64"))
    assert "mma.sync" in ptx_of(graph, targets.CUDA, tmp_path)
