"""The commands that list things: info, cache and devices."""

from __future__ import annotations

import argparse
import json
import os

import fusion_mlir as fm
from fusion_mlir import settings
from fusion_mlir.cli import terminal
from fusion_mlir.compiler import cache as plans
from fusion_mlir.inspection.formatting import counted, format_bytes
from fusion_mlir.runtime import container
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.runtime.programs import specs_from_json


def info(arguments: argparse.Namespace) -> None:
    """Check an artifact and describe it, without running any of its code."""
    path = arguments.artifact
    manifest = container.read_manifest(path)
    if arguments.json:
        terminal.show(json.dumps(manifest, indent=2))
        return
    with container.parsing(path):
        sections = {name: format_bytes(size) for name, (_, size) in manifest["sections"].items()}
        flags = ["--no-fuse"] * (not manifest["fuse"]) + ["--portable"] * manifest["portable"]
        versions = f"fusion-mlir {manifest['fusion_mlir']} and IREE {manifest['iree']}"
        rows = [
            ("file", f"{path} ({format_bytes(os.path.getsize(path))})"),
            ("format", f"version {manifest['format_version']}"),
            ("built by", ", ".join([versions, *flags])),
        ]
        for side in ("input", "output"):
            rows += [
                (side, f"{name}: {spec}") for name, spec in specs_from_json(manifest[f"{side}s"])
            ]
        rows += [("writes", f"{name}, in place") for name in manifest.get("writes", ())]
        weights = container.open_container(path).weights().values()
        held = format_bytes(sum(array.nbytes for array in weights))
        rows.append(("weights", f"{counted(len(weights), 'tensor')}, {held}"))
        for target in manifest["targets"]:
            name, features = target["name"], " ".join(target["features"])
            needs = f", needs {features}" if features else ""
            rows.append(("target", f"{name} ({sections[f'{name}.code']}){needs}"))
        sums = counted(len(manifest["payload"]["sha256"]), "SHA-256 checksum")
        rows.append(("checked", f"{sums}, intact"))
    terminal.show(terminal.table(rows))


def cache(arguments: argparse.Namespace) -> None:
    """Show or clear the disk cache of compiled plans."""

    def contents() -> str:
        entries = plans.entries()
        size = format_bytes(sum(status.st_size for _, status in entries))
        return f"{counted(len(entries), 'plan')}, {size}"

    if arguments.clear:
        terminal.note(f"clearing {contents()}")
        plans.trim(0)
    limit = format_bytes(plans.MAX_BYTES)
    terminal.show(f"{settings.cache_folder()}: {contents()} (at most {limit})")


def devices(arguments: argparse.Namespace) -> None:
    """List the devices that are present, each with the target that it runs."""
    terminal.show(terminal.table([(name, _target_of(name)) for name in fm.devices()]))


def _target_of(name: str) -> str:
    try:
        return get_device(name).target.name
    except fm.DeviceError as error:
        return f"cannot be opened: {error}"
