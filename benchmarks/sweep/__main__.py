"""Times seeded families of work beside their peers, and prints the worst cases first.

All cases are compiled and checked first, by several processes at once. Then one is timed at a time.
"""

import argparse
import collections
import concurrent.futures
import json
import multiprocessing
import os
import queue
import statistics
import sys
import time

from benchmarks import timing
from benchmarks.contestants import OURS
from benchmarks.sweep import entrants, worker

_FUSIBLE = ("map", "stencil", "reduction", "scan", "indexing")
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def _prepare_all(sweep, numbers, processes):
    """For each case, the process that holds it and its entrants' failures."""
    idle = queue.SimpleQueue()
    for process in processes:
        idle.put(process)

    def prepare(number):
        process = idle.get()
        try:
            return process, process.submit(worker.prepare, sweep, number).result()
        finally:
            idle.put(process)

    with concurrent.futures.ThreadPoolExecutor(len(processes)) as threads:
        # The models come last and take longest.
        return dict(zip(numbers[::-1], threads.map(prepare, numbers[::-1]), strict=True))


def run(sweep, numbers, jobs):
    """A record of each case: its family, its name, and each entrant's seconds or failure."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    context, cases, start = multiprocessing.get_context("spawn"), sweep.cases(), time.monotonic()
    processes = [concurrent.futures.ProcessPoolExecutor(1, context) for _ in range(jobs)]
    prepared = _prepare_all(sweep, numbers, processes)
    print(f"Compiled {len(numbers)} cases in {time.monotonic() - start:.0f} s.", file=sys.stderr)
    for number in numbers:
        (process, failures), case = prepared[number], cases[number]
        seconds = process.submit(worker.measure, sweep, number).result()
        yield {"family": case.family, "case": case.name, "seconds": seconds, "failures": failures}


def _best_peer(record):
    peers = record["seconds"].keys() - {OURS}
    return min(peers, key=record["seconds"].get, default=None)


def _speed(record):
    return record["seconds"][_best_peer(record)] / record["seconds"][OURS]


def report(records):
    timed = [each for each in records if OURS in each["seconds"] and _best_peer(each)]
    families = collections.defaultdict(list)
    print("| Case | Ours, ms | Best peer | Its ms | Speed |\n|---|--:|---|--:|--:|")
    for record in sorted(timed, key=_speed):
        peer, speed = _best_peer(record), _speed(record)
        ours, theirs = (f"{record['seconds'][name] * 1e3:#.3g}" for name in (OURS, peer))
        print(f"| {record['case']} | {ours} | {peer} | {theirs} | {speed:.2f} |")
        for group in (record["family"], *["all fusible"] * (record["family"] in _FUSIBLE), "all"):
            families[group].append(speed)
    print("\n| Family | Cases | Geometric mean | Lowest |\n|---|--:|--:|--:|")
    for family, speeds in sorted(families.items(), key=lambda item: item[0].startswith("all")):
        mean = statistics.geometric_mean(speeds)
        print(f"| {family} | {len(speeds)} | {mean:.2f} | {min(speeds):.2f} |")
    for record in records:
        for name, reason in record["failures"].items():
            print(f"\n{name} failed on {record['case']}: {reason}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=1, help="cases of each kind of work")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of cases' names or families")
    parser.add_argument("--without", nargs="+", default=[], choices=entrants.PEERS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    parser.add_argument("--brief", action="store_true", help="on the CPU, fewer and shorter rounds")
    parser.add_argument("--json", metavar="FILE", help="also write every entrant's time")
    options = parser.parse_args()
    peers = tuple(name for name in entrants.PEERS if name not in options.without)
    effort = timing.BRIEF if options.brief else timing.FULL
    sweep = worker.Sweep(options.device, options.seed, options.draws, peers, effort)
    numbers = [
        number
        for number, case in enumerate(sweep.cases())
        if any(part in f"{case.family} {case.name}" for part in options.only)
    ]
    if not numbers:
        parser.error("no case is named so")
    records = list(run(sweep, numbers, min(options.jobs, len(numbers))))
    if options.json:
        with open(options.json, "w", encoding="utf-8") as file:
            json.dump(records, file, indent=1)
    report(records)
    return any(OURS in record["failures"] for record in records)


if __name__ == "__main__":
    sys.exit(main())
