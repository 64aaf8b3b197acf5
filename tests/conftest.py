"""Settings for every test: a disk cache of the run's own, seeded Hypothesis, and `--thorough`."""

import os
import shutil
import tempfile

import hypothesis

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


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: a broad sweep, run only with --thorough")
    if hasattr(config, "workerinput"):  # An xdist worker inherits the folder.
        return
    folder = tempfile.mkdtemp(prefix="fusion-mlir-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["FUSION_MLIR_CACHE_DIR"] = folder
    for setting in ("FUSION_MLIR_DEVICE", "FUSION_MLIR_LOG"):
        os.environ.pop(setting, None)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        return
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
    items[:] = [item for item in items if not item.get_closest_marker("thorough")]
