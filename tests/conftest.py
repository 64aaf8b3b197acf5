"""Settings for every test: the tiers, a disk cache of the run's own, and seeded Hypothesis."""

import gc
import os
import shutil
import tempfile

import hypothesis
import pytest

from fusion_mlir.runtime.gpu import Gpu
from tests import lavapipe

SKIPPED = "fusion-mlir/skipped"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough")
    parser.addoption("--exhaustive", action="store_true", help="run every test")
    parser.addoption(
        "--remaining",
        action="store_true",
        help="run only what the last run left: the thorough tests, and those that it skipped",
    )
    parser.addoption("--device", default="", help="the default device, as for tests/{ops,loops}")
    parser.addoption(
        "--plan-cache",
        metavar="FOLDER",
        help="a disk cache shared with runs of other tests; those that count compiles need it new",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: runs in CI, and with --thorough")
    config.addinivalue_line("markers", "exhaustive: a long sweep, run only with --exhaustive")
    if hasattr(config, "workerinput"):  # An xdist worker inherits the environment.
        return
    if not (folder := config.getoption("--plan-cache")):
        folder = tempfile.mkdtemp(prefix="fusion-mlir-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["FUSION_MLIR_CACHE_DIR"] = os.path.abspath(folder)
    # Every core has a worker already, and idle BLAS threads spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for setting in ("FUSION_MLIR_DEVICE", "FUSION_MLIR_LOG"):
        os.environ.pop(setting, None)
    if device := config.getoption("--device"):
        os.environ["FUSION_MLIR_DEVICE"] = device


def pytest_collection_modifyitems(config, items):
    if config.getoption("--exhaustive"):
        return
    remaining = config.getoption("--remaining")
    skipped = set(config.cache.get(SKIPPED, [])) if remaining else set()

    def is_selected(item):
        if item.get_closest_marker("exhaustive"):
            return False
        if item.get_closest_marker("thorough"):
            return remaining or config.getoption("--thorough")
        return not remaining or any(node.nodeid in skipped for node in item.listchain())

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(scope="session", autouse=True)
def quiet_lavapipe():
    open_device = Gpu.__init__

    def open_quietly(device, *arguments, **options):
        before = lavapipe.thread_ids()
        open_device(device, *arguments, **options)
        if "llvmpipe" in device.description:
            lavapipe.deprioritise_spinning(lavapipe.thread_ids() - before)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gpu, "__init__", open_quietly)
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spares each garbage collection a walk over all that earlier modules imported and cached."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not config.getoption("--remaining"):
        config.cache.set(SKIPPED, [r.nodeid for r in terminalreporter.stats.get("skipped", [])])
