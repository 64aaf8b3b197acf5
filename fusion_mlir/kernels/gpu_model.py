"""Predicts how long a launch takes on a GPU, so that schedules can compare ways to divide work.

The figures belong to the target and not to the device at hand, so a choice, and with it the order
of each sum, is the same wherever the code runs.
"""

from __future__ import annotations

import attrs

from fusion_mlir.ir import bounds, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.targets import Target

# What a symbolic size is taken to be. Work that is much smaller costs only its launch.
_LARGE_SIZE = 1024
_MAX_RESIDENT_WORKGROUPS, _REGISTERS = 32, 1 << 16


@attrs.frozen
class WorkgroupCost:
    """A workgroup that loops over tiles of its operands. Times are in clock cycles."""

    threads: int
    registers: int  # Of each thread.
    shared_bytes: int
    busy_per_step: float  # For how long a step occupies its multiprocessor.
    latency_per_step: float  # How long a step takes if nothing else runs there.
    busy_once: float
    latency_once: float


@attrs.frozen
class GpuModel:
    """Times are in microseconds."""

    multiprocessors: int
    shared_bytes: int  # Of a multiprocessor.
    cycles_per_us: int
    bytes_per_us: int
    launch_us: int = 5

    def launch_time(self, cost: WorkgroupCost, workgroups: int, steps: int, moved: int) -> float:
        """The busiest multiprocessor's time, or that of moving `moved` bytes if that is longer."""
        resident = min(
            _MAX_RESIDENT_WORKGROUPS,
            _REGISTERS // (cost.registers * max(cost.threads, 32)),
            self.shared_bytes // (cost.shared_bytes + 1024),
        )
        each = -(-workgroups // self.multiprocessors)
        waves = -(-each // max(resident, 1))
        busy = each * (steps * cost.busy_per_step + cost.busy_once)
        latency = waves * (steps * cost.latency_per_step + cost.latency_once)
        limits = busy / self.cycles_per_us, latency / self.cycles_per_us, moved / self.bytes_per_us
        # Limits that are close overlap only in part.
        return self.launch_us + float(sum(limit**3 for limit in limits) ** (1 / 3))

    def streaming_time(self, moved: int) -> float:
        """Of a launch that only memory limits."""
        return self.launch_us + moved / self.bytes_per_us


# Between an H100 and an H200; an A100; and a desktop GPU.
_MODELS = {
    "sm_90": GpuModel(132, 228 << 10, 1750, 3_300_000),
    "sm_80": GpuModel(108, 164 << 10, 1400, 1_500_000),
    "spirv": GpuModel(64, 100 << 10, 1750, 800_000),
}


def model_of(target: Target) -> GpuModel:
    return _MODELS[target.architecture]


def assumed(size: Size) -> int:
    """The value of `size` for which a schedule is chosen."""
    size = bounds.midway(size)  # What is left of a matrix shrinks with a loop's index.
    value = sizes.evaluate(size, {symbol.name: _LARGE_SIZE for symbol in sizes.symbols_of(size)})
    return value if isinstance(size, int) and value >= 0 else max(value, 1)
