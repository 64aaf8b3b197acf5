"""A process of the sweep. It compiles and checks some cases, and later times them."""

import dataclasses
import functools

import torch

from benchmarks import timing
from benchmarks.contestants import OURS
from benchmarks.sweep import cases, compute_bound, entrants, memory_bound, networks
from benchmarks.timing import parts
from benchmarks.torch_oracle import check, widened

FAMILIES = memory_bound.FAMILIES | compute_bound.FAMILIES | networks.FAMILIES

_GPU_ROUNDS, _GPU_SECONDS_PER_ROUND = 3, 0.008

_prepared = {}


@dataclasses.dataclass(frozen=True)
class Sweep:
    device: str
    seed: int
    draws: int
    peers: tuple[str, ...]
    effort: timing.Effort = timing.FULL

    def cases(self):
        return cases.drawn(FAMILIES, self.seed, self.device, self.draws)


def inputs(case, device):
    generator = torch.Generator(device).manual_seed(0)
    return [entrants.random_tensor(array, generator) for array in case.arrays]


@functools.cache
def _configure():
    import jax

    jax.config.update("jax_enable_x64", True)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    # The cases share the code of their formulas, which must not count as recompiling.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


def prepare(sweep, number):
    """Keeps each entrant whose result is right. Gives the reason for each that is left out."""
    _configure()
    case, device = sweep.cases()[number], sweep.device
    tensors = inputs(case, device)
    expected = parts(entrants.torch_function(case, device, widened)(*map(widened, tensors)))
    peers = {n: entrants.PEERS[n] for n in entrants.peers_for(case, device) if n in sweep.peers}
    _prepared[number], failures = {}, {}
    for name, make in ({OURS: entrants.ours} | peers).items():
        try:
            entrant = make(case, device, tensors)
            results = parts(entrant.function(*map(entrant.from_torch, tensors)))
            check(name, [*map(entrant.to_torch, results)], expected, case.tolerance)
            _prepared[number][name] = entrant
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    del tensors, expected
    torch.cuda.empty_cache()  # The other workers allocate from the same memory.
    return failures


def calls_of(sweep, number):
    """For each entrant of a prepared case, a call without arguments and a way to wait for it."""
    tensors = inputs(sweep.cases()[number], sweep.device)
    return {
        name: (functools.partial(each.function, *map(each.from_torch, tensors)), each.wait)
        for name, each in _prepared[number].items()
    }


def measure(sweep, number):
    """Seconds per call for each entrant of a prepared case."""
    calls = calls_of(sweep, number)
    del _prepared[number]
    if sweep.device != "cpu":
        return timing.race_queued(calls, _GPU_ROUNDS, _GPU_SECONDS_PER_ROUND)
    timers = {name: functools.partial(timing.queued_seconds, *pair) for name, pair in calls.items()}
    return timing.race(timers, sweep.effort)
