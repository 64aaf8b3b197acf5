"""The argument parser, and the entry point that turns errors into exit statuses."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence

import fusion_mlir
from fusion_mlir.cli import benchmarking, inspecting, listing, running, terminal, verifying
from fusion_mlir.cli.inputs import add_input_flags
from fusion_mlir.cli.sources import add_compiler_flags, add_graph_flags
from fusion_mlir.errors import FusionError
from fusion_mlir.inspection.stages import STAGES

_GRAPH = """\
GRAPH is an ONNX model, a Burn recording, a saved graph or fusion MLIR text
(- reads standard input), or file.py:function with one --spec for each
parameter. COMMAND --help gives an example."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fusion-mlir",
        description="Compiles, runs and shows tensor graphs.",
        epilog=_GRAPH,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=fusion_mlir.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], int | None], example: str
    ) -> argparse.ArgumentParser:
        description = inspect.getdoc(run) or ""
        added = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog=f"example:\n  fusion-mlir {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        added.set_defaults(run=run)
        return added

    dump = command("dump", inspecting.dump, "model.py:softmax --spec x=rows,128:float32")
    stages = "; ".join(f"{name}: {meaning}" for name, meaning in STAGES.items())
    dump.add_argument("--stage", choices=STAGES, default="fused", metavar="STAGE", help=stages)
    dump.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")
    add_compiler_flags(dump)
    add_graph_flags(dump)

    explain = command("explain", inspecting.explain, "model.onnx --picture kernels.svg")
    explain.add_argument("--all", action="store_true", help="list every kernel, however many")
    explain.add_argument("--json", action="store_true", help="print the report as JSON")
    explain.add_argument("--picture", metavar="FILE", help="also draw it: .svg .png .pdf or .dot")
    add_compiler_flags(explain)
    add_graph_flags(explain)

    opt = command("opt", inspecting.opt, "model.mlir --pass simplify --pass cse")
    opt.add_argument("file", nargs="?", metavar="FILE.mlir", help="- reads standard input")
    opt.add_argument(
        "--pass", dest="passes", action="append", default=[], metavar="NAME", help="a pass to run"
    )
    opt.add_argument("--list", action="store_true", help="list the passes, in their usual order")
    opt.add_argument("--no-locations", action="store_true", help="leave out source lines")
    opt.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")
    add_compiler_flags(opt)
    for each in (dump, opt):
        each.add_argument(
            "--print-ir-after-all",
            action="store_true",
            help="print the module and the time after each pass, to standard error",
        )

    build = command("compile", running.compile_, "model.onnx --target cpu,cuda -o model.fusion")
    build.add_argument("-o", "--output", metavar="FILE", required=True, help="a .fusion or .vmfb")
    build.add_argument(
        "--emit",
        choices=("artifact", "vmfb"),
        help="an artifact for fm.load, or a module for IREE's own tools (the default for .vmfb)",
    )
    add_compiler_flags(build)
    add_graph_flags(build)

    run = command("run", running.run, "model.fusion --input x=x.npy --input gain=0.5 -o y.npz")
    run.add_argument("-o", "--output", metavar="FILE", help="save as .npz, .safetensors or .npy")
    run.add_argument("--random", action="store_true", help="make up the inputs that are not given")
    verify = command("verify", verifying.verify, "model.onnx --size batch=8")
    verify.add_argument(
        "--tolerance",
        type=_tolerance,
        help="a fraction of the largest magnitude; the default follows the dtype",
    )
    verify.add_argument(
        "--against", choices=["onnxruntime"], help="compare an ONNX model with that runtime instead"
    )
    bench = command("bench", benchmarking.bench, "model.onnx --size batch=8")
    bench.add_argument("--no-kernels", action="store_true", help="time only the whole call")
    bench.add_argument("--json", action="store_true", help="print the times as JSON")
    for runner in (run, verify, bench):
        add_input_flags(runner)
        add_compiler_flags(runner)
        add_graph_flags(runner, "GRAPH|ARTIFACT")

    info = command("info", listing.info, "model.fusion")
    info.add_argument("artifact", metavar="ARTIFACT")
    info.add_argument("--json", action="store_true", help="print the whole manifest")
    cache = command("cache", listing.cache, "--clear")
    cache.add_argument("--clear", action="store_true", help="delete every compiled plan")
    command("devices", listing.devices, "")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and gives its exit status."""
    parser = build_parser()
    words = _with_negative_values(sys.argv[1:] if argv is None else argv)
    if not words:
        parser.print_help(sys.stderr)
        return 2
    arguments = parser.parse_args(words)
    try:
        status: int = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("iree.compiler"):
            raise
        terminal.error("this needs the compiler: install iree-base-compiler")
        return 1
    except (FusionError, OSError, MemoryError) as error:
        terminal.error(str(error) or "out of memory")
        return 1
    return status


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:  # No difference is above a NaN, so every comparison would pass.
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")


def _with_negative_values(words: Sequence[str]) -> list[str]:
    """argparse would take the `-inf` of `--null-as -inf` for a flag."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--null-as"] and re.match(r"-\w", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
