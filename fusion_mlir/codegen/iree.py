"""Runs `iree-compile`, in a process of its own so that a crash or Ctrl-C leaves ours usable."""

from __future__ import annotations

import io
import shlex
import subprocess
import tempfile
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from fusion_mlir import targets
from fusion_mlir.codegen import libraries
from fusion_mlir.errors import ArgumentError, CompileError
from fusion_mlir.targets import Target

STAGES = ("flow", "stream", "hal", "asm")

# Kernels keep packed panels on the stack; the runtime gives its workers several times this.
_STACK_BYTES = 512 * 1024

_FLAGS = (
    "--iree-input-type=none",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    # Binding offsets would become hidden push constants, which breaks our own Vulkan kernels.
    "--iree-scheduling-optimize-bindings=false",
    # Work on constants is a function of ours, run at load.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    # Source paths stay out of the binary, so that it is the same wherever it is built.
    "--iree-hal-executable-debug-level=0",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",
    "--mlir-print-op-on-diagnostic=false",
)

_DISPATCHING = ("flow.dispatch", "tensor.dim")
_BOOKKEEPING = ("arith.", "hal.", "util.")

_PROCESSORS = {
    targets.X86_64.name: "x86-64-v2",
    targets.AVX2.name: "x86-64-v3",
    targets.AVX512.name: "x86-64-v4",
    targets.VNNI.name: "x86-64-v4",
}
_EXTENSIONS = ("avx512vnni", "dotprod")  # The features that no processor's name implies.

# IREE's named Vulkan targets assume a subgroup width, and its default one has 32-bit types only.
_VULKAN = """#hal.device.target<"vulkan", [
  #hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {iree_codegen.target_info =
    #iree_gpu.target<arch = "", features = "spirv:v1.6,cap:Shader", wgp = <
      compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
      subgroup = shuffle, subgroup_size_choices = [64], max_workgroup_sizes = [128, 128, 64],
      max_thread_count_per_workgroup = 128, max_workgroup_memory_bytes = 16384,
      max_workgroup_counts = [65535, 65535, 65535]>>}>]> : !hal.device"""

# The name to compile for, and the memory that a group may share on every device that runs it.
_CUDA_VARIANTS = {"sm_80": ("sm_80", 99 << 10), "sm_90": ("sm_90a", 227 << 10)}

_CUDA = """#hal.device.target<"cuda", [
  #hal.executable.target<"cuda", "cuda-nvptx-fb", {iree_codegen.target_info =
    #iree_gpu.target<arch = "ARCH", features = "+ptx80", wgp = <
      compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
      subgroup = shuffle|arithmetic, subgroup_size_choices = [32],
      max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,
      max_workgroup_memory_bytes = SHARED,
      max_workgroup_counts = [2147483647, 65535, 65535]>>}>]> : !hal.device"""


def compile_module(module: ir.Module, target: Target, stop_at: str | None = None) -> bytes:
    """The module as IREE bytecode for `target`, or the text of the stage `stop_at`."""
    if stop_at is not None and stop_at not in STAGES:
        raise ArgumentError(f"there is no stage {stop_at!r}; use one of {', '.join(STAGES)}")
    module = _placed(module, target)
    command = [find_tool("iree-compile"), *_FLAGS, *_cpu_flags(target)]
    # Our runtime has checked every argument; IREE's own tools have not.
    command.append(f"--iree-opt-strip-assertions={str(not target.standalone).lower()}")
    if (stage := _stage_of(module)) == stop_at == "stream":
        return str(module).encode()
    if stage is not None and stop_at != stage:
        # IREE verifies what it is given. Skipping its earlier stages saves two fifths of the time.
        command += [f"--compile-from={stage}", "--verify=false"]
    if stop_at is None:
        if target.kind == "cpu" and stage == "stream" and (copy := libraries.grouped(module)):
            return _run([*command, "--iree-hal-link-executables=false"], copy)
        return _run(command, module)
    if stop_at != "asm":
        elide = "--mlir-elide-elementsattrs-if-larger=256"
        return _run([*command, f"--compile-to={stop_at}", elide], module)
    with tempfile.TemporaryDirectory(prefix="fusion-mlir-") as folder:
        _run([*command, f"--iree-hal-dump-executable-files-to={folder}"], module)
        suffix = {"cpu": "*.s", "cuda": "*.ptx", "vulkan": "*.spirv.mlir"}[target.kind]
        return b"\n".join(path.read_bytes() for path in sorted(Path(folder).glob(suffix)))


