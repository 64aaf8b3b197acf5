"""Settings for every test: a disk cache of the run's own, seeded Hypothesis, and `--thorough`."""

import os
import shutil
import tempfile

import hypothesis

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
    parser.addoption(
        "--remaining",
        action="store_true",
        help="run only what the last run left: the thorough tests, and those that it skipped",
    )
    parser.addoption("--device", default="", help="the default device, for tests/{ops,burn,arrays}")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: a broad sweep, run only with --thorough")
    if hasattr(config, "workerinput"):  # An xdist worker inherits the folder.
        return
    folder = tempfile.mkdtemp(prefix="fusion-mlir-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["FUSION_MLIR_CACHE_DIR"] = folder
    for setting in ("FUSION_MLIR_DEVICE", "FUSION_MLIR_LOG"):
        os.environ.pop(setting, None)
    if device := config.getoption("--device"):
        os.environ["FUSION_MLIR_DEVICE"] = device


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        return
    remaining = config.getoption("--remaining")
    skipped = set(config.cache.get(SKIPPED, [])) if remaining else set()

    def is_left_over(item):
        was_skipped = any(node.nodeid in skipped for node in item.listchain())
        return was_skipped or item.get_closest_marker("thorough") is not None

    config.hook.pytest_deselected(items=[i for i in items if is_left_over(i) != remaining])
    items[:] = [item for item in items if is_left_over(item) == remaining]


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not config.getoption("--remaining"):
        config.cache.set(SKIPPED, [r.nodeid for r in terminalreporter.stats.get("skipped", [])])
