"""Measurements that need a fresh start: a new process, empty caches, the peak of memory."""

import contextlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def empty_caches():
    names = ("FUSION_MLIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, dict.fromkeys(names, folder)),
    ):
        yield


def resident_bytes(*, peak=False):
    """By Linux's count. The peak from `getrusage` would include the parent's."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM" if peak else "VmRSS"].split()[0]) * 1024