def _stage_of(module: ir.Operation) -> str | None:
    """The last of IREE's stages whose work is done. Rerunning one would delete our commands."""
    names = set[str]()
    for op in (each.operation for each in module.regions[0].blocks[0].operations):
        if op.name == "util.func":
            blocks = op.regions[0].blocks
            names.update(inner.operation.name for block in blocks for inner in block.operations)
        elif op.name != "stream.executable":
            return None
    if "stream.cmd.execute" in names:
        return "stream"
    return "flow" if all(n in _DISPATCHING or n.startswith(_BOOKKEEPING) for n in names) else None


def _cpu_flags(target: Target) -> list[str]:
    if target.kind != "cpu":
        return []
    extensions = ",".join(f"+{name}" for name in target.features if name in _EXTENSIONS)
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={target.architecture}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={_PROCESSORS.get(target.name, 'generic')}",
        *([f"--iree-llvmcpu-target-cpu-features={extensions}"] if extensions else []),
        f"--iree-llvmcpu-stack-allocation-limit={_STACK_BYTES}",
        "--iree-llvmcpu-debug-symbols=false",
        # LLVM would put each register's chain of a wide vector after the other's, not beside it.
        "--enable-misched=false",
        # Loading these libraries is a good part of a small compile, and no kernel calls them.
        "--iree-llvmcpu-enable-ukernels=none",
        "--iree-llvmcpu-link-ukernel-bitcode=false",
        # IREE would otherwise compute 16-bit floats more exactly than NumPy does.
        "--iree-llvmcpu-skip-intermediate-roundings=false",
    ]


def _placed(module: ir.Module, target: Target) -> ir.Operation:
    """The module, or for a GPU a copy that names its device: no flag can describe those."""
    if target.kind == "cpu":
        return module.operation
    text = _VULKAN
    if target.kind == "cuda":
        architecture, shared_bytes = _CUDA_VARIANTS[target.architecture]
        text = _CUDA.replace("ARCH", architecture).replace("SHARED", str(shared_bytes))
    with module.context:
        copy = module.operation.clone(ip=False)
        copy.attributes["hal.device.targets"] = ir.ArrayAttr.get([ir.Attribute.parse(text)])
    return copy


def _run(command: list[str], module: ir.Operation) -> bytes:
    source = io.BytesIO()
    module.write_bytecode(source)
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen([*command, "-"], stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise CompileError(f"could not start {command[0]}: {error}") from None
    with child:
        try:
            output, errors = child.communicate(source.getvalue())
        finally:  # After Ctrl-C it is still running.
            child.kill()
            child.wait()
    if child.returncode == 0:
        return output
    log = errors.decode(errors="replace")
    causes = (line.partition("error: ")[2] for line in log.splitlines())
    cause = next(filter(None, causes), f"exit status {child.returncode}")[:200]
    verb = "crashed" if child.returncode < 0 else "failed"
    raise CompileError(f"iree-compile {verb}: {cause}\n  {_save_reproducer(command, module, log)}")


def _save_reproducer(command: list[str], module: ir.Operation, log: str) -> str:
    notes = [f"{shlex.join(command)} THIS_FILE -o /dev/null", "", *log.splitlines()[:200]]
    try:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="fusion-mlir-", suffix=".mlir", delete=False
        ) as file:
            file.writelines(f"// {line}\n" for line in notes)
            file.write(module.get_asm(enable_debug_info=True))
    except OSError as error:
        return f"a reproducer could not be written: {error}"
    return f"the command, its output and the module are in {file.name}"
